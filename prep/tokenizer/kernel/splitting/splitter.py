"""Run the steps of a pre-tokenizer over a batch. Each step cuts the pieces that the one before has made.

Pieces are ranges of the text, given as start, end, start, end. Text that is in no piece has been removed.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.compiled import Arrays, compiled, inlined
from prep.tokenizer.engine import UInt8s, split_text
from prep.tokenizer.kernel.splitting.automaton import NO_MATCH, Automaton, class_at, match_end
from prep.tokenizer.kernel.splitting.spelling import Speller, build_spelling
from prep.tokenizer.kernel.splitting.steps import GAP, MATCH, build_steps
from prep.tokenizer.kernel.text import TEXT, SegmentedText
from prep.tokenizer.kernel.view import View
from prep.tokenizer.pipeline import Bpe, Pipeline

_Pieces = tuple[SegmentedText, Int64s]
_FIRST = 2
"""In place of the kind of the piece before, where there is none."""


def build_splitter(pipeline: Pipeline[Bpe], library: str) -> Arrays:
    return build_steps(pipeline.splitters, library) | build_spelling(pipeline.model)


class RegexSplitter:
    def __init__(self, tables: Arrays) -> None:
        self._steps = [_step(tables, f"split.{number}") for number in range(tables["split.steps"])]
        self._speller = Speller(tables)

    def split(self, segments: SegmentedText) -> _Pieces:
        """Return the text as the model is to read it, which is all words and added tokens, and the words."""
        edges = np.column_stack([segments.bounds[:-1], segments.bounds[1:]])
        pieces = edges[segments.ids == TEXT].ravel()
        for step in self._steps:
            segments, pieces = step(segments, pieces)
        return self._speller.respell(segments, pieces)


def mark_pieces(segments: SegmentedText, words: Int64s, bitmap: UInt8s) -> UInt8s:
    """Set the bit of each word's first byte, and of each segment's."""
    _mark(View(words), 2, View(bitmap))
    _mark(View(segments.bounds), 1, View(bitmap))
    return bitmap


def _step(tables: Arrays, name: str) -> Callable[[SegmentedText, Int64s], _Pieces]:
    if f"{name}.space" in tables:
        return partial(_rewrite, chr(tables[f"{name}.space"]).encode(), bool(tables[f"{name}.prefix"]))
    automaton = Automaton(*(View(tables[f"{name}.{field}"]) for field in Automaton._fields))
    return partial(_cut, automaton, *tables[f"{name}.behavior"].tolist())


def _rewrite(space: bytes, prefix: bool, segments: SegmentedText, pieces: Int64s) -> _Pieces:
    if space != b" ":
        segments, pieces = _write(space, np.flatnonzero(segments.text == ord(" ")), 1, segments, pieces)
    if prefix:
        starts = pieces[::2]
        found = segments.text.take(starts[:, None] + np.arange(len(space)), mode="clip")
        lacking = (found != np.frombuffer(space, np.uint8)).any(axis=1)
        segments, pieces = _write(space, starts[lacking], 0, segments, pieces)
    return segments, pieces


def _write(text: bytes, places: Int64s, replaced: int, segments: SegmentedText, pieces: Int64s) -> _Pieces:
    """Write a text at each place, instead of so many bytes."""
    if not len(places):
        return segments, pieces
    copies = split_text(np.frombuffer(text * len(places), np.uint8), len(text) * np.arange(len(places) + 1))
    moved = pieces + (len(text) - replaced) * np.searchsorted(places, pieces)
    return segments.replace(np.column_stack([places, places + replaced]).ravel(), copies), moved


def _cut(automaton: Automaton, joined: int, removed: int, segments: SegmentedText, pieces: Int64s) -> _Pieces:
    room = len(pieces) + len(segments.text)
    while True:
        # Arrow's pool reuses the last batch's pages, and pages that are never written cost nothing.
        found = np.frombuffer(pa.allocate_buffer(8 * room), np.int64)
        count = _cut_pieces(automaton, joined, removed, View(segments.text), View(pieces), View(found))
        if count <= room:
            return segments, found[:count]
        room = count


@compiled
def _cut_pieces(
    automaton: Automaton, joined: int, removed: int, text: View, pieces: View, found: View
) -> int:
    """Write the new pieces while there is room, and return how many values there are in all.

    `joined` has a bit for each two kinds of piece that stay together, and `removed` one for each kind.
    """
    count = 0
    for index in range(0, pieces.size, 2):
        start, end = pieces[index], pieces[index + 1]
        done, at, previous = start, start, _FIRST
        while at < end:
            stop = match_end(automaton, text, start, at, end)
            if stop != NO_MATCH and at > done:
                count = _append(found, count, done, at, joined >> 2 * previous + GAP, removed >> GAP)
                done, previous = at, GAP
            if stop > at:
                count = _append(found, count, at, stop, joined >> 2 * previous + MATCH, removed >> MATCH)
                done, at, previous = stop, stop, MATCH
            else:
                at = class_at(automaton, text, at, end)[1]
        if done < end:
            count = _append(found, count, done, end, joined >> 2 * previous + GAP, removed >> GAP)
    return count


@inlined
def _append(found: View, count: int, start: int, end: int, joined: int, removed: int) -> int:
    """Add a piece, or extend the last. Only the lowest bits of `joined` and `removed` count."""
    if removed & 1:
        return count
    if not joined & 1:
        count += 2
        if count <= found.size:
            found[count - 2] = start
    if count <= found.size:
        found[count - 1] = end
    return count


@compiled
def _mark(positions: View, stride: int, bitmap: View) -> None:
    for index in range(0, positions.size, stride):
        bitmap[positions[index] >> 3] |= 1 << (positions[index] & 7)

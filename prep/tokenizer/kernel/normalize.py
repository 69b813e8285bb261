"""The ways in which a pipeline changes its text: its normalizer's steps, and a space before a segment."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.compiled import compiled, inlined
from prep.tokenizer.characters import WHITE, character_kinds
from prep.tokenizer.engine import as_texts, split_text
from prep.tokenizer.kernel.intrinsics import equal, load_text, lowest_bit
from prep.tokenizer.kernel.rewrite import TableStep
from prep.tokenizer.kernel.scan import bits_within
from prep.tokenizer.kernel.text import TEXT, SegmentedText, append_range, character, character_before
from prep.tokenizer.kernel.view import View
from prep.tokenizer.markup import NO_RANGES
from prep.tokenizer.normalizers import Normalize, character_tables, library_normalizer
from prep.tokenizer.pipeline import METASPACE, Prefix, Step
from prep.tokenizer.reference import MOST_UNCUT_BYTES

Rewrite = Callable[[SegmentedText], SegmentedText]

_RUNS_OF_SPACES = {" {2,}": "  ", "  +": "  ", " +": " "}
"""Regular expressions, and the shortest text that each matches."""


class NormalizingPass:
    """Runs a tokenizer's normalizer. From the first step that has no fast way, the library runs it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._rewrites: list[Rewrite] = []
        for index, step in enumerate(steps):
            if not (rewrites := _fast_rewrites(step)):
                self._rewrites.append(partial(_by_library, _lazy_library(steps[index:])))
                break
            self._rewrites += rewrites

    def __call__(self, segments: SegmentedText, *, watch_heads: bool = False) -> SegmentedText:
        """With `watch_heads`, a document is undecided unless its first character stays one character.

        `Metaspace` knows a document's first word by its offset in the text before normalizing.
        """
        watch_heads &= bool(self._rewrites)
        if watch_heads:
            starts = np.intersect1d(segments.documents, segments.bounds[:-1])
            segments = replace(segments, heads=_ranges(starts, _character_ends(segments, starts)))
        for rewrite in self._rewrites:
            segments = rewrite(segments)
        if watch_heads:
            starts, ends = segments.heads.reshape(-1, 2)[np.diff(segments.heads)[::2] > 0].T
            grown = starts[ends != _character_ends(segments, starts)]
            segments = replace(segments, heads=NO_RANGES).undecided_at(grown)
        return segments


def add_prefix(segments: SegmentedText, prefix: Prefix, *, metaspace: bool) -> SegmentedText:
    starts = segments.bounds[:-1][segments.ids == TEXT]
    if prefix == "first_if_missing":
        starts = starts[np.isin(starts, segments.documents)]
    if prefix != "always":
        for space in [" ", METASPACE] if metaspace else [" "]:
            wanted = np.frombuffer(space.encode(), np.uint8)
            found = segments.text.take(starts[:, None] + np.arange(len(wanted)), mode="clip")
            starts = starts[(found != wanted).any(axis=1)]
    return _replace_all(segments, np.repeat(starts, 2), " ")


def _fast_rewrites(step: Step) -> list[Rewrite]:
    match step:
        case {"type": "Prepend", "prepend": prefix} if prefix:
            return [partial(_prepend, prefix)]
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            kinds = View(character_kinds("tokenizers", digits=False))
            return [lambda text: _replace_all(text, text.find(_find_margins, kinds, left, right), "")]
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if len(old) > 1:
            return [partial(_replace_matches, old, False, new)]
        case {"type": "Replace", "pattern": {"Regex": runs}, "content": new} if runs in _RUNS_OF_SPACES:
            return [partial(_replace_matches, _RUNS_OF_SPACES[runs], True, new)]
    if not (tables := character_tables(step)):
        return []
    then = _fast_rewrites({"type": "NFC"}) if step["type"] == "NFKC" else []
    return [TableStep(tables, _lazy_library([step])), *then]


def _lazy_library(steps: Sequence[Step]) -> Callable[[], Normalize]:
    return cache(partial(library_normalizer, steps))


def _by_library(library: Callable[[], Normalize], segments: SegmentedText) -> SegmentedText:
    """Nothing says where the library moves each character, so documents with ranges are left undecided."""
    starts, ends = (each[segments.ids == TEXT] for each in (segments.bounds[:-1], segments.bounds[1:]))
    fits = ends - starts <= MOST_UNCUT_BYTES  # The reference engine takes a larger one in pieces.
    segments = segments.undecided_at(starts if len(segments.edges()) else starts[~fits])
    if len(segments.edges()) or not fits.any():
        return segments
    ranges = _ranges(starts[fits], ends[fits])
    texts = segments.pieces(ranges)[1::2].to_pylist()
    return segments.replace(ranges, as_texts(list(map(library(), texts))))


def _prepend(prefix: str, segments: SegmentedText) -> SegmentedText:
    return _replace_all(segments, np.repeat(segments.bounds[:-1][segments.ids == TEXT], 2), prefix)


def _replace_matches(old: str, runs: bool, new: str, segments: SegmentedText) -> SegmentedText:
    pattern = View(np.frombuffer(old.encode(), np.uint8))
    return _replace_all(segments, segments.find(_find_matches, pattern, runs), new)


def _replace_all(segments: SegmentedText, ranges: Int64s, new: str) -> SegmentedText:
    return segments.replace(ranges, _repeated(new, len(ranges) // 2)) if len(ranges) else segments


def _repeated(text: str, count: int) -> pa.LargeStringArray:
    data = text.encode()
    return split_text(np.frombuffer(data * count, np.uint8), np.arange(count + 1) * len(data))


def _ranges(starts: Int64s, ends: Int64s) -> Int64s:
    return np.column_stack([starts, ends]).ravel()


def _character_ends(segments: SegmentedText, starts: Int64s) -> Int64s:
    widths = np.searchsorted([0, 0xC0, 0xE0, 0xF0], segments.text[starts], "right")
    ends: Int64s = np.minimum(
        starts + widths, segments.bounds[np.searchsorted(segments.bounds, starts, "right")]
    )
    return ends


@compiled
def _find_matches(text: View, bounds: View, ids: View, ranges: View, pattern: View, runs: bool) -> int:
    """Find a pattern's matches from the left. With `runs`, each takes all repeats of its last byte too."""
    count, last = 0, pattern[pattern.size - 1]
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        done = start if ids[segment] == TEXT else end
        for base in range(done, end, 64):
            places = equal(load_text(text, base), pattern[0]) & bits_within(base, start, end)
            places &= equal(load_text(text, base + pattern.size - 1), last)
            while places:
                at = base + lowest_bit(places)
                places &= places - 1
                if done <= at <= end - pattern.size and _matches(text, at, pattern):
                    done = at + pattern.size
                    while runs and done < end and text[done] == last:
                        done += 1
                    count = append_range(ranges, count, at, done)
    return count


@inlined
def _matches(text: View, at: int, pattern: View) -> bool:
    same = 0
    while same < pattern.size and text[at + same] == pattern[same]:
        same += 1
    return same == pattern.size


@compiled
def _find_margins(
    text: View, bounds: View, ids: View, ranges: View, kinds: View, left: bool, right: bool
) -> int:
    """Find the white space at the start and at the end of each segment."""
    count = 0
    for segment in range(ids.size):
        if ids[segment] != TEXT:
            continue
        start, end = bounds[segment], bounds[segment + 1]
        first, last = start, end
        while left and first < end and kinds[character(text, first)[0]] & WHITE:
            first = min(first + character(text, first)[1], end)
        while (
            right and last > first and kinds[character(text, character_before(text, first, last))[0]] & WHITE
        ):
            last = character_before(text, first, last)
        if first > start:
            count = append_range(ranges, count, start, first)
        if last < end:
            count = append_range(ranges, count, last, end)
    return count

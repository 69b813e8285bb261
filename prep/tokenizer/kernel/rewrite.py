"""A normalizer's step that works by tables: each character is replaced alone, except in a few clusters.

Both loops read 64 bytes at a time, and stop only at the bytes that begin a character which matters to them.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, offsets_of
from prep.compiled import Arrays, compiled, inlined
from prep.tokenizer.engine import as_texts, joined_text
from prep.tokenizer.kernel.intrinsics import (
    Vector,
    between,
    choose,
    load,
    load_integers,
    load_text,
    lowest_bit,
    plus_between,
    store,
)
from prep.tokenizer.kernel.scan import bits_within
from prep.tokenizer.kernel.text import TEXT, SegmentedText, append_range, character, character_before
from prep.tokenizer.kernel.view import View
from prep.tokenizer.markup import NO_RANGES, overlaps
from prep.tokenizer.normalizers import AS_FIRST, SIZE_BITS, TRIGGERS, Normalize

ByteRanges = tuple[int, ...]
"""The lowest and the highest byte of each of _BYTE_RANGES ranges."""
_BYTE_RANGES = 6

_SIZE_MASK = (1 << SIZE_BITS) - 1
_COPIED_AT_ONCE = 16
_SPARE_BYTES = 1 << SIZE_BITS
"""No copy writes more than this."""
_USUAL_GROWTH = 3
"""Decomposed Hangul grows this much. Text that grows more is rewritten twice, first to learn its size."""
_A, _Z, _TO_LOWER_CASE = ord("A"), ord("Z"), ord("a") - ord("A")


class TableStep:
    def __init__(self, tables: Arrays, reference: Callable[[], Normalize]) -> None:
        """`tables` are from `character_tables`. `reference` gives what normalizes the clusters."""
        self._reference = reference
        self._contexts = self._entries = None
        if "contexts" in tables:
            self._contexts = View(tables["contexts"])
            self._trigger_leads = _lead_bytes(tables["contexts"] & TRIGGERS != 0)
        if "entries" in tables:
            self._entries = View(entries := tables["entries"])
            self._pool = View(pool := np.append(tables["pool"], np.zeros(_COPIED_AT_ONCE, np.uint8)))
            changed, capitals = entries != 0, entries[_A : _Z + 1]
            is_lowered = pool[capitals >> SIZE_BITS] == np.arange(_A, _Z + 1) + _TO_LOWER_CASE
            self._case_shift = 0
            if (is_lowered & (capitals & _SIZE_MASK == 1)).all():  # These are too common to stop at.
                self._case_shift, changed[_A : _Z + 1] = _TO_LOWER_CASE, False
            self._changed_leads = _lead_bytes(changed)

    def __call__(self, segments: SegmentedText) -> SegmentedText:
        if self._entries and len(edges := segments.edges()):
            # Where `Precompiled` removes a character, the library's offsets slip: those of the character
            # before it, or at a segment's start all that follow.
            places = np.concatenate([edges[edges < len(segments.text)], segments.bounds[:-1]])
            is_removed = np.zeros(len(places), np.uint8)
            _find_removed(View(segments.text), self._entries, View(places), View(is_removed))
            segments = segments.undecided_at(places[is_removed != 0])
        finished = NO_RANGES
        if self._contexts:
            segments, finished = self._normalize_clusters(segments, self._contexts)
        return self._replace_characters(segments, self._entries, finished) if self._entries else segments

    def _normalize_clusters(self, segments: SegmentedText, contexts: View) -> tuple[SegmentedText, Int64s]:
        """Also return the ranges that the clusters have become."""
        ranges = segments.find(_find_clusters, contexts, self._trigger_leads)
        if not len(ranges):
            return segments, ranges
        clusters = segments.pieces(ranges)[1::2].dictionary_encode()
        distinct = as_texts(list(map(self._reference(), clusters.dictionary.to_pylist())))
        if distinct.equals(clusters.dictionary):
            edges = segments.edges()
            return segments.undecided_at(edges[overlaps(ranges, edges, edges)]), ranges
        replacements = distinct.take(clusters.indices)
        sizes = np.diff(ranges, prepend=0)
        sizes[1::2] = np.diff(joined_text(replacements)[1])
        return segments.replace(ranges, replacements), offsets_of(sizes)[1:]

    def _replace_characters(self, segments: SegmentedText, entries: View, finished: Int64s) -> SegmentedText:
        """The text is cut at each position that must move with it, and rewritten piece by piece."""
        cuts = np.sort(np.concatenate([segments.bounds, segments.edges(), finished]), kind="stable")
        starts = cuts[: np.searchsorted(cuts, len(segments.text))]
        is_token = segments.ids[np.searchsorted(segments.bounds, starts, "right") - 1] != TEXT
        is_kept = (is_token | overlaps(finished, starts, starts + 1)).view(np.uint8)
        old = View(segments.text), View(cuts), View(is_kept)
        new_cuts, room = np.empty_like(cuts), _USUAL_GROWTH * len(segments.text)
        while True:
            # Pages that are never written cost nothing, and Arrow's pool reuses the last batch's.
            text = np.frombuffer(pa.allocate_buffer(room + _SPARE_BYTES), np.uint8)
            size = _rewrite(
                *old, entries, self._pool, self._changed_leads, self._case_shift, View(text), View(new_cuts)
            )
            if size <= room:
                break
            room = size
        new_cuts[len(starts) :] = size
        return segments.rewritten(text[:size], lambda positions: new_cuts[np.searchsorted(cuts, positions)])


def _lead_bytes(wanted: Flags) -> ByteRanges:
    """Return ranges that hold the first byte of each wanted code point, and few other bytes."""
    firsts: NDArray[np.int64] = np.r_[:0x80, 0x80:0x800:0x40, 0x800, 0x1000:0x10000:0x1000, 0x10000]
    firsts = np.append(firsts, np.arange(1, 5) * 0x40000)
    leads = np.r_[:0x80, 0xC2:0xF5][np.logical_or.reduceat(wanted, firsts)]
    # Keep the gaps that text is most often in: those that begin in ASCII, and then the widest. So the gap
    # of the continuation bytes is always kept.
    gaps = np.flatnonzero(np.diff(leads) > 1)
    costs = np.diff(leads)[gaps] + 0x100 * (leads[gaps] < 0x80)
    gaps = np.sort(gaps[np.argsort(-costs, kind="stable")[: _BYTE_RANGES - 1]])
    ranges = [(int(run[0]), int(run[-1])) for run in np.split(leads, gaps + 1) if len(run)]
    never_in_utf8 = [(0xFF, 0xFF)] * (_BYTE_RANGES - len(ranges))
    return tuple(byte for each in ranges + never_in_utf8 for byte in each)


@inlined
def _among(data: Vector, ranges: ByteRanges) -> int:
    found: int = (
        between(data, ranges[0], ranges[1])
        | between(data, ranges[2], ranges[3])
        | between(data, ranges[4], ranges[5])
        | between(data, ranges[6], ranges[7])
        | between(data, ranges[8], ranges[9])
        | between(data, ranges[10], ranges[11])
    )
    return found


@inlined
def _usual_character(text: View, at: int) -> tuple[int, int]:
    """Like `character`, but quicker for three bytes, as in the scripts that stop these loops most."""
    four = load_integers(text, at)[0]
    if four & 0xF0 == 0xE0:
        return (four & 0xF) << 12 | (four >> 2 & 0xFC0) | (four >> 16 & 0x3F), 3
    return character(text, at)


@compiled
def _find_clusters(
    text: View, bounds: View, ids: View, ranges: View, contexts: View, leads: ByteRanges
) -> int:
    """Find the ranges in which neighbours matter. Each can be normalized without the text around it."""
    count = 0
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        done = start if ids[segment] == TEXT else end
        previous, previous_end = 0, -1
        for base in range(done, end, 64):
            data = load_text(text, base)
            if not between(data, leads[0], 0xFF):
                continue
            places = _among(data, leads) & bits_within(base, start, end)
            while places:
                at = base + lowest_bit(places)
                places &= places - 1
                code_point, width = _usual_character(text, at)
                flags = contexts[code_point]
                # Few pairs pass this test, so the CPU predicts it well. One on `flags` alone it would not.
                may_follow = choose(at == previous_end, previous >> AS_FIRST, TRIGGERS)
                previous, previous_end = flags, at + width
                triggers = flags & may_follow & TRIGGERS
                if triggers and at >= done and triggers & _flags_before(text, contexts, start, at):
                    first = _cluster_start(text, contexts, done, at)
                    done = _cluster_end(text, contexts, at, end)
                    count = append_range(ranges, count, first, done)
    return count


@inlined
def _flags_before(text: View, contexts: View, start: int, at: int) -> int:
    before = character(text, character_before(text, start, at))[0] if at > start else 0
    return contexts[before] >> AS_FIRST


@inlined
def _cluster_start(text: View, contexts: View, start: int, at: int) -> int:
    while at > start and _flags_before(text, contexts, start, at) & contexts[character(text, at)[0]]:
        at = character_before(text, start, at)
    return at


@inlined
def _cluster_end(text: View, contexts: View, at: int, end: int) -> int:
    flags_before = 0xFF
    while at < end:
        code_point, width = character(text, at)
        if not flags_before & contexts[code_point]:
            break
        flags_before = contexts[code_point] >> AS_FIRST
        at += width
    return min(at, end)


@compiled
def _rewrite(
    text: View,
    cuts: View,
    is_kept: View,
    entries: View,
    pool: View,
    leads: ByteRanges,
    case_shift: int,
    new_text: View,
    new_cuts: View,
) -> int:
    """Return the new text's size. If that is more than there is room for, the text is not valid.

    Each copy has a fixed size, and the next one overwrites what was too much.
    """
    written, room = 0, new_text.size - _SPARE_BYTES
    for piece in range(is_kept.size):
        done, end = cuts[piece], cuts[piece + 1]
        new_cuts[piece] = written
        shift = 0 if is_kept[piece] else case_shift
        while done < end:
            base, data = done, load_text(text, done)
            places = 0 if is_kept[piece] else _among(data, leads) & bits_within(base, base, end)
            store(new_text, min(written, room), plus_between(data, _A, _Z, shift))
            while places:
                at = base + lowest_bit(places)
                places &= places - 1
                code_point, width = _usual_character(text, at)
                entry = entries[code_point]
                if entry and at >= done:
                    written += at - done
                    _copy_replacement(pool, entry, new_text, min(written, room))
                    written += entry & _SIZE_MASK
                    done = at + width
                    store(new_text, min(written, room), plus_between(load_text(text, done), _A, _Z, shift))
            unchanged = max(min(base + 64, end) - done, 0)
            written += unchanged
            done += unchanged
    return written


@inlined
def _copy_replacement(pool: View, entry: int, new_text: View, at: int) -> None:
    copied = 0
    while True:
        store(new_text, at + copied, load(pool, (entry >> SIZE_BITS) + copied, _COPIED_AT_ONCE))
        copied += _COPIED_AT_ONCE
        if copied >= entry & _SIZE_MASK:
            return


@compiled
def _find_removed(text: View, entries: View, places: View, is_removed: View) -> None:
    for index in range(places.size):
        entry = entries[character(text, places[index])[0]]
        is_removed[index] = entry != 0 and entry & _SIZE_MASK == 0

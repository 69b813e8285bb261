"""A batch's text on its way through the passes, and the reading of its characters.

If the text is not valid UTF-8 the ids are meaningless, but no read goes outside the arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.compiled import inlined
from prep.tokenizer.characters import CODE_POINTS
from prep.tokenizer.engine import UInt8s, joined_text, split_text
from prep.tokenizer.kernel.intrinsics import load_integers
from prep.tokenizer.kernel.view import View
from prep.tokenizer.markup import NO_RANGES, overlaps

TEXT = -1
"""The id of a segment that is not an added token."""

FIRST_CONTINUATION = 0x80
FIRST_LEAD = 0xC0
"""Bytes from here up are lead bytes: they begin a multi-byte character."""


@dataclass(frozen=True)
class SegmentedText:
    """One text, cut into segments that are encoded separately."""

    text: UInt8s
    bounds: Int64s
    """Where each segment begins, then where the last ends. None is empty, and none crosses two documents."""
    ids: Int64s
    """Each segment's added token, or TEXT."""
    documents: Int64s
    """Where each document begins, then where the last ends."""
    literal: Int64s = field(default_factory=NO_RANGES.copy)
    trained: Int64s = field(default_factory=NO_RANGES.copy)
    """The ranges of `MarkupBatch`. They move with the text."""
    heads: Int64s = field(default_factory=NO_RANGES.copy)
    """Ranges that follow each document's first character through the normalizer, if that is needed."""
    undecided: tuple[int, ...] = ()
    """The documents that are left to the reference, mostly since a range began or ended in replaced text."""

    @classmethod
    def of_documents(cls, text: UInt8s, offsets: Int64s) -> "SegmentedText":
        bounds = offsets[np.diff(offsets, prepend=-1) > 0]
        return cls(text, bounds, np.full(len(bounds) - 1, TEXT), offsets)

    def documents_at(self, positions: Int64s) -> Int64s:
        return np.searchsorted(self.documents, positions, "right") - 1

    def edges(self) -> Int64s:
        """Return where the ranges begin and end, in no order."""
        return np.concatenate([self.literal, self.trained, self.heads])

    def undecided_at(self, positions: Int64s) -> "SegmentedText":
        return replace(self, undecided=(*self.undecided, *self.documents_at(positions).tolist()))

    def find(self, search: Callable[..., int], *arguments: object) -> Int64s:
        """Return the ranges that a compiled search writes with `append_range`. It returns the last count."""
        batch, ranges = (
            (View(self.text), View(self.bounds), View(self.ids)),
            np.empty(len(self.text) // 16, np.int64),
        )
        while (count := search(*batch, View(ranges), *arguments)) > len(ranges):
            ranges = np.empty(count, np.int64)
        return ranges[:count]

    def pieces(self, ranges: Int64s) -> pa.LargeStringArray:
        """Cut the text at ranges, given as start, end, start, end. The odd pieces are the ranges."""
        return split_text(self.text, np.concatenate([[0], ranges, [len(self.text)]]))

    def replace(self, ranges: Int64s, replacements: pa.LargeStringArray) -> "SegmentedText":
        """Replace ranges, each within one segment. Text inserted at a segment's start joins that segment."""
        import pyarrow.compute as pc

        pieces = self.pieces(ranges)
        odd_bits = pa.py_buffer(bytes([0b10101010]) * (len(pieces) // 8 + 1))
        is_range = pa.Array.from_buffers(pa.bool_(), len(pieces), [None, odd_bits])  # See `as_texts`.
        text, offsets = joined_text(pc.replace_with_mask(pieces, is_range, replacements))
        growth: Int64s = np.concatenate([[0], offsets[2::2] - ranges[1::2]])

        def moved(positions: Int64s) -> Int64s:
            """A position within a replaced range goes to the start of it, so that all stay in order."""
            range_start = ranges[::2][np.searchsorted(ranges[::2], positions) - 1]
            positions = np.where(overlaps(ranges, positions, positions), range_start, positions)
            return positions + growth[np.searchsorted(ranges[::2], positions)]

        lost = edges = self.edges()
        if len(edges):
            removed = ranges[::2][offsets[1:-1:2] == offsets[2::2]]
            lost = edges[overlaps(ranges, edges, edges) | np.isin(edges, removed)]
        return self.undecided_at(lost).rewritten(text, moved)

    def rewritten(self, text: UInt8s, moved: Callable[[Int64s], Int64s]) -> "SegmentedText":
        """Take a new text, given where each position has moved to. Drop the segments that are now empty."""
        bounds = moved(self.bounds)
        is_kept = np.diff(bounds) > 0
        ranges = (moved(each) if len(each) else each for each in (self.literal, self.trained, self.heads))
        literal, trained, heads = ranges
        bounds, ids = np.append(bounds[:-1][is_kept], len(text)), self.ids[is_kept]
        return SegmentedText(
            text, bounds, ids, moved(self.documents), literal, trained, heads, self.undecided
        )


@inlined
def append_range(ranges: View, count: int, start: int, end: int) -> int:
    if count + 2 <= ranges.size:
        ranges[count], ranges[count + 1] = start, end
    return count + 2


def is_utf8(token: bytes) -> bool:
    return token.decode(errors="ignore").encode() == token


@inlined
def multibyte_character(text: View, at: int) -> tuple[int, int]:
    """Return the code point and the width of the multi-byte character at a position."""
    four = load_integers(text, at)[0]
    lead = four & 0xFF
    width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    # Decode as if it had four bytes, then drop the bits of the extra bytes.
    bits = (lead & 0x7F >> width) << 18 | (four & 0x3F00) << 4 | (four >> 10 & 0xFC0) | (four >> 24 & 0x3F)
    return min(bits >> 24 - 6 * width, CODE_POINTS - 1), width


@inlined
def character(text: View, at: int) -> tuple[int, int]:
    """Return the code point and the width of the character at a position."""
    if text[at] < FIRST_LEAD:
        return text[at], 1
    return multibyte_character(text, at)


@inlined
def character_before(text: View, start: int, at: int) -> int:
    """Return where the character that ends at `at` begins, which is not before `start`."""
    at -= 1
    while at > start and FIRST_CONTINUATION <= text[at] < FIRST_LEAD:
        at -= 1
    return at

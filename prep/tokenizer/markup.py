"""Markup: documents that contain control tokens on purpose, with the ranges that say how to encode them.

Ranges are byte offsets in one flat array: start, stop, start, stop. They are sorted, disjoint and not empty.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s

NO_RANGES: Int64s = np.zeros(0, np.int64)
UNESCAPED = "unescaped_control_tokens"
"""The note that counts control ids which the model itself made from literal text. They cannot be avoided."""


@dataclass(frozen=True)
class MarkupBatch:
    text: NDArray[np.uint8]
    """All documents, end to end."""
    offsets: Int64s
    """Where each document begins, then where the last ends."""
    literal: Int64s
    """A control token that overlaps one of these ranges is encoded as ordinary text."""
    trained: Int64s
    """A token that overlaps one of these ranges has a 1 in the loss mask."""

    def excerpt(self, start: int, stop: int) -> "MarkupBatch":
        """Return these bytes as one document."""
        ranges = (_clipped(each, start, stop) for each in (self.literal, self.trained))
        return MarkupBatch(self.text[start:stop], np.array([0, stop - start]), *ranges)

    def select(self, documents: Int64s) -> "MarkupBatch":
        """This takes a turn of Python for each document, so it is for a few."""
        each = [self.excerpt(*self.offsets[number : number + 2].tolist()) for number in documents.tolist()]
        offsets = np.cumsum([0, *(len(one.text) for one in each)])
        return MarkupBatch(
            np.concatenate([one.text for one in each]),
            offsets,
            np.concatenate([one.literal + start for one, start in zip(each, offsets, strict=False)]),
            np.concatenate([one.trained + start for one, start in zip(each, offsets, strict=False)]),
        )


class LocatedTokens(NamedTuple):
    """One text's tokens, with the bytes that each came from."""

    ids: NDArray[np.uint32]
    starts: Int64s
    stops: Int64s
    unescaped: int = 0
    """See `UNESCAPED`."""


def overlaps(ranges: Int64s, starts: Int64s, stops: Int64s) -> Flags:
    """Return whether each of these spans shares a byte with a range."""
    next_range = np.searchsorted(ranges[1::2], starts, "right")
    begins: Int64s = np.append(ranges[::2], np.iinfo(np.int64).max)[next_range]
    return begins < stops


def is_literal(ranges: Int64s, start: int, stop: int) -> bool:
    """Like `overlaps`, for one span."""
    at = int(ranges.searchsorted(start, "right"))
    return at % 2 == 1 or (at < len(ranges) and bool(ranges[at] < stop))


def byte_offsets(text: NDArray[np.uint8]) -> Int64s:
    """Return where each character of UTF-8 begins, then where the last ends."""
    return np.append(np.flatnonzero(text & 0xC0 != 0x80), len(text))


def _clipped(ranges: Int64s, start: int, stop: int) -> Int64s:
    if start == stop:
        return NO_RANGES
    first = int(ranges.searchsorted(start, "right")) // 2
    last = (int(ranges.searchsorted(stop, "left")) + 1) // 2
    within: Int64s = ranges[2 * first : 2 * last].clip(start, stop)
    return within - start

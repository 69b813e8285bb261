"""Cuts a stream into windows that are small enough for one task, and finds their documents."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, offsets_of
from prep.parts.funnel import FUNNEL_PREFIX, LISTED_TEXT
from prep.parts.pointers import Pointers
from prep.parts.spans import Segments, Span
from prep.parts.workspace import Workspace
from prep.records import CONVERSATION, PAYLOAD_PREFIX
from prep.threads import map_ahead

PARTS_AT_ONCE = 4
WRITTEN_COLUMNS = ("file", "row", "id", "source", CONVERSATION)


@dataclass(frozen=True, slots=True)
class Window:
    """The documents of a stream that begin from token `start` to token `stop`."""

    spans: Sequence[Span]
    offset: int
    """Where in the stream the first span begins."""
    start: int
    stop: int


def windows(spans: Sequence[Span], count: int) -> list[Window]:
    """Cut a stream into so many windows, with about as many tokens each. No document is cut."""
    offsets = offsets_of(np.array([span.tokens for span in spans], np.int64)).tolist()
    bounds = [-(-offsets[-1] * number // count) for number in range(count + 1)]
    return [
        Window(spans[first : bisect_left(offsets, stop)], offsets[first], start, stop)
        for start, stop in pairwise(bounds)
        for first in [bisect_right(offsets, start) - 1]
    ]


def is_written(name: str) -> bool:
    """Whether the write step needs this column or payload of a part."""
    return name in WRITTEN_COLUMNS or (name.startswith(PAYLOAD_PREFIX) and name != LISTED_TEXT)


def point_into(
    work: Workspace,
    spans: Sequence[Span],
    choose: Callable[[int, Segments], Segments] = lambda _, segments: segments,
    is_wanted: Callable[[str], bool] = is_written,
) -> Pointers:
    """Read the spans' tables. `choose` gets each span's number and segments, and returns those to keep."""
    open_part = lru_cache(PARTS_AT_ONCE)(work.open)  # A small source may be repeated many times.

    def load(number: int) -> Pointers:
        span = spans[number]
        part = open_part(span.part)
        return Pointers.into(part, choose(number, span.segments(part.records)), span.first_row, is_wanted)

    return Pointers.join(list(map_ahead(load, range(len(spans)), PARTS_AT_ONCE)))


def locate(
    work: Workspace, window: Window, is_wanted: Callable[[str], bool] = is_written
) -> tuple[Pointers, Int64s]:
    """Return a window's documents, and where each begins in the stream."""
    offsets = window.offset + offsets_of(np.array([span.tokens for span in window.spans], np.int64))
    starts = [offsets[:0]] * len(window.spans)

    def within(number: int, segments: Segments) -> Segments:
        bounds = np.array([window.start, window.stop]) - offsets[number]
        segments = segments[slice(*np.searchsorted(segments.target, bounds))]
        starts[number] = segments.target + offsets[number]
        return segments

    return point_into(work, window.spans, within, is_wanted), np.concatenate(starts)


def read_window(work: Workspace, window: Window) -> pa.Table:
    """Return a window's documents with their payloads, and with all their columns but the funnel's."""
    documents, _ = locate(work, window, lambda name: not name.startswith(FUNNEL_PREFIX))
    return documents.read()


def store_in_parts(work: Workspace, name: str, pointers: Pointers, cuts: Sequence[slice]) -> list[int]:
    """Store each cut of the records as a part. Return the tokens of each, for `spans_of`."""
    parts = list(map(pointers.take, cuts))
    for number, part in enumerate(parts):
        part.store(work.scratch.part(work.name(name, number)))
    return [int(part.lengths.sum()) for part in parts]


def spans_of(work: Workspace, name: str, tokens: Sequence[int]) -> list[Span]:
    return [Span(work.name(name, number), 0, count) for number, count in enumerate(tokens)]

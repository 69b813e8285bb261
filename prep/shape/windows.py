"""Cuts a stream into windows that are small enough for one task, and reads their documents."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, concat, offsets_of, with_columns
from prep.parts.funnel import FUNNEL_PREFIX, LISTED_TEXT
from prep.parts.part import Part
from prep.parts.spans import Segments, Span
from prep.parts.workspace import Workspace
from prep.threads import map_ahead

PARTS_AT_ONCE = 8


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


class RangeReader:
    """Knows where the documents of some spans start and how long they are. Reads payloads on demand.

    It leaves out the funnel's columns, and the texts for `output.dropped` unless a later step `may_drop`.
    """

    def __init__(
        self, work: Workspace, spans: Sequence[Span], offset: int = 0, may_drop: bool = False
    ) -> None:
        def is_wanted(name: str) -> bool:
            return (
                may_drop
                if name.endswith(LISTED_TEXT)
                else name != "start" and not name.startswith(FUNNEL_PREFIX)
            )

        def load(placed: tuple[Span, int]) -> tuple[Part, Segments]:
            span, target = placed
            part = work.open(span.part)
            segments = span.segments(part.records, target)
            # Keep only these records, since a window of a small validation split covers many parts.
            records = part.records.select(list(filter(is_wanted, part.records.column_names)))
            records = records.take(segments.record)
            records = with_columns(records, {"row": pc.add(records["row"], span.first_row)})
            payloads = {name: each for name, each in part.payloads.items() if is_wanted(name)}
            return replace(part, records=records, payloads=payloads), replace(
                segments, record=np.arange(len(records))
            )

        targets = offset + offsets_of(np.array([span.tokens for span in spans], np.int64))
        self._held = list(map_ahead(load, zip(spans, targets.tolist(), strict=False), PARTS_AT_ONCE))
        self._bounds = targets
        self.starts: Int64s = np.concatenate([segments.target for _, segments in self._held])
        self.lengths: Int64s = np.concatenate([segments.length for _, segments in self._held])

    def read(self, starts: Int64s, lengths: Int64s) -> pa.Table:
        """Return a record for each range, with its payloads.

        The ranges must be in order, and each must be within one document.
        """
        cuts = np.searchsorted(starts, self._bounds).tolist()

        def fetch(number: int) -> pa.Table:
            part, segments = self._held[number]
            mine = slice(cuts[number], cuts[number + 1])
            which = np.searchsorted(segments.target, starts[mine], "right") - 1
            ranges = segments.trim(which, starts[mine], starts[mine] + lengths[mine])
            columns = {"document": ranges.document, "skipped": ranges.skipped, "tokens": ranges.length}
            return with_columns(part.records.take(which), columns | part.read(ranges))

        return concat(list(map_ahead(fetch, range(len(self._held)), PARTS_AT_ONCE)))


def read_window(work: Workspace, window: Window, may_drop: bool = False) -> tuple[pa.Table, Int64s]:
    """Return a window's documents, and where each begins in the stream."""
    reader = RangeReader(work, window.spans, window.offset, may_drop)
    within = (reader.starts >= window.start) & (reader.starts < window.stop)
    return reader.read(reader.starts[within], reader.lengths[within]), reader.starts[within]

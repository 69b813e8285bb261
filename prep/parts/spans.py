"""Spans: how a plan refers to tokens without holding them."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from prep.arrays import Flags, Int64s, offsets_of

PADDING = -1
"""The document number of the padding that fills a row."""
START = "start"
"""A column of the parts whose tokens are not end to end in their own file: where each record's begin."""
ENDS_ROW = "ends_row"
"""A column of the parts that best-fit packing stores: whether a record is the last of its row."""

LoadRecords = Callable[[str], pa.Table]
"""Fetches a part's table by the part's name. The driver needs it only where a boundary falls in the part."""


class Selection(Protocol):
    def pick(self, records: pa.Table, first_document: int) -> Flags:
        """Return a flag for each of a part's documents, given the first one's number in the stream."""


@dataclass(frozen=True)
class Segments:
    """Pieces of documents, as one array for each of their properties."""

    record: Int64s
    """The row in the part's table."""
    document: Int64s
    """The document's number in the stream."""
    skipped: Int64s
    """How many of the document's tokens come before the segment."""
    length: Int64s
    source: Int64s
    """The offset among the part's tokens."""
    target: Int64s
    """The offset in the shard."""

    def __getitem__(self, which: slice | Flags) -> "Segments":
        return Segments(*(values[which] for values in vars(self).values()))

    def trim(self, which: Int64s, starts: Int64s, stops: Int64s) -> "Segments":
        """Return the segments `which`, each cut down to a range of offsets in the shard."""
        cut = np.maximum(starts - self.target[which], 0)
        target = self.target[which] + cut
        length = np.minimum(self.target[which] + self.length[which], stops) - target
        skipped, source = self.skipped[which] + cut, self.source[which] + cut
        return Segments(self.record[which], self.document[which], skipped, length, source, target)

    def row_lengths(self, records: pa.Table) -> Int64s:
        """Return the lengths of the rows that the part marks. If it marks none, each segment is a row."""
        if ENDS_ROW not in records.column_names:
            return self.length
        ends: Int64s = np.cumsum(self.length)[np.asarray(records[ENDS_ROW])[self.record]]
        return np.diff(ends, prepend=0)


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens `start` to `stop` of a part's documents, laid end to end."""

    part: str
    start: int
    stop: int
    first_document: int = 0
    """The number in the stream of the part's first document."""
    selection: Selection | None = None
    """If it is set, the span counts only the documents that it picks."""
    first_row: int = 0
    """What to add to the part's row numbers to get those of the input file."""

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def cut(self, tokens: int) -> tuple["Span", "Span"]:
        """Return the first so many tokens, and the rest."""
        return replace(self, stop=self.start + tokens), replace(self, start=self.start + tokens)

    def to_document_end(self, records: pa.Table) -> "Span":
        """Lengthen the span by what it lacks of its last document."""
        last = self.segments(records)
        lacking = np.asarray(records["tokens"])[last.record] - last.skipped - last.length
        return replace(self, stop=self.stop + int(lacking[-1]))

    def segments(self, records: pa.Table, target: int = 0) -> Segments:
        """Find the span's documents in its part's table. In the shard, the span begins at `target`."""
        lengths = np.asarray(records["tokens"])
        record = np.flatnonzero(lengths)
        picked = np.arange(len(record))
        if self.selection and len(record):
            picked = picked[self.selection.pick(records, self.first_document)]
            record = record[picked]
        offsets = offsets_of(lengths[record])
        first = int(np.searchsorted(offsets, self.start, "right")) - 1
        stop = min(int(np.searchsorted(offsets, self.stop)), len(record))
        record, offsets = record[first:stop], offsets[first : stop + 1]

        def column_or(name: str, default: Callable[[], Int64s]) -> Int64s:
            return np.asarray(records[name])[record] if name in records.column_names else default()

        document = column_or("document", lambda: self.first_document + picked[first:stop])
        skipped = column_or("skipped", lambda: np.zeros_like(record))
        source = column_or(START, lambda: offsets_of(lengths)[record])
        # Only the first and the last document can be cut.
        skipped[:1] += self.start - offsets[0]
        source[:1] += self.start - offsets[0]
        offsets[0], offsets[-1] = self.start, min(offsets[-1], self.stop)
        return Segments(
            record, document, skipped, np.diff(offsets), source, offsets[:-1] + (target - self.start)
        )


def count_tokens(spans: Iterable[Span]) -> int:
    return sum(span.tokens for span in spans)


def take_tokens(spans: deque[Span], tokens: int) -> list[Span]:
    """Remove and return the first so many tokens, or all that there are."""
    taken = []
    while spans and tokens:
        span = spans.popleft()
        if span.tokens > tokens:
            span, rest = span.cut(tokens)
            spans.appendleft(rest)
        taken.append(span)
        tokens -= span.tokens
    return taken

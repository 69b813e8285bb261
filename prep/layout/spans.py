"""Spans: how a plan names tokens without holding them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, offsets_of
from prep.layout.routing import Selection

EVERY_DOCUMENT = Selection()
PADDING = -1
"""The document number of the padding that fills a row."""


@dataclass(frozen=True)
class Segments:
    """Stretches of documents, as one array for each of their properties."""

    record: Int64s
    """The row in the part's table."""
    document: Int64s
    """The number in the stream."""
    skipped: Int64s
    """How many of the document's tokens come before the stretch."""
    length: Int64s
    source: Int64s
    """The offset among the part's tokens."""
    target: Int64s
    """The offset in the shard."""

    def trim(self, which: Int64s, starts: Int64s, stops: Int64s) -> "Segments":
        """Return what the segments `which` hold between these target offsets."""
        cut = np.maximum(starts - self.target[which], 0)
        target = self.target[which] + cut
        length = np.minimum(self.target[which] + self.length[which], stops) - target
        skipped, source = self.skipped[which] + cut, self.source[which] + cut
        return Segments(self.record[which], self.document[which], skipped, length, source, target)


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens `start` to `stop` of a selection of a part's documents, laid end to end."""

    part: str
    first_document: int
    """The number in the stream of the part's first document."""
    selection: Selection
    start: int
    stop: int
    first_row: int = 0
    """What to add to the part's row numbers."""

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def cut(self, tokens: int) -> tuple["Span", "Span"]:
        """Return the first so many tokens, and the rest."""
        return replace(self, stop=self.start + tokens), replace(self, start=self.start + tokens)

    def segments(self, records: pa.Table, target: int = 0) -> Segments:
        """Find the span's documents, given its part's table. In the shard it begins at `target`."""
        lengths = np.asarray(records["tokens"])
        picked = np.flatnonzero(self.selection.pick(records, self.first_document))
        record = np.flatnonzero(lengths)[picked]
        offsets = offsets_of(lengths[record]) - self.start + target

        def stated(column: str, otherwise: Int64s) -> Int64s:
            return np.asarray(records[column])[record] if column in records.column_names else otherwise

        whole = Segments(
            record,
            stated("document", self.first_document + picked),
            stated("skipped", np.zeros_like(record)),
            lengths[record],
            stated("start", offsets_of(lengths)[record]),
            offsets[:-1],
        )
        within = np.flatnonzero((offsets[1:] > target) & (offsets[:-1] < target + self.tokens))
        return whole.trim(within, np.full_like(within, target), np.full_like(within, target + self.tokens))


def count_tokens(spans: Iterable[Span]) -> int:
    return sum(span.tokens for span in spans)

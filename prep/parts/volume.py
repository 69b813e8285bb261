"""The expected size of a stream of parts. Each step uses it to tell `shardmill plan` what it would store."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from prep.records import PAYLOAD_PREFIX, columns_under, is_kept

TABLE_OVERHEAD_BYTES = 1000
"""What a stored table takes besides its rows."""
POINTER_BYTES = 32
"""What a row that points into another file has besides its origin: four numbers."""


@dataclass(frozen=True)
class Usage:
    """The bytes of scratch that some work takes."""

    peak: float = 0
    left: float = 0
    """What it has not removed when it ends."""

    @classmethod
    def of(cls, stored: float) -> "Usage":
        return cls(max(0, stored), stored)

    def then(self, later: "Usage") -> "Usage":
        return Usage(max(self.peak, self.left + later.peak), self.left + later.left)


@dataclass(frozen=True)
class Volume:
    parts: float = 0
    documents: float = 0
    tokens: float = 0
    payload_bytes: float = 0
    row_bytes: float = 0
    """The documents' rows in the parts' tables."""
    dropped_row_bytes: float = 0
    origin_bytes: float = 0
    """The share of `row_bytes` that says where the documents came from."""

    @classmethod
    def of(cls, records: pa.Table) -> "Volume":
        """Measure records that have the columns of a part, and their payloads."""
        payloads = columns_under(PAYLOAD_PREFIX, records)
        size = sum(pc.sum(pc.binary_length(each)).as_py() or 0 for each in payloads.values())
        records = records.drop_columns(list(payloads))
        kept = records.filter(is_kept(records))
        tokens = int(kept["tokens"].to_numpy().sum())
        origins = kept.select(["row", "id"]).nbytes + pc.dictionary_encode(kept["file"]).nbytes
        return cls(0, len(kept), tokens, size, kept.nbytes, records.nbytes - kept.nbytes, origins)

    @classmethod
    def sum(cls, volumes: Iterable["Volume"]) -> "Volume":
        return cls(*map(sum, zip(*map(astuple, volumes), strict=True)))

    @property
    def table_bytes(self) -> float:
        return self.row_bytes + self.dropped_row_bytes + self.parts * TABLE_OVERHEAD_BYTES

    @property
    def bytes(self) -> float:
        return self.payload_bytes + self.table_bytes

    def times(self, factor: float) -> "Volume":
        return Volume(*(value * factor for value in astuple(self)))

    def with_tokens(self, tokens: float) -> "Volume":
        """Return more or less of the same kind of documents."""
        return self.times(tokens / self.tokens) if self.tokens else Volume()

    def first_parts(self, tokens: float) -> "Volume":
        """Return the whole parts that hold so many tokens."""
        if tokens >= self.tokens:
            return self
        return self.times(math.ceil(self.parts * tokens / self.tokens) / self.parts)

    def copied(self, tokens_in_a_part: float) -> "Volume":
        """Return the documents in new parts."""
        return replace(self, parts=math.ceil(self.tokens / tokens_in_a_part), dropped_row_bytes=0)

    def pointed_to(self, tokens_in_a_part: float, added_origin_bytes: float = 0) -> "Volume":
        """Return the documents in new parts that store only their tables."""
        origins = self.origin_bytes + added_origin_bytes * self.documents
        rows = origins + POINTER_BYTES * self.documents
        return replace(self.copied(tokens_in_a_part), row_bytes=rows, origin_bytes=origins)

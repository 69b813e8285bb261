"""The texts of dropped records in a part: excerpts for the report, and a payload for `output.dropped`."""

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, flags, with_columns
from prep.fingerprint import random_ranks
from prep.output.dropped import SAMPLE_SIZE
from prep.parts.funnel import (
    ENTERED,
    EXAMPLES,
    EXCERPT_BYTES,
    LISTED_TEXT,
    STEP,
    count_earlier,
    steps_and_reasons,
)
from prep.parts.part import Part
from prep.parts.spans import Segments
from prep.recipe import Dropped
from prep.records import is_kept
from prep.transforms.tracing import only

IS_STORED, RANK = (f"{name}:{LISTED_TEXT}" for name in ("is_stored", "rank"))
"""The columns that go with the payload. A sample is the records of lowest rank."""


@dataclass(frozen=True)
class TextKeeping:
    """Which whole texts a job keeps in its parts."""

    mode: Dropped = "none"
    of_documents: bool = False
    """Whether to keep those of the kept documents too, because a later step may drop some."""

    def add_documents(self, encoded: pa.Table, texts: pa.ChunkedArray) -> pa.Table:
        if not self.of_documents:
            return encoded
        texts = texts.cast(pa.large_binary())
        if ENTERED in encoded.column_names:
            texts = pc.if_else(is_kept(encoded), texts, encoded[ENTERED])
        return with_columns(encoded, {ENTERED: texts})

    def as_stored(self, records: pa.Table, block_start: int) -> pa.Table:
        """Given a whole part's records, put what it stores in place of the texts that were traced."""
        if self.mode == "none":
            return _with_excerpts(records)
        first = records["file"][0].as_py(), block_start, records["row"][0].as_py()
        ranks = random_ranks(np.arange(len(records)), "dropped", first)
        texts = only(_entered(records), is_kept(records) | self._may_be_listed(records, ranks))
        columns = {LISTED_TEXT: texts.fill_null(b""), IS_STORED: texts.is_valid(), RANK: ranks}
        return with_columns(_with_excerpts(records), columns)

    def _may_be_listed(self, records: pa.Table, ranks: NDArray[np.uint64]) -> Flags:
        """A sample takes the k lowest ranks for each reason, among the records that the budget reaches.

        The nth record of a reason is among them only if its rank is in about the lowest k/n of the range.
        The chance that 3k/n leaves one out is under 1e-40. So a part keeps about a thousand texts a reason.
        """
        if self.mode == "all" or STEP not in records.column_names:
            return np.ones(len(records), np.bool_)
        return ranks / 2.0**64 <= 3 * SAMPLE_SIZE / (1 + count_earlier(steps_and_reasons(records)))


def read_texts(part: Part, records: Int64s) -> pa.LargeStringArray:
    """Return the texts that `output.dropped` lists, given positions in the part's table, in order."""
    whole = Segments(*[records] * len(fields(Segments)))  # A text is read by its record alone.
    texts = part.read(whole, LISTED_TEXT)[LISTED_TEXT].cast(pa.large_string())
    return pc.if_else(flags(part.records[IS_STORED])[records], texts, None)


def _with_excerpts(records: pa.Table) -> pa.Table:
    if STEP not in records.column_names:
        return records.drop_columns(ENTERED) if ENTERED in records.column_names else records
    shown = flags(records[ENTERED].is_valid()) & ~is_kept(records)
    shown[shown] = count_earlier(steps_and_reasons(records).filter(shown)) < EXAMPLES
    return with_columns(records, {ENTERED: pc.binary_slice(only(records[ENTERED], shown), 0, EXCERPT_BYTES)})


def _entered(records: pa.Table) -> pa.ChunkedArray:
    if ENTERED in records.column_names:
        return records[ENTERED]
    return pa.chunked_array([pa.nulls(len(records), pa.large_binary())])

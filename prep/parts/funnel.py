"""The funnel: how many documents and bytes of text enter and leave each step of a source.

A part's table says for each record what the steps took from it, so the sums are right wherever a budget ends,
and for a part that an earlier run has stored. A part from which nothing was taken has none of these columns.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, one_array
from prep.records import JOINED, PAYLOAD_PREFIX, columns_under

FUNNEL_PREFIX = "funnel:"
STEP = f"{FUNNEL_PREFIX}step"
"""The step that dropped the record."""
ENTERED = f"{FUNNEL_PREFIX}text"
"""The text as it entered that step, in UTF-8. A stored table has only excerpts, of a few records."""
LOST_PREFIX = f"{FUNNEL_PREFIX}lost:"
"""With a step's name: the bytes of text that entered it, less those that left it."""
LISTED_TEXT = f"{PAYLOAD_PREFIX}listed_text"
"""The whole text of each record that `output.dropped` may list."""

READ, TOKENIZE, AFTER, DEDUP = "read", "tokenize", "after", "dedup"
REPOSITORIES, BUDGET, PACK = "repositories", "budget", "pack"
"""The steps before and after a source's transforms."""
EXAMPLES = 3
EXCERPT_BYTES = 600
"""The report shows so many documents for each reason, and so much of each."""


@dataclass(frozen=True)
class FunnelRow:
    step: str
    documents_in: int
    documents_out: int
    bytes_in: int
    bytes_out: int
    dropped: dict[str, int]
    """By reason, the commonest first."""
    seconds: float | None


@dataclass
class Funnel:
    documents: int = 0
    text_bytes: int = 0
    """These two count what has left the last step."""
    removed: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The records that entered a step and did not leave it as documents, by step and reason."""
    lost_bytes: Counter[str] = field(default_factory=Counter)
    """By step. Negative where a step makes the text longer."""

    @classmethod
    def of(cls, records: pa.Table) -> "Funnel":
        """Sum up records that have the columns of a part."""
        funnel = cls(records["reason"].null_count, total_of(records["text_bytes"]))
        if STEP in records.column_names:
            for each in pc.value_counts(steps_and_reasons(records).drop_null()).to_pylist():
                step, _, reason = each["values"].rpartition("\n")
                funnel.removed[step, reason] = each["counts"]
        for name, column in columns_under(LOST_PREFIX, records).items():
            funnel.lost_bytes[name.removeprefix(LOST_PREFIX)] = total_of(column)
        return funnel

    @property
    def dropped(self) -> Counter[tuple[str, str]]:
        """All that were removed, except the files that were joined to their repository's document."""
        return Counter({key: times for key, times in self.removed.items() if key[1] != JOINED})

    def __add__(self, other: "Funnel") -> "Funnel":
        """Add other documents, which have been through the same steps."""
        lost_bytes = self.lost_bytes.copy()
        lost_bytes.update(other.lost_bytes)  # Unlike +, this keeps negative counts.
        totals = self.documents + other.documents, self.text_bytes + other.text_bytes
        return Funnel(*totals, self.removed + other.removed, lost_bytes)

    def remove(self, removed: Mapping[tuple[str, str], int], lost_bytes: Mapping[str, int]) -> None:
        """Record what later steps have taken."""
        self.documents -= sum(removed.values())
        self.text_bytes -= sum(lost_bytes.values())
        self.removed += Counter(removed)
        self.lost_bytes.update(lost_bytes)

    def rows(self, steps: Sequence[str], seconds: Mapping[str, float]) -> list[FunnelRow]:
        documents, size = self.documents + self.removed.total(), self.text_bytes + self.lost_bytes.total()
        by_count, rows = sorted(self.dropped.items(), key=lambda each: (-each[1], each[0])), []
        for step in steps:
            dropped = {reason: times for (its_step, reason), times in by_count if its_step == step}
            removed = sum(times for (its_step, _), times in self.removed.items() if its_step == step)
            documents_out, bytes_out = documents - removed, size - self.lost_bytes[step]
            time = round(seconds[step], 4) if seconds.get(step) else None
            rows.append(FunnelRow(step, documents, documents_out, size, bytes_out, dropped, time))
            documents, size = documents_out, bytes_out
        return rows


def steps_of(records: pa.Table) -> pa.ChunkedArray | pa.Array:
    """Return the column `STEP`, which a part with nothing dropped does not store."""
    return records[STEP] if STEP in records.column_names else pa.nulls(len(records), pa.string())


def steps_and_reasons(records: pa.Table) -> pa.ChunkedArray:
    """Join the two, since two steps may use one reason. No reason holds a line break."""
    return pc.binary_join_element_wise(records[STEP], records["reason"].cast(pa.string()), "\n")


def count_earlier(labels: pa.ChunkedArray) -> Int64s:
    """Return for each label how many earlier ones are equal to it. Nulls are equal to each other."""
    codes = np.asarray(one_array(labels).dictionary_encode("encode").indices)
    order = np.argsort(codes, kind="stable")
    counts = np.empty(len(codes), np.int64)
    counts[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return counts


def total_of(column: pa.ChunkedArray) -> int:
    return int(pc.sum(column).as_py() or 0)


def dropped_by(step: str, records: pa.Table, which: Flags) -> dict[str, pa.ChunkedArray]:
    """Return the funnel's columns for a part's table, if a step after the tokenizer drops these documents."""
    return {
        STEP: pc.if_else(which, step, steps_of(records)),
        LOST_PREFIX + step: pc.if_else(which, records["text_bytes"], 0),
    }

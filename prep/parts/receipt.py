"""A receipt: the few numbers about a part that the driver needs in order to plan."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, flags
from prep.parts.funnel import Funnel, total_of
from prep.parts.part import Reading
from prep.recipe import SplitName
from prep.records import (
    CONVERSATION,
    FOUND_PREFIX,
    JOINED,
    NOTE_PREFIX,
    UNREADABLE,
    columns_under,
    is_kept,
    notes_of,
)


@dataclass
class Counts:
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    found: Counter[tuple[str, int]] = field(default_factory=Counter)
    """For each `found:` column and each number in it, the records that list it. Dropped ones count too."""
    funnel: Funnel = field(default_factory=Funnel, compare=False)
    joined: int = 0
    """The files that are in their repository's document, apart from the first of each."""
    conversations: int = 0
    """Those of the documents that have no frame."""

    @classmethod
    def of(cls, records: pa.Table) -> "Counts":
        counted = pc.value_counts(records["reason"].drop_null()).to_pylist()
        reasons = Counter({each["values"]: each["counts"] for each in counted})
        joined = reasons.pop(JOINED, 0)
        notes = {name.removeprefix(NOTE_PREFIX): total_of(records[name]) for name in notes_of(records)}
        return cls(
            documents=records["reason"].null_count,
            tokens=total_of(records["tokens"]),
            text_bytes=total_of(records["text_bytes"]),
            dropped=reasons,
            joined=joined,
            conversations=_count_conversations(records),
            notes=+Counter(notes),
            found=Counter(
                (name, number)
                for name, column in columns_under(FOUND_PREFIX, records).items()
                for number in pc.list_flatten(column).to_pylist()
            ),
            funnel=Funnel.of(records),
        )

    @classmethod
    def sum(cls, each: Iterable["Counts"]) -> "Counts":
        total = cls()
        for counts in each:
            total.add(counts)
        return total

    def add(self, other: "Counts") -> None:
        self.found.update(other.found)  # In place, since it grows to a benchmark's size.
        for name, value in vars(other).items():
            if name != "found":
                setattr(self, name, getattr(self, name) + value)

    @property
    def records(self) -> int:
        return self.documents + self.joined + self.dropped.total()

    @property
    def unreadable(self) -> int:
        """How many of the dropped records could not be read."""
        return sum(self.dropped[reason] for reason in UNREADABLE)

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.most_common())
        kept = f"{self.documents + self.joined:,} kept"
        if self.joined:
            kept += f" and joined into {self.documents:,}"
        return f"{self.records:,} read, {kept}" + (f"; dropped: {reasons}" if reasons else "")


def _count_conversations(records: pa.Table) -> int:
    if CONVERSATION not in records.column_names:
        return 0
    return int((flags(records[CONVERSATION]) & is_kept(records)).sum())


@dataclass(frozen=True)
class Receipt:
    part: str
    """The part's name in scratch."""
    counts: Counts
    val_sums: Int64s
    """What the split rule needs in order to tell how many of the tokens go to validation."""
    home: SplitName
    """`val` for a part of `source.val_path`, and otherwise `train`."""


@dataclass(frozen=True)
class BlockReceipt(Receipt):
    """The receipt of a part that the encode step made from a block."""

    block: int
    number: int
    """The part's number among those of its block."""
    reading: Reading
    reused: bool
    """Whether an earlier run had stored the part."""
    seconds: Mapping[str, float] | None = None
    """What the worker spent on each step of the funnel. A part holds no times, so that its bytes repeat."""


Resumable = Callable[[Any], Generator[Receipt]]
"""Opens a stream of receipts after one that it has given before. Given None, it opens it at the start."""

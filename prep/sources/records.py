"""What every reader gives: a table with a row for each record, readable or not.

A record that cannot be read is no exception but a row with a `reason` and a `detail`. Only the planner
knows whether it lies within the budget, and so whether it matters.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.errors import UserError
from prep.recipe import Source
from prep.sources.faults import Fault
from prep.sources.files import SourceFile

BATCH_BYTES = 4 << 20
"""Readers give about this much at a time."""
NOTE_PREFIX = "note:"
"""Begins the name of a column that counts, for each record, something that the summary should tell."""
MOST_COLUMNS_SHOWN = 50

Kind = Literal["text", "number", "label"]
"""A label is any value by its spelling: an id, or something to compare with a setting."""


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    setting: str
    """The config key that asks for it."""
    required: bool = True

    @property
    def field(self) -> str:
        """Its name in a table of records, where one column may stand as two kinds."""
        return f"{self.kind}:{self.name}"

    def find_in(self, names: Iterable[str]) -> str | None:
        """Return its exact name, or else the only one that differs just in case or surrounding space."""
        wanted = self.name.strip().casefold()
        alike = [name for name in names if name.strip().casefold() == wanted]
        fitting = [name for name in alike if name == self.name] or alike
        return fitting[0] if len(fitting) == 1 else None


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    source: Source = field(hash=False)
    columns: tuple[Column, ...]

    def is_met_by(self, names: Sequence[str]) -> bool:
        return all(column.find_in(names) for column in self.columns if column.required)

    def find_columns(self, file: SourceFile, names: Sequence[str]) -> dict[Column, str | None]:
        """Match the wanted columns with a file's. An optional one that it lacks maps to None."""
        found = {column: column.find_in(names) for column in self.columns}
        for column, name in found.items():
            if name is None and column.required:
                shown = ", ".join(repr(name[:60]) for name in names[:MOST_COLUMNS_SHOWN]) or "none"
                is_filter = column.setting.startswith("source.filter.")
                remedy = "=null to do without that filter" if is_filter else " to use one of them"
                raise UserError(
                    f"{file.shown} has {'more than one' if column.name in names else 'no'} column "
                    f"{column.name!r}. Its columns are {shown}. Set {column.setting}{remedy}, "
                    "or leave the file out with source.exclude."
                    + " For a tree of code, set source.format=text."
                    * (file.format == "json")
                )
        return found


@dataclass(frozen=True)
class Batch:
    records: pa.Table
    """`file`, `row`, `reason`, `detail`, a field for each wanted column, and any notes."""
    next_row: int
    """The number of the row after these; blank lines are rows but not records."""
    stored_bytes: int
    """How much of the file they took, roughly: for progress and estimates."""


def record_table(
    file: SourceFile, rows: Int64s, values: Mapping[Column, pa.Array], faults: Mapping[int, Fault]
) -> pa.Table:
    """Assemble records, where `faults` are keyed by position."""
    reasons, details = fault_columns(faults, len(rows))
    return pa.table(
        {
            "file": pa.repeat(pa.scalar(file.name, pa.large_string()), len(rows)),
            "row": pa.array(np.asarray(rows, np.int64)),
            "reason": reasons,
            "detail": details,
            **{column.field: array for column, array in values.items()},
        }
    )


def notes_of(records: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {name: records[name] for name in records.column_names if name.startswith(NOTE_PREFIX)}


def fault_columns(faults: Mapping[int, Fault], length: int) -> tuple[pa.Array, pa.Array]:
    """Return the `reason` and the `detail` of each of `length` records."""
    if not faults:
        return pa.nulls(length, pa.string()), pa.nulls(length, pa.string())
    reasons, details = zip(*(faults.get(at, (None, None)) for at in range(length)), strict=True)
    return pa.array(reasons, pa.string()), pa.array(details, pa.string())

"""The interface of a reader: what it is asked for, and the batches of records that it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.errors import UserError
from prep.recipe import Source
from prep.records import Column, Fault, fault_columns
from prep.sources.columns import FieldPath, FieldPaths, nested_names, partitions_of, repeats_a_name
from prep.sources.files import Slice, SourceFile

BATCH_BYTES = 4 << 20
"""Readers yield about this much at a time."""
MOST_RECORDS_IN_A_BATCH = 1 << 16
"""Even an empty record takes memory: its row, its file's name, and a place in each column."""
MOST_COLUMNS_SHOWN = 50


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    source: Source = field(hash=False)
    columns: tuple[Column, ...]

    def is_met_by(self, names: Sequence[str]) -> bool:
        """Columns of the kind `json` are alternatives, of which a file has some."""
        alternatives = [column.find_in(names) for column in self.columns if column.kind == "json"]
        has_required = all(column.find_in(names) for column in self.columns if column.required)
        return has_required and (any(alternatives) or not alternatives)

    def find_columns(
        self, file: SourceFile, names: Sequence[str], hint: str = ""
    ) -> dict[Column, str | None]:
        """Match the wanted columns to a file's names. A missing optional column maps to None."""
        found = {column: column.find_in(names) for column in self.columns}
        for column, name in found.items():
            if name is None and column.required:
                raise missing_column(file, column, names, hint)
        return found

    def find_fields(self, file: SourceFile, schema: pa.Schema) -> FieldPaths:
        """Find the wanted columns in a schema, whose fields may be nested."""
        record = pa.struct(schema)
        paths = tuple(FieldPath.find(record, column.name) for column in self.columns)
        for column, path in zip(self.columns, paths, strict=True):
            if not path and column.required:
                raise missing_column(file, column, nested_names(record))
            if path and repeats_a_name(path.type):
                if column.kind == "record":
                    raise UserError(
                        f"{file.shown} has two columns or fields of the same name, and {column.setting} "
                        "needs all of them. Rename one."
                    )
                raise UserError(
                    f"{file.shown}: the column {column.name!r} holds two fields of the same name. "
                    f"Rename one, or set {column.setting} to another column."
                )
        return paths


def missing_column(file: SourceFile, column: Column, present: Iterable[str], hint: str = "") -> UserError:
    names = [*islice(present, MOST_COLUMNS_SHOWN), *partitions_of(file)]
    shown = ", ".join(repr(name[:100]) for name in names) or "none"
    is_filter = column.setting.startswith(("source.filter.", "source.transforms."))
    remedy = "=null to do without that filter" if is_filter else " to use one of them"
    if column.kind == "text" and {"messages", "conversations", "instruction", "completion"} & set(names):
        hint += " For conversations, set recipe=chat, or list chat in source.transforms."
    return UserError(
        f"{file.shown} has {'more than one' if names.count(column.name) > 1 else 'no'} column "
        f"{column.name!r}. Its columns are {shown}. Set {column.setting}{remedy}, "
        f"or leave the file out with source.exclude.{hint}"
    )


@dataclass(frozen=True)
class Batch:
    records: pa.Table
    """`file`, `row`, `reason`, `detail`, a field for each wanted column, and any notes."""
    next_row: int
    """The number of the row after these; blank lines are rows but not records."""
    stored_bytes: int
    """Roughly how many bytes of the file these records took. Used for progress and estimates."""


def share_of(stored_bytes: int, first: int, count: int, rows: int) -> int:
    """Divide a size evenly among rows, and return the share of `count` of them. The shares add up to it."""
    return -stored_bytes * first // rows - -stored_bytes * (first + count) // rows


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


@dataclass(frozen=True)
class Reader:
    """How to read one input format."""

    suffixes: tuple[str, ...]
    read: Callable[[Slice, Request], Iterator[Batch]]
    check: Callable[[SourceFile, Request], None]
    """A cheap check that raises the errors that `read` would about a file's columns or type."""
    entry: Literal["anywhere", "by_scanning", "at_start"]
    """Where reading can begin in an uncompressed file. `by_scanning`: anywhere, after scanning up to it."""
    count_rows: Callable[[Slice, Source], int] | None = None
    """Set if `read` numbers rows from the start of the slice, since it cannot know how many came before."""
    find_rows: Callable[[Slice], range] | None = None
    """Set if the file itself says which rows a slice holds."""
    row_word: Callable[[SourceFile], str] = lambda _: "row"
    """What the format's users call a row. Messages count a "row" from 0, and anything else from 1."""
    enters_gzip: bool = False
    """Whether reading can also begin in the middle of a gzip file."""

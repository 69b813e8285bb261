"""Records: the Arrow table that carries documents from a reader, through the transforms, to the tokenizer.

Every record has a row, whether it is kept or not. A dropped record is a row with a `reason`, and so is one
that cannot be read. That is no exception, because only the plan step knows whether the token budget
reaches the record, and so whether it matters.

These columns are fixed. Any other column passes through.

    file, row   where the record was read. Rows count from 0; in a text format, from the start of the block
    id          the record's own id, or null
    text        the document
    reason      why the record is dropped; null while it is kept
    detail      what is wrong with a record that cannot be read, or more about why one is dropped
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, flags, with_columns

Records: TypeAlias = pa.Table
FIXED_COLUMNS = ("file", "row", "id", "text", "reason", "detail")
NOTE_PREFIX = "note:"
"""Begins the name of a column that counts, for each record, something that the summary should mention."""
KEY_PREFIX = "key:"
"""Begins the name of a column that parts store for a later step, such as a hash for de-duplication."""
FOUND_PREFIX = f"{KEY_PREFIX}found:"
"""Begins the name of a column that lists, by number, the benchmarks' items that are found in each record."""
CONVERSATION = f"{KEY_PREFIX}conversation"
"""In a job with loss masks, whether a document is a conversation. That has no frame, and is never cut."""
RECORD_PREFIX = "record:"
"""Begins the name of a column with a dict of other columns for each record."""
PAYLOAD_PREFIX = "payload:"
"""Begins the name of a column of bytes that travel with each document from its part to its shard."""
BY_TOKEN_PREFIX = f"{PAYLOAD_PREFIX}by_token:"
"""Such a payload has the same number of bytes for each token, so it is cut wherever its document is."""
IDS = f"{BY_TOKEN_PREFIX}ids"
LOSS_MASK = f"{BY_TOKEN_PREFIX}loss_mask"
"""A byte for each token, not shifted: 1 if it is trained, else 0. Without one, every token is trained."""
TEXT, COLUMNS = f"{PAYLOAD_PREFIX}text", f"{PAYLOAD_PREFIX}columns"
"""A text output has these in place of the ids."""

RANGES = pa.large_list(pa.int64())
"""The type of the next two columns: byte offsets into `text`, as sorted and disjoint start, stop pairs."""
LITERAL = "ranges:literal"
"""The text of a control token becomes that token, except where it overlaps one of these."""
TRAINED = "ranges:trained"
"""The tokens that overlap one of these have loss. Records that have the two columns are conversations."""

TOO_LARGE = "too_large"
BROKEN_FILE = "broken_file"
NEVER_SKIPPED = (TOO_LARGE, BROKEN_FILE)
"""Reading may have stopped at such a record, or it may hide any number of others."""
UNREADABLE = (
    *NEVER_SKIPPED,
    "invalid_csv",
    "invalid_json",
    "invalid_utf8",
    "not_a_number",
    "not_text",
    "normalizer_failed",
)
"""The reasons that `source.on_error` applies to. Under any other reason, a record was dropped on purpose."""
DUPLICATE, NEAR_DUPLICATE, USED_BEFORE = "duplicate", "near_duplicate", "used_before"
OVER_BUDGET, PARTIAL_ROW = "over_budget", "partial_row"
JOINED = "joined_to_repository"
"""The record has no tokens, since they are in its repository's document. It does not count as dropped."""
RESERVED_REASONS = (*UNREADABLE, DUPLICATE, USED_BEFORE, JOINED, OVER_BUDGET, PARTIAL_ROW)
"""A transform may not use these, since they mean something to later steps."""

Kind = Literal["text", "number", "label", "labels", "printed", "json", "record"]
"""How a column's values arrive.

    label     any value, as the text that it is compared by: an id or a language, for example
    labels    a list of the value's label and, if the value is a list, of the labels of its items
    printed   text, or else a number, date or boolean as it is written in a document
    json      any value, with its keys in order and its numbers as they are: see `prep.sources.json_column`
    record    all of a record's columns together, with an empty name: see `prep.sources.other_columns`
"""


@dataclass(frozen=True)
class Column:
    """A column of the input that a job needs."""

    name: str
    """It may be a path into nested fields."""
    kind: Kind
    setting: str = "source.transforms"
    """The config key that asks for it."""
    required: bool = True
    besides: str | None = None
    """The column that a `record` leaves out."""

    @property
    def field(self) -> str:
        """Its name in the records. The name includes the kind, since one column may be read as two."""
        return f"{self.kind}:{self.name}"

    def find_in(self, names: Iterable[str]) -> str | None:
        return find_name(self.name, names) if self.name else None


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """Return the exact name, or else the only name that differs just in case or surrounding space."""
    folded = wanted.strip().casefold()
    alike = [name for name in names if name.strip().casefold() == folded]
    fitting = [name for name in alike if name == wanted] or alike
    return fitting[0] if len(fitting) == 1 else None


class Fault(NamedTuple):
    """Why a record cannot be read."""

    reason: str
    """One of `UNREADABLE`."""
    detail: str

    def at_line(self, line: int) -> "Fault":
        """Name the line, for a format whose rows are not lines."""
        return self._replace(detail=f"at line {line}, {self.detail}")

    @property
    def line(self) -> int | None:
        return int(match[1]) if (match := re.match(r"at line (\d+), ", self.detail)) else None

    def explain(self, can_skip: bool) -> str:
        """Return the cause and the remedy, for an error message."""
        skip = ", or set source.on_error=skip to skip such records" if can_skip else ""
        remedy = {
            TOO_LARGE: "Check source.format, source.field and source.separator, or raise "
            "source.max_document_bytes",
            BROKEN_FILE: "Fix the file or fetch it again, or leave it out with source.exclude",
            "invalid_utf8": f"Name the file's encoding, as in source.encoding=cp1252, or fix it{skip}",
        }.get(self.reason, f"Fix it{skip}")
        return f"{self.detail}. {remedy}."


def too_large(most_bytes: int) -> Fault:
    return Fault(TOO_LARGE, f"it has over {most_bytes:,} bytes")


def undecodable(what: str, error: UnicodeDecodeError, encoding: str = "utf-8") -> Fault:
    data, line = error.object, error.object.count(b"\n", 0, error.start) + 1
    where = f"its line {line}" if b"\n" in data else f"offset {error.start}"
    cause = f"UTF-8: byte 0x{data[error.start]:02X}" if encoding == "utf-8" else encoding
    return Fault("invalid_utf8", f"{what} is not {cause} at {where}")


def fault_columns(faults: Mapping[int, Fault], length: int) -> tuple[pa.Array, pa.Array]:
    """Return the `reason` and the `detail` of `length` records, given the faults by position."""
    if not faults:
        return pa.nulls(length, pa.string()), pa.nulls(length, pa.string())
    reasons, details = zip(*(faults.get(at, (None, None)) for at in range(length)), strict=True)
    assert set(reasons) <= {None, *UNREADABLE}, "a fault's reason must be listed in UNREADABLE"
    return pa.array(reasons, pa.string()), pa.array(details, pa.string())


def is_kept(records: Records) -> Flags:
    return flags(records["reason"].is_null())


def is_joined(records: Records) -> Flags:
    return flags(pc.equal(records["reason"], JOINED))


def is_unreadable(records: Records) -> Flags:
    return flags(pc.is_in(records["reason"], pa.array(UNREADABLE)))


def drop(records: Records, reasons: Iterable[tuple[str, Flags | pa.ChunkedArray | list[bool]]]) -> Records:
    """Drop the flagged records under each reason. The first reason that a record gets is the one it keeps."""
    kept = is_kept(records)
    for reason, applies in reasons:
        is_arrow = isinstance(applies, pa.Array | pa.ChunkedArray)
        if np.any(dropped := kept & (flags(applies) if is_arrow else np.asarray(applies, np.bool_))):
            records = with_columns(records, {"reason": pc.if_else(dropped, reason, records["reason"])})
            kept = kept & ~dropped
    return records


def columns_under(prefix: str, records: Records) -> dict[str, pa.ChunkedArray]:
    return {name: records[name] for name in records.column_names if name.startswith(prefix)}


def notes_of(records: Records) -> dict[str, pa.ChunkedArray]:
    return columns_under(NOTE_PREFIX, records)

"""Calls an entry of `source.transforms` on a batch of records, and checks what it returns.

A built-in one is called like the user's class. The columns that an entry adds are kept as a pickled dict for
each record. As Arrow columns, their types and their nulls would depend on the other records of the batch.
"""

import pickle
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import flags, one_array, with_columns
from prep.errors import JobError, UserError
from prep.records import (
    FIXED_COLUMNS,
    KEY_PREFIX,
    LITERAL,
    NOTE_PREFIX,
    RECORD_PREFIX,
    RESERVED_REASONS,
    TRAINED,
    Column,
    Records,
    is_kept,
)
from prep.sources.columns import ABSENT, value_at
from prep.sources.other_columns import FOLDERS, Fields, unpack
from prep.sources.values import Faults, from_python
from prep.tokenizer.engine import DocumentError
from prep.transforms import Drop
from prep.transforms.hashes import COMPARED

ADDED = f"{RECORD_PREFIX}added"
MOST_REASONS = 1000
"""The driver holds a count for each reason and each block."""
USER_FAILURES = Exception, SystemExit
"""`sys.exit()` would end the job as if it were done."""
_IMMUTABLE = {str, bytes, int, float, bool, type(None)}


class TransformError(DocumentError, UserError):
    """The user's code failed on one record."""


class Caller:
    """`explain` turns an exception of the user's code into a message.

    `text_column` is the input's name for what the code gets as "text".
    """

    def __init__(
        self,
        key: str,
        function: Callable[[Any], Any],
        explain: Callable[[BaseException], str],
        text_column: str | None = None,
    ) -> None:
        self._key, self._function, self._explain, self._text_column = key, function, explain, text_column
        self._reasons: set[str] = set()

    def on_each_record(self, others: Column, records: Records) -> Records:
        """Call a function of a record on each document that is kept so far."""
        wanted = is_kept(records) & flags(records["text"].is_valid())
        columns = records.select([name for name in records.column_names if name.startswith(RECORD_PREFIX)])
        columns = columns.append_column("text", records["text"])
        columns = columns if wanted.all() else columns.filter(wanted)
        function, changes = self._function, _Changes(records, {}, {}, {})
        for at, text, record in zip(
            np.flatnonzero(wanted).tolist(),
            columns["text"].to_pylist(),
            dicts_of(columns, others),
            strict=True,
        ):
            record["text"] = text
            given = record.copy()
            try:
                result = function(record)
                if result is None:
                    if record.get("text", text) is not text and record["text"] != text:
                        raise TypeError("it changed the record's text, but returned None and not the record")
                elif result is record:
                    if changed := _changed_columns(given, record):
                        self._note(changed, at, changes)
                elif result is not text:
                    self._note(result, at, changes)
            except USER_FAILURES as error:
                raise TransformError(self._explain(error), at) from error
        return changes.applied()

    def _note(self, result: object, at: int, changes: "_Changes") -> None:
        if isinstance(result, str):
            changes.texts[at] = result.encode()
        elif isinstance(result, Drop):
            changes.reasons[at] = self._checked(result.reason)
        elif isinstance(result, Mapping):
            columns = dict(result)
            if "text" in columns:
                if not isinstance(text := columns.pop("text"), str | None):
                    raise TypeError(f"it set the text to {reprlib.repr(text)}, which is not a str")
                changes.texts[at] = None if text is None else text.encode()
            if not all(map(isinstance, columns, repeat(str))):
                raise TypeError("it returned a dict whose keys are not all names of columns")
            if columns:
                self._check_added(columns)
                changes.add(at, columns)
        else:
            shown = reprlib.repr(result)
            raise TypeError(f'it returned {shown}, and not the new text, a dict, Drop("reason") or None')

    def _check_added(self, names: Collection[str]) -> None:
        if self._text_column in names:
            raise ValueError(
                f'it set the column {self._text_column}, which would not change the document: set "text"'
            )

    def _checked(self, reason: object) -> str:
        if not isinstance(reason, str) or not reason or not reason.isprintable():
            raise ValueError(f"a reason must be a short name, and not {reprlib.repr(reason)}")
        if reason in RESERVED_REASONS:
            raise ValueError(f"shardmill itself uses the reason {reason}, so choose another name")
        self._reasons.add(reason)
        if len(self._reasons) > MOST_REASONS:
            raise ValueError(
                f"it gives over {MOST_REASONS:,} reasons, so leave the record's values out of them"
            )
        return reason

    def on_table(self, reads: tuple[Column, ...], records: Records) -> Records:
        """Call the function that a class has loaded."""
        hidden = [name for name in records.column_names if name.startswith(RECORD_PREFIX)]
        before = with_columns(records, self._added_for(reads, records)).drop_columns(hidden)
        try:
            after = self._function(before)
        except (DocumentError, JobError):
            raise
        except USER_FAILURES as error:
            raise self._blame_a_record(before, error) from error
        if not isinstance(after, pa.Table) or not set(FIXED_COLUMNS) <= set(after.column_names):
            raise UserError(f"{self._key} must return the table that it gets, with all its columns.")
        if not all(after[name].equals(before[name]) for name in ("file", "row", "id")):
            raise UserError(f"{self._key} must keep the rows and their order. To drop one, give it a reason.")
        for column in reads:
            if column.field in after.column_names and _differ(before[column.field], after[column.field]):
                raise UserError(
                    f"{self._key} changes {column.field}, which is only for reading. "
                    f"Set the column under its plain name, {column.name}."
                )
        try:
            return self._take_over(records, before, after)
        except USER_FAILURES as error:
            raise UserError(self._explain(error)) from error

    def _take_over(self, records: Records, before: Records, after: Records) -> Records:
        reasons = after["reason"].cast(pa.string())
        for reason in pc.unique(reasons.filter(is_kept(before)).drop_null()).to_pylist():
            self._checked(reason)
        reasons = pc.coalesce(before["reason"], reasons)  # A record that was dropped stays dropped.
        prefixes = NOTE_PREFIX, KEY_PREFIX, LITERAL, TRAINED, COMPARED
        ours = {name: after[name] for name in after.column_names if name.startswith(prefixes)}
        is_new = pc.and_(before["reason"].is_null(), reasons.is_valid())
        details = pc.if_else(is_new, after["detail"].cast(pa.string()), before["detail"])
        texts = after["text"].cast(pa.large_string())
        records = with_columns(records, ours | {"text": texts, "reason": reasons, "detail": details})
        new = [name for name in after.column_names if name not in (*before.column_names, "text", *ours)]
        self._check_added(new)
        changes = _Changes(records, {}, {}, {})
        for at, columns in enumerate(after.select(new).to_pylist() if new else ()):
            changes.add(at, columns)
        return changes.applied()

    def _added_for(self, reads: tuple[Column, ...], records: Records) -> dict[str, pa.Array]:
        """Return the columns that a class reads, with the values that earlier transforms have set."""
        if ADDED not in records.column_names or not reads:
            return {}
        added, columns, kept = unpack(records[ADDED]), {}, is_kept(records).tolist()
        for column in reads:
            values = [value_at(each, column.name, ABSENT) for each in added]
            is_set = [value is not ABSENT and is_in for value, is_in in zip(values, kept, strict=True)]
            faults: Faults = {}
            new = from_python(
                [v if ok else None for v, ok in zip(values, is_set, strict=True)], column, faults
            )
            for at, fault in faults.items():
                raise TransformError(f"{self._key} reads a column that was added, but {fault.detail}.", at)
            columns[column.field] = pc.if_else(pa.array(is_set, pa.bool_()), new, records[column.field])
        return columns

    def _blame_a_record(self, records: Records, error: BaseException) -> Exception:
        """Halve the batch until one record fails by itself. A transform treats each record alone."""
        start, count = 0, len(records)
        while count > 1:
            half = count // 2
            for start_of_half, size in ((start, half), (start + half, count - half)):
                try:
                    self._function(records.slice(start_of_half, size))
                except USER_FAILURES as again:
                    start, count, error = start_of_half, size, again
                    break
            else:
                together = f"That was in a batch of {count:,} records from here on, and not in either half."
                return TransformError(f"{self._explain(error)} {together}", start)
        return TransformError(self._explain(error), start) if count else UserError(self._explain(error))


def _changed_columns(given: Fields, returned: Fields) -> Fields:
    """For a function that returns its record. A list or a dict in it may have been changed in place."""
    if not given.keys() <= returned.keys():  # That column, perhaps an e-mail address, would still be written.
        name = min(given.keys() - returned.keys())
        raise ValueError(f"it removed the column {name}, which a transform cannot do: set it to None")
    return {
        name: value
        for name, value in returned.items()
        if value is not given.get(name, ABSENT) or type(value) not in _IMMUTABLE
    }


def _differ(before: pa.ChunkedArray, after: pa.ChunkedArray) -> bool:
    """For Arrow, NaN differs from itself, and so does a text that is stored in another type."""
    return not before.equals(after) and repr(before.to_pylist()) != repr(after.to_pylist())


@dataclass(frozen=True)
class _Changes:
    """New values, by the position of the record."""

    records: Records
    texts: dict[int, bytes | None]
    reasons: dict[int, str]
    added: dict[int, bytes]

    @cached_property
    def _added_before(self) -> list[Fields] | None:
        return unpack(self.records[ADDED]) if ADDED in self.records.column_names else None

    def add(self, at: int, columns: Fields) -> None:
        self.added[at] = pickle.dumps(self._added_before[at] | columns if self._added_before else columns)

    def applied(self) -> Records:
        records = self.records
        if self.added and not self._added_before:
            records = records.append_column(ADDED, pa.nulls(len(records), pa.large_binary()))
        for name, values in (("text", self.texts), ("reason", self.reasons), (ADDED, self.added)):
            if values:
                is_changed, old = np.zeros(len(records), np.bool_), one_array(records[name])
                is_changed[list(values)] = True
                new = pa.array(list(values.values()), old.type)
                whole = new if is_changed.all() else pc.replace_with_mask(old, is_changed, new)
                records = with_columns(records, {name: whole})
        return records


def dicts_of(columns: Records, others: Column) -> list[Fields]:
    """A record's own value comes before its folder's, and one that was added comes before both."""
    records = unpack(columns[others.field])
    if FOLDERS in columns.column_names:
        for record, folders in zip(records, unpack(columns[FOLDERS]), strict=True):
            record.update({name: value for name, value in folders.items() if record.get(name) is None})
    if ADDED in columns.column_names:
        for record, added in zip(records, unpack(columns[ADDED]), strict=True):
            record.update(added)
    return records

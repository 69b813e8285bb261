"""Converting a file's values to one type for each kind of column."""

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, one_array, string_buffers
from prep.records import Column, Fault, too_large, undecodable
from prep.sources import json_column, other_columns
from prep.sources.columns import FieldPath, FieldPaths, value_at
from prep.sources.files import SourceFile
from prep.sources.records import BATCH_BYTES, MOST_RECORDS_IN_A_BATCH, Request, record_table

_TYPES = {
    **dict.fromkeys(["text", "label", "printed"], pa.large_string()),
    "labels": pa.large_list(pa.large_string()),
    "number": pa.float64(),
    **dict.fromkeys(["json", "record"], pa.large_binary()),
}
_STRINGS = {pa.string(), pa.large_string(), pa.string_view()}
_BINARIES = {pa.binary(), pa.large_binary(), pa.binary_view()}
_NO_NUMBER = {"", "na", "n/a", "#n/a", "null", "none", "\\n"}
"""How R, spreadsheets and databases write a missing number."""
BYTES_OF_A_PIECE = 1 << 10
"""What a piece of a table takes besides its values."""
MOST_BYTES_RESERVED = 256 << 20

Faults = dict[int, Fault]
"""Keyed by the position of the record in its batch."""


def records_from_arrow(
    file: SourceFile, first_row: int, table: pa.Table, request: Request, paths: FieldPaths
) -> pa.Table:
    """Make records from the rows of a table that `select_fields` has made."""
    faults: Faults = {}
    values = {
        column: _from_field(table, path, column, faults) if path else nulls(column, len(table))
        for column, path in zip(request.columns, paths, strict=True)
    }
    return checked_records(file, first_row + np.arange(len(table)), values, faults, request)


def _from_field(table: pa.Table, path: FieldPath, column: Column, faults: Faults) -> pa.Array:
    if column.kind == "record":
        arrays = dict(zip(table[path.key].type.names, table[path.key].flatten(), strict=True))
        return other_columns.from_arrays(arrays, len(table), column, faults)
    array = one_array(table[path.key])
    if not path.rest:
        return from_arrow(array, column, faults)
    values = [value_at(each, path.rest) for each in array.to_pylist(maps_as_pydicts="lossy")]
    if path.value_type == pa.float32() and all(isinstance(each, float | None) for each in values):
        return from_arrow(pa.array(values, pa.float32()), column, faults)
    return from_python(values, column, faults)


def checked_records(
    file: SourceFile, rows: Int64s, values: Mapping[Column, pa.Array], faults: Faults, request: Request
) -> pa.Table:
    """Make records from converted columns, with a fault for each text that is over the size limit."""
    most = request.source.max_document_bytes
    for column, array in values.items():
        if column.kind in ("text", "printed", "json"):
            large = np.flatnonzero(np.diff(string_buffers(array)[0]) > most)
            faults |= dict.fromkeys(large.tolist(), too_large(most))
    return record_table(file, rows, values, faults)


def in_batches(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small pieces of a table into batches of a few MB. Large ones stay apart, which saves a copy."""
    held: list[pa.RecordBatch] = []
    size = rows = 0
    for piece in pieces:
        held.append(piece)
        size, rows = size + piece.get_total_buffer_size() + BYTES_OF_A_PIECE, rows + len(piece)
        if size >= BATCH_BYTES // 2 or rows >= MOST_RECORDS_IN_A_BATCH:
            yield pa.Table.from_batches(held)
            held, size, rows = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def nulls(column: Column, count: int) -> pa.Array:
    return pa.nulls(count, _TYPES[column.kind])


def from_arrow(array: pa.Array, column: Column, faults: Faults, encoding: str = "utf-8") -> pa.Array:
    """Convert a column. A value that cannot be converted becomes null, and gets an entry in `faults`."""
    if pa.types.is_dictionary(array.type):
        array = _decoded(array)
    if column.kind == "json":
        is_text = array.type in _STRINGS or array.type in _BINARIES
        array = from_arrow(array, replace(column, kind="text"), faults, encoding) if is_text else array
        return json_column.from_arrow(array, column, faults)
    if column.kind == "labels" and not pa.types.is_nested(array.type):
        return _each_in_a_list(from_arrow(array, replace(column, kind="label"), faults, encoding))
    if array.type == pa.float32() and column.kind in ("number", "printed"):
        # Convert a float32 through its text. Cast directly, 0.7 would fall below a minimum of 0.7.
        array = array.cast(pa.string()).cast(pa.float64())
    if array.type in _STRINGS or array.type in _BINARIES:
        # Files are not trusted to hold UTF-8; the cast from binary checks it.
        array = array.cast(pa.large_binary())
        with suppress(pa.ArrowInvalid):
            return array.cast(pa.large_string()).cast(_TYPES[column.kind])
    elif pa.types.is_null(array.type) or (pa.types.is_integer(array.type) and column.kind != "text"):
        return array.cast(_TYPES[column.kind], safe=False)
    elif pa.types.is_floating(array.type) and column.kind == "number":
        return array.cast(pa.float64())
    return from_python(array.to_pylist(), column, faults, encoding)


def _decoded(array: pa.DictionaryArray) -> pa.Array:
    """Arrow reserves the dictionary's average size for each row, which one long entry can make terabytes."""
    if array.dictionary.nbytes * len(array) > MOST_BYTES_RESERVED * len(array.dictionary):
        return pa.array(array.to_pylist(), array.type.value_type)
    if array.type.value_type in (pa.string_view(), pa.binary_view()):  # Arrow cannot decode polars' views.
        return array.dictionary.cast(pa.large_binary()).take(array.indices)
    return array.dictionary_decode()


def _each_in_a_list(labels: pa.Array) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.arange(len(labels) + 1), labels, mask=labels.is_null())


def from_python(
    values: Sequence[object], column: Column, faults: Faults, encoding: str = "utf-8"
) -> pa.Array:
    """Convert a column. A value that cannot be converted becomes null, and gets an entry in `faults`."""
    if column.kind == "record":
        return other_columns.from_objects(values, column, faults)
    if column.kind == "json":
        return json_column.from_python(values, column, faults)
    if column.kind != "number" and set(map(type, values)) <= {str, type(None)}:
        texts = pa.array(values, pa.large_string())
        return _each_in_a_list(texts) if column.kind == "labels" else texts
    converted = [None if value is None else _convert(value, column, encoding) for value in values]
    for position, value in enumerate(converted):
        if type(value) is Fault:
            faults.setdefault(position, value)
            converted[position] = None
    return pa.array(converted, _TYPES[column.kind])


def as_label(value: object) -> str:
    """Return a value as text that does not depend on its stored type: 3, 3.0 and "3" are one label."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        try:
            return json.dumps(value, default=str)
        except RecursionError:
            return reprlib.repr(value)
    return str(value).encode(errors="backslashreplace").decode()


def values_within(value: object) -> list[object]:
    """Return a value and all that it holds, at any depth."""
    found = [value]
    for each in found:
        if isinstance(each, list | dict):
            found.extend(each.values() if isinstance(each, dict) else each)
    return found


def _labels(value: object, column: Column) -> list[str] | Fault:
    within = values_within(value)
    if any(isinstance(each, dict | tuple) for each in within):  # Arrow gives a map's entries as tuples.
        shown = as_label(value)[:60]
        return Fault("not_text", f"{column.name} has fields, so name one as {column.name}.FIELD: {shown}")
    items = (each for each in within[1:] if each is not None and not isinstance(each, list))
    return [as_label(value), *map(as_label, items)]


def _printed(value: object) -> str | None:
    """Write a value as JSON and CSV files usually do, so that the file's format does not matter."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _convert(value: object, column: Column, encoding: str) -> str | float | list[str] | Fault | None:
    if column.kind == "label":
        return as_label(value)
    if column.kind == "labels":
        return _labels(value, column)
    if column.kind == "printed" and isinstance(value, int | float | Decimal | date | time | timedelta | UUID):
        return _printed(value)
    if column.kind == "number":
        try:
            return float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            if (text := as_label(value)).strip().lower() in _NO_NUMBER:
                return None
            return Fault("not_a_number", f"{column.name} is not a number but {text[:60]!r}")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            return undecodable(column.name, error, encoding)
    if isinstance(value, str):
        return value
    return Fault("not_text", f"{column.name} is not text but {as_label(value)[:60]}")

"""Data that is already in Python becomes Arrow files, which are then read like any other input.

Its libraries are looked up in `sys.modules`: an object of theirs exists only if they have been imported.
"""

import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.arrays import Int64s, regroup
from prep.errors import UserError
from prep.recipe import Source
from prep.sources import json_column

ROWS_AT_ONCE = 4096
BATCH_WEIGHT, ROW_WEIGHT = 1 << 20, 256
"""A row weighs this much plus its text. These decide the copy's bytes, and so where blocks are cut."""
_NOT_ARROW = (pa.ArrowException, UnicodeEncodeError, OverflowError)


def is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def chosen_split(data: Any, source: Source) -> Any:
    if not is_a(data, "datasets", "DatasetDict"):
        return data
    if source.split not in data:
        raise UserError(f"source.data has no split {source.split}. Set source.split to {' or '.join(data)}.")
    return data[source.split]


def files_of(data: Any) -> list[str]:
    """Return the files of a `datasets` data set, if its rows are exactly theirs, in their order."""
    if not is_a(data, "datasets", "Dataset") or data.format["type"] == "custom":
        return []
    # `cache_files` does not tell: a selection or a renamed column is only noted beside the mapped files.
    if getattr(data, "_indices", True) is not None:
        return []
    files = []
    for table, *joined_columns in getattr(data.data, "blocks", [[data.data]]):
        changes = {replay[0] for replay in getattr(table, "replays", [["in memory"]])}
        if joined_columns or changes - {"replace_schema_metadata"} or not _is_still_stored(table):
            return []
        files.append(str(table.path))
    are_usable = len(set(files)) == len(files) and all(file.endswith(".arrow") for file in files)
    return files if are_usable else []


def _is_still_stored(mapped: Any) -> bool:
    """A mapped table outlives its file, which may have been deleted, or saved over with other rows."""
    try:
        with pa.memory_map(str(mapped.path)) as file:
            stored = [batch.serialize() for batch in islice(pa.ipc.open_stream(file), 1)]
    except (OSError, pa.ArrowException):
        return False
    return stored == [batch.serialize() for batch in mapped.table.to_batches()[:1]]


def with_json_columns(data: Any, names: Collection[str]) -> Any:
    """In Python's own objects, write these columns' nested values as JSON, before Arrow can change them."""

    def value_of(name: object, value: object) -> object:
        is_wanted = isinstance(value, list | dict | np.ndarray) and str(name).strip().casefold() in names
        return json_column.dumps(value).decode() if is_wanted else value

    def row_of(row: object) -> object:
        return {name: value_of(name, row[name]) for name in row} if isinstance(row, Mapping) else row

    try:
        if is_a(data, "pandas", "DataFrame") and data.columns.is_unique:
            data = data.copy(deep=False)
            for name in data.columns[data.dtypes == np.object_]:
                data[name] = [value_of(name, value) for value in data[name]]
        return list(map(row_of, data)) if isinstance(data, list | tuple) else data
    except (RecursionError, TypeError, ValueError) as error:
        raise _not_arrow("source.data", error) from None


def write_copy(data: object, source: Source, sink: storage.Sink) -> None:
    """Write an Arrow stream whose bytes depend on the rows alone, and not on how they arrived in batches."""
    schema = None
    try:
        for table in regroup(_alike(_tables(data, source)), _weights, BATCH_WEIGHT):
            if schema is None:
                sink.write(_message(schema := table.schema))
            # Always a fresh copy. Arrow would pad a slice with the bytes of its neighbours.
            columns = [pa.concat_arrays(column.chunks) for column in table.columns]
            sink.write(_message(pa.RecordBatch.from_arrays(columns, schema=schema)))
    except _NOT_ARROW as error:
        raise _not_arrow("source.data", error) from None
    if schema is None:
        raise UserError("source.data has no rows. Check what made it.")
    sink.write(b"\xff\xff\xff\xff\0\0\0\0")  # The stream's end marker.


def _not_arrow(what: str, error: Exception) -> UserError:
    if isinstance(error, UnicodeEncodeError):
        return UserError(
            f"{what}: it holds {error.object[error.start]!a}, a lone surrogate, which is not text. "
            "Remove those, as text.encode(errors='ignore').decode() does."
        )
    cause = "; ".join(map(str, error.args[::-1]))[:300].rstrip(".")
    return UserError(
        f"{what}: it cannot be made into an Arrow table: {cause}. "
        "Give each column values of one type, or leave out the columns that the job does not need."
    )


def _message(content: pa.Schema | pa.RecordBatch) -> memoryview:
    return memoryview(content.serialize()).cast("B")  # Arrow's bytes are signed, which a bucket refuses.


def _tables(data: Any, source: Source) -> Iterator[pa.Table]:
    if is_a(data, "datasets", "Dataset"):
        # A transform that is set on it runs only in its own format.
        batches = data if data.format["type"] == "custom" else data.with_format("arrow")
        yield from map(pa.table, batches.iter(ROWS_AT_ONCE))
    elif is_a(data, "ray.data", "Dataset"):
        options = data.context.execution_options
        was_ordered, options.preserve_order = options.preserve_order, True
        try:
            yield from data.iter_batches(batch_size=None, batch_format="pyarrow")
        finally:
            options.preserve_order = was_ordered
    elif is_a(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            raise UserError("source.data has two columns of one name. Rename or drop one.")
        yield pa.table([_array(data[name], str(name)) for name in data], list(map(str, data)))
    elif isinstance(data, pa.Array | pa.ChunkedArray):
        yield _from_column(data, source.text_column)
    elif is_a(data, "pandas", "Series") or (isinstance(data, np.ndarray) and data.ndim == 1):
        yield _from_column(_array(data), source.text_column)
    elif hasattr(data, "__arrow_c_stream__"):
        yield from (pa.Table.from_batches([batch]) for batch in pa.RecordBatchReader.from_stream(data))
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        # `Table.from_pylist` would keep only the keys of the first dict.
        yield _from_column(_array(data), source.text_column)
    else:
        raise UserError(
            "source.data takes a `datasets` or Ray Dataset, an Arrow table, a pandas frame, or a list of "
            f"strings or dicts, and not {type(data).__name__}. For files, set source.path. To stream from "
            "the Hub, set source.dataset."
        )


def _array(values: Any, column: str | None = None) -> pa.Array | pa.ChunkedArray:
    """Convert a list, a NumPy array or a pandas column. NaN becomes null, as pandas means it."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "SU":
        values = values.tolist()  # Arrow would cut each text at its first NUL character.
    try:
        return pa.array(values, from_pandas=True)
    except (*_NOT_ARROW, TypeError) as error:
        raise _not_arrow(", ".join(["source.data", *_place_of_fault(list(values), column)]), error) from None


def _place_of_fault(rows: list[Any], column: str | None) -> Iterator[str]:
    """Arrow does not say where it failed. So find the first row that does not fit those before it."""
    row = bisect_left(range(len(rows)), True, key=lambda last: _fails(rows[: last + 1]))
    if row < len(rows):
        yield f"row {row}"
        if not column and isinstance(rows[row], Mapping):
            dicts = [each for each in rows[: row + 1] if isinstance(each, Mapping)]
            column = next((name for name in rows[row] if _fails([each.get(name) for each in dicts])), None)
    if column:
        yield f"column {column}"


def _fails(values: list[object]) -> bool:
    try:
        pa.array(values, from_pandas=True)
    except _NOT_ARROW:
        return True
    return False


def _from_column(values: pa.Array | pa.ChunkedArray, text_column: str) -> pa.Table:
    return (
        pa.Table.from_struct_array(values)
        if pa.types.is_struct(values.type)
        else pa.table({text_column: values})
    )


def _alike(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Give all tables the first one's types, with one type for text, and no dictionary or metadata."""
    schema = None
    for table in filter(len, tables):
        if schema is None:
            schema = pa.schema([(field.name, _plain(field.type)) for field in table.schema])
        if sorted(table.column_names) != sorted(schema.names) or len(set(schema.names)) < len(schema):
            raise UserError(
                f"source.data has the columns {', '.join(table.column_names)}. Give each a name of its own, "
                "and all rows the same columns."
            )
        yield table.select(schema.names).cast(schema)


def _plain(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if kind in (pa.string(), pa.string_view()) else kind


def _weights(table: pa.Table) -> Int64s:
    texts = (column for column in table.columns if column.type in (pa.large_string(), pa.binary()))
    sizes = (np.asarray(pc.binary_length(column).fill_null(0)) for column in texts)
    return sum(sizes, np.full(len(table), ROW_WEIGHT))

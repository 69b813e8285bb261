"""Parses regular JSON Lines with Arrow, which is quicker than orjson and lets other threads run meanwhile.

Arrow gives no result at all if one line is bad, and it accepts a few things that are not JSON Lines. So it
gets a run of lines only with the exact fields and types that orjson has found in an earlier run, and whatever
is unusual goes back to orjson. Both must give the same records.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from prep.arrays import Int64s, one_array
from prep.records import Column
from prep.sources.cutting import RecordRun
from prep.sources.records import BATCH_BYTES
from prep.sources.values import from_arrow, nulls

MOST_FIELDS = 64
"""At any depth. Arrow stores a null for each field that an object lacks, and a map may have any keys.

For the same reason, a list of objects is left to orjson, and so are lines with fewer bytes than fields.
"""
OBJECTS_LEARNT_FROM = 256
FREE_MISSES = 3
"""Arrow is tried until it has failed so many times more often than it has succeeded."""
_STRING_OR_INTEGER = pa.null(), pa.string(), pa.int64()
_READ_ALIKE = {
    "text": (pa.null(), pa.string()),
    "number": (pa.null(), pa.int64(), pa.float64()),
    **dict.fromkeys(["label", "labels", "printed"], _STRING_OR_INTEGER),
}
"""For each kind of column, the types in which Arrow keeps all that matters of a JSON value."""


class BulkParser:
    """For the runs of one file, in order."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._schema: pa.Schema | None = None
        is_possible = all(each.kind in _READ_ALIKE and "." not in each.name for each in columns)
        self._tries_left = FREE_MISSES if is_possible else 0

    def learn_from(self, objects: Sequence[dict[str, Any]]) -> None:
        """Expect the next runs to have the fields of these objects."""
        self._schema = None
        if objects and self._tries_left:
            with suppress(pa.ArrowException, OverflowError):  # As when a field has several types.
                self._schema = self._if_suitable(pa.infer_type(objects[:OBJECTS_LEARNT_FROM]))
            self._tries_left -= self._schema is None

    def parse(self, run: RecordRun, rows: Int64s) -> dict[Column, pa.Array] | None:
        """Return the wanted columns of these rows, which are the run's that are not blank, or give up."""
        if self._schema is None or not len(rows):
            return None
        table = _read(run, rows, self._schema)
        self._tries_left += -1 if table is None else 1
        if table is None:
            return None
        names = {column: column.find_in(table.column_names) for column in self._columns}
        return {
            column: from_arrow(one_array(table[name]), column, {}) if name else nulls(column, len(rows))
            for column, name in names.items()
        }

    def _if_suitable(self, record: pa.StructType) -> pa.Schema | None:
        kinds = list(islice(_types_within(record), MOST_FIELDS + 1))
        items = (each.value_type for each in kinds if pa.types.is_list(each))
        if len(kinds) > MOST_FIELDS or any(map(pa.types.is_struct, items)):
            return None
        for column in self._columns:
            spellings = [field for field in record if column.find_in([field.name])]
            if len(spellings) > 1 or any(each.type not in _READ_ALIKE[column.kind] for each in spellings):
                return None
        return pa.schema(record)


def _read(run: RecordRun, rows: Int64s, schema: pa.Schema) -> pa.Table | None:
    places = len(rows) * sum(1 for _ in _types_within(pa.struct(schema)))
    if not places < run.size <= 2 * BATCH_BYTES or not _are_in_braces(run, rows):
        return None
    try:
        table = arrow_json.read_json(
            pa.BufferReader(memoryview(run.data)[: run.size]),
            arrow_json.ReadOptions(use_threads=False, block_size=run.size + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # The parser does not check for UTF-8.
    except pa.ArrowException:
        return None
    if len(table) != len(rows) or any(_has_odd_floats(one_array(column)) for column in table.columns):
        return None
    return table


def _are_in_braces(run: RecordRun, rows: Int64s) -> bool:
    """Arrow ignores line ends. But within a JSON value no `{` follows a `}`, so none spans such lines."""
    data = np.frombuffer(run.data, np.uint8)
    lasts = run.stops[rows] - 1
    lasts -= data[lasts] == ord("\r")
    return bool(((data[run.starts[rows]] == ord("{")) & (data[lasts] == ord("}"))).all())


def _has_odd_floats(values: pa.Array) -> bool:
    """Arrow accepts words such as `Inf`, and keeps the sign of the integer `-0`."""
    if pa.types.is_struct(values.type):
        return any(map(_has_odd_floats, values.flatten()))
    if pa.types.is_list(values.type):
        return _has_odd_floats(values.values)
    if not pa.types.is_floating(values.type):
        return False
    floats = np.asarray(values.drop_null())
    return bool(not np.isfinite(floats).all() or np.signbit(floats[floats == 0]).any())


def _types_within(kind: pa.DataType) -> Iterator[pa.DataType]:
    for inner in (kind.field(at).type for at in range(kind.num_fields)):
        yield inner
        yield from _types_within(inner)

"""Writes a parquet file whose columns are lists of integers, several times as fast as pyarrow does.

pyarrow computes two nesting levels for every token of every column, and looks each value up in a hash table.
Here no list is null or empty, so the levels follow from the rows' lengths. Ids are small, so an id's
index in the dictionary comes from a subtraction or from an array. And where `labels` repeats `input_ids`, the
two are compressed only once.

The file uses only what every reader knows: dictionaries, version 1 pages, and zstd. The fields of
the structs have the numbers that parquet.thrift gives them.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep import storage
from prep.arrays import Int64s, offsets_of
from prep.formats import thrift
from prep.formats.thrift import I8, I64, Struct, varint
from prep.sources.readers.parquet import MAGIC
from prep.sources.readers.parquet_pages import DATA_PAGE, DICTIONARY_PAGE

MOST_VALUES_IN_A_PAGE = 1 << 22
"""A page states its size in 32 bits. Only a row group with a very long document needs a second page."""
LARGEST_LOOKUP_TABLE = 1 << 22
VALUES_IN_A_GLANCE = 1 << 12
"""So many are compared first, which is enough to tell most columns apart."""
SAMPLE_STEP, SPARSEST_SAMPLE = 61, 16
"""If a sample has one in 16 of the numbers in its range, most are used, and the range is the dictionary.

That holds for web text, but not for code, whose files would grow by a third. The step is no row's length.
"""

INT32, INT64 = 1, 2
OPTIONAL, REPEATED = 1, 2
LIST, INT_8 = 3, 15
PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
ZSTD = 6
IS_PRESENT = 3
"""The definition level of a value that is not null, in a list that is neither null nor empty."""


class ListColumn(NamedTuple):
    lengths: Int64s
    """Of each row. None may be 0."""
    values: NDArray[Any]
    """Of all rows, end to end. They may have any integer type, but must fit the column's."""

    def uniform_differences(self, other: "ListColumn") -> Int64s | None:
        """Return where the columns differ, provided that each of them has only one value there."""
        if not np.array_equal(self.lengths, other.lengths):
            return None
        for stop in (VALUES_IN_A_GLANCE, None):
            places = np.flatnonzero(self.values[:stop] != other.values[:stop])
            if any((each.values[places] != each.values[places[:1]]).any() for each in (self, other)):
                return None
        return places


class _StoredPage(NamedTuple):
    header: bytes
    data: storage.Bytes
    uncompressed_size: int


class _EncodedColumn(NamedTuple):
    dictionary: NDArray[Any]
    pages: list[_StoredPage]


class ListWriter:
    def __init__(self, sink: storage.Sink, schema: pa.Schema) -> None:
        self._sink, self._schema = sink, schema
        self._position = self._rows = 0
        self._row_groups: list[thrift.Value] = []
        self._write(MAGIC)

    def write_row_group(self, columns: Sequence[ListColumn]) -> None:
        chunks: list[thrift.Value] = []
        size = 0
        for field, column, encoded in zip(self._schema, columns, _encode_columns(columns), strict=True):
            pages = [_dictionary_page(encoded.dictionary, field), *encoded.pages]
            chunks.append(self._write_chunk(field, len(column.values), pages))
            size += _uncompressed_size(pages)
        rows = len(columns[0].lengths)
        self._row_groups.append({1: chunks, 2: I64(size), 3: I64(rows)})
        self._rows += rows

    def finish(self) -> None:
        root: Struct = {4: "schema", 5: len(self._schema)}
        nodes: list[thrift.Value] = [root, *(node for field in self._schema for node in _schema_nodes(field))]
        footer = thrift.encode({1: 1, 2: nodes, 3: I64(self._rows), 4: self._row_groups, 6: "shardmill"})
        self._write(footer + struct.pack("<I", len(footer)) + MAGIC)

    def _write_chunk(self, field: pa.Field, values: int, pages: Sequence[_StoredPage]) -> Struct:
        """Write one column of a row group, and return its description."""
        starts = []
        for page in pages:
            starts.append(I64(self._position))
            self._write(page.header)
            self._write(page.data)
        described: Struct = {
            1: _stored_type(field),
            2: [PLAIN, RLE, RLE_DICTIONARY],
            3: [field.name, "list", "element"],
            4: ZSTD,
            5: I64(values),
            6: I64(_uncompressed_size(pages)),
            7: I64(self._position - starts[0]),
            9: starts[1],
            11: starts[0],
        }
        return {2: I64(0), 3: described}

    def _write(self, data: storage.Bytes) -> None:
        self._sink.write(data)
        self._position += len(data)


def _stored_type(field: pa.Field) -> int:
    return {pa.int8(): INT32, pa.int32(): INT32, pa.int64(): INT64}[field.type.value_type]


def _schema_nodes(field: pa.Field) -> list[Struct]:
    """A list is three nested fields. Old readers look at field 6 for a type's meaning, and new ones at 10."""
    element: Struct = {1: _stored_type(field), 3: OPTIONAL, 4: "element"}
    if field.type.value_type == pa.int8():
        element |= {6: INT_8, 10: {10: {1: I8(8), 2: True}}}
    return [{3: OPTIONAL, 4: field.name, 5: 1, 6: LIST, 10: {3: {}}}, {3: REPEATED, 4: "list", 5: 1}, element]


def _encode_columns(columns: Sequence[ListColumn]) -> list[_EncodedColumn]:
    """If a column differs from the first only as padded labels do from ids, the two share data pages."""
    first, paired = columns[0], dict[int, _EncodedColumn]()
    for at, other in enumerate(columns[1:], 1):
        if (padding := first.uniform_differences(other)) is not None:
            paired[0], paired[at] = _encode_pair(first, other, padding)
            break
    return [
        paired.get(at) or _encode(each, *_dictionary_encode(each.values)) for at, each in enumerate(columns)
    ]


def _encode_pair(first: ListColumn, other: ListColumn, padding: Int64s) -> tuple[_EncodedColumn, ...]:
    """The padding gets a dictionary entry of its own, which holds another value in each column."""
    dictionary, indices = _dictionary_encode(first.values)
    if len(padding):
        indices = indices.astype(np.min_scalar_type(len(dictionary)), copy=False)
        indices[padding] = len(dictionary)
    of_first, of_other = (np.append(dictionary, each.values[padding[:1]]) for each in (first, other))
    encoded = _encode(first, of_first, indices)
    return encoded, encoded._replace(dictionary=of_other)


def _encode(column: ListColumn, dictionary: NDArray[Any], indices: NDArray[Any]) -> _EncodedColumn:
    assert column.lengths.all(), "an empty list would need another definition level"
    return _EncodedColumn(dictionary, list(_data_pages(indices, offsets_of(column.lengths), len(dictionary))))


def _dictionary_encode(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a dictionary that has the values, and each one's index in it, in the fewest whole bytes."""
    low, high = int(values.min()), int(values.max())
    if high - low < min(1 << 16, SPARSEST_SAMPLE * len(np.unique(values[::SAMPLE_STEP]))):
        index_type = np.min_scalar_type(high - low)
        indices = values.astype(index_type)  # Both this and the subtraction wrap around.
        indices -= np.array(low).astype(index_type)
        return np.arange(low, high + 1), indices
    if high - low > LARGEST_LOOKUP_TABLE:
        dictionary, indices = np.unique(values, return_inverse=True)
        return dictionary, indices.astype(np.min_scalar_type(len(dictionary) - 1))
    places, is_used = np.subtract(values, low, dtype=np.intp), np.zeros(high - low + 1, np.bool_)
    is_used[places] = True
    dictionary = np.flatnonzero(is_used) + low
    index_of = (np.cumsum(is_used) - 1).astype(np.min_scalar_type(len(dictionary) - 1))
    return dictionary, index_of.take(places)


def _data_pages(indices: NDArray[Any], row_starts: Int64s, distinct: int) -> Iterator[_StoredPage]:
    """Whole bytes for an index waste some bits, but zstd finds more in them than in packed bits."""
    for start in range(0, len(indices), MOST_VALUES_IN_A_PAGE):
        own = indices[start : start + MOST_VALUES_IN_A_PAGE]
        count, eights = len(own), -(-len(own) // 8)
        continues_row = np.ones(count, np.bool_)  # The repetition levels.
        continues_row[row_starts[slice(*np.searchsorted(row_starts, [start, start + count]))] - start] = False
        repetitions = _packed_run(eights) + np.packbits(continues_row, bitorder="little").tobytes()
        levels = b"".join(map(_with_size, (repetitions, _repeated_run(count, IS_PRESENT))))
        if distinct == 1:
            values: list[storage.Bytes] = [bytes([1]), _repeated_run(count, 0)]
        else:
            little_endian = own.astype(own.dtype.newbyteorder("<"), copy=False).view(np.uint8).data
            padding = bytes((8 * eights - count) * own.itemsize)
            values = [bytes([8 * own.itemsize]), _packed_run(eights), little_endian, padding]
        yield _page(
            DATA_PAGE, {5: {1: count, 2: RLE_DICTIONARY, 3: RLE, 4: RLE}}, b"".join([levels, *values])
        )


def _dictionary_page(dictionary: NDArray[Any], field: pa.Field) -> _StoredPage:
    data = dictionary.astype("<i4" if _stored_type(field) == INT32 else "<i8").tobytes()
    return _page_of_entries(len(dictionary), data)


@lru_cache(maxsize=8)
def _page_of_entries(count: int, data: bytes) -> _StoredPage:
    """Where a dictionary is a whole range, most row groups have the same one."""
    return _page(DICTIONARY_PAGE, {7: {1: count, 2: PLAIN}}, data)


def _page(kind: int, details: Struct, data: bytes) -> _StoredPage:
    compressed = memoryview(pa.Codec("zstd", compression_level=1).compress(data)).cast("B")
    return _StoredPage(
        thrift.encode({1: kind, 2: len(data), 3: len(compressed), **details}), compressed, len(data)
    )


def _uncompressed_size(pages: Sequence[_StoredPage]) -> int:
    return sum(len(page.header) + page.uncompressed_size for page in pages)


def _repeated_run(count: int, value: int) -> bytes:
    """Levels and indices are stored in runs. This one repeats a value of at most eight bits."""
    return varint(count << 1) + bytes([value])


def _packed_run(eights: int) -> bytes:
    """The header of a run that lists eight times so many values."""
    return varint(eights << 1 | 1)


def _with_size(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data

"""How many rows of a parquet column can be decoded at once, whatever the lengths of its values.

pyarrow decodes a given number of rows, and the footer gives only their average size. But a dictionary or a
shared prefix can repeat one long value in every row, and long values can stand together. The pages' headers
bound all of that. pyarrow does not show them, so they are parsed here, each just before its page is read.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from prep.sources.records import BATCH_BYTES, MOST_RECORDS_IN_A_BATCH

MOST_BYTES_AT_ONCE = 128 << 20
"""What the rows of one step may take in the worst case, in all columns together."""
FEW_STEPS = 8
"""If a chunk's whole size, as the bound on each value, allows so few steps, its pages are not looked at."""
COST_OF_A_STEP, COST_OF_AN_ENTRY = 25_000, 300
"""The time for a step, and for finding the length of a dictionary's entry, in bytes decompressed."""
BYTES_IN_A_STEP_OF_A_HUGE_PAGE = 1 << 16

# From parquet.thrift: the fields of PageHeader, the types of page, and the encodings that repeat nothing.
KIND, SIZE, STORED_SIZE, DATA_HEADER, DICTIONARY_HEADER, DATA_HEADER_V2 = 1, 2, 3, 5, 7, 8
VALUE_COUNT, ENCODING, ENCODING_V2 = 1, 2, 4
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
WHOLE_VALUES, FROM_DICTIONARY = (0, 6, 9), (2, 8)
# The types of Thrift's compact protocol that page headers use.
BOOLEANS, INTEGERS, BINARY, STRUCT = (1, 2), (4, 5, 6), 8, 12
_LENGTH = struct.Struct("<I")


class RowRange(NamedTuple):
    stop: int
    """It begins where the one before it stops."""
    step: int
    """How many of its rows may be decoded at once."""


def steps(stored: BinaryIO, rows: int, chunks: list[pq.ColumnChunkMetaData]) -> Iterator[int]:
    """Divide a row group's rows into steps."""
    chunks = [chunk for chunk in chunks if chunk.physical_type.endswith("BYTE_ARRAY")]
    columns = [_ranges(stored, rows, chunk, MOST_BYTES_AT_ONCE // len(chunks)) for chunk in chunks]
    ranges, row = [RowRange(0, 0)] * len(columns), 0
    while row < rows:
        ranges = [
            each if each.stop > row else next(column) for each, column in zip(ranges, columns, strict=True)
        ]
        stop = min([rows, *(each.stop for each in ranges)])
        step = min([MOST_RECORDS_IN_A_BATCH, *(each.step for each in ranges)])
        yield from (min(step, stop - at) for at in range(row, stop, step))
        row = stop


def start_of(chunk: pq.ColumnChunkMetaData) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


def _ranges(
    stored: BinaryIO, rows: int, chunk: pq.ColumnChunkMetaData, most_bytes: int
) -> Iterator[RowRange]:
    """Yield ranges that are not empty, up to the last row."""
    size = chunk.total_uncompressed_size
    if size * rows > FEW_STEPS * most_bytes:
        # A page of lists counts its items and not its rows, so take every list to be of average length.
        items, row = max(rows, chunk.num_values), 0
        with suppress(KeyError, TypeError, ValueError):  # pyarrow will say what is wrong with the page.
            for page in _pages(stored, chunk, most_bytes):
                if (stop := page.stop * rows // items) > row:
                    yield RowRange(row := stop, max(1, page.step * rows // items))
    yield RowRange(rows, _step(rows, size, size, most_bytes))  # No value is longer than its whole chunk.


def _pages(stored: BinaryIO, chunk: pq.ColumnChunkMetaData, most_bytes: int) -> Iterator[RowRange]:
    position, row, dictionary_size, longest_entry = start_of(chunk), 0, 0, 0
    while position < start_of(chunk) + chunk.total_compressed_size:
        stored.seek(position)
        header = _read_struct(stored)
        size, position = header[SIZE], stored.tell() + max(0, header[STORED_SIZE])
        if header[KIND] == DICTIONARY_PAGE:
            dictionary_size, longest_entry = size, _bound_on_entries(stored, header, chunk, most_bytes)
        elif header[KIND] in (DATA_PAGE, DATA_PAGE_V2):
            is_v2 = header[KIND] == DATA_PAGE_V2
            page = header[DATA_HEADER_V2 if is_v2 else DATA_HEADER]
            count, encoding = page[VALUE_COUNT], page[ENCODING_V2 if is_v2 else ENCODING]
            if encoding in FROM_DICTIONARY:
                step = _step(count, size + dictionary_size, longest_entry, most_bytes)
            elif encoding not in WHOLE_VALUES:
                step = _step(count, size, size, most_bytes)
            elif size <= most_bytes:
                step = _step(count, size, 0, most_bytes)
            else:  # At worst, one step copies the page, which is in memory already.
                step = max(1, BYTES_IN_A_STEP_OF_A_HUGE_PAGE * count // size)
            if count > 0:
                yield RowRange(row := row + count, step)


def _step(rows: int, size: int, longest: int, most_bytes: int) -> int:
    """Return how many rows usually fill a batch, or fewer if each might be as long as `longest`."""
    batches = max(1, round(size / BATCH_BYTES))  # Of equal size, since a small one costs more for each byte.
    return max(1, min(-(-rows // batches), most_bytes // max(1, longest)))


def _bound_on_entries(
    stored: BinaryIO, header: dict[int, Any], chunk: pq.ColumnChunkMetaData, most_bytes: int
) -> int:
    """Return a size that no entry of this dictionary page exceeds, or 0 if all rows together are small."""
    size: int = header[SIZE]
    entries = header[DICTIONARY_HEADER][VALUE_COUNT]
    # Documents are usually all different. Each entry is then used once, so nothing can multiply.
    if (repeats := chunk.num_values - entries) >= 0 and (repeats + 1) * size <= most_bytes:
        return 0
    if size + COST_OF_AN_ENTRY * entries < COST_OF_A_STEP * chunk.num_values * size // most_bytes:
        with suppress(OSError, pa.ArrowException, struct.error):  # As for Hadoop's form of LZ4.
            return _longest_entry(stored.read(header[STORED_SIZE]), size, chunk)
    return size


def _longest_entry(page: bytes, size: int, chunk: pq.ColumnChunkMetaData) -> int:
    if chunk.physical_type != "BYTE_ARRAY":
        return size
    if (codec := chunk.compression) != "UNCOMPRESSED":
        page = pa.decompress(page, size, "lz4_raw" if codec.startswith("LZ4") else codec)
    at = longest = 0
    while at < size:
        (length,) = _LENGTH.unpack_from(page, at)
        at, longest = at + _LENGTH.size + length, max(longest, length)
    return longest


def _read_struct(stored: BinaryIO, depth: int = 0) -> dict[int, Any]:
    """Read a Thrift struct, and return its integers and structs by field number. Text is skipped."""
    fields: dict[int, Any] = {}
    number = 0
    while first := ord(stored.read(1)):
        number, kind = number + (first >> 4) if first >> 4 else _read_integer(stored), first & 15
        if kind in INTEGERS:
            fields[number] = _read_integer(stored)
        elif kind == BINARY:
            stored.seek(_read_varint(stored) + stored.tell())
        elif kind == STRUCT and depth < 4:
            fields[number] = _read_struct(stored, depth + 1)
        elif kind not in BOOLEANS:
            raise ValueError("not a page header")
    return fields


def _read_integer(stored: BinaryIO) -> int:
    value = _read_varint(stored)
    return (value >> 1) ^ -(value & 1)


def _read_varint(stored: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = ord(stored.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a page header")

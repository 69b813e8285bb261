"""Arrow IPC: the file format, also called Feather, and the stream format, which `datasets` writes."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, regroup
from prep.errors import UserError
from prep.recipe import Source
from prep.sources.columns import FieldPaths, select_fields
from prep.sources.content import check_file_type, open_seekable, open_stored
from prep.sources.files import CHUNK_BYTES, Slice, SourceFile, as_file
from prep.sources.records import BATCH_BYTES, MOST_RECORDS_IN_A_BATCH, Batch, Reader, Request, share_of
from prep.sources.values import records_from_arrow

FILE_MAGIC, FEATHER_1_MAGIC = b"ARROW1", b"FEA1"
VIEW_FIELDS = 4
"""A string view is so many int32s, of which the first is its length."""
CONTINUATION = b"\xff\xff\xff\xff"
RECORD_BATCH = 3
KIND_FIELD, BODY_SIZE_FIELD = 1, 3
"""The numbers of these fields in the `Message` table of Arrow's Message.fbs."""
LARGEST_HEADER = 64 << 20


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, row = piece.file, 0
    paths: FieldPaths = ()
    with _open(piece) as (schema, batches):
        for batch, stored_bytes in batches:
            if len(batch) and not paths:
                paths = request.find_fields(file, schema)
            wanted = select_fields(pa.Table.from_batches([batch]), paths)
            # Arrow trusts a file's offsets, so corrupt ones would make it read out of bounds.
            wanted.validate(full=True)
            first = row
            for table in _in_pieces(wanted):
                records = records_from_arrow(file, row, table, request, paths)
                share = share_of(stored_bytes, row - first, len(table), len(batch))
                row += len(table)
                yield Batch(records, row, share)


def check(file: SourceFile, request: Request) -> None:
    if not file.compression:
        with _open(Slice.whole(file), in_full=False) as (schema, batches):
            try:
                request.find_fields(file, schema)
            except UserError:
                if any(len(batch) for batch, _ in batches):  # A file with no rows needs no columns.
                    raise


def count_rows(piece: Slice, source: Source) -> int:
    with _open(piece) as (_, batches):
        return sum(len(batch) for batch, _ in batches)


@contextmanager
def _open(
    piece: Slice, in_full: bool = True
) -> Iterator[tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, int]]]]:
    """Yield the schema, and the slice's batches with their approximate stored sizes."""
    file, size = piece.file, piece.file.entry.size
    expected = [(piece.start, piece.stop)] if in_full else []
    check_file_type(file)
    with open_stored(file.entry) as stored:
        magic = file.decompress(stored).read(len(FILE_MAGIC))
    if magic.startswith(FEATHER_1_MAGIC):
        raise UserError(f"{file.shown} is Feather version 1. Write it again as version 2, or as parquet.")
    if magic == FILE_MAGIC:
        with open_seekable(file, expected) as stored:
            reader = pa.ipc.open_file(stored, options=pa.ipc.IpcReadOptions(use_threads=False))
            # Arrow does not report batches' offsets, so each slice takes a proportional share of them.
            count = reader.num_record_batches
            numbers = range(-(-piece.start * count // size), -(-piece.stop * count // size))
            yield reader.schema, ((reader.get_batch(number), size // count) for number in numbers)
        return
    with open_stored(file.entry, expected) as stored:
        messages = as_file(_messages_of(piece, file.decompress(stored)))
        reader = pa.ipc.open_stream(messages, options=pa.ipc.IpcReadOptions(use_threads=False))

        def batches() -> Iterator[tuple[pa.RecordBatch, int]]:
            reached = piece.start
            for batch in reader:
                before, reached = reached, stored.tell()
                yield batch, reached - before

        yield reader.schema, batches()


def _in_pieces(table: pa.Table) -> Iterator[pa.Table]:
    """A stored batch may be of any size, and grows far larger when decoded if its rows share long values."""

    def weigh(rows: pa.Table) -> Int64s:
        return sum((_sizes(column.chunk(0)) for column in rows.columns), np.zeros(len(rows), np.int64))

    for at in range(0, len(table), MOST_RECORDS_IN_A_BATCH):
        yield from regroup([table.slice(at, MOST_RECORDS_IN_A_BATCH)], weigh, BATCH_BYTES)


def _sizes(array: pa.Array) -> Int64s:
    """Return the bytes that each value takes once it is decoded. For nested values, return their average."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        sizes = pa.array(_sizes(array.dictionary)).take(array.indices)
    elif pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(np.asarray(array.run_ends), array.offset + np.arange(len(array)), "right")
        sizes = pa.array(_sizes(array.values)[runs])
    elif kind in (pa.string_view(), pa.binary_view()) and len(array):
        lengths = np.frombuffer(array.buffers()[1], np.int32, VIEW_FIELDS * (array.offset + len(array)))
        sizes = pc.if_else(array.is_valid(), lengths[VIEW_FIELDS * array.offset :: VIEW_FIELDS], 0)
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        sizes = pc.binary_length(array)
    else:
        return np.full(len(array), array.nbytes // max(1, len(array)))
    return np.asarray(sizes.fill_null(0), np.int64)


def _messages_of(piece: Slice, stream: BinaryIO) -> Iterator[bytes]:
    """Yield an Arrow stream of the batches that begin in the slice, with the schema and dictionaries.

    A stream has no index, and Arrow cannot skip a message without reading its body, so sizes are parsed here.
    """
    known = _known_batches(piece.file)
    position = max(offset for offset in list(known) if offset <= piece.start)
    preamble = known[position]
    for start, stop in preamble:
        stream.seek(start)
        yield stream.read(stop - start)
    if position:
        stream.seek(position)
    for prefix, header in _headers(stream):
        start, kind, size = position, _field(header, KIND_FIELD, "<B"), _field(header, BODY_SIZE_FIELD, "<q")
        if size < 0:
            raise pa.ArrowInvalid("a message has a negative size")
        position += len(prefix) + len(header) + size
        if kind != RECORD_BATCH:
            preamble = (*preamble, (start, position))
        elif not piece.file.compression and start >= piece.stop:
            known[start] = preamble
            return
        elif start < piece.start:
            stream.seek(min(position, piece.file.entry.size))
            continue
        yield prefix + header
        yield from (_read_exactly(stream, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))
    if stream.read(1):
        raise pa.ArrowInvalid("there is data after the end of the stream")


@lru_cache(maxsize=128)
def _known_batches(file: SourceFile) -> dict[int, tuple[tuple[int, int], ...]]:
    """Offsets that this process has reached, with the ranges of the schema and dictionaries before each."""
    return {0: ()}


def _headers(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield each message's prefix and header. Raise if a killed writer has left no end marker."""
    while True:
        # Before Arrow 0.15, the prefix was the size alone.
        if (prefix := _read_exactly(stream, 4)) == CONTINUATION:
            prefix += _read_exactly(stream, 4)
        if not (size := int.from_bytes(prefix[-4:], "little")):
            return
        if size > LARGEST_HEADER:
            raise pa.ArrowInvalid("expected the start of a message")
        yield prefix, _read_exactly(stream, size)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("the stream has no end marker")
    return data


def _field(header: bytes, number: int, layout: str) -> int:
    """Read a number from the root table of a FlatBuffer. An omitted field is 0."""
    try:
        (table,) = struct.unpack_from("<I", header)
        vtable = table - struct.unpack_from("<i", header, table)[0]
        slot = 4 + 2 * number
        is_listed = slot < struct.unpack_from("<H", header, vtable)[0]
        offset = struct.unpack_from("<H", header, vtable + slot)[0] if is_listed else 0
        return int(struct.unpack_from(layout, header, table + offset)[0]) if offset else 0
    except struct.error:
        raise pa.ArrowInvalid("a message's header is damaged") from None


READER = Reader((".arrow", ".arrows", ".feather", ".ipc"), read, check, "by_scanning", count_rows=count_rows)

"""Arrow IPC: the file format, also called Feather, and the stream format, which `datasets` writes."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from prep.recipe import Source
from prep.sources.compression import as_file
from prep.sources.content import open_seekable, open_stored, refuse_stand_in_for
from prep.sources.files import Slice, SourceFile
from prep.sources.readers.arrow_stream import messages_of
from prep.sources.readers.reader import Reader
from prep.sources.records import Batch, Request
from prep.sources.values import in_batches, records_from_arrow

FILE_MAGIC = b"ARROW1"
ROWS_AT_A_TIME = 128
"""A stored batch may be of any size, and a dictionary column far larger once it is decoded."""


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, row = piece.file, 0
    with _open(piece) as (schema, batches):
        for batch, stored_bytes in batches:
            names = request.find_columns(file, schema.names) if len(batch) else {}
            wanted = batch.select(sorted({name for name in names.values() if name}))
            # Arrow trusts a file's offsets, and would read outside its memory.
            wanted.validate(full=True)
            pieces = (_decoded(wanted, at) for at in range(0, len(batch), ROWS_AT_A_TIME))
            for table in in_batches(pieces):
                records = records_from_arrow(file, row, table, request, names)
                row += len(table)
                yield Batch(records, row, stored_bytes * len(table) // len(batch))


def check(file: SourceFile, request: Request) -> None:
    if not file.compression:
        with _open(Slice.whole(file), in_full=False) as (schema, batches):
            if not request.is_met_by(schema.names) and any(len(batch) for batch, _ in batches):
                request.find_columns(file, schema.names)


def count_rows(piece: Slice, source: Source) -> int:
    with _open(piece) as (_, batches):
        return sum(len(batch) for batch, _ in batches)


@contextmanager
def _open(
    piece: Slice, in_full: bool = True
) -> Iterator[tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, int]]]]:
    """Give the schema, and the slice's batches with about their stored sizes."""
    file, size = piece.file, piece.file.entry.size
    expected = [(piece.start, piece.stop)] if in_full else []
    refuse_stand_in_for(file)
    with open_stored(file.entry) as stored:
        is_indexed = file.decompress(stored).read(len(FILE_MAGIC)) == FILE_MAGIC
    if is_indexed:
        with open_seekable(file, expected) as stored:
            reader = pa.ipc.open_file(stored, options=pa.ipc.IpcReadOptions(use_threads=False))
            # Arrow tells no batch's offset, so each slice takes its share of them by number.
            count = reader.num_record_batches
            numbers = range(-(-piece.start * count // size), -(-piece.stop * count // size))
            yield reader.schema, ((reader.get_batch(number), size // count) for number in numbers)
        return
    with open_stored(file.entry, expected) as stored:
        messages = as_file(messages_of(piece, file.decompress(stored)))
        reader = pa.ipc.open_stream(messages, options=pa.ipc.IpcReadOptions(use_threads=False))

        def batches() -> Iterator[tuple[pa.RecordBatch, int]]:
            reached = piece.start
            for batch in reader:
                before, reached = reached, stored.tell()
                yield batch, reached - before

        yield reader.schema, batches()


def _decoded(batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
    stored = batch.slice(start, ROWS_AT_A_TIME).columns
    columns = [each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in stored]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


READER = Reader((".arrow", ".arrows", ".feather", ".ipc"), read, check, "by_scanning", count_rows=count_rows)

"""Parquet. A slice holds the row groups that begin in it, so blocks are cut without reading any footer."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from prep.sources.columns import FieldPaths, select_fields
from prep.sources.content import check_file_type, open_seekable, open_stored
from prep.sources.files import Slice, SourceFile
from prep.sources.readers.parquet_pages import start_of, steps
from prep.sources.records import Batch, Reader, Request, share_of
from prep.sources.values import in_batches, records_from_arrow

MAGIC = b"PAR1"
ARROW_SCHEMA = b"ARROW:schema"
ANY_SIZE = 1 << 60


@dataclass(frozen=True)
class _RowGroup:
    number: int
    first_row: int
    rows: int
    start: int
    stored_bytes: int
    wanted_ranges: list[tuple[int, int]]


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file = _as_stored(piece.file)
    known = [] if file.compression else _groups_of(file, request)
    groups = [group for group in known if piece.start <= group.start < piece.stop]
    with open_seekable(file, [span for group in groups for span in group.wanted_ranges]) as stored:
        metadata = _read_footer(stored) if file.compression else _footer(file)
        paths = _paths(file, metadata, request)
        if file.compression:
            groups = _row_groups(metadata, paths)
        # With a buffer, a column is read page by page, and a row group of any size fits in memory.
        parquet = pq.ParquetFile(
            stored, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        for group in groups:
            row = group.first_row
            for table in in_batches(_decoded(parquet, stored, group, paths)):
                records = records_from_arrow(file, row, select_fields(table, paths), request, paths)
                stored_bytes = share_of(group.stored_bytes, row - group.first_row, len(table), group.rows)
                row += len(table)
                yield Batch(records, row, stored_bytes)
            if row != group.first_row + group.rows:
                raise pa.ArrowInvalid(f"row group {group.number} and the footer disagree on the row count")


def _decoded(
    parquet: pq.ParquetFile, stored: BinaryIO, group: _RowGroup, paths: FieldPaths
) -> Iterator[pa.RecordBatch]:
    described = parquet.metadata.row_group(group.number)
    leaves = [
        at
        for at, names in enumerate(parquet.reader.column_paths)
        if any(path and tuple(names[: len(path.names)]) == path.names for path in paths)
    ]
    sizes = steps(stored, group.rows, [described.column(at) for at in leaves])
    for batch in parquet.reader.iter_batches(next(sizes, 1), [group.number], leaves, use_threads=False):
        yield batch
        parquet.reader.set_batch_size(next(sizes, 1))  # pyarrow looks this up anew for each batch.


def check(file: SourceFile, request: Request) -> None:
    if not (file := _as_stored(file)).compression:
        _paths(file, _footer(file), request)


def find_rows(piece: Slice) -> range:
    file = _as_stored(piece.file)
    with open_seekable(file) as stored:
        groups = _row_groups(pq.read_metadata(stored), ())
    groups = [group for group in groups if file.compression or piece.start <= group.start < piece.stop]
    return range(groups[0].first_row, groups[-1].first_row + groups[-1].rows) if groups else range(0)


def _as_stored(file: SourceFile) -> SourceFile:
    """In a name such as `a.parquet.gzip`, the suffix usually describes the pages and not the whole file."""
    if not file.compression:
        return file
    with open_stored(file.entry) as stored:
        if stored.read(len(MAGIC)) == MAGIC:
            return replace(file, compression=None)
    check_file_type(file)
    return file


def _paths(file: SourceFile, metadata: pq.FileMetaData, request: Request) -> FieldPaths:
    """Find the wanted columns. A file with no rows does not need to have them."""
    has_rows = any(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
    return request.find_fields(file, metadata.schema.to_arrow_schema()) if has_rows else ()


@lru_cache(maxsize=16)
def _footer(file: SourceFile) -> pq.FileMetaData:
    with open_stored(file.entry) as stored:
        try:
            return _read_footer(stored)
        except pa.ArrowInvalid:
            check_file_type(file)
            raise


def _read_footer(stored: BinaryIO) -> pq.FileMetaData:
    """Read the footer, but give each column that was written as an Arrow dictionary the type of its values.

    Otherwise pyarrow collects all of a row group's values, and copies them into every batch. It has no
    option against that, so the Arrow schema in the footer is replaced by one of the same size.
    """
    metadata = pq.read_metadata(stored)
    schema = metadata.schema.to_arrow_schema()
    if (plain := list(map(_without_dictionaries, schema))) == list(schema):
        return metadata
    old = metadata.metadata[ARROW_SCHEMA]
    new = base64.b64encode(pa.schema(plain).serialize().to_pybytes().ljust(len(base64.b64decode(old)), b"\0"))
    if len(new) != len(old):
        return metadata
    metadata.write_metadata_file(footer := pa.BufferOutputStream())
    return pq.read_metadata(pa.BufferReader(footer.getvalue().to_pybytes().replace(old, new)))


def _without_dictionaries(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_dictionary(kind):
        return field.with_type(kind.value_type)
    inner = [kind.field(at) for at in range(kind.num_fields)]
    if (plain := list(map(_without_dictionaries, inner))) == inner:
        return field
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(plain))
    return field.with_type(pa.map_(*plain[0].type) if pa.types.is_map(kind) else pa.list_(*plain))


@lru_cache(maxsize=16)
def _groups_of(file: SourceFile, request: Request) -> list[_RowGroup]:
    groups = _row_groups(_footer(file), _paths(file, _footer(file), request))
    if stray := next((group for group in groups if not 0 <= group.start < file.entry.size), None):
        raise pa.ArrowInvalid(f"row group {stray.number} is outside the file")  # No slice would read it.
    return groups


def _row_groups(metadata: pq.FileMetaData, paths: FieldPaths) -> list[_RowGroup]:
    _check_chunks(metadata)
    prefixes = tuple(".".join([*path.names, ""]) for path in paths if path)
    groups, first_row = [], 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if not group.num_rows:
            continue
        chunks = [group.column(at) for at in range(group.num_columns)]
        wanted = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        groups.append(
            _RowGroup(
                number,
                first_row,
                group.num_rows,
                start=min(map(start_of, chunks), default=-1),
                stored_bytes=sum(chunk.total_compressed_size for chunk in chunks),
                wanted_ranges=[(start_of(c), start_of(c) + c.total_compressed_size) for c in wanted],
            )
        )
        first_row += group.num_rows
    if metadata.num_rows not in (first_row, 0):  # Early Rust writers left this count at 0.
        raise pa.ArrowInvalid("its row groups and its footer disagree on the row count")
    return groups


def _check_chunks(metadata: pq.FileMetaData) -> None:
    """Raise `OSError` where `metadata.row_group(...).column(...)` would abort the process.

    That happens if the footer describes a column chunk wrongly. pyarrow decodes the same descriptions to plan
    its reads, and there it raises instead. So plan to read a closed file, and ignore the first read's error.
    """
    groups = [number for number in range(metadata.num_row_groups) if metadata.row_group(number).num_rows]
    with pa.BufferReader(pa.foreign_buffer(0, ANY_SIZE)) as nothing:
        parquet = pq.ParquetFile(nothing, metadata=metadata, pre_buffer=True)
    with suppress(pa.ArrowInvalid):
        next(parquet.iter_batches(1, groups, use_threads=False), None)


READER = Reader((".parquet", ".parq", ".pq"), read, check, "anywhere", find_rows=find_rows)

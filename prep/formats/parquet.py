"""Formats that are parquet files of rows, and the first of them: the columns that `transformers` takes."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property, lru_cache, partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prep import storage
from prep.arrays import Flags, Int64s, Tokens, offsets_of, one_array, regroup
from prep.formats.format import Chunk, Contents, ScannedChunk, ShardFile, ShardShape, TokenFormat, read_range
from prep.formats.list_writer import ListColumn, ListWriter

TOKENS_IN_A_ROW_GROUP = 1 << 20
ROW_GROUPS_KEPT = 64
"""How many decoded row groups each process caches."""
SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8()), "labels": pa.list_(pa.int64())}
)
POSITIONS = pa.field("position_ids", pa.list_(pa.int32()))
IGNORED_LABEL = -100


class ParquetRows(TokenFormat):
    """A row for each document or packed row. Every column holds lists, and the first is `input_ids`."""

    suffix = ".parquet"
    val_word = "validation"
    whole_documents = True
    by_document: Sequence[str] = ()
    """The columns with a value for each document of a row. The others have one for each token."""
    carries_loss_masks = True
    loss_column = "labels"

    def loss_mask_in(self, values: NDArray[Any]) -> Flags:
        """Take the values of `loss_column` for whole rows, end to end."""
        is_trained: Flags = values != IGNORED_LABEL
        return is_trained

    @abstractmethod
    def schema(self, shape: ShardShape) -> pa.Schema: ...

    @abstractmethod
    def values(self, shape: ShardShape, chunk: Chunk) -> list[NDArray[Any]]:
        """Return each column's values, for all rows end to end. The chunk's tokens are int32."""

    @abstractmethod
    def packed_contents(self, shape: ShardShape, rows: pa.Table, first_row: int) -> Contents | None:
        """Return the documents of some packed rows, if the columns tell. Raise ValueError at nonsense."""

    def write(self, sink: storage.Sink, shape: ShardShape, chunks: Iterable[Chunk]) -> None:
        schema = self.schema(shape)
        writer = ListWriter(sink, schema)
        for group in regroup(map(_as_table, chunks), _lengths, TOKENS_IN_A_ROW_GROUP):
            lengths = (group["contents" if name in self.by_document else "ids"] for name in schema.names)
            values = self.values(shape, _as_chunk(group))
            writer.write_row_group(list(map(ListColumn, map(list_lengths, lengths), values)))
        writer.finish()

    def reader(self, file: ShardFile, shape: ShardShape) -> "_ParquetShardReader":
        return _ParquetShardReader(self, file, shape)

    def loss_mask_reader(self, file: ShardFile, shape: ShardShape) -> "_ParquetLossMaskReader":
        return _ParquetLossMaskReader(self, file, shape)


class Parquet(ParquetRows):
    short_rows = "padded"

    def schema(self, shape: ShardShape) -> pa.Schema:
        return SCHEMA.append(POSITIONS) if shape.row_fill == "padded" else SCHEMA

    def values(self, shape: ShardShape, chunk: Chunk) -> list[NDArray[Any]]:
        ids, labels = chunk.tokens, labels_of(chunk)
        if shape.row_fill != "padded" or not chunk.contents:
            return [ids, np.ones(len(ids), np.int8), labels]
        lengths, is_padding = chunk.contents
        is_text, starts = np.repeat(~is_padding, lengths), offsets_of(lengths)[:-1].astype(np.int32)
        positions = np.arange(len(ids), dtype=np.int32) - np.repeat(starts, lengths)
        return [ids, is_text.view(np.int8), np.where(is_text, labels, IGNORED_LABEL), positions]

    def packed_contents(self, shape: ShardShape, rows: pa.Table, first_row: int) -> Contents | None:
        if shape.row_fill != "padded":
            return None
        offsets = offsets_of(list_lengths(rows["input_ids"]))
        starts = np.union1d(np.flatnonzero(list_values(rows["position_ids"]) == 0), offsets)
        ends_row = np.isin(starts[1:], offsets)
        return Contents(np.diff(starts), ends_row & (list_values(rows["attention_mask"])[starts[:-1]] == 0))


def labels_of(chunk: Chunk) -> NDArray[Any]:
    """Labels are not shifted: the model does that. The chunk's tokens are int32."""
    return chunk.tokens if chunk.loss_mask is None else np.where(chunk.loss_mask, chunk.tokens, IGNORED_LABEL)


class RowGroups:
    """A parquet file, read one row group at a time. It keeps the footer, but no open file."""

    def __init__(self, open_: Callable[[], AbstractContextManager[BinaryIO]], columns: Iterable[str]) -> None:
        self._open = open_
        with open_() as stream:
            self.footer: pq.FileMetaData = pq.read_metadata(stream)
            self.require(columns)
            self.groups = [self.footer.row_group(number) for number in range(self.footer.num_row_groups)]
            if sum(group.num_rows for group in self.groups) != self.footer.num_rows:
                raise ValueError("its footer's counts of rows disagree")

    def require(self, columns: Iterable[str]) -> None:
        present = self.footer.schema.to_arrow_schema().names
        if missing := [name for name in columns if name not in present]:
            raise ValueError(f"it has no column {missing[0]}")

    def read(self, group: int, columns: Sequence[str]) -> pa.Table:
        with self._open() as stream:
            parquet = pq.ParquetFile(stream, metadata=self.footer, pre_buffer=False)
            # Arrow's threads would not survive a DataLoader's fork.
            rows = parquet.read_row_group(group, columns, use_threads=False)
            if (rows.column_names, len(rows)) != (list(columns), self.groups[group].num_rows):
                raise ValueError(f"its row group {group} is not what its footer describes")
            return rows

    def value_counts(self, first: pa.Field, total: int) -> Int64s:
        """Return how many values the first column has in each group. They must add up to `total`."""
        with self._open():  # It reports errors as damage to the file.
            if self.footer.schema.to_arrow_schema().field(0) != first:
                raise ValueError(f"its first column is not {first.name}, of the type {first.type}")
            # If a column's entry in the footer is damaged, asking pyarrow for it aborts the process. A read
            # raises an error instead. So first begin a read, and stop it once it has passed the footer.
            unreadable = pq.ParquetFile(_NoBytes(), metadata=self.footer, pre_buffer=False)
            for group in range(len(self.groups)):
                with suppress(_NoBytesError):
                    unreadable.reader.read_row_group(group, [0], use_threads=False)
            counts = np.array([group.column(0).num_values for group in self.groups], np.int64)
            if counts.sum() != total:
                raise ValueError(f"it holds {counts.sum():,} tokens, not {total:,}")
        return counts


class _NoBytesError(Exception):
    pass


class _NoBytes(io.RawIOBase):
    """A file of unlimited size that cannot be read."""

    def readable(self) -> bool:
        return True

    def seek(self, *_: int) -> int:
        return 0

    def tell(self) -> int:
        return 1 << 60

    def read(self, *_: int) -> bytes:
        raise _NoBytesError


class _ParquetShardReader:
    def __init__(self, format_: ParquetRows, file: ShardFile, shape: ShardShape) -> None:
        self._format, self._file, self._shape = format_, RowGroups(file.open, ["input_ids"]), shape

    @cached_property
    def _starts(self) -> Int64s:
        return offsets_of(self._file.value_counts(SCHEMA.field(0), self._shape.tokens))

    def __getitem__(self, tokens: slice, /) -> Tokens:
        ids = partial(_ids, self._file, self._shape.dtype)
        return read_range(self._starts, ids, tokens.start, tokens.stop)

    def scan(self) -> Iterator[ScannedChunk]:
        columns, first_row = self._format.schema(self._shape).names, 0
        self._file.require(columns)
        for group in range(len(self._file.groups)):
            rows = self._file.read(group, columns)
            yield _checked(self._format, self._shape, rows, first_row)
            first_row += len(rows)


class _ParquetLossMaskReader:
    def __init__(self, format_: ParquetRows, file: ShardFile, shape: ShardShape) -> None:
        self._format, self._file = format_, RowGroups(file.open, ["input_ids", format_.loss_column])
        self._starts = offsets_of(self._file.value_counts(SCHEMA.field(0), shape.tokens))
        self._open = file.open

    def __getitem__(self, tokens: slice, /) -> Flags:
        return read_range(self._starts, partial(_loss_mask, self), tokens.start, tokens.stop)

    def read_group(self, group: int) -> Flags:
        name = self._format.loss_column
        values = np.from_dlpack(one_array(self._file.read(group, [name])[name]).flatten())
        if len(values) != self._starts[group + 1] - self._starts[group]:
            with self._open():  # It reports the error as damage to the file.
                raise ValueError(f"its row group {group} has {name} of another length than input_ids")
        loss_mask = self._format.loss_mask_in(values)
        loss_mask.flags.writeable = False  # Callers get views of the cached array.
        return loss_mask


_loss_mask = lru_cache(ROW_GROUPS_KEPT)(_ParquetLossMaskReader.read_group)


@lru_cache(ROW_GROUPS_KEPT)
def _ids(file: RowGroups, dtype: str, group: int) -> Tokens:
    ids = one_array(file.read(group, ["input_ids"])["input_ids"]).flatten()
    tokens: Tokens = np.from_dlpack(ids).astype(dtype)
    tokens.flags.writeable = False  # Callers get views of the cached array.
    return tokens


def _checked(format_: ParquetRows, shape: ShardShape, rows: pa.Table, first_row: int) -> ScannedChunk:
    """Return a row group's tokens. Raise unless its other columns are what `write` derives from them."""
    lengths = list_lengths(rows["input_ids"])
    if most := shape.row_length:
        least = 1 if shape.row_fill == "ragged" else most
        if ((lengths < least) | (lengths > most)).any():
            raise ValueError(f"it has a row that is not of {'1 to ' if least < most else ''}{most:,} tokens")
    for name in rows.column_names:
        if name not in format_.by_document and (differs := list_lengths(rows[name]) != lengths).any():
            raise ValueError(f"its row {first_row + differs.argmax():,} has {name} of another length")
    contents = format_.packed_contents(shape, rows, first_row) if most else Contents.of_documents(lengths)
    ids = list_values(rows["input_ids"])
    loss_mask = format_.loss_mask_in(list_values(rows[format_.loss_column])) if shape.has_loss_mask else None
    derived = format_.values(shape, Chunk(ids, lengths, contents, loss_mask))
    for name, right in zip(rows.column_names, derived, strict=True):
        if (differs := (stored := list_values(rows[name])) != right).any():
            offsets = offsets_of(list_lengths(rows[name]))
            row = np.searchsorted(offsets, at := differs.argmax(), "right") - 1
            place = f"its row {first_row + row:,}, {name}[{at - offsets[row]}]"
            raise ValueError(f"in {place} is {stored[at]}, not {right[at]}")
    # Not narrowed to the shard's width, which would hide a negative id or one that is too large.
    return ScannedChunk(ids.astype(np.uint32), contents, len(rows), loss_mask)


def parquet_writer(sink: storage.Sink, schema: pa.Schema, **options: object) -> pq.ParquetWriter:
    return pq.ParquetWriter(pa.PythonFile(sink, "w"), schema, compression="zstd", **options)


def list_lengths(column: pa.ChunkedArray) -> Int64s:
    return np.asarray(pc.list_value_length(column))


def list_values(column: pa.ChunkedArray) -> NDArray[Any]:
    return np.asarray(pc.list_flatten(column))


def _as_table(chunk: Chunk) -> pa.Table:
    """Put a chunk in a form that can be cut between any two rows."""
    offsets = offsets_of(chunk.lengths)
    # The lengths of each row's documents, and the length of its padding as a negative number.
    lengths, is_padding = chunk.contents or Contents.of_documents(chunk.lengths)
    firsts = np.searchsorted(offsets_of(lengths), offsets)
    contents = pa.LargeListArray.from_arrays(firsts, np.where(is_padding, -lengths, lengths))
    columns = {"ids": pa.LargeListArray.from_arrays(offsets, chunk.tokens), "contents": contents}
    if chunk.loss_mask is not None:
        columns["loss_mask"] = pa.LargeListArray.from_arrays(offsets, chunk.loss_mask.view(np.uint8))
    return pa.table(columns)


def _as_chunk(rows: pa.Table) -> Chunk:
    signed = list_values(rows["contents"])
    ids: NDArray[Any] = list_values(rows["ids"]).astype(np.int32)
    loss_mask = list_values(rows["loss_mask"]).view(np.bool_) if "loss_mask" in rows.column_names else None
    return Chunk(ids, _lengths(rows), Contents(np.abs(signed), signed < 0), loss_mask)


def _lengths(rows: pa.Table) -> Int64s:
    return list_lengths(rows["ids"])

"""Formats that hold documents as text, with their other columns, and no tokens."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from backports import zstd

from prep import storage
from prep.arrays import Int64s, from_binary, one_array, regroup
from prep.formats.column_types import ColumnType
from prep.formats.format import Format, ShardFile
from prep.formats.json_values import from_typed_json
from prep.formats.parquet import RowGroups
from prep.recipe import Compression
from prep.records import COLUMNS, TEXT
from prep.sources.files import DECOMPRESSORS

OWN_COLUMNS = pa.schema({"text": pa.string(), "id": pa.string(), "token_count": pa.int64()})
BYTES_IN_A_GROUP = 8 << 20
"""Of a row group, or of what a compressor gets at once. Like `ROW_WEIGHT`, it decides stored bytes."""
ROW_WEIGHT = 64
ZSTD_LEVEL = 3
SUFFIXES = {"zstd": ".zst", "gzip": ".gz", "none": ""}

ColumnTypes = Mapping[str, ColumnType]


@dataclass(frozen=True)
class TextFormat(Format):
    compression: Compression = "zstd"

    val_word = "validation"
    whole_documents = True
    version = 3
    payloads = (TEXT, COLUMNS)
    has_types: ClassVar[bool]
    """Whether it needs each column's type before it writes, and keeps the types that JSON lacks."""

    def with_compression(self, compression: Compression) -> Self:
        return replace(self, compression=compression)

    def write(self, sink: storage.Sink, documents: Iterable[pa.Table], types: ColumnTypes) -> None:
        """The tables have `id`, `token_count` and the payloads `TEXT` and `COLUMNS`."""
        # The same bytes must come of any batches, and both parquet and compressors can show their edges.
        self._write_groups(sink, regroup(documents, _weights, BYTES_IN_A_GROUP), types)

    @abstractmethod
    def _write_groups(self, sink: storage.Sink, groups: Iterable[pa.Table], types: ColumnTypes) -> None: ...

    @abstractmethod
    def read(self, file: ShardFile) -> Iterator[pa.Table]:
        """Yield the `OWN_COLUMNS`, a few MB at a time. Raise ValueError if they are not all there."""


class TextJsonl(TextFormat):
    has_types = False

    @property
    def suffix(self) -> str:  # type: ignore[override]
        return f".jsonl{SUFFIXES[self.compression]}"

    def _write_groups(self, sink: storage.Sink, groups: Iterable[pa.Table], types: ColumnTypes) -> None:
        with _compressing(sink, self.compression) as write:
            for group in groups:
                write(_lines(group))

    def read(self, file: ShardFile) -> Iterator[pa.Table]:
        with file.open() as stored:
            decompress = DECOMPRESSORS.get(SUFFIXES[self.compression])
            stream: BinaryIO = decompress(stored) if decompress else stored
            try:
                while lines := stream.readlines(BYTES_IN_A_GROUP):
                    yield _complete(pa.Table.from_pylist(list(map(orjson.loads, lines)), OWN_COLUMNS))
            except (zstd.ZstdError, TypeError, OverflowError) as error:
                raise ValueError(f"it is not JSON Lines of documents: {error}") from None


class TextParquet(TextFormat):
    suffix = ".parquet"
    has_types = True

    def _write_groups(self, sink: storage.Sink, groups: Iterable[pa.Table], types: ColumnTypes) -> None:
        schema = pa.schema([*OWN_COLUMNS, *((name, each.arrow_type) for name, each in types.items())])
        # Texts and ids do not repeat, and nobody filters by a range of texts.
        others = [name for name in types if not pa.types.is_nested(schema.field(name).type)]
        options = {"use_dictionary": others, "write_statistics": ["id", "token_count", *others]}
        file = pa.PythonFile(sink, "w")
        with pq.ParquetWriter(file, schema, compression=self.compression, **options) as writer:
            for group in groups:
                records = list(map(from_typed_json, group[COLUMNS].to_pylist())) if types else []
                columns = [
                    one_array(group[TEXT]).view(pa.large_string()),
                    one_array(group["id"]),
                    one_array(group["token_count"]),
                    *(each.array([record.get(name) for record in records]) for name, each in types.items()),
                ]
                writer.write_table(pa.table(columns, schema.names).cast(schema))

    def read(self, file: ShardFile) -> Iterator[pa.Table]:
        groups = RowGroups(file.open, OWN_COLUMNS.names)
        for number in range(len(groups.groups)):
            yield _complete(groups.read(number, OWN_COLUMNS.names).select(OWN_COLUMNS.names))


def types_of(columns: pa.Array | pa.ChunkedArray) -> ColumnType:
    """Find the type of some documents' `COLUMNS`."""
    return ColumnType.of(list(map(from_typed_json, columns.to_pylist())))


def ids_of(index: pa.Table) -> pa.ChunkedArray:
    """Return the ids for some rows of the index. A document that has none is named after its origin."""
    if not index["id"].null_count:
        return index["id"]
    origin = index["source"], index["file"], index["row"].cast(pa.string())
    return pc.coalesce(index["id"], pc.binary_join_element_wise(*origin, "/", null_handling="skip"))


def _weights(documents: pa.Table) -> Int64s:
    text, columns = (np.asarray(pc.binary_length(documents[name])) for name in (TEXT, COLUMNS))
    weights: Int64s = text + columns + ROW_WEIGHT
    return weights


def _complete(documents: pa.Table) -> pa.Table:
    for field in OWN_COLUMNS:
        if documents[field.name].type != field.type or documents[field.name].null_count:
            raise ValueError(f"it has a document whose {field.name} is missing or of another type")
    documents.validate(full=True)
    return documents


def _lines(documents: pa.Table) -> memoryview:
    from prep.formats.json_strings import escaped  # It loads the compiler.

    def escape(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return pa.chunked_array(map(escaped, column.chunks), pa.large_binary())

    # The columns' object continues ours. Its opening brace becomes a comma, unless it is empty.
    columns = documents[COLUMNS]
    pieces = [
        *(b'{"text":"', escape(documents[TEXT])),
        *(b'","id":"', escape(documents["id"].cast(pa.large_string()))),
        *(b'","token_count":', documents["token_count"].cast(pa.large_string()).cast(pa.large_binary())),
        pc.if_else(pc.equal(pc.binary_length(columns), 2), b"", b",").cast(pa.large_binary()),
        *(pc.binary_replace_slice(columns, 0, 1, b""), b"\n"),
    ]
    scalars = (pa.scalar(each, pa.large_binary()) if type(each) is bytes else each for each in (*pieces, b""))
    return from_binary(one_array(pc.binary_join_element_wise(*scalars)), np.dtype(np.uint8)).data


class _StaysOpen:
    """Arrow's compressor closes what it writes to, and a sink has no `close`."""

    closed = False

    def __init__(self, sink: storage.Sink) -> None:
        self.write = sink.write

    def close(self) -> None:
        pass

    flush = close


@contextmanager
def _compressing(sink: storage.Sink, compression: Compression) -> Iterator[Callable[[memoryview], object]]:
    """Write one frame or member, since some readers stop after the first without a word."""
    if compression == "none":
        yield sink.write
    elif compression == "gzip":
        # Arrow brings its own zlib. Python uses the system's, and their bytes differ.
        with pa.CompressedOutputStream(pa.PythonFile(_StaysOpen(sink), "w"), "gzip") as stream:
            yield stream.write
    else:
        keys = zstd.CompressionParameter
        compressor = zstd.ZstdCompressor(options={keys.compression_level: ZSTD_LEVEL, keys.checksum_flag: 1})
        yield lambda data: sink.write(compressor.compress(data))
        sink.write(compressor.flush())

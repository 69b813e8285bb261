"""Formats that hold documents as text, with their other columns, and no tokens."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar, Protocol, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from backports import zstd
from zlib_ng import zlib_ng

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
MIXTURE_SOURCE = "mixture_source"
"""The documents of a mixture also have this column, with the name of their source."""
ORIGIN = ("source", "file", "row")
BYTES_IN_A_GROUP = 8 << 20
"""Of a row group, or of the lines that are read at once."""
BYTES_WRITTEN_AT_ONCE = 1 << 20
"""Of JSON Lines. So few stay in the CPU's cache while they are escaped, joined, compressed and hashed."""
ROW_WEIGHT = 64
"""What a document counts for besides its payloads. Like the two sizes above, it decides stored bytes."""
ZSTD_LEVEL = GZIP_LEVEL = 3
_WITH_GZIP_HEADER = 16 + zlib_ng.MAX_WBITS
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

    @abstractmethod
    def write(self, sink: storage.Sink, documents: Iterable[pa.Table], types: ColumnTypes) -> None:
        """The tables have `id`, `token_count`, `MIXTURE_SOURCE` and the payloads `TEXT` and `COLUMNS`.

        The bytes must not depend on where one table ends. Parquet and compressors can both show such edges,
        so a format first cuts the documents into groups of its own.
        """

    @abstractmethod
    def read(self, file: ShardFile) -> Iterator[pa.Table]:
        """Yield the `OWN_COLUMNS`, a few MB at a time. Raise ValueError if they are not all there."""


class TextJsonl(TextFormat):
    has_types = False

    @property
    def suffix(self) -> str:  # type: ignore[override]
        return f".jsonl{SUFFIXES[self.compression]}"

    def write(self, sink: storage.Sink, documents: Iterable[pa.Table], types: ColumnTypes) -> None:
        compressor = None if self.compression == "none" else _compressor(self.compression)
        for lines in map(_lines, regroup(documents, _weights, BYTES_WRITTEN_AT_ONCE)):
            sink.write(compressor.compress(lines) if compressor else lines)
        if compressor:
            sink.write(compressor.flush())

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

    def write(self, sink: storage.Sink, documents: Iterable[pa.Table], types: ColumnTypes) -> None:
        schema = pa.schema([*OWN_COLUMNS, *((name, each.arrow_type) for name, each in types.items())])
        # Texts and ids do not repeat, and nobody filters by a range of texts.
        others = [name for name in types if not pa.types.is_nested(schema.field(name).type)]
        options = {"use_dictionary": others, "write_statistics": ["id", "token_count", *others]}
        file = pa.PythonFile(sink, "w")
        with pq.ParquetWriter(file, schema, compression=self.compression, **options) as writer:
            for group in regroup(documents, _weights, BYTES_IN_A_GROUP):
                records = list(map(from_typed_json, group[COLUMNS].to_pylist())) if types else []
                columns = {name: one_array(group[name]) for name in ("id", "token_count", MIXTURE_SOURCE)}
                columns["text"] = one_array(group[TEXT]).view(pa.large_string())
                for name in types.keys() - columns.keys():
                    columns[name] = types[name].array([record.get(name) for record in records])
                writer.write_table(pa.table(columns).select(schema.names).cast(schema))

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
    origin = (index[name].cast(pa.string()) for name in ORIGIN if name in index.column_names)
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
        return pa.chunked_array(map(escaped, column.cast(pa.large_binary()).chunks), pa.large_binary())

    # The columns' object continues ours. Its opening brace becomes a comma, unless it is empty.
    columns, sources = documents[COLUMNS], documents[MIXTURE_SOURCE]
    pieces = [
        *(b'{"text":"', escape(documents[TEXT])),
        *(b'","id":"', escape(documents["id"])),
        *(b'","token_count":', documents["token_count"].cast(pa.large_string()).cast(pa.large_binary())),
        *(() if sources.null_count else (f',"{MIXTURE_SOURCE}":"'.encode(), escape(sources), b'"')),
        pc.if_else(pc.equal(pc.binary_length(columns), 2), b"", b",").cast(pa.large_binary()),
        *(pc.binary_replace_slice(columns, 0, 1, b""), b"\n"),
    ]
    scalars = (pa.scalar(each, pa.large_binary()) if type(each) is bytes else each for each in (*pieces, b""))
    return from_binary(one_array(pc.binary_join_element_wise(*scalars)), np.dtype(np.uint8)).data


class _Compressor(Protocol):
    def compress(self, data: memoryview, /) -> bytes: ...

    def flush(self) -> bytes: ...


def _compressor(compression: Compression) -> _Compressor:
    """Each writes one frame or member, since some readers stop after the first without a word."""
    if compression == "gzip":
        # Python's zlib is whichever the system has. ISA-L is faster, but its bytes depend on the CPU.
        return zlib_ng.compressobj(GZIP_LEVEL, wbits=_WITH_GZIP_HEADER)
    keys = zstd.CompressionParameter
    return zstd.ZstdCompressor(options={keys.compression_level: ZSTD_LEVEL, keys.checksum_flag: 1})

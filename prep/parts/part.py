"""A part: one file in scratch, with the records of a block and their payloads.

    prefix | table of records, as Arrow IPC | one payload of all documents | the next payload | ...

The table has a row for every record, kept or not: `file`, `row`, `id`, `reason`, `detail`, `text_bytes`,
`tokens` (0 if it was dropped), and any note and key columns.

A payload is what the output stores of each document: its ids, or its text and its other columns. The steps
that move documents move all their payloads, whatever those are.

A part that `prep.shape` makes may be only a table, whose payloads are in other parts' files. It then has more
columns: where each record's tokens `start`, and perhaps its `document` number and how many of that
document's tokens it has `skipped`.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest as checksum

from prep import storage
from prep.arrays import Int64s, as_binary, from_binary, offsets_of, with_columns
from prep.parts.payload import DamagedPartError, Extent, Payload, page_checksums, read_scratch
from prep.parts.spans import Segments
from prep.records import BY_TOKEN_PREFIX, PAYLOAD_PREFIX, columns_under

VERSION = 5
"""It goes into every part's name. Raise it when the same input would give other bytes."""
PREFIX = struct.Struct("<QQ")
"""The table's size and checksum."""
FIRST_READ_BYTES = 1 << 20
OWN_FILE = ""
"""In a stored table, the URI of an extent that follows it. Such an extent counts from the table's end."""
AT, SIZE = "at:", "size:"
"""These and a payload's name are the columns that place each record in it, unless it goes by token."""
NO_RECORDS = pa.schema(
    dict.fromkeys(("file", "id", "reason", "detail"), pa.string())
    | dict.fromkeys(("row", "text_bytes", "tokens"), pa.int64())
).empty_table()


@dataclass(frozen=True)
class Reading:
    """How a part was made, and how far into its block it reaches."""

    is_last: bool = True
    rows: int = 0
    """The rows of the block so far."""
    stored_bytes: int = 0
    reference_bytes: int = 0
    """How much of the text the reference engine encoded."""


@dataclass(frozen=True)
class Part:
    records: pa.Table
    reading: Reading
    payloads: dict[str, Payload]
    uri: str
    """Where it is stored. After `store_with_table`, where the part with the first table is."""

    @classmethod
    def store(cls, uri: str, records: pa.Table, reading: Reading) -> "Part":
        """The payloads are the columns of `records` that are named so. Their type is `large_binary`."""
        tokens, payloads, at = int(np.asarray(records["tokens"]).sum()), {}, 0
        content: list[memoryview] = []
        for name, column in columns_under(PAYLOAD_PREFIX, records).items():
            chunks = [from_binary(chunk, np.dtype(np.uint8)).data for chunk in column.chunks]
            size, records = sum(map(len, chunks)), records.drop_columns(name)
            width = size // max(1, tokens) if name.startswith(BY_TOKEN_PREFIX) else None
            if width is None:
                sizes = np.asarray(pc.binary_length(column))
                records = with_columns(records, {AT + name: offsets_of(sizes)[:-1], SIZE + name: sizes})
            payloads[name] = Payload(width, [Extent(OWN_FILE, at, 0, size, page_checksums(chunks))])
            content, at = content + chunks, at + size
        return cls._from_table(uri, _write(uri, records, {"reading": reading, "payloads": payloads}, content))

    @staticmethod
    def store_table(uri: str, records: pa.Table, payloads: dict[str, Payload]) -> None:
        """Store a part whose records point into other files."""
        _write(uri, records, {"reading": Reading(), "payloads": payloads}, [])

    def store_with_table(self, uri: str, records: pa.Table) -> "Part":
        """Store a new part that has another table, and points to this part's payloads."""
        about = {name: value for name, value in vars(self).items() if name != "records"}
        return self._from_table(uri, _write(uri, records, about, []))

    @classmethod
    def open(cls, uri: str) -> "Part":
        """Read all but the payloads."""
        head = memoryview(read_scratch(uri, 0, FIRST_READ_BYTES))
        size, expected = PREFIX.unpack(bytes(head[: PREFIX.size]).ljust(PREFIX.size, b"\0"))
        table = head[PREFIX.size : PREFIX.size + size]
        if len(head) == FIRST_READ_BYTES and len(table) < size < 1 << 32:
            # From its start again: joining two pieces would copy all of a large table.
            table = memoryview(read_scratch(uri, PREFIX.size, PREFIX.size + size))
        if checksum(table) != expected:
            raise DamagedPartError(f"{uri} is damaged.")
        return cls._from_table(uri, table)

    @classmethod
    def _from_table(cls, uri: str, table: memoryview) -> "Part":
        records = pa.ipc.open_stream(table).read_all()
        about = orjson.loads(records.schema.metadata[b"part"])

        def placed(extent: Extent) -> Extent:
            if extent.uri != OWN_FILE:
                return extent
            return replace(extent, uri=uri, at=PREFIX.size + len(table) + extent.at)

        payloads = {
            name: Payload(each["width"], [placed(Extent(**extent)) for extent in each["extents"]])
            for name, each in about["payloads"].items()
        }
        return cls(records, Reading(**about["reading"]), payloads, about.get("uri", uri))

    @property
    def lengths(self) -> Int64s:
        return np.asarray(self.records["tokens"])

    def check_payloads(self) -> None:
        for payload in self.payloads.values():
            for extent in payload.extents:
                extent.fetch()

    def read(self, segments: Segments, *names: str) -> dict[str, pa.LargeBinaryArray]:
        """Return these payloads, or else all, with a value for each segment.

        Only a payload by token can be read in pieces.
        """
        columns = {}
        for name in names or self.payloads:
            if (width := self.payloads[name].width) is not None:
                starts, sizes = segments.source * width, segments.length * width
            else:
                starts, sizes = (np.asarray(self.records[key + name])[segments.record] for key in (AT, SIZE))
            columns[name] = as_binary(self.payloads[name].read(starts, sizes), offsets_of(sizes))
        return columns


@storage.retry_broken_transfers
def _write(
    uri: str, records: pa.Table, about: dict[str, object], payloads: Sequence[memoryview]
) -> memoryview:
    """Return the table as it was stored."""
    records = records.combine_chunks().replace_schema_metadata({"part": orjson.dumps(about)})
    table = memoryview(to_ipc(records)).cast("B")
    # There is no need to wait for the disk: the checksums find whatever a power cut damages.
    with storage.create(uri, durable=False) as sink:
        sink.write(PREFIX.pack(len(table), checksum(table)))
        for data in (table, *payloads):
            sink.write(data)
    return table


def to_ipc(table: pa.Table) -> pa.Buffer:
    def write_to(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    write_to(measured := pa.MockOutputStream())  # A buffer that grows is copied again and again.
    write_to(pa.FixedSizeBufferWriter(buffer := pa.allocate_buffer(measured.size())))
    return buffer


def narrowest_dtype(id_limit: int) -> np.dtype[np.uint16] | np.dtype[np.uint32]:
    """Return the type in which parts store a tokenizer's ids."""
    return np.dtype(np.uint16) if id_limit <= 1 << 16 else np.dtype(np.uint32)

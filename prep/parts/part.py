"""A part: one file in scratch, with the records of a block and their payloads.

    prefix | table of records, as Arrow IPC | one payload of all documents | the next payload | ...

The table has a row for every record, kept or not: `file`, `row`, `id`, `reason`, `detail`, `text_bytes`,
`tokens` (0 if it was dropped), and any note and key columns.

A payload is what the output stores of each document: its ids, or its text and its other columns. The steps
that move documents move all their payloads, whatever those are. Each page of a payload has its own checksum,
so a reader that needs a few documents fetches little and can still trust it.

A part that `prep.shape` makes may have more columns: each record's `document` number, how many of that
document's tokens it has `skipped`, and where its tokens `start`, if they are in another part's file.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from prep import storage
from prep.arrays import Int64s, as_binary, from_binary, merge_adjacent, offsets_of, with_columns
from prep.errors import JobError
from prep.parts.spans import Segments
from prep.records import BY_TOKEN_PREFIX, PAYLOAD_PREFIX, columns_under
from prep.storage.ranged import CHEAPER_THAN_A_REQUEST
from prep.threads import map_ahead

VERSION = 4
"""It goes into every part's name. Raise it when the same input would give other bytes."""
PREFIX = struct.Struct("<QQ")
"""The table's size and checksum."""
FIRST_READ_BYTES = 1 << 20
PAGE_BYTES = 1 << 16
AT, SIZE = "at:", "size:"
"""These and a payload's name are the columns that place each record in it, unless it goes by token."""
NO_RECORDS = pa.schema(
    dict.fromkeys(("file", "id", "reason", "detail"), pa.string())
    | dict.fromkeys(("row", "text_bytes", "tokens"), pa.int64())
).empty_table()


class DamagedPartError(JobError):
    """A file in scratch is missing, or is not what was written."""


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
class Payload:
    """Where a part's file holds one payload of all its documents."""

    at: int
    """Counted from the end of the table."""
    size: int
    pages: list[int]
    """The checksum of each page."""
    width: int | None
    """The bytes for each token. None if each document has its own size."""


@dataclass(frozen=True)
class Part:
    records: pa.Table
    reading: Reading
    payloads: dict[str, Payload]
    uri: str
    payloads_at: int
    """With `uri`, where the payloads are stored."""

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
            payloads[name] = Payload(at, size, _page_checksums(chunks), width)
            content, at = content + chunks, at + size
        return cls._from_table(uri, _write(uri, records, {"reading": reading, "payloads": payloads}, content))

    def store_with_table(self, uri: str, records: pa.Table) -> "Part":
        """Store a new part that has another table, and points to this part's payloads."""
        about = {name: value for name, value in vars(self).items() if name != "records"}
        return self._from_table(uri, _write(uri, records, about, []))

    @classmethod
    def open(cls, uri: str) -> "Part":
        """Read all but the payloads."""
        head = bytes(read_scratch(uri, 0, FIRST_READ_BYTES))
        size, expected = PREFIX.unpack_from(head.ljust(PREFIX.size, b"\0"))
        payloads_at = PREFIX.size + size
        if len(head) == FIRST_READ_BYTES and len(head) < payloads_at < 1 << 32:
            head += read_scratch(uri, len(head), payloads_at)
        table = head[PREFIX.size : payloads_at]
        if checksum(table) != expected:
            raise DamagedPartError(f"{uri} is damaged.")
        return cls._from_table(uri, table)

    @classmethod
    def _from_table(cls, uri: str, table: bytes) -> "Part":
        records = pa.ipc.open_stream(table).read_all()
        about = {"uri": uri, "payloads_at": PREFIX.size + len(table)} | orjson.loads(
            records.schema.metadata[b"part"]
        )
        payloads = {name: Payload(**each) for name, each in about.pop("payloads").items()}
        return cls(records, Reading(**about.pop("reading")), payloads, **about)

    @property
    def lengths(self) -> Int64s:
        return np.asarray(self.records["tokens"])

    def check_payloads(self) -> None:
        for payload in self.payloads.values():
            self._read_pages(payload, (0, len(payload.pages)))

    def read(self, segments: Segments, *names: str) -> dict[str, pa.LargeBinaryArray]:
        """Return these payloads, or else all, with a value for each segment.

        The segments must be in order, and must not overlap. Only a payload by token can be read in pieces.
        """
        columns = {}
        for name in names or self.payloads:
            if (width := self.payloads[name].width) is not None:
                starts, sizes = segments.source * width, segments.length * width
            else:
                starts, sizes = (np.asarray(self.records[key + name])[segments.record] for key in (AT, SIZE))
            columns[name] = as_binary(
                self._read_ranges(self.payloads[name], starts, sizes), offsets_of(sizes)
            )
        return columns

    def _read_ranges(self, payload: Payload, starts: Int64s, sizes: Int64s) -> NDArray[np.uint8]:
        if not sizes.sum():
            return np.empty(0, np.uint8)
        starts, stops = merge_adjacent(starts[sizes > 0], (starts + sizes)[sizes > 0])
        firsts, ends = merge_adjacent(
            starts // PAGE_BYTES, -(-stops // PAGE_BYTES), CHEAPER_THAN_A_REQUEST // PAGE_BYTES
        )
        requests = zip(firsts.tolist(), ends.tolist(), strict=True)
        fetched = list(map_ahead(partial(self._read_pages, payload), requests, ahead=8))
        data = np.frombuffer(fetched[0] if len(fetched) == 1 else b"".join(fetched), np.uint8)
        # Where each range is among the fetched pages.
        request = np.searchsorted(firsts, starts // PAGE_BYTES, "right") - 1
        shift = (offsets_of(ends - firsts)[request] - firsts[request]) * PAGE_BYTES
        bounds = np.stack([starts + shift, stops + shift], axis=1).ravel()
        if len(starts) == 1:
            return data[bounds[0] : bounds[1]]
        return from_binary(as_binary(data, bounds).take(np.arange(0, len(bounds) - 1, 2)), data.dtype)

    def _read_pages(self, payload: Payload, pages: Sequence[int]) -> memoryview:
        first, end = pages
        start, stop = (self.payloads_at + payload.at + min(at * PAGE_BYTES, payload.size) for at in pages)
        data = memoryview(read_scratch(self.uri, start, stop) if start < stop else b"")
        if _page_checksums([data]) != payload.pages[first:end]:
            raise DamagedPartError(f"{self.uri} is damaged.")
        return data


@storage.retry_broken_transfers
def _write(uri: str, records: pa.Table, about: dict[str, object], payloads: Sequence[memoryview]) -> bytes:
    """Return the table as it was stored."""
    records = records.combine_chunks().replace_schema_metadata({"part": orjson.dumps(about)})
    table: bytes = to_ipc(records).to_pybytes()
    # There is no need to wait for the disk: the checksums find whatever a power cut damages.
    with storage.create(uri, durable=False) as sink:
        sink.write(PREFIX.pack(len(table), checksum(table)) + table)
        for data in payloads:
            sink.write(data)
    return table


def to_ipc(table: pa.Table) -> pa.Buffer:
    with pa.ipc.new_stream(buffer := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def narrowest_dtype(id_limit: int) -> np.dtype[np.uint16] | np.dtype[np.uint32]:
    """Return the type in which parts store a tokenizer's ids."""
    return np.dtype(np.uint16) if id_limit <= 1 << 16 else np.dtype(np.uint32)


def _page_checksums(chunks: Iterable[memoryview]) -> list[int]:
    """Treat the chunks as if they were joined, but copy only the pages that lie in several."""
    checksums, held = [], b""
    for chunk in chunks:
        start = -len(held) % PAGE_BYTES
        if len(held := held + chunk[:start]) == PAGE_BYTES:
            checksums.append(checksum(held))
            held = b""
        starts = range(start, len(chunk) - PAGE_BYTES + 1, PAGE_BYTES)
        checksums += [checksum(chunk[at : at + PAGE_BYTES]) for at in starts]
        held += chunk[start + len(starts) * PAGE_BYTES :]
    return [*checksums, checksum(held)] if held else checksums


def read_scratch(uri: str, start: int, stop: int | None) -> storage.Bytes:
    try:
        return storage.read(uri, start, stop)
    except FileNotFoundError:
        raise DamagedPartError(f"{uri} is missing.") from None

"""Picking a slice's messages out of an Arrow stream, which has no index.

Arrow's reader cannot pass over a message without reading its body, so the sizes are read here.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

import pyarrow as pa

from prep.sources.compression import CHUNK_BYTES
from prep.sources.files import Slice, SourceFile

CONTINUATION = b"\xff\xff\xff\xff"
RECORD_BATCH = 3
KIND_FIELD, BODY_SIZE_FIELD = 1, 3
"""Their places in the `Message` table of Arrow's Message.fbs."""
LARGEST_HEADER = 64 << 20


def messages_of(piece: Slice, stream: BinaryIO) -> Iterator[bytes]:
    """Yield a stream of the batches that begin in the slice, and of the schema and dictionaries before."""
    known = _known_batches(piece.file)
    position = max(offset for offset in list(known) if offset <= piece.start)
    preamble = known[position]
    for start, stop in preamble:
        stream.seek(start)
        yield stream.read(stop - start)
    if position:
        stream.seek(position)
    while header := _read_header(stream):
        start, kind, size = position, _field(header, KIND_FIELD, "<B"), _field(header, BODY_SIZE_FIELD, "<q")
        if size < 0:
            raise pa.ArrowInvalid("a message has a negative size")
        position += 8 + len(header) + size
        if kind != RECORD_BATCH:
            preamble = (*preamble, (start, position))
        elif not piece.file.compression and start >= piece.stop:
            known[start] = preamble
            return
        elif start < piece.start:
            stream.seek(min(position, piece.file.entry.size))
            continue
        yield CONTINUATION + struct.pack("<i", len(header)) + header
        yield from (_read_exactly(stream, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))
    if stream.read(1):
        raise pa.ArrowInvalid("more follows the stream's end")


@lru_cache(maxsize=128)
def _known_batches(file: SourceFile) -> dict[int, tuple[tuple[int, int], ...]]:
    """Offsets that this process has reached, with the ranges of the schema and dictionaries before each."""
    return {0: ()}


def _read_header(stream: BinaryIO) -> bytes:
    """Return nothing at the mark that ends a stream. A writer that was killed leaves none."""
    mark, size = struct.unpack("<4si", _read_exactly(stream, 8))
    if mark != CONTINUATION or not 0 <= size <= LARGEST_HEADER:
        raise pa.ArrowInvalid("no message begins where one should")
    return _read_exactly(stream, size)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("the stream has no end")
    return data


def _field(header: bytes, number: int, layout: str) -> int:
    """Read a number from the root table of a FlatBuffer. One that is left out is 0."""
    try:
        (table,) = struct.unpack_from("<I", header)
        places = table - struct.unpack_from("<i", header, table)[0]
        slot = 4 + 2 * number
        is_listed = slot < struct.unpack_from("<H", header, places)[0]
        place = struct.unpack_from("<H", header, places + slot)[0] if is_listed else 0
        return int(struct.unpack_from(layout, header, table + place)[0]) if place else 0
    except struct.error:
        raise pa.ArrowInvalid("a message's header is damaged") from None

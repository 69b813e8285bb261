"""Sharing a .warc.gz among workers. Crawlers compress each record as a gzip member of its own.

A slice runs from the first boundary at or after its start, to the first boundary at or after its stop. So the
slices cover the file exactly once, and each must be a whole WARC file by itself, which its reader checks. A
file that is one gzip stream has no boundary, and its first slice reads all of it.

A record may hold a crawled .warc.gz, whose members then stand unchanged in deflate's stored blocks. But such
a block ends within 64 KiB. So a member is a boundary only if valid members follow it for longer than that.
"""

from collections.abc import Iterator
from typing import BinaryIO

from prep.sources.files import CHUNK_BYTES, STORED_CHUNK_BYTES, Slice

MAGIC = b"\x1f\x8b\x08"
LONGEST_STORED_BLOCK = (1 << 16) - 1
GZIP_WINDOW = 31


def stored_chunks(stored: BinaryIO, piece: Slice) -> Iterator[bytes]:
    """Yield the compressed bytes of the slice's records."""
    size = piece.file.entry.size
    position = _first_boundary(stored, piece.start, piece.stop, size) if piece.start else 0
    if position >= piece.stop:
        return
    while position < size:
        stop = min(position + STORED_CHUNK_BYTES, size)
        end = _first_boundary(stored, max(position, piece.stop), stop, size)
        stored.seek(position)
        yield stored.read(end - position)
        if end < stop:
            return
        position = stop


def _first_boundary(stored: BinaryIO, start: int, stop: int, size: int) -> int:
    """Return `stop` if the range holds none."""
    for first in range(start, stop, STORED_CHUNK_BYTES):
        stored.seek(first)
        data, at = stored.read(min(STORED_CHUNK_BYTES, stop - first) + len(MAGIC) - 1), -1
        while (at := data.find(MAGIC, at + 1)) >= 0:
            if _is_boundary(stored, first + at, size):
                return first + at
    return stop


def _is_boundary(stored: BinaryIO, start: int, size: int) -> bool:
    from isal import isal_zlib

    position, head = start, b""
    while position < size and position - start <= LONGEST_STORED_BLOCK:
        stored.seek(position)
        member = isal_zlib.decompressobj(GZIP_WINDOW)
        while not member.eof:
            data = member.unconsumed_tail or stored.read(STORED_CHUNK_BYTES)
            try:
                content = member.decompress(data, CHUNK_BYTES)
            except isal_zlib.error:
                return False
            head = (head + content[:5])[:5]
            if not (data or content or member.eof) or not b"WARC/".startswith(head):
                return False
        position = stored.tell() - len(member.unused_data)
    return head == b"WARC/"

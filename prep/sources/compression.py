"""Decompression as a stream. Each codec reads every member of a file, and raises if one is cut off."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

CHUNK_BYTES = 1 << 20


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count


def as_file(chunks: Iterator[bytes]) -> BinaryIO:
    """Return a file that holds these chunks end to end, and takes each only when it is needed."""
    return io.BufferedReader(_Chunks(chunks))


def _members(file: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` end in silence at padding, or at a member whose start is damaged."""
    member, data = new_decompressor(), b""
    while True:
        if member.eof:
            data = member.unused_data
            while not (data := data.lstrip(b"\0")):
                if not (data := file.read(CHUNK_BYTES)):
                    return
            member = new_decompressor()
        elif member.needs_input and not (data := file.read(CHUNK_BYTES)):
            raise EOFError("it ends within a member")
        yield member.decompress(data, CHUNK_BYTES)
        data = b""


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".bz2": lambda file: as_file(_members(file, bz2.BZ2Decompressor)),
    ".xz": lambda file: as_file(_members(file, lzma.LZMADecompressor)),
}

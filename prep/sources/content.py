"""A file's content: its stored bytes, decompressed, and for text, in UTF-8."""

import codecs
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

from prep import storage
from prep.sources.compression import CHUNK_BYTES, as_file
from prep.sources.files import Slice, SourceFile
from prep.sources.impostors import refuse_other_kind, refuse_stand_in
from prep.storage.store import Ranges

HEAD_BYTES = 64 << 10
SMALL_FILE_BYTES = 1 << 20
"""A file up to this size is fetched once, however often it is opened."""
NO_END = 1 << 62
_MARKS = {  # UTF-32's begins as UTF-16's does, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

# What cannot be decoded comes out as the byte 0xFF, which no UTF-8 holds, so only its own record is at fault.
# On the way it is a lone surrogate, which a few encodings, such as UTF-7, can also spell.
_AS_SURROGATE, _AS_0XFF = "shardmill.surrogate", "shardmill.0xff"
codecs.register_error(_AS_SURROGATE, lambda error: ("\udcff", error.end))
codecs.register_error(_AS_0XFF, lambda error: (b"\xff" * (error.end - error.start), error.end))


@dataclass(frozen=True)
class Head:
    """The start of a file of text."""

    encoding: str
    start: int
    """The offset in the content at which the text begins, after any byte-order mark."""
    text: bytes
    is_whole: bool


@dataclass
class Content:
    """The text of a file, open for one slice."""

    piece: Slice
    stream: BinaryIO
    stored: BinaryIO
    start: int
    stop: int
    """The slice's records are those that begin from `start` up to here, as offsets in the content."""
    _position: int = 0
    _reported: int = 0

    def seek(self, offset: int) -> None:
        """Only content that is read as it is stored can go back."""
        if self.stream is self.stored:
            self._position = self.stream.seek(offset)
        else:
            self.read(offset - self._position)

    def read(self, size: int) -> bytes:
        limit = self.piece.file.limit
        data = self.stream.read(size if limit is None else max(0, min(size, limit - self._position)))
        self._position += len(data)
        return data

    def progress(self) -> int:
        """Return how many of the slice's stored bytes have been read since the last call."""
        reached = max(0, min(self.stored.tell(), self.piece.stop) - self.piece.start)
        gained, self._reported = reached - self._reported, reached
        return gained


def open_stored(entry: storage.Entry, expected: Ranges = ()) -> BinaryIO:
    if entry.size <= SMALL_FILE_BYTES:
        return io.BytesIO(_small_file(entry))
    return storage.open_file(entry, expected)


@lru_cache(maxsize=16)
def _small_file(entry: storage.Entry) -> bytes:
    with storage.open_file(entry, [(0, entry.size)]) as stored:
        return stored.read(entry.size)


@lru_cache(maxsize=16)
def head_of(file: SourceFile) -> Head:
    """Read the start of a file of text. Raise if it is plainly something else."""
    with open_stored(file.entry, [(0, HEAD_BYTES)]) as stored:
        if file.compression:
            refuse_stand_in(file, stored.read(HEAD_BYTES))
            stored.seek(0)
        data = file.decompress(stored).read(HEAD_BYTES)
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), file.encoding)
    encoding = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding)
    text = data if encoding == "utf-8" else b"".join(_transcoded(io.BytesIO(data), encoding))
    refuse_stand_in(file, text, may_be_html=file.format == "text")
    if not encoding.startswith(("utf-16", "utf-32")):
        refuse_other_kind(file, data)
    start = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
    return Head(encoding, start, text[start:], is_whole=len(data) < HEAD_BYTES)


def is_read_as_stored(file: SourceFile) -> bool:
    return not file.compression and head_of(file).encoding == "utf-8"


@contextmanager
def open_text(piece: Slice, in_full: bool = True) -> Iterator[Content]:
    """Unless the slice is to be read `in_full`, little is fetched ahead."""
    file, encoding = piece.file, head_of(piece.file).encoding
    start, stop, fetched = piece.start, piece.stop if piece.stop < file.stored_size else NO_END, piece.stop
    if not is_read_as_stored(file):
        # Blocks are cut before a file's encoding is known. Its first slice then takes all of it.
        stop, fetched = (0, 0) if start else (NO_END, file.entry.size)
    expected = (max(0, start - HEAD_BYTES), min(fetched + HEAD_BYTES, file.entry.size))
    with open_stored(file.entry, [expected] if in_full and start < stop else []) as stored:
        stream = file.decompress(stored)
        if encoding != "utf-8":
            stream = as_file(_transcoded(stream, encoding))
        yield Content(piece, stream, stored, start, stop)


def _transcoded(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(_AS_SURROGATE)
    while chunk := stream.read(CHUNK_BYTES):
        yield decoder.decode(chunk).encode(errors=_AS_0XFF)
    yield decoder.decode(b"", final=True).encode(errors=_AS_0XFF)


@contextmanager
def open_seekable(file: SourceFile, expected: Ranges = ()) -> Iterator[BinaryIO]:
    """Open a format that is read from its end. If it is compressed as a whole, that takes a copy on disk."""
    with open_stored(file.entry, [(0, file.entry.size)] if file.compression else expected) as stored:
        if not file.compression:
            yield stored
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file.decompress(stored), copy, CHUNK_BYTES)
            copy.seek(0)
            yield copy


def refuse_stand_in_for(file: SourceFile) -> None:
    with open_stored(file.entry) as stored:
        refuse_stand_in(file, stored.read(4096))

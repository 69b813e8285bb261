"""Opening a file's content: its stored bytes, decompressed and, for text, converted to UTF-8.

A file of the wrong type is recognised by its first bytes, and refused.
"""

import codecs
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

from prep import storage
from prep.errors import UserError
from prep.sources import kinds
from prep.sources.files import CHUNK_BYTES, MemberEntry, Slice, SourceFile, as_file
from prep.storage.store import Ranges

HEAD_BYTES = 64 << 10
SMALL_FILE_BYTES = 1 << 20
"""A file up to this size is fetched once, however often it is opened."""
NO_END = 1 << 62
BYTE_ORDER_MARKS = {  # UTF-32's mark begins with UTF-16's, so it must be tried first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

# Undecodable bytes become 0xFF, which is never valid UTF-8, so that only their own record is unreadable.
# They are first decoded to a lone surrogate. Those that an encoding such as UTF-7 holds become 0xFF too.
_AS_SURROGATE, _AS_0XFF = "shardmill.surrogate", "shardmill.0xff"
codecs.register_error(_AS_SURROGATE, lambda error: ("\udcff", error.end))
codecs.register_error(_AS_0XFF, lambda error: (b"\xff" * (error.end - error.start), error.end))

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n")
_WEB_PAGE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:<\?xml[^>]*+>\s*+|<!--.*?-->\s*+)*+<(?:!doctype html|html|error>)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class FileHead:
    """The start of a text file."""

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
    """The slice's records are those that begin in [start, stop). Both are offsets in the content."""
    _position: int = 0
    _reported: int = 0

    def seek(self, offset: int) -> None:
        """Seeking backwards works only if the file is neither compressed nor converted to UTF-8."""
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
    if isinstance(entry, MemberEntry):
        return entry.open()
    if entry.size <= SMALL_FILE_BYTES:
        return io.BytesIO(_small_file(entry))
    return storage.open_file(entry, expected)


@lru_cache(maxsize=16)
def _small_file(entry: storage.Entry) -> bytes:
    with storage.open_file(entry, [(0, entry.size)]) as stored:
        return stored.read(entry.size)


def first_content(file: SourceFile) -> bytes:
    """Return the first bytes, decompressed. There are none if that fails: the file's reader will say why."""
    with suppress(UserError), file.explain_read_errors(), open_stored(file.entry) as stored:
        return file.decompress(stored).read(4096)
    return b""


def is_not_text(head: bytes, encoding: str) -> bool:
    """Whether a file that begins so is binary. Text in UTF-16 or UTF-32 also has many zero bytes."""
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return kinds.is_binary(head) and not (is_wide or head.startswith(tuple(BYTE_ORDER_MARKS)))


def is_lfs_pointer(head: bytes) -> bool:
    return bool(_LFS_POINTER.match(head))


@lru_cache(maxsize=16)
def head_of(file: SourceFile) -> FileHead:
    """Read the start of a text file. Raise if it is clearly the wrong file type."""
    with open_stored(file.entry, [(0, HEAD_BYTES)]) as stored:
        if file.compression:
            refuse_failed_download(file, packed := stored.read(HEAD_BYTES))
            kinds.refuse_wrong_codec(file, packed)
            stored.seek(0)
        data = file.decompress(stored).read(HEAD_BYTES)
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), file.encoding)
    encoding = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding)
    text = data if encoding == "utf-8" else b"".join(_transcoded(io.BytesIO(data), encoding))
    refuse_failed_download(file, text, may_be_html=file.format == "text")
    if not encoding.startswith(("utf-16", "utf-32")):
        kinds.refuse_wrong_kind(file, data)
        # Other binary files are bad records, which may be skipped. These would be decoded without an error.
        is_decoded = encoding != "utf-8" or (kinds.is_named_as_tokens(file) and data.isascii())
        if is_decoded and kinds.is_binary(text):
            raise UserError(kinds.explain_binary(file, data))
        if not kinds.is_named_as_tokens(file):
            kinds.refuse_unmarked_utf16(file, data)
    start = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
    return FileHead(encoding, start, text[start:], is_whole=len(data) < HEAD_BYTES)


def is_read_as_stored(file: SourceFile) -> bool:
    return not file.compression and head_of(file).encoding == "utf-8"


@contextmanager
def open_text(piece: Slice, in_full: bool = True) -> Iterator[Content]:
    """Open a slice's text. `in_full` says that all of it will be read, so it is worth fetching ahead."""
    file, encoding = piece.file, head_of(piece.file).encoding
    start, stop, fetched = piece.start, piece.stop if piece.stop < file.stored_size else NO_END, piece.stop
    if not is_read_as_stored(file):
        # Blocks are cut before a file's encoding is known. If it is not UTF-8, the first slice reads it all.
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
    """Open a format that is read from its end. A compressed file is first unpacked to the local disk."""
    with open_stored(file.entry, [(0, file.entry.size)] if file.compression else expected) as stored:
        if not file.compression:
            yield stored
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file.decompress(stored), copy, CHUNK_BYTES)
            copy.seek(0)
            yield copy


def check_file_type(file: SourceFile, may_be_html: bool = False) -> None:
    """Raise if the file is clearly not what its name says. For the formats of text, `head_of` does this."""
    with open_stored(file.entry) as stored:
        head = stored.read(4096)
    refuse_failed_download(file, head, may_be_html and not file.compression)
    if file.compression:
        kinds.refuse_wrong_codec(file, head)
        head = first_content(file)
    if not (file.format == "archive" and kinds.is_archive(head)):
        kinds.refuse_wrong_kind(file, head)


def refuse_failed_download(file: SourceFile, head: bytes, may_be_html: bool = False) -> None:
    """Raise if a file that begins with `head` is a Git LFS pointer or an error page."""
    if is_lfs_pointer(head):
        raise UserError(f"{file.shown} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{file.shown} is a web page, probably from a failed download. Fetch the file itself; "
            "or, if the page is the text that you want, set source.format=text."
        )

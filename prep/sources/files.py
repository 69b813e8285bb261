"""An input file, its decompression, and the slices of it that blocks are made of."""

import bz2
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, cast

import pyarrow as pa
from backports import zstd
from zlib_ng import gzip_ng, zlib_ng

from prep import storage
from prep.errors import UserError
from prep.recipe import SplitName

OUTPUT_FORMAT = "shardmill"
"""The format of a finished output's token shards, and of the manifest that stands for them in a listing."""
CHUNK_BYTES = 1 << 20
STORED_CHUNK_BYTES = 1 << 16
"""Small, so that the position in a compressed file tells how much of it a sample took."""
DAMAGE: tuple[type[Exception], ...] = (
    *(OSError, EOFError, OverflowError, UnicodeDecodeError, pa.ArrowException),
    *(
        zlib.error,
        cast(Any, zlib_ng.error),
        lzma.LZMAError,
        zstd.ZstdError,
        tarfile.TarError,
        zipfile.BadZipFile,
    ),
)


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
    """Return a file that reads these chunks in order, and takes each one only when it is needed."""
    return io.BufferedReader(_Chunks(chunks))


def _members(file: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress every member. `bz2.open` and `lzma.open` stop silently at padding or a damaged start."""
    member, data = new_decompressor(), b""
    while True:
        if member.eof:
            data = member.unused_data
            while not (data := data.lstrip(b"\0")):
                if not (data := file.read(STORED_CHUNK_BYTES)):
                    return
            member = new_decompressor()
        elif member.needs_input and not (data := file.read(STORED_CHUNK_BYTES)):
            raise EOFError("it ends in the middle of a compressed member")
        yield member.decompress(data, CHUNK_BYTES)
        data = b""


def _gzip(file: BinaryIO) -> Any:
    return gzip_ng.open(_Chunks(iter(partial(file.read, STORED_CHUNK_BYTES), b"")))  # type: ignore[no-untyped-call]


def _zstd(file: BinaryIO) -> BinaryIO:
    """Allow the largest window, 2 GiB, which `zstd --long=31` writes and pyarrow refuses."""
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    return as_file(_members(file, lambda: zstd.ZstdDecompressor(options=options)))


def _lzma(file: BinaryIO) -> BinaryIO:
    return as_file(_members(file, lzma.LZMADecompressor))


def _by_pyarrow(codec: str, file: BinaryIO) -> Any:
    # pyarrow closes the file that it is given, but this one belongs to the caller.
    return pa.CompressedInputStream(as_file(iter(partial(file.read, CHUNK_BYTES), b"")), codec)


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": _gzip,
    ".gzip": _gzip,
    ".zst": _zstd,
    ".zstd": _zstd,
    ".bz2": lambda file: as_file(_members(file, bz2.BZ2Decompressor)),
    ".xz": _lzma,
    ".lzma": _lzma,
    ".lz4": partial(_by_pyarrow, "lz4"),
    ".br": partial(_by_pyarrow, "brotli"),
}
"""By suffix. Each streams every member of a file, and raises if one is cut off."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MemberEntry(storage.Entry):
    """A file in an archive. It can be opened only while the archive's reader is at it."""

    archive: storage.Entry
    open: Callable[[], BinaryIO] = field(default=io.BytesIO, compare=False)
    metered: Callable[[BinaryIO], BinaryIO] = field(default=lambda content: content, compare=False)
    """Counts the content of a compressed member as it is read, since no header states its size."""


@dataclass(frozen=True, slots=True)
class SourceFile:
    entry: storage.Entry
    name: str
    """Its path below the input's root. Unlike its URI, this stays the same if the input is moved."""
    format: str
    compression: str | None = None
    split: SplitName = "train"
    """`val` for a file of `source.val_path`; other files' documents go where `split.mode` sends them."""
    limit: int | None = None
    """If set, only this many bytes of its content are read."""
    dataset: bytes | None = field(default=None, repr=False)
    """For a shard that only the `datasets` library can read, that library's pickled description of it."""
    encoding: str = "utf-8"
    """Used for a text file that has no byte-order mark."""
    exclude: tuple[str, ...] = ()
    """For an archive, the patterns of the members to leave out."""
    records_key: str | None = None
    """For JSON, the key under which its records are."""
    estimated_size: int | None = None
    """Set for most of a Common Crawl dump, where the driver does not ask. The entry's size is then 0."""

    @property
    def shown(self) -> str:
        return storage.shown(self.entry.uri)

    @property
    def stem(self) -> str:
        """Its name in lower case, without the suffix of its compression."""
        return self.name.lower().removesuffix(self.compression or "")

    @property
    def is_gzip(self) -> bool:
        return self.compression in (".gz", ".gzip")

    @property
    def identity(self) -> tuple[object, ...]:
        """Everything about the file that determines its records."""
        # A modification time identifies content only with its URI. A hash needs none, so it survives commits.
        # A URL's query may choose the file, or only sign the request. Without an ETag, nobody can tell which.
        has_etag = self.entry.version.endswith('"')
        place = None if self.entry.pinned else ascii(self.shown if has_etag else self.entry.uri)
        return self.name, place, self.entry.size, self.entry.version, self.format, self.limit, *self.exclude

    @property
    def stored_size(self) -> int:
        """How much of the file, as it is stored, is input."""
        if self.estimated_size:
            return self.estimated_size
        return self.entry.size if self.limit is None or self.compression else self.limit

    def holding(self, name: str) -> "SourceFile":
        """Return this file, or a stand-in for messages: of its member, or of a shard's original file."""
        if name == self.name:
            return self
        if self.format == OUTPUT_FORMAT:
            return replace(self, entry=replace(self.entry, uri=f"{self.shown}, made from {name}"), name=name)
        return replace(self, entry=replace(self.entry, uri=self.shown + name[len(self.name) :]), name=name)

    def decompress(self, stored: BinaryIO) -> BinaryIO:
        if not (self.compression and self.entry.size):
            return stored
        return self.metered(DECOMPRESSORS[self.compression](stored))

    def metered(self, content: BinaryIO) -> BinaryIO:
        """If this file is in an archive, count its decompressed content towards the archive's limit."""
        if isinstance(self.entry, MemberEntry) and self.format != "archive":  # Its own members are counted.
            return self.entry.metered(content)
        return content

    def check_unchanged(self) -> None:
        if not self.entry.pinned and storage.stat(self.entry.uri) != self.entry:
            raise UserError(f"{self.shown} changed while it was read. Run again once it stops changing.")

    @contextmanager
    def explain_read_errors(self) -> Iterator[None]:
        """Turn a decoder's error about a broken file into a `UserError` that names the file."""
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"{self.shown} is gone, or is a broken link. Restore or remove it.") from None
        except PermissionError:
            raise UserError(f"{self.shown} cannot be read. Check its permissions.") from None
        except MemoryError:
            raise UserError(
                f"{self.shown} is corrupt, or needs more memory at once than there is. "
                "Fetch it again, or write it in smaller batches."
            ) from None
        except DAMAGE as error:
            if getattr(error, "errno", None):  # The operating system failed; the file may be fine.
                raise
            self.check_unchanged()
            is_unknown = isinstance(error, pa.ArrowNotImplementedError)  # As polars' 128-bit integers are.
            remedy = "If it is whole, write it without that type" if is_unknown else "Fetch it again"
            raise UserError(
                f"{self.shown} is cut off, corrupt, or not {self.format}{self.compression or ''}: "
                f"{' '.join(str(error).split()).rstrip('.')}. "
                f"{remedy}, or leave it out with source.exclude."
            ) from None


@dataclass(frozen=True, slots=True)
class Slice:
    """The records of a file that begin within a range of its stored bytes."""

    file: SourceFile
    start: int
    stop: int

    @classmethod
    def whole(cls, file: SourceFile) -> "Slice":
        return cls(file, 0, file.stored_size)


def find_listed(uri: str) -> storage.Entry:
    """Describe a file that a crawl's list names."""
    if not (entry := storage.stat(uri)):
        raise UserError(
            f"{storage.shown(uri)} is in the crawl's list of files, but does not exist. "
            "Restore it, or leave it out with source.exclude."
        )
    return entry

"""The members of a tar or zip archive, in their stored order. A tar archive is read once, from its start."""

import io
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, NamedTuple, Self

from prep.errors import UserError
from prep.sources.content import HEAD_BYTES, check_file_type, first_content
from prep.sources.files import CHUNK_BYTES, SourceFile, as_file
from prep.sources.kinds import is_archive, is_zip
from prep.storage.ranged import SeekableFile

MOST_TIMES_ITS_SIZE = 500
"""Text compresses to a tenth or so. Only one byte, repeated, reaches deflate's best of a thousandth."""
DOCUMENTS_ALWAYS_ALLOWED = 4
"""An archive of any size may unpack to this many times `source.max_document_bytes`."""
MEMBER_BYTES_IN_MEMORY = 8 << 20
LARGEST_TAR_HEADER = 16 << 20


@dataclass
class Allowance:
    """What an archive may still unpack to. The archives inside it draw on the same allowance."""

    shown: str
    limit: int
    used: int = 0

    @classmethod
    def of(cls, archive: SourceFile, document_bytes: int) -> "Allowance":
        limit = max(MOST_TIMES_ITS_SIZE * archive.entry.size, DOCUMENTS_ALWAYS_ALLOWED * document_bytes)
        return cls(archive.shown, limit)

    def take(self, size: int) -> None:
        self.used += size
        if self.used > self.limit:
            raise UserError(
                f"{self.shown} unpacks to over {self.limit:,} bytes, which is at least {MOST_TIMES_ITS_SIZE} "
                f"times its size and {DOCUMENTS_ALWAYS_ALLOWED} times source.max_document_bytes. "
                "If you trust it, unpack it yourself. Otherwise leave it out with source.exclude."
            )

    def meter(self) -> Callable[[BinaryIO], BinaryIO]:
        """Return a function that wraps streams of one content. It takes each byte only once."""
        taken = 0

        def chunks(content: BinaryIO) -> Iterator[bytes]:
            nonlocal taken
            position = 0
            while chunk := content.read(HEAD_BYTES):
                position += len(chunk)
                self.take(max(0, position - taken))
                taken = max(taken, position)
                yield chunk

        return lambda content: as_file(chunks(content))


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]] | None
    """None for a link or a device. It works only until the next member is asked for."""


class MemberCopy:
    """Lets readers open a member several times, although its bytes arrive only once.

    The bytes are copied as far as they are read: to memory, and if they are many, to the temporary folder.
    Only the first `kept` are, so a format that is read from its start needs little room at any size.
    """

    def __init__(self, member: Member, kept: int) -> None:
        self._name, self._size, self._open = member
        self._kept = kept
        self._stream: IO[bytes] | None = None
        self._copy = tempfile.SpooledTemporaryFile(MEMBER_BYTES_IN_MEMORY)  # noqa: SIM115
        self.reached = 0

    def open(self) -> BinaryIO:
        return _OpenCopy(self._size, self.read).buffered()

    def reach(self, offset: int) -> None:
        while self.reached < offset:
            self._advance(offset - self.reached)

    def read(self, start: int, size: int) -> bytes:
        self.reach(start)
        if start == self.reached:
            return self._advance(size)
        self._copy.seek(start)
        if not (data := self._copy.read(size)):
            raise UserError(f"{self._name} is too large to read inside its archive. Unpack it.")
        return data

    def _advance(self, size: int) -> bytes:
        assert self._open
        self._stream = self._stream or self._open()
        if not (data := self._stream.read(min(size, CHUNK_BYTES))):
            raise EOFError("the archive ends within it")
        if self.reached < self._kept:
            self._copy.seek(self.reached)
            self._copy.write(data)
        self.reached += len(data)
        return data

    def close(self) -> None:
        self._copy.close()
        self._open = self._stream = None  # The readers' caches outlive it, and must not keep a decompressor.


class _OpenCopy(SeekableFile):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._fetch = fetch

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self.position < self.size:
            return 0
        data = self._fetch(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def members(archive: SourceFile, stored: BinaryIO, allowance: Allowance) -> Iterator[Member]:
    """Yield all but the folders. The first bytes decide between tar and zip."""
    if archive.name.lower().endswith(".zip") and not is_archive(first_content(archive)):
        if zipfile.is_zipfile(stored):  # It ends as a zip archive does.
            raise UserError(
                f"{archive.shown} is only part of a zip archive, or has other data before it. "
                "Join the parts with zip -s 0, or unpack it."
            )
        stored.seek(0)
    check_file_type(archive)
    stream = archive.decompress(stored)
    if not is_zip(head := stream.read(tarfile.BLOCKSIZE)):
        yield from _tar_members(archive, _Forward(head, stream), allowance)
    elif archive.compression:
        raise UserError(f"{archive.shown} is a zip archive that is compressed again. Unpack it once.")
    else:
        yield from _zip_members(archive, stored, allowance)


def _zip_members(archive: SourceFile, stored: BinaryIO, allowance: Allowance) -> Iterator[Member]:
    with zipfile.ZipFile(stored) as packed:
        allowance.take(sum(each.file_size for each in packed.infolist()))
        for each in packed.infolist():

            def open_member(each: zipfile.ZipInfo = each) -> IO[bytes]:
                try:
                    return packed.open(each)
                except RuntimeError:  # NotImplementedError is one too.
                    raise UserError(
                        f"{archive.shown}/{each.filename} is encrypted, or compressed in a way that Python "
                        "cannot read, such as Deflate64. Unpack the archive with 7-Zip or unzip."
                    ) from None

            if not (name := each.filename.replace("\\", "/")).endswith("/"):
                stored.seek(each.header_offset)  # Its position tells the progress, also past unread members.
                is_link = stat.S_ISLNK(each.external_attr >> 16)
                yield Member(name, each.file_size, None if is_link else open_member)


class _Forward:
    """A stream that `tarfile` can seek in, as long as it goes forwards."""

    def __init__(self, head: bytes, stream: BinaryIO) -> None:
        self._head, self._stream, self._position = io.BytesIO(head), stream, 0

    def read(self, size: int) -> bytes:
        # Members are read in chunks, but `tarfile` reads a header's extension whole.
        if not 0 <= size <= LARGEST_TAR_HEADER:
            raise tarfile.ReadError(f"a header claims to have {size:,} bytes")
        data = self._head.read(size)
        data += self._stream.read(size - len(data))
        self._position += len(data)
        return data

    def seek(self, offset: int) -> None:
        if offset < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < offset and self.read(min(CHUNK_BYTES, offset - self._position)):
            pass

    def tell(self) -> int:
        return self._position


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, and so loses the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except (tarfile.HeaderError, ValueError, RecursionError) as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _tar_members(archive: SourceFile, stream: Any, allowance: Allowance) -> Iterator[Member]:
    packed: Any = tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, encoding="utf-8")
    while each := packed.next():
        packed.members.clear()  # It would keep every header.
        allowance.take(max(each.size + tarfile.BLOCKSIZE, packed.offset - each.offset))
        if each.isreg():
            yield Member(each.name, each.size, lambda each=each: packed.extractfile(each))  # type: ignore[misc]
        elif not each.isdir():
            yield Member(each.name, 0, None)
    # Reading to the end also tests the checksum of a compressed archive.
    while padding := stream.read(CHUNK_BYTES):
        allowance.take(len(padding))
        if padding.count(0) < len(padding):
            raise UserError(
                f"{archive.shown} has more data after its end: it is damaged, or is several archives joined "
                "together. Unpack it with tar --ignore-zeros."
            )

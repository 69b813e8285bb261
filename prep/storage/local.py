"""The local disk, or a file system mounted on it."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from prep.storage.store import Bytes, Entry, Ranges, Sink

UNFINISHED_SUFFIX = ".shardmill-unfinished"
"""The suffix of a hidden file that is still being written, or whose writer was killed."""
NAME_IN_UNFINISHED = 32
"""Such a file's name begins with a dot and this many characters of its final name, to show whose it is."""
BYTES_BETWEEN_FLUSHES = 8 << 20


def broken_link(path: Path) -> Entry | None:
    """Describe a broken link as a file, so that reading it fails instead of input going missing unseen."""
    return Entry(str(path), 0, "broken link") if path.is_symlink() and not path.exists() else None


class _FlushingSink:
    """Sends a file to the disk while it is being written, and frees its pages in the system's cache.

    The disk then works while we do, and the cache reuses a few pages instead of clearing new ones. The job
    will not read the file again, and its pages would push the parts out of the cache.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._unflushed = file, 0

    def write(self, data: Bytes, /) -> int:
        size = self._file.write(data)
        self._unflushed += size
        if self._unflushed >= BYTES_BETWEEN_FLUSHES:
            self._release_pages()
        return size

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._release_pages()

    def _release_pages(self) -> None:
        """Linux starts to write the pages that have changed, and drops the others. It waits for neither."""
        self._unflushed = 0
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class LocalStore:
    def stat(self, uri: str) -> Entry | None:
        try:
            status = Path(uri).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return Entry(uri, status.st_size, str(status.st_mtime_ns))

    def list(self, uri: str, recursive: bool, above: frozenset[Path] = frozenset()) -> Iterator[Entry]:
        folder = Path(uri)
        # Links are followed, unless they lead back to a folder above, which would loop.
        if not folder.is_dir() or (real := folder.resolve()) in above:
            return
        for path in folder.iterdir():
            if entry := self.stat(str(path)) or broken_link(path):
                yield entry
            elif recursive:
                yield from self.list(str(path), recursive, above | {real})

    def read(self, uri: str, start: int, stop: int | None) -> Bytes:
        with Path(uri).open("rb") as file:
            file.seek(start)
            if stop is None:
                return file.read()
            # Arrow's pool reuses its pages. `read` would get new ones, which the system must clear.
            size = max(0, min(stop, os.fstat(file.fileno()).st_size) - start)
            buffer = memoryview(pa.allocate_buffer(size)).cast("B")
            return buffer[: file.readinto(buffer)].toreadonly()

    def open(self, entry: Entry, expected: Ranges) -> BinaryIO:
        return Path(entry.uri).open("rb")

    @contextmanager
    def create(self, uri: str, durable: bool) -> Iterator[Sink]:
        path = Path(uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(
            f".{path.name[:NAME_IN_UNFINISHED]}.{secrets.token_hex(8)}{UNFINISHED_SUFFIX}"
        )
        try:
            with unfinished.open("xb") as file:
                if durable:
                    yield (sink := _FlushingSink(file))
                    sink.finish()
                else:
                    yield file
            unfinished.replace(path)
        except OSError as error:
            # Name the final file: a full-disk error has no file name, and the temporary one would confuse.
            if error.errno and error.filename in (None, str(unfinished)):
                error.filename = uri
            raise
        finally:
            unfinished.unlink(missing_ok=True)

    def largest_file(self, uri: str) -> None:
        return None

    def create_if_absent(self, uri: str, data: bytes) -> None:
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), Path(uri).open("xb") as file:
            file.write(data)

    def move(self, source: str, destination: str) -> None:
        Path(source).lstat()  # A missing source leaves no new folder behind.
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        try:
            Path(source).replace(destination)
        except OSError as error:
            if error.errno != errno.EXDEV:  # A link or a mount can put the two on different file systems.
                raise
            with Path(source).open("rb") as file, self.create(destination, durable=True) as sink:
                shutil.copyfileobj(file, sink)
            Path(source).unlink()

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            Path(uri).unlink(missing_ok=True)

    def remove_if_empty(self, folders: Sequence[str]) -> None:
        for folder in folders:
            with suppress(OSError):
                Path(folder).rmdir()

"""What every kind of storage offers."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

Bytes = bytes | bytearray | memoryview
Ranges = Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Entry:
    """A file as it was when it was listed."""

    uri: str
    size: int
    version: str
    """Changes when the file does: a time of modification, an ETag or a hash."""
    pinned: bool = False
    """Whether the URI can never mean other bytes, and `version` is a hash of them."""
    seekable: bool = True
    """False for a file on a server without ranges."""


class Sink(Protocol):
    def write(self, data: Bytes, /) -> int: ...


class Store(Protocol):
    """A refusal is a `UserError`; a server that keeps failing is a `JobError`, after bounded retries."""

    def stat(self, uri: str) -> Entry | None:
        """Describe a file; None for a folder, or if nothing is there."""
        ...

    def list(self, uri: str, recursive: bool) -> Iterable[Entry]:
        """Describe the files in a folder, in any order; none if it does not exist."""
        ...

    def read(self, uri: str, start: int, stop: int | None) -> Bytes:
        """Read a range, which may reach past the end. A missing file is a `FileNotFoundError`."""
        ...

    def open(self, entry: Entry, expected: Ranges) -> BinaryIO:
        """Open a file to seek and read in. Ranges that are `expected` may be fetched in few requests."""
        ...


class WritableStore(Store, Protocol):
    def create(self, uri: str, durable: bool) -> AbstractContextManager[Sink]:
        """Write a file that appears whole when the block ends, or not at all if it raises.

        A `durable` file is also whole after a power cut.
        """
        ...

    def create_if_absent(self, uri: str, data: bytes) -> None:
        """Of several writers at once, one succeeds. Read the file to learn which."""
        ...

    def delete(self, uris: Sequence[str]) -> None:
        """Remove those of the files that exist."""
        ...

    def remove_if_empty(self, folders: Sequence[str]) -> None: ...

"""The files that an output's manifest lists: opening them, checking them, and reporting damage."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from prep import storage
from prep.arrays import Int64s, offsets_of
from prep.errors import UserError
from prep.formats import FORMATS, format_of
from prep.formats.format import ScannedChunk, ShardShape, TokenFormat
from prep.formats.text import TextFormat
from prep.loader import fork_safe
from prep.output.manifest import DamagedManifestError, FileRecord, Manifest

BYTES_HASHED_AT_ONCE = 1 << 20


class BadFileError(UserError):
    """A file of an output is wrong. The defaults let a DataLoader rebuild the error from its message."""

    def __init__(self, message: str, name: str = "", fault: str = "") -> None:
        super().__init__(message)
        self.name, self.fault = name, fault


class ListedFile:
    """A file of an output, as its manifest describes it."""

    def __init__(self, output_uri: str, record: FileRecord) -> None:
        self.output_uri, self.record, self.name = output_uri, record, record.name
        self.uri = storage.join(output_uri, record.name)

    def damaged(self, fault: str) -> BadFileError:
        """Return the error to raise. `fault` is what `verify` prints, such as "it is missing"."""
        what = fault.removeprefix("it ") if fault.startswith("it ") else f"cannot be read: {fault}"
        remedy = "`shardmill verify` names every bad file of the output."
        return BadFileError(f"{storage.shown(self.uri)} {what.rstrip('.')}. {remedy}", self.name, fault)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Report a decoder's error in this block as damage to this file."""
        try:
            yield
        except (ValueError, EOFError, OSError, zlib.error, pa.ArrowException) as error:
            if getattr(error, "errno", None):  # The operating system failed, not the file.
                raise
            raise self.damaged(" ".join(str(error).split())) from None

    @cached_property
    def _entry(self) -> storage.Entry:
        if entry := fork_safe.call(storage.stat, self.uri):
            return entry
        raise self.damaged("it is missing")

    def check_size(self) -> None:
        if self._entry.size != self.record.bytes:
            raise self.damaged(f"it has {self._entry.size:,} bytes, not {self.record.bytes:,}")

    def check_hash(self) -> None:
        self.check_size()
        with self.hashing() as file:
            if file.sha256() != self.record.sha256:
                raise self.damaged("it has been changed")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.decoding(), fork_safe.open_file(self._entry) as stream:
            yield stream

    def read(self, start: int, stop: int) -> storage.Bytes:
        data = fork_safe.call(storage.read, self.uri, start, stop)
        if len(data) != stop - start:
            raise self.damaged("it has been cut off")
        return data

    def read_checked(self) -> bytes:
        """Return the whole file, which must have the size and the hash that the manifest lists."""
        self.check_size()
        data = bytes(self.read(0, self.record.bytes))
        if hashlib.sha256(data).hexdigest() != self.record.sha256:
            raise self.damaged("it has been changed")
        return data

    @contextmanager
    def hashing(self) -> Iterator["HashedFile"]:
        """Open the file for one pass from start to end, whatever its size."""
        with fork_safe.open_file(self._entry, [(0, self._entry.size)]) as stream:
            yield HashedFile(self, stream, self._entry.size)


class HashedFile(ListedFile):
    """An open file that is hashed just behind its reader, while the bytes are cached. It is fetched once."""

    def __init__(self, file: ListedFile, stream: BinaryIO, size: int) -> None:
        super().__init__(file.output_uri, file.record)
        self._stream, self.size = stream, size
        self._hash, self._hashed_bytes = hashlib.sha256(), 0

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        self._stream.seek(0)
        with self.decoding():
            yield self._stream

    def read(self, start: int, stop: int) -> storage.Bytes:
        self._stream.seek(start)
        return self._stream.read(stop - start)

    def scan(self, format_: TokenFormat, shape: ShardShape) -> Iterator[ScannedChunk]:
        """Yield all tokens of this shard, with every check that its format makes."""
        with self.decoding():
            for chunk in format_.reader(self, shape).scan():
                self.catch_up()
                yield chunk

    def documents(self, format_: TextFormat) -> Iterator[pa.Table]:
        """Yield all documents of this shard of text."""
        with self.decoding():
            for documents in format_.read(self):
                self.catch_up()
                yield documents

    def catch_up(self) -> None:
        """Hash the bytes before the stream's position."""
        position = self._stream.tell()
        for start in range(self._hashed_bytes, position, BYTES_HASHED_AT_ONCE):
            self._hash.update(self.read(start, min(position, start + BYTES_HASHED_AT_ONCE)))
        self._hashed_bytes = max(self._hashed_bytes, position)

    def sha256(self) -> str:
        """Hash the rest of the file, and return the hash of all of it."""
        self._stream.seek(self.size)
        self.catch_up()
        return self._hash.hexdigest()


@dataclass(frozen=True)
class ListedFiles:
    """The files of an output, by name."""

    output_uri: str
    manifest: Manifest

    @cached_property
    def records(self) -> dict[str, FileRecord]:
        return {file.name: file for file in self.manifest.files}

    def __getitem__(self, name: str) -> ListedFile:
        if name not in self.records:
            raise DamagedManifestError(f"it does not list {name}")
        return ListedFile(self.output_uri, self.records[name])

    def format(self) -> TokenFormat | TextFormat:
        if (name := self.manifest.format) not in FORMATS:
            raise UserError(f"{self.output_uri} has the unknown format {name}. Upgrade shardmill.")
        return format_of(self.manifest.recipe.output)

    def token_format(self) -> TokenFormat:
        if isinstance(format_ := self.format(), TextFormat):
            uri = storage.shown(self.output_uri)
            raise UserError(
                f"{uri} is {self.manifest.format}, which holds text and no tokens. Read it with "
                "datasets.load_dataset, or tokenize it: give its folder to another job as source.path."
            )
        return format_


def shard_starts(shards: list[FileRecord]) -> Int64s:
    """Return the position of each shard's first token, and then the total."""
    return offsets_of(np.array([shard.tokens for shard in shards], np.int64))

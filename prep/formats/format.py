"""The interface of an output format, and its most common kind: a header and then plain tokens."""

import gzip
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep import storage
from prep.arrays import Flags, Int64s, Tokens
from prep.recipe import Compression
from prep.records import IDS

TOKENS_IN_A_READ = 1 << 22
GZIP_LEVEL = 1
"""Document ids are mostly random, so a higher level saves little."""

RowFill = Literal["full", "padded", "ragged"]
"""Whether documents fill each packed row to the row length, or padding does, or a row may be shorter."""


class Contents(NamedTuple):
    """The lengths of the documents and of the padding that fill some rows, in order."""

    lengths: Int64s
    is_padding: Flags

    @classmethod
    def of_documents(cls, lengths: Int64s) -> "Contents":
        return cls(lengths, np.zeros(len(lengths), np.bool_))


class Chunk(NamedTuple):
    """The next tokens to write to a shard."""

    tokens: Tokens
    lengths: Int64s
    """The length of each document in `tokens`; with packing, of each row."""
    contents: Contents | None = None
    """Always set with packing. A document that goes on in the next row is cut at the row's end."""
    loss_mask: Flags | None = None
    """Whether each token is trained. None if the output has no loss masks."""


class ScannedChunk(NamedTuple):
    """The next tokens read from a shard."""

    tokens: Tokens
    contents: Contents | None = None
    """Set if the shard itself records where its documents start and end."""
    rows: int = 0
    """How many rows the tokens are, if the shard has rows."""
    loss_mask: Flags | None = None
    """Set if the shard itself stores one."""


@dataclass(frozen=True)
class ShardShape:
    """What is known about a shard before its first token is written or read."""

    dtype: str
    tokens: int
    tokenizer: str | None = None
    """The tokenizer's name in the manifest."""
    row_length: int | None = None
    """With packing, the most tokens in a row."""
    row_fill: RowFill | None = None
    has_loss_mask: bool = False


class IndexRows(Protocol):
    """The rows of the document index that describe one shard."""

    def __len__(self) -> int: ...

    def read(self, *columns: str) -> Iterator[pa.Table]:
        """Yield these columns in the order of the shard's tokens, some rows at a time."""


@dataclass(frozen=True)
class Sidecar:
    """A file that a trainer needs beside each shard. It is built from the index, so `verify` can check it."""

    suffix: str
    """Replaces the shard's suffix."""
    content: Callable[[ShardShape, IndexRows], Iterator[bytes]]
    """Yields the file's bytes, before any compression."""

    @property
    def is_gzip(self) -> bool:
        return self.suffix.endswith(".gz")

    def write(self, sink: storage.Sink, shape: ShardShape, documents: IndexRows) -> None:
        if self.is_gzip:
            # With no name and no time in its header, so that the same job gives the same bytes.
            with gzip.GzipFile("", "wb", GZIP_LEVEL, sink, mtime=0) as file:  # type: ignore[call-overload]
                file.writelines(self.content(shape, documents))
        else:
            for data in self.content(shape, documents):
                sink.write(data)


class ListedShard(Protocol):
    """A shard, as the manifest describes it."""

    @property
    def name(self) -> str: ...
    @property
    def tokens(self) -> int | None: ...
    @property
    def bytes(self) -> int: ...
    @property
    def sha256(self) -> str: ...


@dataclass(frozen=True)
class Listing:
    """A file that lists a folder's shards for a trainer. So train and validation may not share a folder."""

    name: str
    content: Callable[[str, Sequence[ListedShard]], bytes]
    """Takes the tokens' dtype, and the folder's shards in order."""

    def name_beside(self, shard_name: str) -> str:
        return posixpath.join(posixpath.dirname(shard_name), self.name)

    def files(self, dtype: str, shards: Iterable[ListedShard]) -> dict[str, bytes]:
        """Return the listing of each folder that these shards are in, by its name in the output."""
        folders: dict[str, list[ListedShard]] = {}
        for shard in sorted(shards, key=lambda each: each.name):
            folders.setdefault(self.name_beside(shard.name), []).append(shard)
        return {name: self.content(dtype, listed) for name, listed in folders.items()}


class ShardFile(Protocol):
    """A shard's bytes, wherever they are stored. The loader provides this."""

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Give a seekable stream, at its start. A ValueError in the block is reported as a bad file."""

    def read(self, start: int, stop: int) -> storage.Bytes:
        """Return exactly these bytes, in one request."""


class ShardReader(Protocol):
    """Reads one shard. It keeps no file open between calls, since its process may fork."""

    def __getitem__(self, tokens: slice, /) -> Tokens:
        """Return a range of tokens. It has a start and a stop, is within the shard, and is not empty."""

    def scan(self) -> Iterator[ScannedChunk]:
        """Yield all tokens, a few MB at a time. Raise ValueError at anything that `write` would not write."""


class LossMaskReader(Protocol):
    def __getitem__(self, tokens: slice, /) -> Flags:
        """Return whether each token of a range is trained. The range is as a `ShardReader` takes it."""


class Format(ABC):
    """All that other code knows about an output format, besides whether it holds tokens or text."""

    suffix: str
    val_word = "val"
    """What file names call the validation split."""
    whole_documents = False
    """Whether shards must end between documents. A format whose sidecars list documents needs this."""
    most_tokens = 1 << 62
    stores_plain_tokens = False
    """Whether a shard is a header and then fixed-width tokens, which can be memory-mapped."""
    short_rows: Literal["padded", "ragged"] | None = None
    """How it stores a row that documents do not fill. None if it cannot."""
    version = 1
    """The first `format_version` that has this format."""
    sidecars: Sequence[Sidecar] = ()
    listing: Listing | None = None
    payloads: Sequence[str] = (IDS,)
    """What it needs from the parts."""
    carries_loss_masks = False
    """Whether it can. It does so in the shard itself, unless it names a `loss_mask_file`."""
    is_scanned_for_end_token = False
    """Whether its trainer finds documents by that token. Then it must end each conversation, and no turn."""
    trains_first_token = True
    """False if it has no way to say that a document's first token is trained."""

    def loss_mask_file(self, shard_name: str) -> str | None:
        """Name the file that holds a shard's loss mask, as a byte for each token."""
        return None

    def with_compression(self, compression: Compression) -> Self:
        return self


class TokenFormat(Format):
    @abstractmethod
    def write(self, sink: storage.Sink, shape: ShardShape, chunks: Iterable[Chunk]) -> None: ...

    @abstractmethod
    def reader(self, file: ShardFile, shape: ShardShape) -> ShardReader: ...

    def loss_mask_reader(self, file: ShardFile, shape: ShardShape) -> LossMaskReader | None:
        """Return None unless the shard itself says which tokens are trained."""
        return None


def sidecars_of(format_: Format, shard_name: str) -> dict[str, Sidecar]:
    """Return a shard's sidecars by their file names."""
    stem = shard_name.removesuffix(format_.suffix)
    return {stem + sidecar.suffix: sidecar for sidecar in format_.sidecars}


class Flat(TokenFormat):
    """A header, which may be empty, and then the tokens, little-endian."""

    stores_plain_tokens = True

    def header(self, shape: ShardShape) -> bytes:
        return b""

    def write(self, sink: storage.Sink, shape: ShardShape, chunks: Iterable[Chunk]) -> None:
        sink.write(self.header(shape))
        for chunk in chunks:
            sink.write(chunk.tokens.astype(little_endian(shape.dtype), copy=False).view(np.uint8).data)

    def reader(self, file: ShardFile, shape: ShardShape) -> ShardReader:
        return _FlatReader(file, shape, self.header(shape))


class _FlatReader:
    def __init__(self, file: ShardFile, shape: ShardShape, header: bytes) -> None:
        self._file, self._header = file, header
        self._tokens, self._dtype = shape.tokens, little_endian(shape.dtype)

    def __getitem__(self, tokens: slice, /) -> Tokens:
        start, stop = (len(self._header) + at * self._dtype.itemsize for at in (tokens.start, tokens.stop))
        return np.frombuffer(self._file.read(start, stop), self._dtype)

    def scan(self) -> Iterator[ScannedChunk]:
        with self._file.open() as stream:
            if stream.read(len(self._header)) != self._header:
                raise ValueError(f"its header is not that of {self._tokens:,} {self._dtype.name} tokens")
            while data := stream.read(TOKENS_IN_A_READ * self._dtype.itemsize):
                yield ScannedChunk(np.frombuffer(data, self._dtype))


def little_endian(dtype: str) -> np.dtype[np.uint32]:
    return np.dtype(dtype).newbyteorder("<")


def split_range(starts: Int64s, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range at `starts`, where consecutive shards or row groups begin.

    For each one that the range touches, yield its number and the start and stop within it.
    """
    number = int(starts.searchsorted(start, "right")) - 1
    while start < stop:
        first, end = int(starts[number]), min(stop, int(starts[number + 1]))
        yield number, start - first, end - first
        number, start = number + 1, end


def read_range(starts: Int64s, get: Callable[[int], Any], start: int, stop: int) -> NDArray[Any]:
    """Read a range from consecutive shards or row groups. Within a single one, nothing is copied."""
    arrays: list[NDArray[Any]] = [get(at)[low:high] for at, low, high in split_range(starts, start, stop)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

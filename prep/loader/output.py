"""`prep.open` and `prep.open_shard`: a finished output's tokens and documents, as arrays."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, overload

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from prep import storage
from prep.arrays import Flags, Int64s, T, Tokens, offsets_of
from prep.errors import UserError
from prep.formats.format import (
    TOKENS_IN_A_READ,
    LossMaskReader,
    ShardReader,
    ShardShape,
    little_endian,
    read_range,
)
from prep.loader import fork_safe
from prep.loader.files import ListedFile, ListedFiles, shard_starts
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.index import Location, SplitIndex, is_continued
from prep.output.manifest import FileRecord, Manifest
from prep.recipe import SPLITS, SplitName
from prep.threads import map_ahead

if TYPE_CHECKING:
    from prep.loader.decoding import Decoder

SHARDS_KEPT_OPEN = 16_384
"""Linux allows a process 65,530 memory maps."""


class SplitArray(ABC, Generic[T]):
    """A value for each token of a split.

    Supports `len`, indexing and slicing, like an array. It reads only from a slice's start to its stop.
    """

    dtype: np.dtype[T]
    _noun: str
    gathered_as: type[np.generic]

    def __init__(self, uri: str, manifest: Manifest, split: SplitName, source: str | None = None) -> None:
        check_split(uri, manifest, split)
        if source is not None:
            _check_own_file(uri, manifest, split, source)
        self._arguments = uri, manifest, split, source
        self._is_remote = bool(storage.scheme_of(uri))
        files, shards = ListedFiles(uri, manifest), manifest.shards(split, source)
        files.token_format()  # Refuse an output of text now, and not at the first read.
        self._starts = shard_starts(shards)
        self._shard = lru_cache(SHARDS_KEPT_OPEN)(lambda number: self._open_shard(files, shards[number]))
        self._read = partial(read_range, self._starts, self._shard)

    @staticmethod
    @abstractmethod
    def _open_shard(files: ListedFiles, shard: FileRecord) -> Any:
        """Return something that gives a slice of the shard's values."""

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling a memory map would copy all of its tokens.
        return type(self), self._arguments

    def __repr__(self) -> str:
        uri, _, split, source = self._arguments
        what = split if source is None else f"{source}'s {split}"
        return f"<{len(self):,} {self.dtype} {self._noun} of {what} in {storage.shown(uri)}>"

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> NDArray[T]: ...
    def __getitem__(self, key: SupportsIndex | slice) -> int | NDArray[T]:
        if not isinstance(key, slice):
            at = checked_index(key, len(self), "token")
            value: int = self._read(at, at + 1).item()
            return value
        wanted = range(len(self))[key]
        if not wanted:
            return np.empty(0, self.dtype)
        first, last = sorted((wanted[0], wanted[-1]))
        return self._read(first, last + 1)[:: wanted.step]

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), TOKENS_IN_A_READ):
            yield from self[start : start + TOKENS_IN_A_READ].tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy)

    def gather(self, starts: Int64s, length: int) -> NDArray[Any]:
        """Return a row of `length` values for each start. Every row must be within the split."""
        rows = np.empty((len(starts), length), self.gathered_as)
        if self._is_remote:
            fetched = map_ahead(lambda at: self._read(at, at + length), starts.tolist(), REQUESTS_AT_ONCE)
            for row, tokens in enumerate(fetched):
                rows[row] = tokens
            return rows
        # A training loop's hot path: all the arithmetic is done for the whole batch at once.
        shards = self._starts.searchsorted(starts, "right") - 1
        offsets, crosses = starts - self._starts[shards], starts + length > self._starts[shards + 1]
        for row, (shard, offset) in enumerate(zip(shards.tolist(), offsets.tolist(), strict=True)):
            if crosses[row]:
                rows[row] = self._read(starts[row], starts[row] + length)
            else:
                rows[row] = self._shard(shard)[offset : offset + length]
        return rows


class TokenArray(SplitArray[np.unsignedinteger[Any]]):
    _noun, gathered_as = "tokens", np.int64

    def __init__(self, uri: str, manifest: Manifest, split: SplitName, source: str | None = None) -> None:
        super().__init__(uri, manifest, split, source)
        self.dtype = np.dtype(manifest.dtype)

    @staticmethod
    def _open_shard(files: ListedFiles, shard: FileRecord) -> ShardReader | Tokens:
        return _shard_tokens(files, shard)


class LossMask(SplitArray[np.bool_]):
    """Whether each token is trained. It is not shifted."""

    dtype = np.dtype(np.bool_)
    _noun, gathered_as = "values of the loss mask", np.bool_

    @staticmethod
    def _open_shard(files: ListedFiles, shard: FileRecord) -> LossMaskReader | Flags:
        return shard_loss_mask(files, shard)


class Documents(Generic[T]):
    """Each document's tokens, including its BOS and EOS, or its loss mask, in the order of the index.

    A document that continues in the next shard is one item. If packing has separated a document's
    fragments, each is an item. Memory grows with the number of shards, not of documents.
    """

    def __init__(self, tokens: SplitArray[T], index: SplitIndex) -> None:
        self._tokens, self._index = tokens, index
        edges = list(map_ahead(index.edges, range(len(index.shards)), REQUESTS_AT_ONCE))
        row_counts, self._firsts, self._lasts = zip(*edges, strict=True)
        self._continues = [False, *map(is_continued, self._lasts, self._firsts[1:]), False]
        """For each shard, whether its first row continues the last document of the shard before."""
        self._first_documents = offsets_of(np.array(row_counts, np.int64) - self._continues[:-1])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._tokens, self._index)

    def __repr__(self) -> str:
        return f"<{len(self):,} documents of {repr(self._tokens)[1:]}"

    def __len__(self) -> int:
        return int(self._first_documents[-1])

    def __iter__(self) -> Iterator[NDArray[T]]:
        return (self[number] for number in range(len(self)))

    @overload
    def __getitem__(self, key: SupportsIndex) -> NDArray[T]: ...
    @overload
    def __getitem__(self, key: slice) -> list[NDArray[T]]: ...
    def __getitem__(self, key: SupportsIndex | slice) -> NDArray[T] | list[NDArray[T]]:
        if isinstance(key, slice):
            return [self[number] for number in range(len(self))[key]]
        number = checked_index(key, len(self), "document")
        shard = int(self._first_documents.searchsorted(number, "right")) - 1
        row = number - int(self._first_documents[shard]) + self._continues[shard]
        start, stop = self._index.bounds(shard, row)
        while self._continues[shard + 1] and stop == self._lasts[shard].stop:
            shard += 1
            stop = self._firsts[shard].stop
        return self._tokens[start:stop]


class Output:
    """What `prep.open` returns. Positions count a split's tokens from 0, through all of its shards."""

    def __init__(self, uri: str, manifest: Manifest) -> None:
        self._uri, self._manifest = uri, manifest
        self.splits = _splits_of(manifest)
        """The splits that have tokens."""
        self.has_loss_masks = manifest.has_loss_masks
        """Whether it holds conversations, of which only some tokens are trained."""
        self.vocabulary_size: int = manifest.tokenizer["id_limit"]
        """The rows that a model's embedding needs: one more than the tokenizer's largest id."""
        self._tokens = cache(partial(TokenArray, uri, manifest))
        self._loss_mask = cache(partial(LossMask, uri, manifest))
        self._index = cache(partial(SplitIndex, uri, manifest))
        self._documents = cache(lambda *which: Documents(self._tokens(*which), self._index(*which)))
        self._loss_masks = cache(lambda *which: Documents(self._loss_mask(*which), self._index(*which)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._uri, self._manifest)

    def __repr__(self) -> str:
        splits = "".join(f", {self._manifest.tokens(split):,} {split} tokens" for split in self.splits)
        return f"<Output {storage.shown(self._uri)}{splits}>"

    def __fspath__(self) -> str:
        """So it can be given wherever an output's folder is: to `verify`, to `Windows`, or to another job."""
        return self._uri

    def tokens(self, split: SplitName = "train", *, source: str | None = None) -> TokenArray:
        """Return a split's shards, end to end, as one read-only array.

        `source` chooses one source's validation file, if `output.val_name` gave each source its own.
        """
        return self._tokens(split, source)

    def documents(
        self, split: SplitName = "train", *, source: str | None = None
    ) -> Documents[np.unsignedinteger[Any]]:
        """Return a split's documents, as a sequence of arrays."""
        return self._documents(split, source)

    def loss_mask(self, split: SplitName = "train", *, source: str | None = None) -> LossMask:
        """Return whether each of `tokens` is trained. Plain text is, and padding is not."""
        return self._loss_mask(split, source)

    def document_loss_masks(
        self, split: SplitName = "train", *, source: str | None = None
    ) -> Documents[np.bool_]:
        """Return the loss mask of each of `documents`."""
        return self._loss_masks(split, source)

    def locate(self, position: SupportsIndex, split: SplitName = "train") -> Location | None:
        """Find the document that holds a token, and its source. None if the token is padding."""
        at = operator.index(position)
        check_split(self._uri, self._manifest, split)
        check_position(at, self._manifest.tokens(split), split)
        return next(iter(self._index(split, None).between(at, at + 1)), None)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """Decode ids with the output's own tokenizer. The text includes special tokens."""
        return self._decoder.decode(ids)

    @cached_property
    def _decoder(self) -> "Decoder":
        from prep.loader.decoding import Decoder  # A trainer that never decodes need not load `tokenizers`.

        return Decoder.of(self._uri, self._manifest)


def open(output: str | os.PathLike[str]) -> Output:
    """Open a finished output by its folder or URI. This reads the manifest and nothing else."""
    uri = storage.absolute(os.fspath(output))
    return Output(uri, fork_safe.call(Manifest.load, uri))


def open_shard(
    output: str | os.PathLike[str], split: SplitName = "train", number: int = 0
) -> np.memmap[Any, Any]:
    """Map the tokens of a split's shard into memory, read-only and without the header.

    `number` counts the split's shards from 0, whatever their names say.
    """
    uri = storage.absolute(os.fspath(output))
    if storage.scheme_of(uri):
        raise UserError(f"{storage.shown(uri)} is not on a disk, so it cannot be mapped. Use prep.open.")
    manifest = Manifest.load(uri)
    files, shards, dtype = ListedFiles(uri, manifest), manifest.shards(split), manifest.dtype
    if not files.token_format().stores_plain_tokens:
        raise UserError(
            f"{manifest.format} shards cannot be mapped. Open them with prep.open or datasets.load_dataset."
        )
    if not 0 <= number < len(shards):
        raise UserError(f"{uri} has no shard {number} of the split {split!r}, which has {len(shards)}.")
    file = files[shards[number].name]
    file.check_size()
    return np.memmap(Path(file.uri), little_endian(dtype), "r", _header_bytes(file.record, dtype))


def _shard_tokens(files: ListedFiles, shard: FileRecord) -> ShardReader | Tokens:
    """Return a memory map where that is possible, and otherwise the format's reader."""
    file, format_, dtype = files[shard.name], files.token_format(), files.manifest.dtype
    file.check_size()
    if storage.scheme_of(file.uri) or not format_.stores_plain_tokens:
        return format_.reader(file, ShardShape(dtype, shard.tokens or 0))
    return np.frombuffer(_mapped(file), little_endian(dtype), offset=_header_bytes(shard, dtype))


def shard_loss_mask(files: ListedFiles, shard: FileRecord) -> LossMaskReader | Flags:
    format_, tokens = files.token_format(), shard.tokens or 0
    name = format_.loss_mask_file(shard.name) if files.manifest.has_loss_masks else None
    (file := files[name or shard.name]).check_size()
    if not name:
        reader = format_.loss_mask_reader(file, ShardShape(files.manifest.dtype, tokens))
        return reader or np.broadcast_to(True, tokens)
    if file.record.bytes != tokens:
        raise file.damaged(f"it has {file.record.bytes:,} bytes for {tokens:,} tokens")
    return _RemoteLossMask(file) if storage.scheme_of(file.uri) else np.frombuffer(_mapped(file), np.bool_)


class _RemoteLossMask:
    def __init__(self, file: ListedFile) -> None:
        self._file = file

    def __getitem__(self, tokens: slice, /) -> Flags:
        return np.frombuffer(self._file.read(tokens.start, tokens.stop), np.bool_)


def _mapped(file: ListedFile) -> pa.Buffer:
    # Unlike NumPy's map, Arrow's keeps no file descriptor, and an output can have thousands of shards.
    with pa.memory_map(file.uri) as mapped:
        return mapped.read_buffer()


def _splits_of(manifest: Manifest) -> tuple[SplitName, ...]:
    return tuple(sorted(name for name in SPLITS if manifest.shards(name)))


def _header_bytes(shard: FileRecord, dtype: str) -> int:
    """Return where the tokens start, in a format that stores plain tokens."""
    return shard.bytes - (shard.tokens or 0) * np.dtype(dtype).itemsize


def checked_index(key: SupportsIndex, count: int, noun: str) -> int:
    """Check an index as a list does: a negative one counts from the end."""
    at = operator.index(key)
    if not -count <= at < count:
        raise IndexError(f"There is no {noun} {at:,}: there are {count:,}, numbered from 0.")
    return at % count


def check_split(uri: str, manifest: Manifest, split: SplitName) -> None:
    if split not in (present := _splits_of(manifest)):
        remedy = f"Choose {' or '.join(present)}." if present else "It has a tokenizer, but no shards."
        raise UserError(f"{storage.shown(uri)} has no tokens in the split {split!r}. {remedy}")


def _check_own_file(uri: str, manifest: Manifest, split: SplitName, source: str) -> None:
    if split != "val" or not manifest.val_files:
        raise UserError(
            f"In {storage.shown(uri)}, the sources have no {split} files of their own. Read one source with "
            "Windows(source=...). For validation, output.val_name={source} writes such files."
        )
    if source not in manifest.val_files:
        choices = ", ".join(manifest.val_files)
        raise UserError(f"{storage.shown(uri)} has no validation of {source!r}. Choose one of {choices}.")


def check_position(position: int, tokens: int, split: SplitName) -> None:
    if not 0 <= position < tokens:
        raise UserError(f"There is no token {position:,} in {split}. Name one from 0 to {tokens - 1:,}.")

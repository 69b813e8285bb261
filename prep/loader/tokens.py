"""A split's shards as one array."""

import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from prep import storage
from prep.arrays import Int64s, Tokens, offsets_of
from prep.formats.format import TOKENS_IN_A_READ
from prep.loader.relay import REQUESTS_AT_ONCE
from prep.loader.shards import ListedFile, Shard, open_tokens, read_across
from prep.output.manifest import Manifest
from prep.recipe import SplitName
from prep.threads import map_ahead

SHARDS_KEPT_OPEN = 16_384
"""Linux allows a process 65,530 maps."""


class TokenArray:
    """Takes `len`, an index and a slice, as an array does. It reads only from a slice's start to its stop."""

    def __init__(self, uri: str, manifest: Manifest, split: SplitName) -> None:
        self._arguments = uri, manifest, split
        self._is_remote = bool(storage.scheme_of(uri))
        files = [ListedFile(uri, record) for record in manifest.shards(split)]
        self._starts = offsets_of(np.array([file.record.tokens for file in files], np.int64))
        self.dtype = np.dtype(manifest.dtype)

        @lru_cache(SHARDS_KEPT_OPEN)
        def shard(number: int) -> Shard:
            return open_tokens(files[number], manifest.format, manifest.dtype)

        self._shard = shard

    def __reduce__(self) -> tuple[object, ...]:
        # A map would be pickled as all of its tokens.
        return type(self), self._arguments

    def __repr__(self) -> str:
        uri, _, split = self._arguments
        return f"<{len(self):,} {self.dtype} tokens of {split} in {storage.shown(uri)}>"

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Tokens: ...
    def __getitem__(self, key: SupportsIndex | slice) -> int | Tokens:
        if not isinstance(key, slice):
            at = checked_index(key, len(self), "token")
            return int(self._read(at, at + 1)[0])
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

    def _read(self, start: int, stop: int) -> Tokens:
        return read_across(self._starts, start, stop, lambda shard, low, high: self._shard(shard)[low:high])

    def gather(self, starts: Int64s, length: int) -> Int64s:
        """Return a row of `length` tokens for each start. All lie within the split."""
        rows = np.empty((len(starts), length), np.int64)
        if self._is_remote:
            runs = map_ahead(lambda at: self._read(at, at + length), starts.tolist(), REQUESTS_AT_ONCE)
            for row, run in enumerate(runs):
                rows[row] = run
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


def checked_index(key: SupportsIndex, count: int, noun: str) -> int:
    """Return an index as a list would take it: a negative one counts from the end."""
    at = operator.index(key)
    if not -count <= at < count:
        raise IndexError(f"There is no {noun} {at:,}: there are {count:,}, numbered from 0.")
    return at % count

"""A split's documents as a sequence of arrays."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, SupportsIndex, overload

import numpy as np

from prep.arrays import Int64s, Tokens, offsets_of
from prep.loader.index import ROW_GROUPS_KEPT, Index, numbers
from prep.loader.relay import REQUESTS_AT_ONCE
from prep.loader.tokens import TokenArray, checked_index
from prep.threads import map_ahead


class _Stretch(NamedTuple):
    start: int
    stop: int
    document: int
    document_offset: int

    def goes_on_in(self, other: "_Stretch") -> bool:
        following = self.stop, self.document, self.document_offset + self.stop - self.start
        return following == (other.start, other.document, other.document_offset)


class _Edges(NamedTuple):
    """What must be known of every shard in order to number the documents."""

    group_starts: Int64s
    first: _Stretch
    last: _Stretch
    sources: tuple[str | None, str | None]
    """Of those two. Each source of a mixture numbers its documents from 0."""

    def goes_on_in(self, other: "_Edges") -> bool:
        return self.sources[1] == other.sources[0] and self.last.goes_on_in(other.first)


class Documents:
    """Each document's tokens, with its frame, in the order of the index.

    A document that runs on into the next shard is one item. Where packing has put a document's pieces
    apart, each is an item. Memory grows with the shards, not with the documents.
    """

    def __init__(self, tokens: TokenArray, index: Index) -> None:
        self._tokens, self._index = tokens, index
        self._group = lru_cache(ROW_GROUPS_KEPT)(self._read_group)
        self._edges = list(map_ahead(self._read_edges, range(len(index.shards)), REQUESTS_AT_ONCE))
        self._goes_on = [False, *(a.goes_on_in(b) for a, b in pairwise(self._edges)), False]
        """For each shard, whether its first row belongs to the last document of the shard before."""
        rows = np.array([edges.group_starts[-1] for edges in self._edges], np.int64)
        self._first_documents = offsets_of(rows - self._goes_on[:-1])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._tokens, self._index)

    def __repr__(self) -> str:
        return f"<{len(self):,} documents of {repr(self._tokens)[1:]}"

    def __len__(self) -> int:
        return int(self._first_documents[-1])

    def __iter__(self) -> Iterator[Tokens]:
        return (self[number] for number in range(len(self)))

    @overload
    def __getitem__(self, key: SupportsIndex) -> Tokens: ...
    @overload
    def __getitem__(self, key: slice) -> list[Tokens]: ...
    def __getitem__(self, key: SupportsIndex | slice) -> Tokens | list[Tokens]:
        if isinstance(key, slice):
            return [self[number] for number in range(len(self))[key]]
        number = checked_index(key, len(self), "document")
        shard = int(self._first_documents.searchsorted(number, "right")) - 1
        row = number - int(self._first_documents[shard]) + self._goes_on[shard]
        first = last = self._stretch(shard, self._edges[shard].group_starts, row)
        while last == self._edges[shard].last and self._goes_on[shard + 1]:
            shard += 1
            last = self._edges[shard].first
        return self._tokens[first.start : last.stop]

    def _read_edges(self, shard: int) -> _Edges:
        footer = self._index.file(shard).footer
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        starts = offsets_of(np.array(rows, np.int64))
        first, last = self._stretch(shard, starts, 0), self._stretch(shard, starts, sum(rows) - 1)
        return _Edges(
            starts, first, last, (self._source(shard, 0, 0), self._source(shard, len(rows) - 1, -1))
        )

    def _source(self, shard: int, group: int, row: int) -> str | None:
        if not self._index.is_mixed:
            return None
        return str(self._index.file(shard).read(group, ["source"])["source"][row].as_py())

    def _stretch(self, shard: int, group_starts: Int64s, row: int) -> _Stretch:
        group = int(group_starts.searchsorted(row, "right")) - 1
        return _Stretch(*self._group(shard, group)[row - group_starts[group]].tolist())

    def _read_group(self, shard: int, group: int) -> Int64s:
        names = ["offset", "tokens", "document", "document_offset"]
        rows = self._index.file(shard).read(group, names)
        offsets, lengths, *others = (numbers(rows, name) for name in names)
        starts = offsets + self._index.starts[shard]
        return np.column_stack([starts, starts + lengths, *others])

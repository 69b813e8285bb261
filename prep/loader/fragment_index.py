"""An output's whole index as tables of fragments, found by their position or by their documents' numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, concat, with_columns
from prep.formats.format import split_range
from prep.formats.parquet import RowGroups
from prep.loader.files import ListedFiles, shard_starts
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.fragments import stops_of
from prep.loader.index import FOOTERS_KEPT, ROW_GROUPS_KEPT, ShardIndex
from prep.output.index import IS_CONVERSATION, SCHEMA, index_names, index_schema
from prep.output.manifest import Manifest
from prep.recipe import SPLITS, SplitName
from prep.threads import map_ahead


@dataclass(frozen=True)
class NumberRange:
    """The numbers that one source's documents have in one row group of the index."""

    split: SplitName
    shard: int
    group: int
    source: str | None
    lowest: int
    highest: int


class FragmentIndex:
    """Its tables have the columns that `prep.loader.fragments` describes."""

    def __init__(self, uri: str, manifest: Manifest, ranges: list[NumberRange] | None = None) -> None:
        self._uri, self._manifest, self._ranges = uri, manifest, ranges
        self._files, self._names = ListedFiles(uri, manifest), index_names(manifest)
        self._shards = {split: manifest.shards(split) for split in SPLITS}
        self._starts = {split: shard_starts(self._shards[split]) for split in SPLITS}
        self._shard = lru_cache(FOOTERS_KEPT)(self._open_shard)
        self._group = lru_cache(ROW_GROUPS_KEPT)(self._read_group)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._uri, self._manifest, self._ranges)

    def tokens(self, split: SplitName) -> int:
        return int(self._starts[split][-1])

    def between(self, split: SplitName, start: int, stop: int) -> pa.Table:
        """Return the fragments that hold any of these tokens, in token order."""
        tables = []
        for shard, low, high in split_range(self._starts[split], start, stop):
            for group in self._shard(split, shard).groups_near(low, high):
                rows = self._group(split, shard, group)
                first = int(np.searchsorted(stops_of(rows), start, "right"))
                tables.append(rows[first : int(np.searchsorted(np.asarray(rows["start"]), stop))])
        return concat(tables)

    def row_groups(
        self, split: SplitName, order: Callable[[range], Iterator[int]] = iter
    ) -> Iterator[pa.Table]:
        for shard in order(range(len(self._shards[split]))):
            for group in order(range(len(self._shard(split, shard).file.groups))):
                yield self._group(split, shard, group)

    def number_ranges(self) -> list[NumberRange]:
        """The first call reads two columns of every index file. A pickled copy keeps the result."""
        if self._ranges is None:
            shards = [(split, at) for split in SPLITS for at in range(len(self._shards[split]))]
            by_shard = map_ahead(self._ranges_in, shards, REQUESTS_AT_ONCE)
            self._ranges = [each for ranges in by_shard for each in ranges]
        return self._ranges

    def numbered(self, ranges: list[NumberRange], first: int, end: int) -> Iterator[pa.Table]:
        """Yield the fragments in these ranges whose documents have a number from `first` up to `end`."""
        for each in ranges:
            if each.lowest < end and first <= each.highest:
                rows = of_source(self._group(each.split, each.shard, each.group), each.source)
                numbers: Int64s = np.asarray(rows["document"])
                if rows := rows.filter((first <= numbers) & (numbers < end)):
                    yield rows

    def _ranges_in(self, shard: tuple[SplitName, int]) -> list[NumberRange]:
        file, ranges = self._shard(*shard).file, []
        for group in range(len(file.groups)):
            rows = file.read(group, ["document", "source"])
            for source in pc.unique(rows["source"]).to_pylist():
                numbers = np.asarray(of_source(rows, source)["document"])
                ranges.append(NumberRange(*shard, group, source, int(numbers.min()), int(numbers.max())))
        return ranges

    def _open_shard(self, split: SplitName, shard: int) -> ShardIndex:
        file = self._files[self._names[self._shards[split][shard].name]]
        file.check_hash()
        return ShardIndex(RowGroups(file.open, SCHEMA.names))

    def _read_group(self, split: SplitName, shard: int, group: int) -> pa.Table:
        has_loss_masks = self._manifest.has_loss_masks
        columns = [name for name in index_schema(has_loss_masks).names if name not in ("split", "shard")]
        rows = self._shard(split, shard).file.read(group, columns)
        if not has_loss_masks:
            rows = with_columns(rows, {IS_CONVERSATION: np.zeros(len(rows), np.bool_)})
        starts = np.asarray(rows["offset"]) + self._starts[split][shard]
        return with_columns(rows, {"start": starts, "in_train": np.full(len(rows), split == "train")})


def of_source(rows: pa.Table, source: str | None) -> pa.Table:
    return rows if source is None else rows.filter(pc.equal(rows["source"], source))

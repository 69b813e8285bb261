"""Reading the document index: all rows of one shard, or the rows for some tokens of a split.

A row describes a fragment: a run of one document's tokens in one shard. Rows may be stored in any order,
and no row covers padding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.arrays import Int64s, offsets_of, one_array
from prep.errors import JobError
from prep.formats.format import split_range
from prep.formats.parquet import RowGroups
from prep.loader.files import ListedFile, ListedFiles, shard_starts
from prep.output.index import ROWS_IN_A_GROUP, SCHEMA, index_names
from prep.output.manifest import FileRecord, Manifest
from prep.recipe import SplitName

FOOTERS_KEPT = 1024
ROW_GROUPS_KEPT = 4
_LOCATION_COLUMNS = ("shard", "document", "document_offset", "file", "row", "id", "source")
_NUMBER_COLUMNS = ("offset", "tokens", "document", "document_offset")


@dataclass(frozen=True)
class Location:
    """A fragment of one document among a split's tokens, and where the document came from."""

    start: int
    stop: int
    """The fragment is `tokens[start:stop]`."""
    shard: str
    document: int
    """Its number among the documents that the job kept from its source, counted over all splits."""
    document_offset: int
    """How many of the document's tokens come before the fragment."""
    file: str
    row: int
    """Counts from 0."""
    id: str | None
    source: str | None
    """The name of a mixture's source."""

    def goes_on_in(self, other: "Location") -> bool:
        return is_continued(self, other)


class Fragment(NamedTuple):
    """The fields of a `Location` that are cheap to read."""

    start: int
    stop: int
    document: int
    document_offset: int
    source: str | None


def is_continued(first: Location | Fragment, second: Location | Fragment) -> bool:
    """Whether the second fragment directly follows the first, both in the split and in the same document."""
    expected = first.stop, first.source, first.document, first.document_offset + first.stop - first.start
    return expected == (second.start, second.source, second.document, second.document_offset)


class ShardIndex:
    """One shard's index file."""

    def __init__(self, file: RowGroups) -> None:
        self.file = file
        self._group_starts = offsets_of(np.array([group.num_rows for group in file.groups], np.int64))

    def __len__(self) -> int:
        return int(self._group_starts[-1])

    def read(self, *columns: str) -> Iterator[pa.Table]:
        """Yield rows in token order, a group at a time. An index in another order is loaded whole."""
        if self._is_sorted:
            yield from self._groups(*columns)
        else:
            order = pc.sort_indices(pa.concat_tables(self._groups("offset"))["offset"])
            rows = pa.concat_tables(self._groups(*columns)).combine_chunks()
            for at in range(0, len(order), ROWS_IN_A_GROUP):
                yield rows.take(order[at : at + ROWS_IN_A_GROUP])

    def find_row(self, row: int) -> tuple[int, int]:
        """Return a row's group, and its number within that group."""
        group = int(self._group_starts.searchsorted(row, "right")) - 1
        return group, row - int(self._group_starts[group])

    def groups_near(self, start: int, stop: int) -> Iterator[int]:
        """Yield the row groups that, by their statistics, may describe any of these tokens."""
        columns = [self.file.footer.schema.names.index(name) for name in ("offset", "tokens")]
        for number, group in enumerate(self.file.groups):
            offsets, lengths = (group.column(column).statistics for column in columns)
            is_known = all(known is not None and known.has_min_max for known in (offsets, lengths))
            if not is_known or (offsets.min < stop and start < offsets.max + lengths.max):
                yield number

    def _groups(self, *columns: str) -> Iterator[pa.Table]:
        for group in range(len(self.file.groups)):
            if rows := self.file.read(group, columns):
                yield rows

    @cached_property
    def _is_sorted(self) -> bool:
        last = 0
        for rows in self._groups("offset"):
            offsets = np.asarray(rows["offset"])
            if (np.diff(offsets, prepend=last) < 0).any():
                return False
            last = offsets[-1]
        return True


@contextmanager
def open_shard_index(uri: str) -> Iterator[ShardIndex]:
    """Open an index file for several passes. It needs no manifest, so the write step can use it too."""
    if not (entry := storage.stat(uri)):
        raise JobError(f"{uri} is missing.")
    with storage.open_file(entry) as stream:
        yield ShardIndex(RowGroups(lambda: nullcontext(stream), SCHEMA.names))


def length_reader(uri: str, manifest: Manifest) -> Callable[[FileRecord], Iterator[Int64s]]:
    """Return a function that yields the lengths of a shard's fragments, in token order and some at a time."""
    files, names = ListedFiles(uri, manifest), index_names(manifest)

    def read(shard: FileRecord) -> Iterator[Int64s]:
        file = files[names[shard.name]]
        with file.decoding(), open_shard_index(file.uri) as index:
            yield from (numbers_of(rows, "tokens") for rows in index.read("tokens"))

    return read


class SplitIndex:
    """The index files of one split's shards."""

    def __init__(self, uri: str, manifest: Manifest, split: SplitName, source: str | None = None) -> None:
        self._arguments = uri, manifest, split, source
        self.shards, self._is_mixture = manifest.shards(split, source), bool(manifest.sources)
        self.starts = shard_starts(self.shards)
        self._files, self._names = ListedFiles(uri, manifest), index_names(manifest)
        self._shard = lru_cache(FOOTERS_KEPT)(self._open)
        self._check_hash_once = cache(lambda shard: self._file(shard).check_hash())
        self._group = lru_cache(ROW_GROUPS_KEPT)(self._read_group)
        self._numbers = lru_cache(ROW_GROUPS_KEPT)(self._read_numbers)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments

    def between(self, start: int, stop: int) -> list[Location]:
        """Return the fragments that hold any of these tokens, in token order."""
        ranges = split_range(self.starts, start, stop)
        return sorted((found for each in ranges for found in self._within(*each)), key=lambda at: at.start)

    def rows(self, shard: int, *columns: str) -> pa.Table:
        """Return some columns of a shard's whole index, in token order."""
        self._check_hash_once(shard)
        return pa.concat_tables(self._shard(shard).read(*columns))

    def _file(self, shard: int) -> ListedFile:
        return self._files[self._names[self.shards[shard].name]]

    def _open(self, shard: int) -> ShardIndex:
        file = self._file(shard)
        file.check_size()
        return ShardIndex(RowGroups(file.open, SCHEMA.names))

    def _read_group(self, shard: int, group: int) -> pa.Table:
        return self._shard(shard).file.read(group, ["offset", "tokens", *_LOCATION_COLUMNS])

    def _within(self, shard: int, start: int, stop: int) -> Iterator[Location]:
        self._check_hash_once(shard)  # First, since a damaged footer's statistics can abort the process.
        name = self.shards[shard].name
        for group in self._shard(shard).groups_near(start, stop):
            rows = self._group(shard, group)
            offsets, lengths = numbers_of(rows, "offset"), numbers_of(rows, "tokens")
            for at in np.flatnonzero((offsets < stop) & (start < offsets + lengths)).tolist():
                (row,) = rows.slice(at, 1).to_pylist()
                if row["shard"] != name:
                    raise self._file(shard).damaged(f"it describes {row['shard']}, not {name}")
                first = int(self.starts[shard]) + row["offset"]
                yield Location(first, first + row["tokens"], **{key: row[key] for key in _LOCATION_COLUMNS})

    def edges(self, shard: int) -> tuple[int, Fragment, Fragment]:
        """Return the number of rows in a shard's index, and the first and last of them.

        This is asked of every shard, so it reads only a few columns, and does not check the file's hash.
        """
        rows = len(self._shard(shard))
        return rows, self._fragment(shard, 0), self._fragment(shard, rows - 1)

    def bounds(self, shard: int, row: int) -> list[int]:
        """Return the start and the stop in the split of one row of a shard's index."""
        self._check_hash_once(shard)
        group, within = self._shard(shard).find_row(row)
        return list(self._numbers(shard, group)[within, :2].tolist())

    def _fragment(self, shard: int, row: int) -> Fragment:
        index, source = self._shard(shard), None
        group, within = index.find_row(row)
        if self._is_mixture:  # Each source numbers its documents from 0.
            source = index.file.read(group, ["source"])["source"][within].as_py()
        return Fragment._make([*self._numbers(shard, group)[within].tolist(), source])

    def _read_numbers(self, shard: int, group: int) -> Int64s:
        """Return the four numbers of a `Fragment` for each row of a group."""
        rows = self._shard(shard).file.read(group, _NUMBER_COLUMNS)
        offsets, lengths, *others = (numbers_of(rows, name) for name in _NUMBER_COLUMNS)
        starts = offsets + self.starts[shard]
        return np.column_stack([starts, starts + lengths, *others])


def numbers_of(rows: pa.Table, column: str) -> Int64s:
    # Arrow's own conversion imports pandas, if that is installed, which takes a third of a second.
    return np.asarray(np.from_dlpack(one_array(rows[column])), np.int64)

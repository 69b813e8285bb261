"""The all-to-all exchange: it moves rows into numbered buckets, through files in scratch.

A task scatters its rows into one file, with a partition for each of at most 32 buckets. If there are more
buckets than that, each of these partitions stands for a range of buckets, and a further round scatters it
again. So every request to storage stays large, and the requests grow about linearly with the data.
A bucket's rows stay in the order in which they were given.

A round's files are removed once all their readers are done. Each task saves its partitions' offsets apart
from its file, so a rerun gets past the finished rounds without those files.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from prep import storage
from prep.arrays import Int64s, concat, cut_by_weight, offsets_of
from prep.fingerprint import fingerprint
from prep.parts.part import to_ipc
from prep.parts.payload import DamagedPartError, read_scratch
from prep.parts.volume import TABLE_OVERHEAD_BYTES, Usage
from prep.parts.workspace import Workspace
from prep.runner import Item
from prep.threads import map_ahead

BUCKET = "bucket"
"""The column that holds each row's bucket number."""
MOST_PARTITIONS_IN_A_FILE = 32
BYTES_IN_A_TASK = 1 << 26
MOST_READS_IN_A_TASK = 256
BYTES_AT_ONCE = 1 << 39
"""Buckets go on to the next round in groups of this size, so that the driver holds few partitions."""
READS_AT_ONCE = 8
SUFFIX = "rows"
CHECKSUM = struct.Struct("<Q")
"""A partition is this, and then a table as Arrow IPC."""


@dataclass(frozen=True, slots=True)
class FileRanges:
    """Ranges of files, which hold some rows in order. It is false if there are none."""

    files: list[str]
    starts: Int64s
    stops: Int64s
    """The driver holds millions of these, which as lists would take far more memory."""

    def __bool__(self) -> bool:
        return bool(self.files)

    def read(self, work: Workspace) -> list[pa.Table]:
        ranges = zip(self.files, self.starts.tolist(), self.stops.tolist(), strict=True)
        return list(map_ahead(lambda each: read_rows(work, *each), ranges, READS_AT_ONCE))

    def in_tasks(self) -> list["FileRanges"]:
        """Divide them, with about as much in each share as one task should hold."""
        sizes = np.maximum(self.stops - self.starts, BYTES_IN_A_TASK // MOST_READS_IN_A_TASK)
        cuts = cut_by_weight(sizes, BYTES_IN_A_TASK)
        return [FileRanges(self.files[cut], self.starts[cut], self.stops[cut]) for cut in cuts]


Buckets = dict[int, FileRanges]


@dataclass(frozen=True)
class _Files:
    """What some tasks of a round have written."""

    names: list[str]
    offsets: Int64s
    """For each file, where its partitions start, and then its size."""

    def partitions(self, number: int) -> FileRanges:
        starts, stops = self.offsets[:, number], self.offsets[:, number + 1]
        used = np.flatnonzero(starts < stops)
        return FileRanges([self.names[at] for at in used.tolist()], starts[used], stops[used])


class Exchange:
    """Call `scatter` any number of times, and then `buckets` once."""

    def __init__(self, work: Workspace, step: str, key: object, bucket_count: int) -> None:
        self._work, self._step, self._bucket_count = work, step, bucket_count
        self._key = fingerprint(step, key, bucket_count)
        rounds, self._fan_out = _rounds_and_fan_out(bucket_count)
        self._width: int = self._fan_out ** (rounds - 1)
        self._scattered = [_Files([], np.empty((0, self._fan_out + 1), np.int64))]

    def scatter(self, load: Callable[[Workspace, Item], pa.Table], items: Sequence[Item]) -> None:
        """A task calls `load` for each item. The key and the item must together identify its rows."""
        self._scattered.append(self._run_round(load, items, self._width))

    def buckets(self) -> Iterator[Buckets]:
        """Yield all buckets in order, some at a time. Their files may be gone once the next are asked for.

        So whatever reads a bucket must store its result, and look for that first.
        """
        scattered, self._scattered = self._scattered, []
        names = [name for files in scattered for name in files.names]
        return self._narrow(
            {0: _Files(names, np.concatenate([each.offsets for each in scattered]))}, self._width
        )

    def _narrow(self, ranges: Mapping[int, _Files], width: int) -> Iterator[Buckets]:
        """`ranges` has the files for each range of buckets, by its first. A partition is `width` buckets."""
        places = [
            (first, number)
            for first in ranges
            for number in range(self._fan_out)
            if first + number * width < self._bucket_count
        ]
        sizes = [np.diff(ranges[first].offsets[:, number : number + 2]).sum() for first, number in places]
        for cut in cut_by_weight(np.array(sizes), BYTES_AT_ONCE):
            group = {
                first + number * width: ranges[first].partitions(number) for first, number in places[cut]
            }
            if width == 1:
                yield group
            else:
                narrower = self._scatter_again(group, width // self._fan_out)
            del group
            if cut.stop == len(places):
                self._work.remove([name for files in ranges.values() for name in files.names], SUFFIX)
            if width > 1:
                yield from self._narrow(narrower, width // self._fan_out)

    def _scatter_again(self, group: Buckets, width: int) -> dict[int, _Files]:
        tasks = [partitions.in_tasks() for partitions in group.values()]
        files = self._run_round(gather, [task for each in tasks for task in each], width)
        bounds = pairwise(offsets_of(np.array(list(map(len, tasks)))).tolist())
        return {
            first: _Files(files.names[start:stop], files.offsets[start:stop])
            for first, (start, stop) in zip(group, bounds, strict=True)
        }

    def _run_round(
        self, load: Callable[[Workspace, Item], pa.Table], items: Sequence[Item], width: int
    ) -> _Files:
        files = _Files([], np.empty((len(items), self._fan_out + 1), np.int64))
        for name, offsets in self._work.map(
            self._step, _Scatter(self._key, load, self._fan_out, width), items
        ):
            files.offsets[len(files.names)] = offsets
            files.names.append(name)
        return files


@dataclass(frozen=True)
class _Scatter:
    """The task of one round."""

    key: str
    load: Callable[[Workspace, Any], pa.Table]
    fan_out: int
    width: int
    """How many buckets one partition stands for."""

    def __call__(self, work: Workspace, item: object) -> tuple[str, list[int]]:
        """Return the name of the file, and the offsets of its partitions."""
        name = work.name(self.key, self.fan_out, self.width, item)
        return name, work.save_once(name, lambda: write_rows(work, name, self._divide(self.load(work, item))))

    def _divide(self, rows: pa.Table) -> list[pa.Table | None]:
        numbers = (np.asarray(rows[BUCKET]) // self.width % self.fan_out).astype(np.uint8)
        bounds = offsets_of(np.bincount(numbers, minlength=self.fan_out)).tolist()
        in_order = rows.take(np.argsort(numbers, kind="stable"))
        return [in_order[start:stop] if start < stop else None for start, stop in pairwise(bounds)]


@storage.retry_broken_transfers
def write_rows(work: Workspace, name: str, partitions: Sequence[pa.Table | None]) -> list[int]:
    """Store tables in one file. Return where each starts, and then the size. None takes no room."""
    offsets = [0]
    with storage.create(work.scratch.file(name, SUFFIX), durable=False) as sink:
        for partition in partitions:
            size = 0
            if partition is not None:
                data = memoryview(to_ipc(partition)).cast("B")
                sink.write(CHECKSUM.pack(checksum(data)))
                sink.write(data)
                size = CHECKSUM.size + len(data)
            offsets.append(offsets[-1] + size)
    return offsets


def read_rows(work: Workspace, name: str, start: int = 0, stop: int | None = None) -> pa.Table:
    uri = work.scratch.file(name, SUFFIX)
    data = memoryview(read_scratch(uri, start, stop))
    if data[: CHECKSUM.size] != CHECKSUM.pack(checksum(data[CHECKSUM.size :])):
        raise DamagedPartError(f"{uri} is damaged.")
    return pa.ipc.open_stream(data[CHECKSUM.size :]).read_all()


def gather(work: Workspace, partitions: FileRanges) -> pa.Table:
    return concat(partitions.read(work))


def bucket_of(hashes: NDArray[np.uint64], bucket_count: int) -> NDArray[np.uint32]:
    """Spread random numbers evenly over the buckets, so that sorting each bucket sorts them all."""
    return (((hashes >> 32) * np.uint64(bucket_count)) >> 32).astype(np.uint32)


def exchange_room(row_bytes: float, item_count: int, bucket_count: int) -> Usage:
    """Estimate what an exchange stores until its buckets are read."""
    rounds, fan_out = _rounds_and_fan_out(bucket_count)
    tasks = max(item_count, fan_out ** (rounds - 1))
    copy = row_bytes + tasks * fan_out * TABLE_OVERHEAD_BYTES
    later = min(copy, max(BYTES_AT_ONCE, copy / fan_out)) if rounds > 1 else 0
    return Usage(copy + later, copy)


def _rounds_and_fan_out(bucket_count: int) -> tuple[int, int]:
    rounds = next(rounds for rounds in count(1) if MOST_PARTITIONS_IN_A_FILE**rounds >= bucket_count)
    return rounds, next(fan_out for fan_out in count(1) if fan_out**rounds >= bucket_count)

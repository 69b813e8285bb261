"""The tasks of de-duplication. They find, for each document, the first one that shares a key with it.

A document's keys are the hash of its text and, with MinHash, each of its bands. Its position counts all the
job's records in stream order. A key's number is that position times the keys of a document, plus which of
them it is. Neighbouring parts form a group, and no tokens move:

1. `distinct_keys`: each group sends its keys to buckets, by their value. It sends a value only once, so a
   page that is copied a million times gives its bucket one row for each group.
2. `KeyMatcher`: each bucket finds the first position of each value. For each later key it sends a match to
   the group of that first document.
3. `name_originals`: there the match gains the document's id, file and row, and goes on to its key's group.
4. `drop_copies`: each part that has a copy gets a new table over the same tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, concat, offsets_of, one_array, with_columns
from prep.layout.splits import SplitRule
from prep.parts.funnel import DEDUP, dropped_by
from prep.parts.part import Part
from prep.parts.receipt import Receipt
from prep.parts.spans import START
from prep.parts.workspace import Workspace
from prep.records import DUPLICATE, NEAR_DUPLICATE, notes_of
from prep.shape.exchange import BUCKET, FileRanges, bucket_of, gather, read_rows, write_rows
from prep.threads import map_ahead
from prep.transforms.hashes import BANDS, HASH_HIGH, HASH_LOW

KEYS = pa.schema({"high": pa.uint64(), "low": pa.uint64(), "number": pa.int64()})
ORIGINAL_PART, ORIGINAL_RECORD = "original:part", "original:record"
"""The columns of a new table that say where each copy's original is stored."""
ORIGINALS = pa.schema({"detail": pa.string(), ORIGINAL_PART: pa.string(), ORIGINAL_RECORD: pa.int32()})
MATCHES = pa.schema([("number", pa.int64()), ("original", pa.int64()), *ORIGINALS])
PARTS_AT_ONCE = 4
KEYS_IN_A_HASH_TABLE = 1 << 17


@dataclass(frozen=True, slots=True)
class SecondReading:
    """A source's validation is read before all train, and then again. It keeps its first positions."""

    stop: int = 0
    """The source's records before this position are read for the second time."""
    shift: int = 0

    def first_positions(self, positions: Int64s) -> Int64s:
        return np.where(positions < self.stop, positions - self.shift, positions)


@dataclass(frozen=True, slots=True)
class Group:
    source: str | None
    parts: list[str]
    positions: list[int]
    """Of each part's first record, and then that of the next group."""
    first_rows: list[int]
    """What to add to each part's row numbers to get those of the input file."""
    second_reading: SecondReading = SecondReading()

    def open(self, work: Workspace, which: Sequence[int]) -> Iterator[Part]:
        return map_ahead(work.open, [self.parts[at] for at in which], PARTS_AT_ONCE)

    def keys(self, work: Workspace, width: int) -> pa.Table:
        parts = self.open(work, range(len(self.parts)))
        return concat(
            [keys_of(part.records, at, width) for part, at in zip(parts, self.positions, strict=False)]
        )

    def divide(self, work: Workspace, positions: Int64s) -> Iterator[tuple[int, Part, slice]]:
        """Open the parts that hold these sorted positions. Yield each one's number, and its range of them."""
        bounds = np.searchsorted(positions, self.positions).tolist()
        which = np.flatnonzero(np.diff(bounds)).tolist()
        for at, part in zip(which, self.open(work, which), strict=True):
            yield at, part, slice(bounds[at], bounds[at + 1])

    def describe(self, work: Workspace, positions: Int64s) -> pa.Table:
        """Return the columns that name the document at each of these sorted positions."""
        tables, source = [ORIGINALS.empty_table()], {"source": self.source} if self.source else {}
        for at, part, cut in self.divide(work, positions):
            records = positions[cut] - self.positions[at]
            found = part.records.select(["id", "file", "row"]).take(records)
            found = with_columns(found, {"row": pc.add(found["row"], self.first_rows[at])})
            details = [orjson.dumps(each | source) for each in found.to_pylist()]
            tables.append(pa.table([details, pa.repeat(self.parts[at], len(found)), records], ORIGINALS))
        return concat(tables)


def keys_of(records: pa.Table, position: int, width: int) -> pa.Table:
    """Return the keys of a part's documents. `width` is how many a document can have."""
    if not len(kept := np.flatnonzero(np.asarray(records["tokens"]))):
        return KEYS.empty_table()
    text_high, text_low = np.asarray(records[HASH_HIGH])[kept], np.asarray(records[HASH_LOW])[kept]
    if width == 1:
        return pa.table([text_high, text_low, position + kept], KEYS)
    high = np.empty((len(kept), width), np.uint64)
    high[:, 0] = text_high
    high[:, 1:] = np.asarray(one_array(records[BANDS].take(kept)).flatten()).reshape(len(kept), -1)
    is_key = high != 0  # A text that is too short has no bands.
    is_key[_least_of_equal(text_high, text_low, kept) < kept] = False  # An exact copy needs none.
    is_key[:, 0] = True
    documents, which = np.nonzero(is_key)
    low = np.where(which, which.view(np.uint64), text_low[documents])
    return pa.table([high[is_key], low, (position + kept[documents]) * width + which], KEYS)


def first_numbers(keys: pa.Table) -> Int64s:
    """For each key, return the least number of a key with the same value."""
    high, low, numbers = (np.asarray(keys[name]) for name in KEYS.names)
    # A hash table takes several times the memory of its keys, so they go through it a share at a time.
    shares = (high % np.uint64(len(keys) // KEYS_IN_A_HASH_TABLE + 1)).astype(np.uint16)
    firsts = np.empty_like(numbers)
    for at in np.split(np.argsort(shares, kind="stable"), np.cumsum(np.bincount(shares))[:-1]):
        firsts[at] = _least_of_equal(high[at], low[at], numbers[at])
    return firsts


def first_keys(keys: pa.Table) -> pa.Table:
    """Of the keys with the same value, keep the one with the least number."""
    return keys.filter(first_numbers(keys) == np.asarray(keys["number"]))


def with_buckets(keys: pa.Table, bucket_count: int) -> pa.Table:
    return with_columns(keys, {BUCKET: bucket_of(np.asarray(keys["high"]), bucket_count)})


def _least_of_equal(high: NDArray[np.uint64], low: NDArray[np.uint64], numbers: Int64s) -> Int64s:
    values = pa.py_buffer(np.stack([high, low], axis=1))
    codes = pa.Array.from_buffers(pa.binary(16), len(numbers), [None, values]).dictionary_encode()
    least = np.full(len(codes.dictionary), np.iinfo(np.int64).max)
    np.minimum.at(least, indices := np.asarray(codes.indices), numbers)
    firsts: Int64s = least[indices]
    return firsts


def distinct_keys(width: int, bucket_count: int, work: Workspace, group: Group) -> pa.Table:
    return with_buckets(first_keys(group.keys(work, width)), bucket_count)


@dataclass(frozen=True)
class SeenKeys:
    """The first key of each value so far, in a file for each bucket. Later batches read them from there."""

    key: str = ""
    bucket_count: int = 0

    def name(self, work: Workspace, bucket: int) -> str:
        return work.name("seen", self.key, bucket)

    def store(self, work: Workspace, bucket: int, keys: pa.Table) -> None:
        write_rows(work, self.name(work, bucket), [keys])

    def files_of(self, bucket: int, of: int) -> range:
        """Return the files that hold a bucket's keys, now that there are `of` buckets. Each is a range."""
        return range(bucket * self.bucket_count // of, -(-(bucket + 1) * self.bucket_count // of))

    def read(self, work: Workspace, bucket: int, of: int) -> pa.Table:
        stored = (read_rows(work, self.name(work, at)) for at in self.files_of(bucket, of))
        keys = concat([KEYS.empty_table(), *stored])
        return keys.filter(bucket_of(np.asarray(keys["high"]), of) == bucket)


@dataclass(frozen=True)
class KeyMatcher:
    width: int
    group_positions: Int64s
    before: SeenKeys
    unused_from: int
    """Earlier keys from this position on were read past a budget, and count as unseen."""
    after: SeenKeys
    is_last: bool
    """Whether no batch can follow, so that the keys need not be stored."""

    def __call__(self, work: Workspace, task: tuple[int, FileRanges]) -> pa.Table:
        bucket, partitions = task
        seen = self.before.read(work, bucket, self.after.bucket_count)
        seen = seen.filter(np.asarray(seen["number"]) < self.unused_from * self.width)
        keys = concat([seen, *(each.select(KEYS.names) for each in partitions.read(work))])
        numbers, firsts = np.asarray(keys["number"]), first_numbers(keys)
        is_first = numbers == firsts
        if not self.is_last:
            self.after.store(work, bucket, keys.filter(is_first))
        originals = firsts[~is_first] // self.width
        groups = _groups_of(originals, self.group_positions)
        return pa.table({"number": numbers[~is_first], "original": originals, BUCKET: groups})


def name_originals(
    width: int, group_positions: Int64s, work: Workspace, task: tuple[Group, FileRanges]
) -> pa.Table:
    """A group gets each document's `detail` only once, however many of its keys match that document."""
    group, partitions = task
    matches = gather(work, partitions)
    originals, which = np.unique(np.asarray(matches["original"]), return_inverse=True)
    groups = _groups_of(np.asarray(matches["number"]) // width, group_positions)
    is_repeat = np.ones(len(matches), bool)
    is_repeat[np.unique(which * len(group_positions) + groups, return_index=True)[1]] = False
    described = group.describe(work, originals).take(pa.array(which, mask=is_repeat))
    return with_columns(
        described, {"number": matches["number"], "original": matches["original"], BUCKET: groups}
    )


def drop_copies(
    width: int, key: str, rule: SplitRule, work: Workspace, task: tuple[Group, FileRanges]
) -> list[Receipt]:
    """Store a new table for each of the group's parts that has a copy, and return all their receipts."""
    group, partitions = task

    def store_tables() -> list[str]:
        matches = concat([MATCHES.empty_table(), *partitions.read(work)])
        copies, originals, is_exact = find_copies(
            group.keys(work, width), matches, width, group.second_reading
        )
        verdicts, names = _described(work, group, originals, matches), list(group.parts)
        verdicts = verdicts.append_column("reason", pc.if_else(is_exact, DUPLICATE, NEAR_DUPLICATE))
        for at, part, cut in group.divide(work, copies):
            names[at] = work.name("dedup", key, group.positions[at])
            records = dropping(DEDUP, part.records, copies[cut] - group.positions[at], verdicts[cut])
            records = records.select([name for name in records.column_names if name != BANDS])
            part.store_with_table(work.scratch.part(names[at]), records)
        return names

    return receipts_of(work, rule, work.save_once(work.name("drop", key, group), store_tables))


def receipts_of(work: Workspace, rule: SplitRule, names: Sequence[str]) -> list[Receipt]:
    """Only the driver knows each part's `home`, so it ignores the one that is given here."""
    return list(map_ahead(lambda name: rule.receipt(name, work.records(name), "train"), names, PARTS_AT_ONCE))


def find_copies(
    keys: pa.Table, matches: pa.Table, width: int, second_reading: SecondReading
) -> tuple[Int64s, Int64s, Flags]:
    """Return the position of each copy, that of its original, and whether they have the same text.

    The original is the first document with the same text, or else the first that shares a band.
    """
    numbers, firsts = np.asarray(keys["number"]), first_numbers(keys)
    earliest = numbers // width
    earliest[np.searchsorted(numbers, np.asarray(matches["number"]))] = matches["original"]
    repeats = np.flatnonzero(numbers != firsts)  # Only the first of equal keys was sent, and has a match.
    earliest[repeats] = earliest[np.searchsorted(numbers, firsts[repeats])]
    starts = np.flatnonzero(numbers % width == 0)
    positions = numbers[starts] // width
    by_text, by_any = earliest[starts], np.minimum.reduceat(earliest, starts)
    own = second_reading.first_positions(positions)
    is_copy, is_exact = by_any < own, by_text < own
    return positions[is_copy], np.where(is_exact, by_text, by_any)[is_copy], is_exact[is_copy]


def _described(work: Workspace, group: Group, originals: Int64s, matches: pa.Table) -> pa.Table:
    own = np.unique(originals[originals >= group.positions[0]])
    named = matches.filter(matches["detail"].is_valid())
    known = concat([group.describe(work, own), named.select(ORIGINALS.names)])
    return known.take(pc.index_in(originals, pa.array(np.concatenate([own, named["original"]]))))


def dropping(step: str, records: pa.Table, which: Int64s, verdicts: pa.Table) -> pa.Table:
    """Drop these documents of a part. `verdicts` has their `reason` and `detail`, and may add columns."""
    is_dropped = np.zeros(len(records), bool)
    is_dropped[which] = True
    verdicts = verdicts.take(pa.array(np.cumsum(is_dropped) - 1, mask=~is_dropped))
    counted = ("tokens", "text_bytes", *notes_of(records))
    columns = {
        **{name: pc.if_else(is_dropped, 0, records[name]) for name in counted},
        **{name: verdicts[name] for name in verdicts.column_names},
        **{name: pc.coalesce(verdicts[name], records[name]) for name in ("reason", "detail")},
        **dropped_by(step, records, is_dropped),
    }
    if START not in records.column_names:
        columns[START] = offsets_of(np.asarray(records["tokens"]))[:-1]
    return with_columns(records, columns)


def _groups_of(positions: Int64s, group_positions: Int64s) -> NDArray[np.uint32]:
    return (np.searchsorted(group_positions, positions, "right") - 1).astype(np.uint32)

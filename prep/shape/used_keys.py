"""The tasks that drop what earlier outputs have used. As in de-duplication, no tokens move.

The earlier documents' keys are stored once, in a file for each bucket. Then, for each batch of parts:

1. `KeySender`: each group of parts stores its keys, and sends each value once to its bucket.
2. `look_up`: each bucket answers with the rank of each value that it holds.
3. `UsedDropper`: each part that has a used document gets a new table over the same tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, concat, one_array, with_columns
from prep.layout.head import USED_TOKENS
from prep.layout.splits import VALIDATED, SplitRule
from prep.loader.frames import FrameIds
from prep.parts.funnel import AFTER
from prep.parts.receipt import Receipt
from prep.parts.workspace import Workspace
from prep.records import USED_BEFORE
from prep.shape.earlier import CUT, band_keys
from prep.shape.exchange import BUCKET, FileRanges, read_rows, write_rows
from prep.shape.id_keys import IdKeys, conversations_in, stored_ids
from prep.shape.matches import (
    KEYS,
    Group,
    SeenKeys,
    dropping,
    first_keys,
    first_numbers,
    receipts_of,
    with_buckets,
)
from prep.shape.used_ranks import NOT_USED, ONLY_VALIDATED, describe_ranks
from prep.transforms.hashes import BANDS, HASH_HIGH, HASH_LOW

_PIECE_MATCHES = pa.schema({"number": pa.int64(), "rank": pa.int64()})


def store_bucket(used: SeenKeys, work: Workspace, task: tuple[int, FileRanges]) -> list[str]:
    """Keep the least rank of each value. Return the cut documents that came with the keys."""
    bucket, partitions = task

    def store() -> list[str]:
        tables = partitions.read(work)
        keys = concat([KEYS.empty_table(), *(each.select(KEYS.names).drop_null() for each in tables)])
        used.store(work, bucket, first_keys(keys))
        return [cut.decode() for each in tables for cut in each[CUT].drop_null().to_pylist()]

    return work.save_once(used.name(work, bucket), store)


@dataclass(frozen=True)
class Comparison:
    """Which keys a new document has."""

    own: IdKeys | None
    """Those that come from the ids in its part."""
    others: Sequence[IdKeys]
    by_text: bool
    by_bands: bool
    frame: FrameIds
    endings: Sequence[int]
    """The ids that do not count at the end of a conversation."""
    cut_lengths: Sequence[int]
    """Those at which earlier outputs have cut conversations."""

    @property
    def by_ids(self) -> list[IdKeys]:
        return [self.own, *self.others] if self.own else list(self.others)


def stored_names(work: Workspace, key: str, number: int) -> list[str]:
    """Name the files that hold a group's keys, and its matches with pieces."""
    return [work.name(kind, key, number) for kind in ("keys", "pieces")]


@dataclass(frozen=True)
class KeySender:
    key: str
    comparison: Comparison
    files_by_size: Mapping[int | None, list[str]]
    """The source's files that are as large as a cut document's was."""
    bucket_count: int

    def __call__(self, work: Workspace, task: tuple[int, Group]) -> pa.Table:
        """The `number` of a stored key is its record's position. That of a sent key is its group's."""
        (number, group), comparison = task, self.comparison
        keys, pieces = [KEYS.empty_table()], [_PIECE_MATCHES.empty_table()]
        for at, part in enumerate(group.open(work, range(len(group.parts)))):
            if not len(kept := np.flatnonzero(part.lengths)):
                continue
            records, positions = part.records, group.positions[at] + kept
            if comparison.own:
                ids = stored_ids(part, comparison.frame, comparison.endings, work.dtype)
                records = comparison.own.added_to(records, ids)
                lengths, key = comparison.cut_lengths, comparison.own.tokenizer_key
                for numbers, hashes in ids.hashes_if_cut(
                    conversations_in(part), lengths, comparison.endings, key
                ):
                    keys.append(pa.table([hashes[:, 0], hashes[:, 1], group.positions[at] + numbers], KEYS))
            documents = records.take(kept)
            keys += self._keys(documents, positions)
            pieces += self._piece_matches(documents, positions, group.first_rows[at])
        for name, tables in zip(stored_names(work, self.key, number), (keys, pieces), strict=True):
            write_rows(work, name, [concat(tables)])
        sent = with_buckets(first_keys(concat(keys)), self.bucket_count)
        return with_columns(sent, {"number": np.full(len(sent), number)})

    def _keys(self, documents: pa.Table, positions: Int64s) -> Iterator[pa.Table]:
        hashes = [each.names[:2] for each in self.comparison.by_ids]
        for high, low in [*hashes, [HASH_HIGH, HASH_LOW]] if self.comparison.by_text else hashes:
            yield pa.table([documents[high], documents[low], positions], KEYS)
        if self.comparison.by_bands:
            yield band_keys(documents[BANDS], positions)

    def _piece_matches(self, documents: pa.Table, positions: Int64s, first_row: int) -> Iterator[pa.Table]:
        for keys in self.comparison.by_ids:
            listed = one_array(documents[keys.names[2]])
            owners, numbers = np.asarray(pc.list_parent_indices(listed)), np.asarray(listed.flatten())
            for number in np.unique(numbers).tolist():
                cut, found = keys.cuts[number], owners[numbers == number]
                origins = documents.select(["file", "row", "id"]).take(found)
                found = found[cut.is_among(origins, first_row, self.files_by_size.get(cut.file_bytes, ()))]
                yield pa.table([positions[found], np.full(len(found), cut.rank)], _PIECE_MATCHES)


def look_up(used: SeenKeys, bucket_count: int, work: Workspace, task: tuple[int, FileRanges]) -> pa.Table:
    bucket, partitions = task
    asked = concat(partitions.read(work))
    ranks = _ranks_among(used.read(work, bucket, bucket_count), asked)
    answers = with_columns(asked, {"number": ranks, BUCKET: asked["number"].cast(pa.uint32())})
    return answers.filter(ranks != NOT_USED)


def _ranks_among(used: pa.Table, keys: pa.Table) -> Int64s:
    unranked = with_columns(keys.select(KEYS.names), {"number": np.full(len(keys), NOT_USED)})
    return first_numbers(concat([used.select(KEYS.names), unranked]))[len(used) :]


@dataclass(frozen=True)
class UsedDropper:
    key: str
    earlier_sources: Sequence[tuple[int, str | None]]
    rule: SplitRule
    head_records: float

    def __call__(self, work: Workspace, task: tuple[int, Group, list[bool], FileRanges]) -> list[Receipt]:
        """The flags say which of the group's parts are of a validation input."""
        number, group, is_val_input, answers = task

        def store_tables() -> list[str]:
            ranks, names = self._ranks(work, number, group, answers), list(group.parts)
            first = group.positions[0]
            for at, part, _ in group.divide(work, first + np.flatnonzero(ranks != NOT_USED)):
                start, stop = group.positions[at : at + 2]
                names[at] = work.name("after", self.key, start)
                records = self._without_used(
                    part.records, ranks[start - first : stop - first], start, is_val_input[at]
                )
                part.store_with_table(work.scratch.part(names[at]), records)
            return names

        return receipts_of(work, self.rule, work.save_once(work.name("drop", self.key, number), store_tables))

    def _ranks(self, work: Workspace, number: int, group: Group, answers: FileRanges) -> Int64s:
        """Return the least rank that each of the group's records matches."""
        keys, pieces = (read_rows(work, name) for name in stored_names(work, self.key, number))
        used, first = concat([KEYS.empty_table(), *answers.read(work)]), group.positions[0]
        ranks = np.full(group.positions[-1] - first, NOT_USED)
        np.minimum.at(ranks, np.asarray(keys["number"]) - first, _ranks_among(used, keys))
        np.minimum.at(ranks, np.asarray(pieces["number"]) - first, np.asarray(pieces["rank"]))
        return ranks

    def _without_used(self, records: pa.Table, ranks: Int64s, position: int, is_val_input: bool) -> pa.Table:
        is_in_head = position + np.arange(len(records)) < self.head_records
        is_validated = (ranks >= ONLY_VALIDATED) & (ranks != NOT_USED)
        stays = is_validated & (is_val_input | self.rule.holds_out_again(records, is_in_head))
        used = np.flatnonzero(is_used := (ranks != NOT_USED) & ~stays)
        details = describe_ranks(ranks[used], self.earlier_sources)
        verdicts = pa.table({"reason": pa.repeat(USED_BEFORE, len(used)), "detail": details})
        marks = {VALIDATED: stays, USED_TOKENS: np.where(is_used, records["tokens"], 0)}
        return with_columns(dropping(AFTER, records, used, verdicts), marks)

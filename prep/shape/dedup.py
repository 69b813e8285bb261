"""De-duplication as the driver sees it. `prep.shape.matches` has its tasks.

A document is dropped if an earlier one, in stream order, shares a key with it.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa

from prep.arrays import cut_by_weight, offsets_of
from prep.fingerprint import fingerprint
from prep.parts.receipt import Receipt
from prep.parts.volume import Usage, Volume
from prep.parts.workspace import Workspace
from prep.recipe import Dedup
from prep.records import DUPLICATE, NEAR_DUPLICATE
from prep.shape import matches
from prep.shape.exchange import SUFFIX, Exchange, exchange_room
from prep.shape.filtering import BATCH_MARGIN, CorpusFilter, PartBatch, SourceParts
from prep.shape.matches import Group, KeyMatcher, SecondReading, SeenKeys
from prep.transforms import Transform
from prep.transforms.hashes import MinHash, TextHash

KEYS_IN_A_TASK = 1 << 21
FEWEST_TASKS = 4
MOST_HASH_FUNCTIONS = 1 << 14
LONGEST_NGRAM = 256
KEY_BYTES = 28
"""The size of a key's row in the exchange."""
SHARE_OF_NEW_TABLES = 0.7
"""Only a part with a duplicate gets a new table. This guess is within a factor of two of all, and of none."""


class ExactDedup(CorpusFilter):
    """It remembers what it has seen of earlier batches and sources."""

    reasons: ClassVar[Mapping[str, str]] = {DUPLICATE: "An earlier document has the same text"}
    """Each reason under which it drops documents, with an explanation for the report."""

    def __init__(self, settings: Dedup) -> None:
        self.settings = settings
        self._groups: list[Group] = []
        self._seen = SeenKeys()
        self._first_starts: dict[str | None, int] = {}
        self._second_reading = SecondReading()
        self._documents = self._next_position = self._last_part_position = self._unused_from = 0

    @property
    def signatures(self) -> tuple[Transform, ...]:
        """They add the key columns by which documents are compared."""
        return (TextHash(),)

    @property
    def width(self) -> int:
        """How many keys a document has."""
        return 1

    def conflicts(self) -> Iterator[str]:
        for key, default in vars(Dedup(self.settings.mode)).items():
            if getattr(self.settings, key) != default:
                yield f"dedup.{key} does nothing with dedup.mode={self.settings.mode}. It needs minhash."

    def begin_source(self, source: SourceParts) -> None:
        self._last_part_position, start = self._unused_from, self._next_position
        shift = start - self._first_starts.setdefault(source.name, start)
        self._second_reading = SecondReading(start + (source.head_records or 0), shift)

    def end_source(self, records_used: int) -> None:
        """The budget took the first `records_used` records of the last part. Forget all later ones."""
        self._unused_from = self._last_part_position + records_used

    def filter(
        self, work: Workspace, source: SourceParts, batch: PartBatch, is_last: bool
    ) -> Iterator[Receipt]:
        groups, key, by_copy = self._find_matches(work, source, batch, is_last)
        if is_last:
            self._groups = []
        # Groups and receipts are let go as they are used, which makes room for the plan that grows meanwhile.
        drop, position = partial(matches.drop_copies, self.width, key, source.rule), groups[0].positions[0]
        for buckets in by_copy.buckets():
            tasks = [(groups.popleft(), bucket) for bucket in buckets.values()]
            for new in chain.from_iterable(work.map("dedup", drop, tasks)):
                self._last_part_position, position = position, position + new.counts.records
                yield replace(
                    batch.receipts.popleft(), part=new.part, counts=new.counts, val_sums=new.val_sums
                )

    def _find_matches(
        self, work: Workspace, source: SourceParts, batch: PartBatch, is_last: bool
    ) -> tuple[deque[Group], str, Exchange]:
        """Return the batch's groups, its fingerprint, and an exchange that holds each group's matches."""
        width, before, unused_from = self.width, self._seen, self._unused_from
        groups = self._new_groups(source, batch)
        key = fingerprint(before, unused_from, list(map(fingerprint, groups)))
        self._seen = SeenKeys(key, task_count(self._documents * self.width))
        positions = np.array([group.positions[0] for group in self._groups])

        by_value = Exchange(work, "dedup", (key, "value"), self._seen.bucket_count)
        by_value.scatter(partial(matches.distinct_keys, width, self._seen.bucket_count), groups)

        by_original = Exchange(work, "dedup", (key, "original"), len(self._groups))
        for buckets in by_value.buckets():
            matcher = KeyMatcher(width, positions, before, unused_from, self._seen, is_last)
            by_original.scatter(matcher, list(buckets.items()))
        if not batch.error:  # Otherwise a rerun's batch may be longer, and need them.
            work.remove([before.name(work, at) for at in range(before.bucket_count)], SUFFIX)

        # The first groups hold most originals. Any task can name those, so a large bucket is divided.
        by_copy = Exchange(work, "dedup", (key, "copy"), len(groups))
        for buckets in by_original.buckets():
            tasks = [
                (self._groups[at], share) for at, bucket in buckets.items() for share in bucket.in_tasks()
            ]
            by_copy.scatter(partial(matches.name_originals, width, positions[-len(groups) :]), tasks)
        return deque(groups), key, by_copy

    def _new_groups(self, source: SourceParts, batch: PartBatch) -> list[Group]:
        groups = group_parts(source, batch, self._next_position, self.width)
        groups = [replace(group, second_reading=self._second_reading) for group in groups]
        self._groups += groups
        self._documents += batch.documents
        self._next_position = self._unused_from = groups[-1].positions[-1]
        return groups

    def kept_share(self, sample: pa.Table) -> float:
        """Return the share of these records' tokens that would be kept if they were the whole corpus."""
        keys, tokens = matches.keys_of(sample, 0, self.width), np.asarray(sample["tokens"])
        copies, _, _ = matches.find_copies(keys, matches.MATCHES.empty_table(), self.width, SecondReading())
        return float(1 - tokens[copies].sum() / tokens.sum())

    def estimate(self, sample: pa.Table, stream: Volume, tokens_wanted: float) -> Usage:
        """In place of `filter`: return what it would store to filter so many of the tokens."""
        read = stream.first_parts(tokens_wanted * BATCH_MARGIN)
        # A document that is too short has no bands.
        key_bytes = (
            KEY_BYTES * len(matches.keys_of(sample, 0, self.width)) / max(1, sample["reason"].null_count)
        )
        seen_before = key_bytes * self._documents
        self._documents += math.ceil(read.documents)
        count, keys = task_count(self._documents * self.width), key_bytes * read.documents
        room = exchange_room(keys, max(1, min(count, math.ceil(read.parts))), count)
        seen = seen_before + keys if math.isfinite(tokens_wanted) else 0
        room = room.then(Usage(seen, seen - seen_before - room.left))
        return room.then(Usage.of(SHARE_OF_NEW_TABLES * read.table_bytes))


class MinHashDedup(ExactDedup):
    reasons: ClassVar = {
        **ExactDedup.reasons,
        NEAR_DUPLICATE: "An earlier document shares a band of its MinHash signature",
    }

    @property
    def signatures(self) -> tuple[Transform, ...]:
        return TextHash(), MinHash(self.settings.ngram, self.settings.bands, self.settings.rows)

    @property
    def width(self) -> int:
        return 1 + self.settings.bands

    def conflicts(self) -> Iterator[str]:
        if self.settings.bands * self.settings.rows > MOST_HASH_FUNCTIONS:
            yield f"dedup.bands times dedup.rows is over {MOST_HASH_FUNCTIONS:,}. Lower one of them."
        if self.settings.ngram > LONGEST_NGRAM:
            yield f"dedup.ngram is over {LONGEST_NGRAM} words. Lower it."


def group_parts(source: SourceParts, batch: PartBatch, position: int, width: int) -> list[Group]:
    """Divide a batch between tasks. `position` is that of its first record, which has `width` keys."""
    receipts = list(batch.receipts)
    records, first_rows = np.array(batch.records), source.first_rows(receipts)
    positions = position + offsets_of(records)
    size = min(KEYS_IN_A_TASK // width, records.sum() // FEWEST_TASKS) + 1
    return [
        Group(
            source.name,
            [receipt.part for receipt in receipts[cut]],
            positions[cut.start : cut.stop + 1].tolist(),
            first_rows[cut],
        )
        for cut in cut_by_weight(records, size)
    ]


def task_count(keys: float) -> int:
    return max(FEWEST_TASKS, math.ceil(keys / KEYS_IN_A_TASK))


CORPUS_FILTERS: dict[str, type[ExactDedup] | None] = {
    "none": None,
    "exact": ExactDedup,
    "minhash": MinHashDedup,
}


def corpus_filter(settings: Dedup) -> ExactDedup | None:
    kind = CORPUS_FILTERS[settings.mode]
    return kind(settings) if kind else None


def dedup_conflicts(settings: Dedup) -> Iterator[str]:
    return (corpus_filter(settings) or ExactDedup(settings)).conflicts()

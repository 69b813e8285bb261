"""De-duplication as the driver sees it. `prep.shape.matches` has its tasks.

A document is dropped if an earlier one, in stream order, shares a key with it. No verdict depends on a later
document, so the stream can be filtered in batches, and can stop at a budget.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa

from prep.arrays import cut_by_weight, offsets_of
from prep.errors import JobError, UserError
from prep.fingerprint import fingerprint
from prep.layout.splits import SplitRule
from prep.parts.receipt import BlockReceipt, Counts, Receipt
from prep.parts.volume import Usage, Volume
from prep.parts.workspace import Workspace
from prep.recipe import Dedup
from prep.records import DUPLICATE, NEAR_DUPLICATE
from prep.shape import matches
from prep.shape.exchange import SUFFIX, Exchange, exchange_room
from prep.shape.matches import Group, KeyMatcher, SecondReading, SeenKeys
from prep.transforms import Transform
from prep.transforms.hashes import MinHash, TextHash

KEYS_IN_A_TASK = 1 << 21
FEWEST_TASKS = 4
BATCH_MARGIN = 1.1
MOST_HASH_FUNCTIONS = 1 << 14
LONGEST_NGRAM = 256
KEY_BYTES = 28
"""The size of a key's row in the exchange."""
SHARE_OF_NEW_TABLES = 0.7
"""Only a part with a duplicate gets a new table. This guess is within a factor of two of all, and of none."""
_NO_COUNTS, _NO_SUMS = Counts(), np.zeros(0, np.int64)


@dataclass(frozen=True)
class SourceParts:
    """What a filter needs to know of one source."""

    name: str | None
    receipts: Callable[[], Generator[Receipt]]
    """Takes up its stream where that was left."""
    rule: SplitRule
    tokens_wanted: Callable[[], float]
    """Estimates how many more tokens the budget will take."""
    first_rows: Callable[[Sequence[Receipt]], list[int]]
    """Gives what to add to each part's row numbers to get those of the input file."""
    head_records: int = 0
    """So many of its first records have been filtered before, and were chosen for validation."""


@dataclass
class _PartBatch:
    receipts: deque[Receipt] = field(default_factory=deque)
    """Without their counts, which take most of a receipt's memory and are about to change."""
    records: list[int] = field(default_factory=list)
    documents: int = 0
    tokens: int = 0
    is_last: bool = True
    error: Exception | None = None
    """What followed the receipts. It matters only if the budget reaches it."""

    @classmethod
    def read(cls, stream: Generator[Receipt], tokens: float) -> "_PartBatch":
        batch = cls()
        with closing(stream):
            try:
                for receipt in stream:
                    batch.receipts.append(replace(receipt, counts=_NO_COUNTS, val_sums=_NO_SUMS))
                    batch.records.append(receipt.counts.records)
                    batch.documents += receipt.counts.documents
                    batch.tokens += receipt.counts.tokens
                    if batch.tokens >= tokens:
                        return replace(batch, is_last=False)
            except (UserError, JobError) as error:
                if not batch.receipts or not isinstance(batch.receipts[-1], BlockReceipt):
                    raise  # A global shuffle's stream is needed past the budget too.
                batch.error = error
        return batch


class ExactDedup:
    """One object filters all sources of a job, one after the other, and remembers what it has seen."""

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

    def apply(self, work: Workspace, source: SourceParts) -> Generator[Receipt]:
        """Under a budget the stream is read in batches, since nobody knows in advance how much is kept."""
        read, kept, least = 1, 1, 0.0
        self._last_part_position, start = self._unused_from, self._next_position
        shift = start - self._first_starts.setdefault(source.name, start)
        self._second_reading = SecondReading(start + source.head_records, shift)
        while True:
            size = max(source.tokens_wanted() * BATCH_MARGIN * read / kept, least)
            batch = _PartBatch.read(source.receipts(), size)
            if batch.receipts:
                is_the_jobs_last = math.isinf(size) and source.name is None
                for receipt in self._filter(work, source, batch, is_the_jobs_last):
                    kept += receipt.counts.tokens
                    yield receipt
            if batch.error:
                raise batch.error
            if batch.is_last:
                return
            read += batch.tokens
            least = max(2 * least, read / 20)  # Each batch starts a new pool, so there must be few.

    def end_source(self, records_used: int) -> None:
        """The budget took the first `records_used` records of the last part. Forget all later ones."""
        self._unused_from = self._last_part_position + records_used

    def _filter(
        self, work: Workspace, source: SourceParts, batch: _PartBatch, is_last: bool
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
        self, work: Workspace, source: SourceParts, batch: _PartBatch, is_last: bool
    ) -> tuple[deque[Group], str, Exchange]:
        """Return the batch's groups, its fingerprint, and an exchange that holds each group's matches."""
        width, before, unused_from = self.width, self._seen, self._unused_from
        groups = self._new_groups(source, batch)
        key = fingerprint(before, unused_from, list(map(fingerprint, groups)))
        self._seen = SeenKeys(key, self._task_count(self._documents))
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

    def _new_groups(self, source: SourceParts, batch: _PartBatch) -> list[Group]:
        receipts = list(batch.receipts)
        records, first_rows = np.array(batch.records), source.first_rows(receipts)
        positions = self._next_position + offsets_of(records)
        size = min(KEYS_IN_A_TASK // self.width, records.sum() // FEWEST_TASKS) + 1
        groups = [
            Group(
                source.name,
                [receipt.part for receipt in receipts[cut]],
                positions[cut.start : cut.stop + 1].tolist(),
                first_rows[cut],
                self._second_reading,
            )
            for cut in cut_by_weight(records, size)
        ]
        self._groups += groups
        self._documents += batch.documents
        self._next_position = self._unused_from = int(positions[-1])
        return groups

    def _task_count(self, documents: float) -> int:
        return max(FEWEST_TASKS, math.ceil(documents * self.width / KEYS_IN_A_TASK))

    def kept_share(self, sample: pa.Table) -> float:
        """Return the share of these records' tokens that would be kept if they were the whole corpus."""
        keys, tokens = matches.keys_of(sample, 0, self.width), np.asarray(sample["tokens"])
        copies, _, _ = matches.find_copies(keys, matches.MATCHES.empty_table(), self.width, SecondReading())
        return float(1 - tokens[copies].sum() / tokens.sum())

    def estimate(self, sample: pa.Table, stream: Volume, tokens_wanted: float) -> Usage:
        """In place of `apply`: return what it would store to filter so many of the tokens."""
        read = stream.first_parts(tokens_wanted * BATCH_MARGIN)
        # A document that is too short has no bands.
        key_bytes = (
            KEY_BYTES * len(matches.keys_of(sample, 0, self.width)) / max(1, sample["reason"].null_count)
        )
        seen_before = key_bytes * self._documents
        self._documents += math.ceil(read.documents)
        count, keys = self._task_count(self._documents), key_bytes * read.documents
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

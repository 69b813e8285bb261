"""Runs a source's parts through the filters that compare documents with others: `after`, and de-duplication.

No verdict depends on a later document, so the stream can be filtered in batches, and can stop at a budget.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from prep.errors import JobError, UserError
from prep.layout.splits import SplitRule
from prep.parts.receipt import BlockReceipt, Counts, Receipt
from prep.parts.workspace import Workspace
from prep.sources.files import SourceFile

BATCH_MARGIN = 1.1
_NO_COUNTS, _NO_SUMS = Counts(), np.zeros(0, np.int64)


@dataclass(frozen=True)
class SourceParts:
    """What a filter needs to know of one source."""

    name: str | None
    files: Sequence[SourceFile]
    receipts: Callable[[], Generator[Receipt]]
    """Continues the source's stream after the last receipt that it has given."""
    rule: SplitRule
    tokens_wanted: Callable[[], float]
    """Estimates how many more tokens the budget will take."""
    first_rows: Callable[[Sequence[Receipt]], list[int]]
    """Gives what to add to each part's row numbers to get those of the input file."""
    head_records: int | None
    """A first reading has chosen so many of its first records for validation. None during that reading."""


@dataclass
class PartBatch:
    receipts: deque[Receipt] = field(default_factory=deque)
    """Without their counts, which take most of a receipt's memory and are about to change."""
    records: list[int] = field(default_factory=list)
    documents: int = 0
    tokens: int = 0
    is_last: bool = True
    error: Exception | None = None
    """What followed the receipts. It matters only if the budget reaches it."""

    @classmethod
    def read(cls, stream: Generator[Receipt], tokens: float) -> "PartBatch":
        batch = cls()
        with closing(stream):
            try:
                for receipt in stream:
                    batch.add(receipt)
                    if batch.tokens >= tokens:
                        return replace(batch, is_last=False)
            except (UserError, JobError) as error:
                if not batch.receipts or not isinstance(batch.receipts[-1], BlockReceipt):
                    raise  # A global shuffle's stream is needed past the budget too.
                batch.error = error
        return batch

    def add(self, receipt: Receipt) -> None:
        self.receipts.append(replace(receipt, counts=_NO_COUNTS, val_sums=_NO_SUMS))
        self.records.append(receipt.counts.records)
        self.documents += receipt.counts.documents
        self.tokens += receipt.counts.tokens


class CorpusFilter(Protocol):
    """One object filters all sources of a job, one after the other."""

    def begin_source(self, source: SourceParts) -> None: ...

    def filter(
        self, work: Workspace, source: SourceParts, batch: PartBatch, is_last: bool
    ) -> Iterator[Receipt]:
        """Yield a receipt for each part. `is_last` says that no batch of any source can follow."""

    def end_source(self, records_used: int) -> None:
        """The budget took the first `records_used` records of the last part."""
        return


def filtered(work: Workspace, source: SourceParts, filters: Sequence[CorpusFilter]) -> Generator[Receipt]:
    """Under a budget the stream is read in batches, since nobody knows in advance how much is kept."""
    for each in filters:
        each.begin_source(source)
    read, kept, least = 1, 1, 0.0
    while True:
        wanted = source.tokens_wanted() * BATCH_MARGIN
        # An earlier phase may have used only the start, so the share kept so far can be far too low.
        size = max(min(wanted * read / kept, wanted + read / 2), least)
        batch = PartBatch.read(source.receipts(), size)
        if batch.receipts:
            is_the_jobs_last = math.isinf(size) and source.name is None
            for receipt in _through(work, source, filters, batch, is_the_jobs_last):
                kept += receipt.counts.tokens
                yield receipt
        if batch.error:
            raise batch.error
        if batch.is_last:
            return
        read += batch.tokens
        least = max(1.5 * least, read / 20)  # Each batch starts a new pool, so there must be few.


def _through(
    work: Workspace, source: SourceParts, filters: Sequence[CorpusFilter], batch: PartBatch, is_last: bool
) -> Iterator[Receipt]:
    for each in filters[:-1]:
        receipts = each.filter(work, source, batch, is_last)
        batch = PartBatch(error=batch.error)
        for receipt in receipts:
            batch.add(receipt)
    return filters[-1].filter(work, source, batch, is_last)

"""Records which parts of a source the plan has used, how far, and what each step has dropped from them.

The funnel is summed here. The report and `output.dropped` also learn here which parts hold dropped records.
"""

from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from prep.arrays import Flags, with_columns
from prep.parts.funnel import BUDGET, DEDUP, EXAMPLES, PACK, STEP, Funnel, steps_of
from prep.parts.receipt import BlockReceipt, Counts, Receipt
from prep.parts.spans import LoadRecords
from prep.records import OVER_BUDGET, PARTIAL_ROW, is_joined, is_kept


@dataclass(frozen=True, slots=True)
class _PartSize:
    """What `end_shuffle` needs of a receipt. The driver has no room for a million whole receipts."""

    name: str
    records: int
    text_bytes: int

    @classmethod
    def of(cls, receipt: Receipt) -> "_PartSize":
        return cls(receipt.part, receipt.counts.records, receipt.counts.text_bytes)


@dataclass(slots=True)
class UsedPart:
    name: str
    records: int
    """How many of its records the budget reaches."""
    first_document: int
    is_shuffled: bool
    """If a global shuffle has made it, the later records were read too, and count as over the budget."""
    dropped_bytes: int | None = None
    """Roughly, the size of its dropped texts. None if no record of it is dropped."""
    first_row: int = 0
    """What to add to its row numbers."""
    partial_row: tuple[int, ...] = ()
    """The positions of the records that packing has dropped."""

    def dropped(self, records: pa.Table) -> pa.Table:
        """Given its table, return the dropped records, with their true `row` and their position, `record`."""
        is_dropped = ~is_kept(records) & ~is_joined(records)
        is_dropped[list(self.partial_row)] = True
        is_dropped[self.records :] = self.is_shuffled
        positions = np.flatnonzero(is_dropped)
        records = records.take(positions)
        columns = {
            "record": positions,
            "row": pc.add(records["row"], self.first_row),
            STEP: steps_of(records),
        }
        records = with_columns(records, columns)
        records = _dropping(records, np.isin(positions, self.partial_row), PACK, PARTIAL_ROW)
        return _dropping(records, positions >= self.records, BUDGET, OVER_BUDGET)


def _dropping(records: pa.Table, which: Flags, step: str, reason: str) -> pa.Table:
    values = {STEP: step, "reason": reason, "detail": None}
    return with_columns(records, {name: pc.if_else(which, values[name], records[name]) for name in values})


class DropLog:
    """The record of one source. It holds only a few numbers for each part, since there may be a million."""

    def __init__(self) -> None:
        self.funnel = Funnel()
        self.parts_with_copies: list[UsedPart] = []
        self._encoded: list[UsedPart] = []
        self._shuffled: list[UsedPart] = []
        self._not_used_up = deque[_PartSize]()
        """The last shuffled part that was noted, and those that a corpus filter has read ahead."""
        self._example_parts: dict[tuple[str, str], list[tuple[int, UsedPart]]] = defaultdict(list)
        self._cut_bytes = 0
        """What the budget has taken of the last document."""

    @property
    def parts_with_drops(self) -> list[UsedPart]:
        return [part for part in (*self._encoded, *self._shuffled) if part.dropped_bytes is not None]

    def example_parts(self, step: str, reason: str) -> list[UsedPart]:
        """Return a few parts, from anywhere in the stream, with records that were dropped for this reason."""
        return [part for _, part in self._example_parts[step, reason]]

    def expect_shuffled(self, receipt: Receipt) -> None:
        """Record a global shuffle's next part, before any filter has seen it."""
        self._not_used_up.append(_PartSize.of(receipt))

    def note(self, receipt: Receipt, taken: Counts, first_document: int) -> None:
        """Record the stream's next part, given the counts of what the budget has taken of it."""
        part = UsedPart(receipt.part, taken.records, first_document, not isinstance(receipt, BlockReceipt))
        if part.is_shuffled:  # Its documents were counted when they were read.
            if self._shuffled:
                self._not_used_up.popleft()
            self._shuffled.append(part)
            self.funnel.remove(taken.funnel.removed, taken.funnel.lost_bytes)
        else:
            self._encoded.append(part)
            self.funnel += taken.funnel
        if any(step == DEDUP for step, _ in taken.funnel.dropped):
            self.parts_with_copies.append(part)
        self._cut_bytes = taken.funnel.lost_bytes[BUDGET]
        self._note_drops(part, taken.funnel.dropped, (+taken.funnel.lost_bytes).total())

    def number_rows(self, first_row: Callable[[str], int]) -> None:
        for part in self._encoded:
            part.first_row = first_row(part.name)

    def end_shuffle(self, counts: Counts, rest: Iterator[Receipt], wanted: float) -> None:
        """Record the documents over the budget, given the source's counts and the rest of a global shuffle.

        Each part of that rest costs a task, so this stops once it has found `wanted` documents.
        """
        found, parts = 0, chain(self._not_used_up, map(_PartSize.of, rest))
        for number, part in enumerate(parts, start=max(0, len(self._shuffled) - 1)):
            if number == len(self._shuffled):
                self._shuffled.append(UsedPart(part.name, 0, counts.documents, is_shuffled=True))
            if left := part.records - self._shuffled[number].records:
                self._note_drops(self._shuffled[number], [(BUDGET, OVER_BUDGET)], part.text_bytes)
            found += left
            if found >= wanted:
                break
        unused_bytes = self.funnel.text_bytes - counts.text_bytes
        self.funnel.remove({(BUDGET, OVER_BUDGET): counts.dropped[OVER_BUDGET]}, {BUDGET: unused_bytes})

    def note_partial_row(self, documents: Iterable[int], load: LoadRecords) -> None:
        """Record the documents, by their numbers in the stream, of which packing has left no token."""
        parts, last_document = self._shuffled or self._encoded, self.funnel.documents - 1
        by_part: dict[int, list[int]] = defaultdict(list)
        for document in sorted(documents):
            by_part[bisect_right(parts, document, key=lambda part: part.first_document) - 1].append(document)
        for number, its_documents in by_part.items():
            records = load((part := parts[number]).name)
            positions = np.flatnonzero(is_kept(records))[np.array(its_documents) - part.first_document]
            part.partial_row = tuple(positions.tolist())
            size = int(np.asarray(records["text_bytes"])[positions].sum())
            if last_document in its_documents:
                size -= self._cut_bytes
            self.funnel.remove({(PACK, PARTIAL_ROW): len(positions)}, {PACK: size})
            self._note_drops(part, [(PACK, PARTIAL_ROW)], size)

    def _note_drops(self, part: UsedPart, reasons: Iterable[tuple[str, str]], size: int) -> None:
        for key in reasons:
            part.dropped_bytes = max(part.dropped_bytes or 0, size)
            # Not from the part's name, which depends on where the input is stored.
            rank = xxh3_64_intdigest(repr((key, part.first_document, part.records)).encode())
            insort(self._example_parts[key], (rank, part), key=lambda ranked: ranked[0])
            del self._example_parts[key][EXAMPLES:]

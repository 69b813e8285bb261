"""The ledger: takes receipts in stream order, routes their tokens to the splits, and stops at the budget."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.arrays import offsets_of, with_columns
from prep.layout.routing import BY_DOCUMENT, Selection, val_tokens
from prep.layout.spans import EVERY_DOCUMENT, Span
from prep.parts.receipt import BlockReceipt, Counts, Failure, Receipt
from prep.recipe import SPLITS, Budget, Split, SplitName

LoadRecords = Callable[[str], pa.Table]
"""Fetches the table of a part, by its name. The planner needs it only where a boundary falls in the part."""


def in_stream_order(arrivals: Iterable[BlockReceipt | Failure], first: int = 0) -> Iterator[BlockReceipt]:
    """Restore the order of blocks, and raise a failure when its turn comes. Repeats are passed over."""
    early: dict[tuple[int, int], BlockReceipt | Failure] = {}
    turn = (first, 0)
    for arrival in arrivals:
        if (arrival.block, arrival.number) >= turn:
            early[arrival.block, arrival.number] = arrival
        while receipt := early.pop(turn, None):
            if isinstance(receipt, Failure):
                raise receipt.error
            yield receipt
            turn = (receipt.block + 1, 0) if receipt.reading.is_last else (receipt.block, receipt.number + 1)


@dataclass
class Ledger:
    split: Split
    budget: Budget
    load_records: LoadRecords

    def __post_init__(self) -> None:
        self.counts = Counts()
        self.spans: dict[SplitName, list[Span]] = {"val": [], "train": []}
        self.tokens: dict[SplitName, int] = {"val": 0, "train": 0}
        self.is_full = False
        self._selections = [Selection(self.split, is_val) for is_val in (False, True)]

    def add(self, receipt: Receipt) -> Counts:
        """Enter the next part. Return the counts of what was taken."""
        routed = self._route(receipt)
        if self.room("all") <= receipt.counts.tokens or self.room("train") <= routed["train"].tokens:
            self.is_full = True
            records = self._up_to_budget(self.load_records(receipt.part), routed["train"])
            receipt = Receipt.of(receipt.part, records, self.split, receipt.home)
            routed = self._route(receipt)
        for name, span in routed.items():
            if span.tokens:
                self.spans[name].append(span)
                self.tokens[name] += span.tokens
        self.counts.add(receipt.counts)
        return receipt.counts

    def wanted(self) -> float:
        """Return about how many more tokens the stream must give to fill the budget."""
        split = self.split
        share = {"every_nth": 1 / split.every, "hash": split.fraction}.get(split.mode, 0)
        return min(self.room("all"), self.room("train") / (1 - share) + self._head_room())

    def _head_room(self) -> int:
        return self.split.val_tokens - self.tokens["val"] if self.split.mode == "head" else 0

    def room(self, within: str) -> float:
        if within == "train":
            return (self.budget.train_tokens or np.inf) - self.tokens["train"]
        return (self.budget.tokens or np.inf) - self.counts.tokens

    def _route(self, receipt: Receipt) -> dict[SplitName, Span]:
        part, first, total = receipt.part, self.counts.documents, receipt.counts.tokens
        if self.split.mode in BY_DOCUMENT:
            val = val_tokens(self.split, receipt.val_sums, first)
            return {
                "val": Span(part, first, self._selections[True], 0, val),
                "train": Span(part, first, self._selections[False], 0, total - val),
            }
        head = total if receipt.home == "val" else min(self._head_room(), total)
        return dict(zip(SPLITS, Span(part, first, EVERY_DOCUMENT, 0, total).cut(head), strict=True))

    def _up_to_budget(self, records: pa.Table, train: Span) -> pa.Table:
        """Cut a part's records after the last budgeted token, shortening the document that holds it."""
        offsets = offsets_of(np.asarray(records["tokens"]))
        end = self.room("all")
        if self.room("train") <= train.tokens:
            taken = train.cut(int(self.room("train")))[0].segments(records)
            end = min(end, offsets[taken.record[-1]] + taken.skipped[-1] + taken.length[-1])
        count = int(np.searchsorted(offsets, end))
        shortened = np.diff(np.minimum(offsets[: count + 1], int(end)))
        records = records.slice(0, count)
        share = shortened / np.maximum(np.asarray(records["tokens"]), 1)
        text_bytes = (np.asarray(records["text_bytes"]) * share).astype(np.int64)  # In proportion.
        return with_columns(records, {"tokens": shortened, "text_bytes": text_bytes})

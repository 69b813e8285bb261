"""Takes one source's receipts in order, gives their tokens to the splits, and stops at the budget."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, offsets_of, with_columns
from prep.layout.splits import SplitRule
from prep.parts.funnel import BUDGET, LOST_PREFIX
from prep.parts.receipt import Counts, Receipt
from prep.parts.spans import LoadRecords, Span
from prep.recipe import Budget, SplitName
from prep.records import is_joined


class SplitAllocator:
    """A split or a budget ends at its exact token if `may_cut`, and otherwise with that token's document.

    Unless it `may_share` too, only a budget cuts a document, so that none is in both splits.
    """

    def __init__(
        self,
        rule: SplitRule,
        budget: Budget,
        load_records: LoadRecords,
        may_cut: bool = True,
        may_share: bool = True,
    ) -> None:
        self.may_cut, self._may_share = may_cut, may_cut and may_share
        self._rule, self._budget, self._load_records = rule, budget, load_records
        self.counts = Counts()
        self.spans: dict[SplitName, list[Span]] = {"val": [], "train": []}
        self.tokens: dict[SplitName, int] = {"val": 0, "train": 0}
        self.is_full = False

    def add(self, receipt: Receipt) -> Counts:
        """Take the next part, or as much of it as the budget allows. Return the counts of what was taken."""
        routed = self._route(receipt)
        if self.room <= receipt.counts.tokens or self.train_room <= routed["train"].tokens:
            self.is_full = True
            records = self._up_to_budget(self._load_records(receipt.part), routed["train"])
            receipt = self._rule.receipt(receipt.part, records, receipt.home)
            routed = self._route(receipt)
        for name, span in routed.items():
            if span.tokens:
                self.spans[name].append(span)
                self.tokens[name] += span.tokens
        self.counts.add(receipt.counts)
        return receipt.counts

    @property
    def room(self) -> float:
        """What is left of `budget.tokens`."""
        return (self._budget.tokens or math.inf) - self.counts.tokens

    @property
    def train_room(self) -> float:
        """What is left of `budget.train_tokens`."""
        return (self._budget.train_tokens or math.inf) - self.tokens["train"]

    def tokens_wanted(self) -> float:
        """Estimate how many more tokens the stream must give to fill the budget."""
        return min(self.room, self._rule.tokens_needed(self.train_room, self.tokens["val"]))

    def _route(self, receipt: Receipt) -> dict[SplitName, Span]:
        routed = self._rule.route(receipt, self.counts.documents, self.tokens["val"])
        val, train = routed["val"], routed["train"]
        if self._may_share or not (self._rule.cuts_a_document and val.tokens and train.tokens):
            return routed
        val = val.to_document_end(self._load_records(receipt.part))
        return {"val": val, "train": replace(train, start=val.stop)}

    def _up_to_budget(self, records: pa.Table, train: Span) -> pa.Table:
        """Cut a part's records after the budget's last token. The document that holds it may be shortened."""
        offsets = offsets_of(np.asarray(records["tokens"]))
        end = self.room
        if self.train_room <= train.tokens:
            taken = train.cut(int(self.train_room))[0].segments(records)
            end = min(end, offsets[taken.record[-1]] + taken.skipped[-1] + taken.length[-1])
        count = _with_joined_files(records, offsets, int(np.searchsorted(offsets, end)))
        if not self.may_cut:
            return records.slice(0, count)
        shortened = np.diff(np.minimum(offsets[: count + 1], int(end)))
        records = records.slice(0, count)
        share = shortened / np.maximum(np.asarray(records["tokens"]), 1)
        text_bytes = (np.asarray(records["text_bytes"]) * share).astype(np.int64)
        lost = np.asarray(records["text_bytes"]) - text_bytes
        return with_columns(
            records, {"tokens": shortened, "text_bytes": text_bytes, LOST_PREFIX + BUDGET: lost}
        )


def _with_joined_files(records: pa.Table, offsets: Int64s, count: int) -> int:
    """The records of a repository's later files follow that of its document. They are taken with it."""
    next_document = int(np.searchsorted(offsets, offsets[count], "right")) - 1
    joined = np.flatnonzero(is_joined(records[count:next_document]))
    return count + int(joined.max(initial=-1)) + 1

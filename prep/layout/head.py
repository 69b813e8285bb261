"""Finds the whole documents at the start of a stream that fit a number of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from prep.arrays import offsets_of
from prep.parts.receipt import Receipt
from prep.parts.spans import LoadRecords
from prep.records import KEY_PREFIX, USED_BEFORE

USED_TOKENS = f"{KEY_PREFIX}used_tokens"
"""A column with the length that a document had, if `after` has dropped it."""


@dataclass(frozen=True)
class Head:
    tokens: int = 0
    records: int = 0
    """Dropped records count too."""
    records_in_last_part: int = 0


def find_head(receipts: Iterable[Receipt], most_tokens: int, load: LoadRecords) -> Head:
    """The head ends before the first document that does not fit. No later receipt is asked for.

    A document that `after` has dropped can end it too, once it has begun. That document ended the earlier
    output's head, and a shorter one must not take its place.
    """
    head = Head()
    for receipt in receipts:
        count, tokens, room = receipt.counts.records, receipt.counts.tokens, most_tokens - head.tokens
        if tokens > room or (receipt.counts.dropped[USED_BEFORE] and head.tokens + tokens):
            records = load(receipt.part)
            offsets = offsets_of(np.asarray(records["tokens"]))
            ends = offsets[1:]
            if USED_TOKENS in records.column_names:
                ends = ends + np.where(head.tokens + ends > 0, records[USED_TOKENS], 0)
            count = int(np.argmax(np.r_[ends > room, True]))
            tokens = int(offsets[count])
        head = Head(head.tokens + tokens, head.records + count, count)
        if count < receipt.counts.records or tokens == room:
            break
    return head

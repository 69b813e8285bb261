"""Finds the whole documents at the start of a stream that fit a number of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from prep.arrays import offsets_of
from prep.parts.receipt import Receipt
from prep.parts.spans import LoadRecords


@dataclass(frozen=True)
class Head:
    tokens: int = 0
    records: int = 0
    """Dropped records count too."""
    records_in_last_part: int = 0


def find_head(receipts: Iterable[Receipt], most_tokens: int, load: LoadRecords) -> Head:
    """The head ends before the first document that does not fit. No later receipt is asked for."""
    head = Head()
    for receipt in receipts:
        count, tokens, room = receipt.counts.records, receipt.counts.tokens, most_tokens - head.tokens
        if tokens > room:
            offsets = offsets_of(np.asarray(load(receipt.part)["tokens"]))
            count = int(np.argmax(offsets[1:] > room))
            tokens = int(offsets[count])
        head = Head(head.tokens + tokens, head.records + count, count)
        if count < receipt.counts.records or tokens == room:
            break
    return head

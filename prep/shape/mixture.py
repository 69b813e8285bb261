"""Mixtures: several sources' streams as one, each spread evenly over all of it.

A document that begins a third of the way through its source's share lies a third of the way through the
mixture. That needs no random numbers and no exchange: a window of the result is a window of each source.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.arrays import concat
from prep.errors import UserError
from prep.layout.cuts import take_tokens
from prep.layout.intake import Taken
from prep.layout.ledger import LoadRecords
from prep.layout.spans import EVERY_DOCUMENT, Span, count_tokens
from prep.parts.receipt import Counts
from prep.shape.bench import Bench, Spread
from prep.shape.stretch import Window, read_window, windows

TOKENS_IN_A_WINDOW = 1 << 23


@dataclass(frozen=True)
class Share:
    source: str
    spans: Sequence[Span]
    repeats: Sequence[Span]


@dataclass(frozen=True)
class _Slice:
    source: str
    window: Window
    fresh_tokens: int
    """Of the whole share; the rest are repeats."""
    tokens: int


def repeats_of(taken: Taken, load: LoadRecords) -> list[Span]:
    """Return the further passes over a source's train documents that fill its share of the budget."""
    feed, ledger = taken.feed, taken.ledger
    if ledger.is_full:
        return []
    missing, again = int(min(ledger.room("all"), ledger.room("train"))), deque(ledger.spans["train"])
    # The head of the first document may have gone to validation.
    if again and (first := again[0].segments(load(again[0].part))).skipped[0]:
        take_tokens(again, int(first.length[0]))
    if missing > (feed.max_passes - 1) * (tokens := count_tokens(again)):
        more = f", or set mixture.{feed.name}.max_passes={1 + math.ceil(missing / tokens)}" if tokens else ""
        raise UserError(
            f"mixture.{feed.name} has {ledger.tokens['train']:,} train tokens (documents: {ledger.counts}), "
            f"{missing:,} fewer than its share. Lower its weight or the budget{more}."
        )
    return [*again] * (missing // tokens) + take_tokens(again, missing % tokens)


def interleaved(shares: Sequence[Share], bench: Bench, spread: Spread) -> list[Span]:
    streams = [(share, [*share.spans, *share.repeats]) for share in shares if share.spans]
    count = math.ceil(sum(count_tokens(spans) for _, spans in streams) / TOKENS_IN_A_WINDOW)
    slices = [
        [_Slice(share.source, window, fresh, total) for window in windows(spans, count)]
        for share, spans in streams
        for fresh, total in [(count_tokens(share.spans), count_tokens(spans))]
    ]
    tasks = [
        [each for each in row if each.window.start < each.window.stop] for row in zip(*slices, strict=True)
    ]
    return [span for span in spread("mix", merge, bench, list(filter(None, tasks))) if span.tokens]


def merge(bench: Bench, slices: list[_Slice]) -> Span:
    def in_order() -> pa.Table:
        tables, places = [], []
        for each in slices:
            documents, starts = read_window(bench, each.window)
            documents = documents.append_column("source", pa.repeat(each.source, len(starts)))
            tables.append(documents.append_column("is_repeat", pa.array(starts >= each.fresh_tokens)))
            places.append(starts / each.tokens)
        return concat(tables).take(np.argsort(np.concatenate(places), kind="stable"))

    name = bench.name("mix", slices)
    return Span(name, 0, EVERY_DOCUMENT, 0, Counts.of(bench.store_once(name, in_order)).tokens)

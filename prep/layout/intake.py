"""One source's stream, from its blocks to its splits: shuffled, de-duplicated, routed and budgeted."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from prep.feeds import Feed, naming
from prep.layout.ledger import Ledger
from prep.layout.origins import Origins
from prep.layout.skips import Skips
from prep.parts.receipt import BlockReceipt, Counts, Receipt, Resumable
from prep.recipe import SPLITS, Budget, Recipe
from prep.shape.bench import Bench, Spread
from prep.shape.dedup import Deduplicator
from prep.shape.shuffle import shuffled
from prep.sources.row_numbers import count_rows

NO_BUDGET = Budget(None, None, "warn")


@dataclass(frozen=True)
class Taken:
    feed: Feed
    ledger: Ledger
    skips: list[Skips]


class Intake:
    def __init__(self, recipe: Recipe, bench: Bench, spread: Spread) -> None:
        self.shuffle, self.bench, self.spread = recipe.shuffle, bench, spread
        self.deduplicator = Deduplicator(bench, spread) if recipe.dedup.mode == "exact" else None

    def take(self, feed: Feed, stream: Resumable) -> Taken:
        with naming(feed.name):
            return self._take(feed, stream)

    def _take(self, feed: Feed, stream: Resumable) -> Taken:
        ledger = Ledger(feed.split, feed.budget, self.bench.records)
        origins = Origins(feed.source, feed.blocks, self.bench.records)
        everything = None
        if self.shuffle.mode == "global":
            everything = Ledger(replace(feed.split, mode="none"), NO_BUDGET, self.bench.records)
            self._fill(everything, stream(None), feed, origins)
            stream = partial(_after, list(self._shuffled(everything, feed)))
        if self.deduplicator:
            last = self._fill(
                ledger, self.deduplicator.filter(stream, feed.split, ledger.wanted), feed, origins
            )
            self.deduplicator.end_stream(last.records)
        else:
            self._fill(ledger, stream(None), feed, origins)
        if everything:
            # All was read, so what the budget left out must be counted too.
            unused = Counter(over_budget=everything.counts.documents - ledger.counts.records)
            ledger.counts.add(
                Counts(dropped=everything.counts.dropped + unused, faults=everything.counts.faults)
            )
        return Taken(feed, ledger, origins.skips(ledger.counts))

    def _fill(self, ledger: Ledger, receipts: Generator[Receipt], feed: Feed, origins: Origins) -> Counts:
        """Return what was taken of the last part."""
        taken = Counts()
        with closing(receipts):
            for receipt in receipts:
                taken = ledger.add(receipt)
                if isinstance(receipt, BlockReceipt):
                    origins.note(receipt, taken)
                if ledger.is_full:
                    break
        origins.count_missing_rows(partial(self.spread, "plan", count_rows, feed.source))
        ledger.spans = {
            split: list(map(origins.with_true_rows, spans)) for split, spans in ledger.spans.items()
        }
        return taken

    def _shuffled(self, everything: Ledger, feed: Feed) -> Iterator[Receipt]:
        for home in SPLITS:
            key = ("global", self.shuffle.seed, feed.name)
            yield from shuffled(everything.spans[home], key, feed.split, home, self.bench, self.spread)


def _after(receipts: list[Receipt], last: Receipt | None) -> Generator[Receipt]:
    yield from receipts[[receipt.part for receipt in receipts].index(last.part) + 1 if last else 0 :]

"""Plans one source: it shuffles, de-duplicates and splits the source's parts, and stops at the budget."""

import math
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from prep.errors import UserError
from prep.formats import text_format
from prep.layout.allocator import SplitAllocator
from prep.layout.splits import NoSplit
from prep.output.dropped import SAMPLE_SIZE
from prep.parts.funnel import DEDUP
from prep.parts.receipt import BlockReceipt, Counts, Receipt, Resumable
from prep.parts.spans import LoadRecords, Span, count_tokens, take_tokens
from prep.parts.workspace import Workspace
from prep.plan.origins import Origins, Skips
from prep.plan.trail import PartSize, Trail
from prep.recipe import SPLITS, Budget, Recipe, Split
from prep.resolve.sources import ResolvedSource, naming_source
from prep.shape.dedup import SourceParts, corpus_filter
from prep.shape.shuffle import shuffled

REASONS = {"over_budget": "The budget was already full", "partial_row": "In a split's last, partial row"}
"""Why the plan step itself drops documents, with an explanation for the report."""
OVER_BUDGET_LISTED = {"none": 0, "sample": SAMPLE_SIZE, "all": math.inf}
"""For each `output.dropped`. They are in random order, so the first ones will do for a sample."""


@dataclass(frozen=True)
class SourceResult:
    name: str | None
    allocator: SplitAllocator
    """It holds the source's spans for each split, and its counts."""
    skips: list[Skips] = field(default_factory=list)
    repeats: list[Span] = field(default_factory=list)
    """The further passes over its train documents that fill its share of a mixture."""
    trail: Trail = field(default_factory=Trail)


class SourcePlanner:
    """One object takes all sources of a job in order, since de-duplication works across them."""

    def __init__(self, recipe: Recipe, work: Workspace) -> None:
        self._shuffle, self._filter, self._work = recipe.shuffle, corpus_filter(recipe.dedup), work
        self._may_cut = not text_format(recipe.output)
        self._dropped = recipe.output.dropped

    def take(self, source: ResolvedSource, receipts: Resumable) -> SourceResult:
        trail, progress = Trail(), self._work.progress
        dedup_before = progress.seconds_in("dedup")
        with naming_source(source.name):
            allocator, skips = self._allocate(source, receipts, trail)
        progress.add_to_funnel(source.name, {DEDUP: progress.seconds_in("dedup") - dedup_before})
        repeats = _repeats(source, allocator, self._work.records) if source.name else []
        return SourceResult(source.name, allocator, skips, repeats, trail)

    def _allocate(
        self, source: ResolvedSource, receipts: Resumable, trail: Trail
    ) -> tuple[SplitAllocator, list[Skips]]:
        work = self._work
        allocator = SplitAllocator(source.rule, source.budget, work.records, self._may_cut)
        origins = Origins(source.settings, source.blocks, work)
        everything, given = None, list[PartSize]()
        if self._shuffle.mode == "global":
            everything = SplitAllocator(NoSplit(Split()), Budget(), work.records)
            _fill(everything, receipts(None), origins, trail)
            in_new_order = self._shuffled(everything, source)
            receipts = partial(_going_on, in_new_order, given)
        if self._filter:
            parts = SourceParts(
                source.name, receipts, source.rule, allocator.tokens_wanted, origins.first_rows
            )
            self._filter.end_source(_fill(allocator, self._filter.apply(work, parts), origins, trail).records)
        else:
            _fill(allocator, receipts(None), origins, trail)
        if everything:
            # The whole source was read, so the documents that the budget left out must be counted too.
            unused = Counter(over_budget=everything.counts.documents - allocator.counts.records)
            dropped = everything.counts.dropped + unused
            allocator.counts.add(Counts(dropped=dropped))
            allocator.counts.found = everything.counts.found
            with closing(in_new_order):
                sizes = chain(given, map(PartSize.of, in_new_order))
                trail.end_shuffle(allocator.counts, sizes, OVER_BUDGET_LISTED[self._dropped])
        trail.number_rows(origins.first_row)
        return allocator, origins.skips(allocator.counts)

    def _shuffled(self, everything: SplitAllocator, source: ResolvedSource) -> Generator[Receipt]:
        seed = ("global", self._shuffle.seed, source.name)
        for home in SPLITS:  # A separate validation input is shuffled by itself.
            yield from shuffled(self._work, everything.spans.pop(home), seed, source.rule, home)


def _fill(allocator: SplitAllocator, receipts: Generator[Receipt], origins: Origins, trail: Trail) -> Counts:
    """Return the counts of what was taken from the last part."""
    taken = Counts()
    with closing(receipts):
        for receipt in receipts:
            first_document, taken = allocator.counts.documents, allocator.add(receipt)
            trail.note(receipt, taken, first_document)
            if isinstance(receipt, BlockReceipt):
                origins.note(receipt, taken)
            if allocator.is_full:
                break
    origins.count_missing_rows()
    for spans in allocator.spans.values():
        spans[:] = map(origins.with_true_rows, spans)
    return taken


def _going_on(receipts: Iterator[Receipt], given: list[PartSize], last: Receipt | None) -> Generator[Receipt]:
    """Take up a stream where it was left, and note what it gives. Closing this leaves it open."""
    for receipt in receipts:
        given.append(PartSize.of(receipt))
        yield receipt


def _repeats(source: ResolvedSource, allocator: SplitAllocator, load: LoadRecords) -> list[Span]:
    if allocator.is_full:
        return []
    missing, one_pass = int(min(allocator.room, allocator.train_room)), deque(allocator.spans["train"])
    # If the first document began in validation, do not repeat the rest of it.
    if one_pass and (first := one_pass[0].segments(load(one_pass[0].part))).skipped[0]:
        take_tokens(one_pass, int(first.length[0]))
    if missing > (source.max_passes - 1) * (tokens := count_tokens(one_pass)):
        more = f", or set {source.key}.max_passes={1 + math.ceil(missing / tokens)}" if tokens else ""
        raise UserError(
            f"{source.key} has {allocator.tokens['train']:,} train tokens (documents: {allocator.counts}), "
            f"{missing:,} fewer than its share. Lower its weight or the budget{more}."
        )
    repeats = [*one_pass] * (missing // tokens) + take_tokens(one_pass, missing % tokens)
    if not allocator.may_cut:
        repeats[-1] = repeats[-1].to_document_end(load(repeats[-1].part))
    return repeats

"""Plans one source: it shuffles, filters and splits the source's parts, and stops at the budget."""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from prep.errors import UserError
from prep.formats import format_of, text_format
from prep.layout.allocator import SplitAllocator
from prep.layout.head import Head, find_head
from prep.layout.splits import NoSplit, SplitRule, split_rule
from prep.output.dropped import SAMPLE_SIZE
from prep.parts.funnel import AFTER, DEDUP, REPOSITORIES
from prep.parts.receipt import BlockReceipt, Counts, Receipt, Resumable
from prep.parts.spans import LoadRecords, Span, count_tokens, take_tokens
from prep.parts.workspace import Workspace
from prep.plan.drop_log import DropLog
from prep.plan.origins import Origins, Skips
from prep.recipe import SPLITS, Budget, Count, Recipe, Shuffle, Split
from prep.records import OVER_BUDGET, PARTIAL_ROW
from prep.resolve.sources import ResolvedSource, naming_source
from prep.shape.after import UsedDocuments
from prep.shape.dedup import corpus_filter
from prep.shape.filtering import CorpusFilter, SourceParts, filtered
from prep.shape.repositories import RepositoryJoiner, RepositoryLayout, sorted_by_repository
from prep.shape.shuffle import shuffled

REASONS = {OVER_BUDGET: "The budget was already full", PARTIAL_ROW: "In a split's last, partial row"}
"""Why the plan step itself drops documents, with an explanation for the report."""
OVER_BUDGET_LISTED = {"none": 0, "sample": SAMPLE_SIZE, "all": math.inf}
"""How many such documents each `output.dropped` lists. They are shuffled, so the first ones are a sample."""


@dataclass(frozen=True)
class SourceResult:
    name: str | None
    allocator: SplitAllocator
    """It holds the source's spans for each split, and its counts."""
    skips: list[Skips] = field(default_factory=list)
    repeats: list[Span] = field(default_factory=list)
    """The further passes over its train documents that fill its share of a mixture."""
    drop_log: DropLog = field(default_factory=DropLog)


class SourcePlanner:
    """One object takes all sources of a job in order, since de-duplication works across them."""

    def __init__(self, recipe: Recipe, work: Workspace, used: UsedDocuments | None) -> None:
        self._shuffle, self._output, self._work = recipe.shuffle, recipe.output, work
        self._has_earlier_outputs = bool(used)
        self._filters: list[CorpusFilter] = [each for each in (used, corpus_filter(recipe.dedup)) if each]

    def take_all(
        self, sources: Sequence[ResolvedSource], encode: Callable[[ResolvedSource, Any], Generator[Receipt]]
    ) -> list[SourceResult]:
        """Plan each source. All fixed validation is chosen first, so that none is dropped as a copy of train.

        A job with `after` also reads each `head` split first. An earlier output's validation may be used
        again only within that head, so the filter must know where the head ends.
        """
        streams = [
            _SourceReceipts(each, partial(encode, each), self._shuffle, self._work) for each in sources
        ]
        for stream in streams:
            rule = stream.source.rule
            has_head = rule.cuts_a_document and rule.settings.val_tokens > 0
            if stream.source.has_fixed_validation or (has_head and self._has_earlier_outputs):
                with self._working_on(stream.source):
                    stream.head = self._find_head(stream)
        return [self._take(each, self._may_cut(each.source, sources)) for each in streams]

    def _may_cut(self, source: ResolvedSource, sources: Sequence[ResolvedSource]) -> bool:
        """Whether a budget or a split may end within one of the source's documents."""
        if format_of(self._output).is_scanned_for_end_token:
            # A text that has lost its end token would be joined to the conversation after it.
            return not any(each.has_conversations for each in sources)
        return not source.has_conversations and not text_format(self._output)

    @contextmanager
    def _working_on(self, source: ResolvedSource) -> Iterator[None]:
        progress = self._work.progress
        before = {step: progress.seconds_in(step) for step in (AFTER, DEDUP, REPOSITORIES)}
        with naming_source(source.name):
            yield
        progress.add_to_funnel(
            source.name, {step: progress.seconds_in(step) - before[step] for step in before}
        )

    def _find_head(self, stream: "_SourceReceipts") -> Head:
        most, given = stream.source.rule.settings.val_tokens, 0

        def counting(receipts: Generator[Receipt]) -> Generator[Receipt]:
            nonlocal given
            with closing(receipts):
                for receipt in receipts:
                    given += receipt.counts.tokens
                    yield receipt

        kept = self._filtered(stream, stream.source.rule, lambda: most - given, None)
        with stream.rewinding(), closing(counting(kept)) as receipts:
            head = find_head(receipts, most, self._work.records)
        self._end_source(stream, head.records_in_last_part)
        return head

    def _end_source(self, stream: "_SourceReceipts", records_used: int) -> None:
        """Tell the filters how far the budget has reached. A joiner may have taken more parts from them."""
        ahead = stream.joiner.records_ahead if stream.joiner else 0
        for each in self._filters:
            each.end_source(records_used - ahead)

    def _filtered(
        self,
        stream: "_SourceReceipts",
        rule: SplitRule,
        tokens_wanted: Callable[[], float],
        head_records: int | None,
    ) -> Generator[Receipt]:
        if not (filters := [*self._filters, stream.joiner] if stream.joiner else self._filters):
            return stream.resume()
        source, first_rows = stream.source, stream.origins.first_rows
        parts = SourceParts(
            source.name, source.input.files, stream.resume, rule, tokens_wanted, first_rows, head_records
        )
        return filtered(self._work, parts, filters)

    def _take(self, stream: "_SourceReceipts", may_cut: bool) -> SourceResult:
        source, origins, drop_log = stream.source, stream.origins, stream.drop_log
        rule, budget = source.rule, source.budget
        if stream.head and source.has_fixed_validation:
            rule = split_rule(replace(rule.settings, val_tokens=Count(stream.head.tokens)))
            budget = budget if source.trains else Budget(tokens=Count(stream.head.tokens))
        allocator = SplitAllocator(rule, budget, self._work.records, may_cut, may_share=not stream.joiner)
        with self._working_on(source):
            if source.trains or not stream.head or stream.head.tokens:  # A budget of 0 would be no limit.
                head_records = stream.head.records if stream.head else 0
                receipts = self._filtered(stream, rule, allocator.tokens_wanted, head_records)
                last = _fill(allocator, receipts, origins, drop_log)
                self._end_source(stream, last.records)
            stream.count_the_rest(allocator.counts, OVER_BUDGET_LISTED[self._output.dropped])
            drop_log.number_rows(origins.first_row)
            skips = origins.skips(allocator.counts)
        repeats = _repeats(source, allocator, self._work.records) if source.name and source.trains else []
        return SourceResult(source.name, allocator, skips, repeats, drop_log)


class _SourceReceipts:
    """One source's receipts, after any global shuffle or sort by repository. Its start can be read twice."""

    def __init__(self, source: ResolvedSource, encode: Resumable, shuffle: Shuffle, work: Workspace) -> None:
        self.source, self._encode, self._shuffle, self._work = source, encode, shuffle, work
        self.origins, self.drop_log = Origins(source.settings, source.blocks, work), DropLog()
        self.head: Head | None = None
        """Its validation, once a first reading has found that."""
        self.joiner = RepositoryJoiner(RepositoryLayout(fim)) if (fim := source.repositories) else None
        self._is_reordered = shuffle.mode == "global" or bool(self.joiner)
        self._unread = deque[Receipt]()
        self._recorded: deque[Receipt] | None = None
        self._last: Receipt | None = None
        self._has_ended = not source.blocks
        self._everything = SplitAllocator(NoSplit(Split()), Budget(), work.records)
        self._in_new_order = self._reordered()

    def resume(self) -> Generator[Receipt]:
        """Continue the stream after the last receipt that it has given."""
        while self._unread:
            yield self._unread.popleft()
        if self._has_ended:
            return
        with closing(self._unseen()) as receipts:
            for self._last in receipts:
                if self._recorded is not None:
                    self._recorded.append(self._last)
                yield self._last
        self._has_ended = True

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """What is read within this block is given again after it."""
        self._recorded = recorded = deque[Receipt]()
        yield
        self._unread, self._recorded = recorded, None

    def _unseen(self) -> Generator[Receipt]:
        if not self._is_reordered:
            yield from self._encode(self._last)
            return
        for receipt in self._in_new_order:  # Unlike `yield from`, this leaves it open.
            self.drop_log.expect_shuffled(receipt)
            yield receipt

    def _reordered(self) -> Generator[Receipt]:
        _fill(self._everything, self._encode(None), self.origins, self.drop_log)
        seed = ("global", self._shuffle.seed, self.source.name)
        reorder = shuffled
        if fim := self.source.repositories:
            reorder = partial(sorted_by_repository, most_tokens=fim.max_document_tokens)
        for home in SPLITS:  # A separate validation input is shuffled by itself.
            yield from reorder(self._work, self._everything.spans.pop(home), seed, self.source.rule, home)

    def count_the_rest(self, taken: Counts, most_listed: float) -> None:
        """A global shuffle has read the whole source, so count what is over the budget as dropped."""
        if not self._is_reordered or not self.source.blocks:
            return
        read = self._everything.counts
        taken.add(Counts(dropped=read.dropped + Counter({OVER_BUDGET: read.documents - taken.records})))
        taken.found = read.found
        with closing(self._in_new_order):
            self.drop_log.end_shuffle(taken, self._in_new_order, most_listed)


def _fill(
    allocator: SplitAllocator, receipts: Generator[Receipt], origins: Origins, drop_log: DropLog
) -> Counts:
    """Return the counts of what was taken from the last part."""
    taken = Counts()
    with closing(receipts):
        for receipt in receipts:
            first_document, taken = allocator.counts.documents, allocator.add(receipt)
            drop_log.note(receipt, taken, first_document)
            if isinstance(receipt, BlockReceipt):
                origins.note(receipt, taken)
            if allocator.is_full:
                break
    origins.count_missing_rows()
    for spans in allocator.spans.values():
        spans[:] = map(origins.with_true_rows, spans)
    return taken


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

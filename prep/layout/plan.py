"""The plan: every shard as a list of spans, and the counts that the manifest will give."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prep.errors import UserError
from prep.formats import FORMATS
from prep.layout.intake import Taken
from prep.layout.leftover import Leftover, whole_rows
from prep.layout.shards import Shard, lay_out
from prep.layout.skips import Skips
from prep.layout.spans import Span, count_tokens
from prep.parts.receipt import Counts
from prep.recipe import SPLITS, Recipe, SplitName
from prep.shape.bench import Bench, Spread
from prep.shape.best_fit import Packing, packed
from prep.shape.mixture import Share, interleaved, repeats_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    """What one source gives to the output."""

    counts: Counts
    tokens: Mapping[str, int]
    """By split; or as `all`, where a `rows` split is drawn from the mixture afterwards."""
    repeated_tokens: int
    skips: Sequence[Skips]


@dataclass(frozen=True)
class Plan:
    shards: Sequence[Shard] = ()
    sources: Mapping[str | None, Given] = field(default_factory=dict)
    partial_row_tokens: int = 0
    padding_tokens: int = 0

    @property
    def counts(self) -> Counts:
        return Counts.sum(given.counts for given in self.sources.values())


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    row_length: int | None
    pad_id: int
    bench: Bench
    spread: Spread

    def plan(self, sources: Sequence[Taken]) -> Plan:
        """Join the sources' splits, pack them, and cut them into shards."""
        repeats = [repeats_of(each, self.bench.records) if self.recipe.mixture else [] for each in sources]
        splits = self._mixed(sources, repeats) if self.recipe.mixture else sources[0].ledger.spans
        tokens, leftovers = _count(splits), dict[str | None, Leftover]()
        if self.row_length and self.recipe.pack.mode == "best_fit":
            splits = {split: self._packed(split, spans, self.row_length) for split, spans in splits.items()}
        elif self.row_length:
            splits, leftovers = whole_rows(splits, self.row_length, self.bench.records)
        plan = Plan(
            lay_out(splits, self.recipe, self.row_length, self.bench.records),
            {
                each.feed.name: _given(each, count_tokens(again), leftovers.get(each.feed.name, Leftover()))
                for each, again in zip(sources, repeats, strict=True)
            },
            partial_row_tokens=max(0, tokens - _count(splits)),
            padding_tokens=max(0, _count(splits) - tokens),
        )
        self._check(plan.shards, sources)
        return plan

    def _mixed(self, sources: Sequence[Taken], repeats: list[list[Span]]) -> dict[SplitName, list[Span]]:
        def shares(split: SplitName) -> list[Share]:
            return [
                Share(str(each.feed.name), each.ledger.spans[split], again if split == "train" else [])
                for each, again in zip(sources, repeats, strict=True)
            ]

        return {split: interleaved(shares(split), self.bench, self.spread) for split in SPLITS}

    def _packed(self, split: SplitName, spans: Sequence[Span], length: int) -> list[Span]:
        packing = Packing(self.bench, length, self.pad_id, ("rows", self.recipe.shuffle.seed, split))
        return packed(spans, packing, self.spread)

    def _check(self, shards: Sequence[Shard], sources: Sequence[Taken]) -> None:
        recipe, ledger = self.recipe, sources[0].ledger
        if not any(shard.split == "train" for shard in shards):
            counts = Counts.sum(each.ledger.counts for each in sources)
            why = self._why_no_train(counts, sum(each.ledger.tokens["train"] for each in sources))
            raise UserError(f"There are no train tokens (documents: {counts}). {why}")
        most = FORMATS[recipe.output.format].most_tokens
        if large := next((shard for shard in shards if shard.tokens > most), None):
            raise UserError(
                f"{large.name} would hold {large.tokens:,} tokens; {recipe.output.format} allows {most:,}. "
                "Set output.shard_tokens."
            )
        budget = recipe.budget.train_tokens or recipe.budget.tokens
        if budget and not ledger.is_full and not recipe.mixture:
            key, got = (
                ("train_tokens", ledger.tokens["train"])
                if recipe.budget.train_tokens
                else ("tokens", ledger.counts.tokens)
            )
            message = f"The input ended after {got:,} of the {budget:,} tokens of budget.{key}."
            if recipe.budget.on_short == "fail":
                raise UserError(f"{message} Add input, lower the budget, or set budget.on_short=warn.")
            log.warning(message)

    def _why_no_train(self, counts: Counts, train: int) -> str:
        if not counts.records:
            return "The input holds no documents: check source.path."
        if not counts.documents:
            return "Check the source's columns and source.filter."
        if self.row_length and 0 < train < self.row_length:
            return f"{train:,} tokens do not fill a row of {self.row_length:,}: lower pack.length."
        remedy = {
            "head": "lower split.val_tokens, or raise the budget",
            "rows": "lower split.fraction",
            "hash": "lower split.fraction, or choose another split.column",
            "every_nth": "set split.mode=none",
            "none": "check source.path and the budget",
        }[self.recipe.split.mode]
        return f"All {counts.tokens:,} tokens went to validation: {remedy}."


def _count(splits: Mapping[SplitName, Sequence[Span]]) -> int:
    return sum(map(count_tokens, splits.values()))


def _given(taken: Taken, repeated: int, leftover: Leftover) -> Given:
    unwritten = Counts(-leftover.documents, dropped=Counter(partial_row=leftover.documents))
    tokens = {str(split): taken.ledger.tokens[split] - leftover.tokens[split] for split in sorted(SPLITS)}
    tokens["train"] += repeated
    if taken.ledger.split.mode == "rows":
        tokens = {"all": sum(tokens.values())}
    counts = Counts.sum([taken.ledger.counts, unwritten])
    return Given(counts, tokens, repeated - leftover.repeated_tokens, taken.skips)

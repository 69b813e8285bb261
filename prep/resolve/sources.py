"""Resolves each source of a recipe to its files, blocks and transforms, and its share of the budget."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from itertools import accumulate, pairwise

from prep.errors import UserError
from prep.formats import text_format
from prep.layout.splits import SplitRule, split_rule
from prep.recipe import Budget, Count, MixtureComponent, Recipe, Source, Split
from prep.resolve.shards import shards_among
from prep.resolve.stored_outputs import SourceOutput, TokenShards
from prep.shape.dedup import corpus_filter
from prep.sources.blocks import Block, cut_blocks
from prep.sources.outputs import OutputFinder, ShardFinder
from prep.sources.pin import Input, check_files, pin_input
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform
from prep.transforms.built_in import BuiltInEntry
from prep.transforms.code.columns import with_code_columns
from prep.transforms.code.fim import ResolvedFim, joins_repositories
from prep.transforms.crawl.extract import with_extraction
from prep.transforms.pipeline import TransformPipeline
from prep.transforms.text_payloads import TextPayloads

_SOURCE_OF_A_KEY = re.compile(rf"(?<![\w./-])source(?=\.({'|'.join(key.name for key in fields(Source))})\b)")


@dataclass(frozen=True)
class ResolvedSource:
    name: str | None
    """Its name in a mixture."""
    input: Input
    blocks: Sequence[Block]
    pipeline: TransformPipeline
    rule: SplitRule
    budget: Budget
    max_passes: int
    may_stop_early: bool
    """Whether the budget can end the reading before the input ends."""
    signatures: tuple[Transform, ...]
    """They add the key columns that de-duplication and `after` compare."""
    has_fixed_validation: bool = False
    """Whether its validation is whole documents, which are chosen before any source's train."""
    trains: bool = True
    """False for a weight of 0."""
    shards: TokenShards | None = None
    """Set if the input is tokens."""

    @property
    def tokenizes(self) -> bool:
        return not self.shards or self.settings.decode

    @property
    def has_conversations(self) -> bool:
        """Of another tool's shards, this is known only once they have been opened with their tokenizer."""
        return self.pipeline.sets_loss_mask or bool(self.shards and self.shards.has_loss_masks)

    @property
    def repositories(self) -> ResolvedFim | None:
        """Its `fim`, if that joins the files of each repository."""
        return fim if (fim := self.pipeline.fim) and fim.repositories else None

    @property
    def kind_of_pool(self) -> object:
        """Sources can share their workers if this is the same."""
        return self.pipeline.needs, self.pipeline.served_models, bool(self.settings.user_code)

    @property
    def outputs(self) -> Sequence[SourceOutput]:
        """The finished outputs whose tokens it reads."""
        return self.shards.outputs if self.shards else ()

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "ResolvedSource":
        """Give the tokenizer to the transforms that need its special tokens or its chat template."""
        with naming_source(self.name):
            return replace(self, pipeline=self.pipeline.with_tokenizer(tokenizer))

    def as_plain_text(self) -> "ResolvedSource":
        """Leave out what depends on a tokenizer: `fim`, and the template around a conversation's messages."""
        transforms = self.pipeline.transforms
        if self.settings.is_chat:
            from prep.transforms.chat.placement import without_template  # It loads Jinja.

            transforms = without_template(transforms)
        kept = (
            each for each in transforms if not isinstance(each, BuiltInEntry) or each.settings.kind != "fim"
        )
        return replace(self, pipeline=replace(self.pipeline, transforms=tuple(kept)))

    def with_signatures(self, more: Sequence[Transform]) -> "ResolvedSource":
        new = (each for each in more if each not in self.signatures)
        return replace(self, signatures=(*self.signatures, *new))

    @property
    def key(self) -> str:
        """The config group that holds its settings."""
        return f"mixture.{self.name}" if self.name else "source"

    @property
    def settings(self) -> Source:
        return self.pipeline.source


def resolve_sources(
    recipe: Recipe, find_outputs: OutputFinder, find_shards: ShardFinder
) -> list[ResolvedSource]:
    as_text = text_format(recipe.output)
    dedup = corpus_filter(recipe.dedup)
    signatures = dedup.signatures if dedup else ()

    def resolve(name: str | None, source: Source, split: Split, budget: Budget) -> ResolvedSource:
        rule = split_rule(split)
        with naming_source(name):
            last = [*rule.transforms, *([TextPayloads.of(source, as_text)] if as_text else [])]
            pipeline = TransformPipeline.of(source, last)
            pinned = pin_input(source, find_outputs, find_shards)
            pinned, shards = shards_among(pinned, name, pipeline.request, recipe, rule)
            if (with_columns := with_code_columns(source, pinned.files)) != source:
                source, pipeline = with_columns, TransformPipeline.of(with_columns, last)
            if rule.makes_validation and any(file.split == "val" for file in pinned.files):
                raise UserError(
                    f"source.path is a text output that has validation, and split.mode={split.mode} would "
                    "make it again. Set split.mode=none, or name just the train shards with a pattern."
                )
            formats = check_files(pinned.files, pipeline.request)
            if (extracting := with_extraction(source, formats)) is not source:
                pipeline = TransformPipeline.of(extracting, last)
        blocks = cut_blocks(pinned.files, source.block_bytes, recipe.shuffle)
        reads_all = recipe.shuffle.mode == "global" or any(map(joins_repositories, source.transforms))
        may_stop_early = bool(budget.tokens or budget.train_tokens) and not reads_all
        return ResolvedSource(
            name, pinned, blocks, pipeline, rule, budget, 1, may_stop_early, signatures, shards=shards
        )

    if not recipe.mixture:
        return [resolve(None, source, recipe.split, recipe.budget) for source in recipe.sources.values()]
    sources = []
    for each, (split, budget) in zip(recipe.mixture, shares_of(recipe), strict=True):
        source = resolve(each.name, each.source, split, budget)
        if not each.weight and not each.val_tokens:
            source = replace(source, blocks=[block for block in source.blocks if block.split == "val"])
        is_fixed = bool(each.val_tokens)
        sources.append(
            replace(source, max_passes=each.max_passes, has_fixed_validation=is_fixed, trains=each.weight > 0)
        )
    return sources


def shares_of(recipe: Recipe) -> Iterator[tuple[Split, Budget]]:
    """Yield the split and the budget of each source of a mixture.

    A source's own `val_tokens` come out of `budget.tokens` first, so that no weight can cut them short.
    """
    mixture, budget = recipe.mixture, recipe.budget
    reserved = sum(each.val_tokens or 0 for each in mixture)
    totals = recipe.split.val_tokens, budget.tokens and budget.tokens - reserved, budget.train_tokens
    divided = [divide_by_weight(total, mixture) for total in totals]
    for each, val_share, tokens, train_tokens in zip(mixture, *divided, strict=True):
        split = replace(
            recipe.split, val_tokens=Count(val_share if each.val_tokens is None else each.val_tokens)
        )
        if not each.weight and not each.val_tokens:
            split = Split()
        if budget.tokens or not each.weight:
            tokens = Count(tokens + (each.val_tokens or 0))
        yield split, replace(budget, tokens=tokens, train_tokens=train_tokens)


def divide_by_weight(total: int | None, mixture: Sequence[MixtureComponent]) -> list[Count]:
    """Return whole numbers that add up to the total. With no total they are zeros, which mean no limit."""
    weights = list(accumulate((Fraction(str(each.weight)) for each in mixture), initial=Fraction()))
    ends = [round((total or 0) * weight / weights[-1]) for weight in weights]
    return [Count(stop - start) for start, stop in pairwise(ends)]


@contextmanager
def naming_source(name: str | None) -> Iterator[None]:
    """Error messages name keys under `source`. In a mixture, name that source's own keys instead."""
    try:
        yield
    except UserError as error:
        if name is None:
            raise
        message, keys = _SOURCE_OF_A_KEY.subn(lambda _: f"mixture.{name}", str(error))
        raise UserError(message if keys else f"mixture.{name}: {message}") from None

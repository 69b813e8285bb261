"""Refuses settings that are valid one by one but do not go together, before any work is done."""

import codecs
import math
from collections.abc import Iterator

from prep.errors import UserError, did_you_mean, refuse_first
from prep.formats import FORMATS, text_format
from prep.formats.foreign import FOREIGN_FORMATS
from prep.layout.shards import shard_size
from prep.layout.splits import SPLIT_RULES, split_rule
from prep.output.names import ShardNames
from prep.recipe import OutputSettings, Recipe, Source, Split
from prep.resolve.sources import naming_source, shares_of
from prep.resolve.training_checks import training_conflicts
from prep.shape.dedup import dedup_conflicts
from prep.shape.packing import PACKERS
from prep.sources.files import OUTPUT_FORMAT
from prep.sources.readers import READERS

SOURCE_FORMATS = ["auto", *(name for name in READERS if name != "datasets"), OUTPUT_FORMAT, *FOREIGN_FORMATS]
MOST_DIGITS = 20
LONGEST_COUNTS = 1 << 24
NO_INPUT = "There is no input. Set source.path to a file, folder or glob, or source.dataset to a Hub name."


def check_recipe(recipe: Recipe) -> None:
    _check_choice("output.format", recipe.output.format, list(FORMATS))
    for name, source in recipe.sources.items():
        with naming_source(name):
            _check_choice("source.format", source.format, SOURCE_FORMATS)
            _check_encoding(source.encoding)
            refuse_first(_source_conflicts(source, recipe.split))
    ShardNames.of(recipe).check()
    refuse_first(training_conflicts(recipe))
    refuse_first(_mixture_conflicts(recipe))
    refuse_first(_format_conflicts(recipe))
    refuse_first(_conflicts(recipe))


def _check_choice(key: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not one of {', '.join(choices)}.{did_you_mean(value, choices)}")


def _check_encoding(name: str) -> None:
    try:
        b"text".decode(name, "replace")
        codecs.getincrementaldecoder(name)
    except (LookupError, ValueError):
        common = ["utf-8", "utf-16-le", "latin-1", "cp1252", "cp1251", "gb18030", "shift_jis", "euc_kr"]
        raise UserError(
            f"source.encoding={name} is not an encoding that Python knows, such as {', '.join(common[:4])}."
            f"{did_you_mean(name.lower(), common)}"
        ) from None


def _source_conflicts(source: Source, split: Split) -> Iterator[str]:
    if source.filter.max_tokens and (source.filter.min_tokens or 0) > source.filter.max_tokens:
        yield "source.filter.min_tokens is above source.filter.max_tokens, which keeps no document. Lower it."
    if not source.is_set:
        yield NO_INPUT
    if not source.separator:
        yield "source.separator is empty. To keep files whole, set it to a string that no file contains."
    if source.val_path and split_rule(split).makes_validation:
        yield f"source.val_path and split.mode={split.mode} would both make validation. Set split.mode=none."


def _mixture_conflicts(recipe: Recipe) -> Iterator[str]:
    if not (mixture := recipe.mixture):
        return
    if recipe.source.is_set or recipe.source.val_path:
        yield f"A mixture's sources name their own input. Set mixture.{mixture[0].name}.path instead."
    budget = min(filter(None, [recipe.budget.tokens, recipe.budget.train_tokens]), default=None)
    if not budget and not recipe.train_tokenizer.only:
        yield "A mixture's weights are shares of a budget. Set budget.train_tokens or budget.tokens."
    for each in mixture:
        if each.weight < 0:
            yield f"mixture.{each.name}.weight is below 0. To leave it out of train, set it to 0."
        if each.val_tokens is not None and "val_tokens" not in split_rule(recipe.split).keys:
            yield (
                f"mixture.{each.name}.val_tokens does nothing with split.mode={recipe.split.mode}. "
                "It needs split.mode=head."
            )
    if not any(each.weight for each in mixture):
        yield "Every weight of the mixture is 0, which leaves no train. Raise one."
    reserved = sum(each.val_tokens or 0 for each in mixture)
    if recipe.budget.tokens and recipe.budget.tokens <= reserved:
        yield (
            f"budget.tokens={recipe.budget.tokens:,} leaves nothing after the sources' {reserved:,} "
            "val_tokens. Raise the first, lower the others, or set budget.train_tokens instead."
        )
    has_own = any(each.val_tokens is not None for each in mixture)
    for each, (split, share) in zip(mixture, shares_of(recipe), strict=True):
        tokens = (share.tokens or 0) - (each.val_tokens or 0) if recipe.budget.tokens else math.inf
        train_tokens = (share.train_tokens or 0) if recipe.budget.train_tokens else math.inf
        if each.weight and min(tokens, train_tokens) < 2:
            yield f"mixture.{each.name} would get almost none of {budget:,} tokens. Raise its weight."
        if has_own and each.weight and each.val_tokens is None and tokens <= split.val_tokens:
            yield (
                f"mixture.{each.name} would give all of its {tokens:,} tokens to its share of "
                f"split.val_tokens. Set mixture.{each.name}.val_tokens, or raise budget.tokens."
            )


def _format_conflicts(recipe: Recipe) -> Iterator[str]:
    output = recipe.output
    if not text_format(output):
        if output.compression != OutputSettings.compression:
            yield f"output.compression applies only to the text formats, not to {output.format}. Remove it."
        return
    needing_tokens = {
        "pack.mode=none": PACKERS[recipe.pack.mode].makes_rows,
        "split.mode=hash in place of rows": split_rule(recipe.split).divides_rows,
        "unigram_counts.enabled=false": recipe.unigram_counts.enabled,
        "mask.enabled=false": recipe.mask.enabled,
        "output.dtype=auto": output.dtype != OutputSettings.dtype,
    }
    if remedies := [remedy for remedy in needing_tokens if needing_tokens[remedy]]:
        yield (
            f"{output.format} holds whole documents and no tokens. Set {' and '.join(remedies)}, "
            "and leave that to the job that tokenizes this output."
        )


def _conflicts(recipe: Recipe) -> Iterator[str]:
    split, output, budget = recipe.split, recipe.output, recipe.budget
    only_builds_a_mask = recipe.mask.enabled and recipe.tokenizer.name and not recipe.source.val_path
    if not recipe.sources and not only_builds_a_mask:
        yield NO_INPUT
    rule = split_rule(split)
    for key in ("fraction", "column"):
        if getattr(split, key) and key not in rule.keys:
            modes = " or ".join(mode for mode, other in SPLIT_RULES.items() if key in other.keys)
            yield f"split.{key} does nothing with split.mode={split.mode}. It needs split.mode={modes}."
    yield from PACKERS[recipe.pack.mode].conflicts(recipe)
    yield from rule.conflicts(recipe)
    yield from dedup_conflicts(recipe.dedup)
    if output.digits > MOST_DIGITS:
        yield f"output.digits={output.digits} makes names too long. Set it to {MOST_DIGITS} or fewer."
    if (recipe.unigram_counts.length or 0) > LONGEST_COUNTS:
        yield f"unigram_counts.length is over {LONGEST_COUNTS:,}, more than any vocabulary needs. Lower it."
    most = FORMATS[output.format].most_tokens
    largest = shard_size("train", recipe, None) or budget.train_tokens or budget.tokens or 0
    if largest > most:
        yield f"{output.format} allows {most:,} tokens a shard, not {largest:,}. Lower output.shard_tokens."

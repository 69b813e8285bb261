"""Refuses the settings with which `fim` would give a wrong output, before any work is done."""

import logging
from collections.abc import Iterator, Sequence

from prep import storage
from prep.errors import UserError, refuse_first
from prep.formats import text_format
from prep.layout.splits import split_rule
from prep.recipe import Recipe
from prep.resolve.sources import ResolvedSource, naming_source
from prep.shape.after import with_the_jobs_ids
from prep.shape.earlier import UsedOutput
from prep.tokenizer.roles import END_OF_TEXT
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.code.fim import KIND, ResolvedFim, fim_entries, joins_repositories

_BY_TEXT_OUTPUTS = (
    "Make each phase's files a text output first, with `after` and output.format=text_parquet, and then "
    "tokenize that."
)

log = logging.getLogger(__name__)


def check_fim(
    recipe: Recipe, sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec, earlier: Sequence[UsedOutput]
) -> None:
    for source in sources:
        with naming_source(source.name):
            refuse_first(_conflicts(recipe, source))
    fims = [fim for source in sources if (fim := source.pipeline.fim)]
    end = tokenizer.special_tokens.get(END_OF_TEXT)
    if fims and end is not None and tokenizer.after and end not in tokenizer.after:
        log.warning(
            "Code models end a middle with %s, and this tokenizer ends a document with another token, as "
            "chat models do. Set 'tokenizer.eos=%s', unless you mean that.",
            END_OF_TEXT,
            END_OF_TEXT,
        )
    for output in earlier:
        _check_earlier(output, recipe, sources, tokenizer)


def _conflicts(recipe: Recipe, source: ResolvedSource) -> Iterator[str]:
    for output in source.outputs if source.settings.decode else ():
        if fim_entries(output.manifest.recipe):
            yield (
                f"{output.shown} was made with fim, so decoding does not give back its files. "
                "Set source.path to the original code, or copy the tokens with source.decode=false."
            )
    if not (fim := source.pipeline.fim):
        return
    key, *others = (each.key for each in source.settings.transforms if each.kind in (KIND, "chat"))
    if others:
        yield f"{key} and {others[0]} would both arrange a document's tokens. Remove one."
    if text_format(recipe.output):
        yield (
            f"{key} arranges tokens, and output.format={recipe.output.format} holds none. Set {key}=null, "
            "and leave that to the job that tokenizes this output."
        )
    if recipe.mask.enabled and _joins_pieces(fim):
        yield (
            f"With {key}, pieces that were tokenized apart follow each other, and the canonical mask would "
            f"forbid some of those pairs. Set mask.enabled=false{_or_without_spm(fim, key)}."
        )
    rule = split_rule(recipe.split)
    if fim.repositories and rule.divides_rows and rule.makes_validation:
        yield "split.mode=rows would put a repository in both train and validation. Set split.mode=hash."
    if fim.repositories and recipe.after:
        yield f"`after` compares whole documents, and {key}.repositories joins files. {_BY_TEXT_OUTPUTS}"


def _joins_pieces(fim: ResolvedFim) -> bool:
    """Whether there are places where two pieces meet with no control token between them."""
    return bool(fim.style.rate and fim.style.spm_rate) or _joins_files(fim)


def _joins_files(fim: ResolvedFim) -> bool:
    return fim.repositories and not fim.style.repository_tokens


def _or_without_spm(fim: ResolvedFim, key: str) -> str:
    return "" if _joins_files(fim) else f", or {key}.spm_rate=0"


def _check_earlier(
    output: UsedOutput, recipe: Recipe, sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec
) -> None:
    """`after` compares ids. A file gets the same holes again only from the same settings and tokenizer."""
    if not (entries := fim_entries(output.manifest.recipe)):
        return
    shown = storage.shown(output.uri)
    own = [each for source in sources for each in source.settings.transforms if each.kind == KIND]
    if any(map(joins_repositories, entries)):
        raise UserError(
            f"after: {shown} holds repositories, whose files cannot be told apart. {_BY_TEXT_OUTPUTS}"
        )
    is_alike = {each.code for each in entries} == {each.code for each in own}
    if not is_alike or not with_the_jobs_ids([output], recipe, tokenizer):
        raise UserError(
            f"after: {shown} was made with fim, so its files are recognised only by a job with the same "
            f"tokenizer and the same options of fim. Use those. Or: {_BY_TEXT_OUTPUTS}"
        )
    if len(own) < len(sources):
        log.warning(
            "after: a file that got a hole in %s is recognised only in a source with fim. If a source "
            "without fim has a copy of it, that is used again.",
            shown,
        )
    if recipe.dedup.mode == "minhash":
        log.warning(
            "after: %s holds its files rearranged by fim. Exact copies of them are all found, but some near "
            "copies of short files are missed.",
            shown,
        )

"""Checks that a job with conversations can keep their loss masks, and names its files for that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from prep import storage
from prep.errors import refuse_first
from prep.formats import FORMATS
from prep.formats.olmo import DIGITS_WITH_LOSS_MASKS, NAME_WITH_LOSS_MASKS, Olmo
from prep.recipe import Count, OutputSettings, Recipe
from prep.resolve.sources import ResolvedSource
from prep.shape.after import with_the_jobs_ids
from prep.shape.earlier import UsedOutput
from prep.shape.packing import PACKERS
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.hashes import MinHash


def check_loss_masks(
    recipe: Recipe, sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec, earlier: Sequence[UsedOutput]
) -> None:
    refuse_first(_conflicts(recipe, sources, tokenizer, earlier))
    if FORMATS[recipe.output.format].is_scanned_for_end_token:
        from prep.resolve.olmo_boundaries import check_boundaries  # It loads Jinja.

        for source in (each for each in sources if each.has_conversations):
            check_boundaries(source, tokenizer)


def for_minhash(
    sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec, earlier: Sequence[UsedOutput]
) -> tuple[list[ResolvedSource], list[UsedOutput]]:
    """Have MinHash compare stored conversations by their messages, as it does new ones."""
    if not any(isinstance(each, MinHash) for source in sources for each in source.signatures):
        return list(sources), list(earlier)
    from prep.resolve.stored_conversations import comparing_messages, with_headers  # It loads Jinja.

    return [
        comparing_messages(each, tokenizer) if each.shards and each.shards.has_loss_masks else each
        for each in sources
    ], with_headers(earlier)


def _conflicts(
    recipe: Recipe, sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec, earlier: Sequence[UsedOutput]
) -> Iterator[str]:
    keys, name = [each.key for each in sources if each.has_conversations], recipe.output.format
    for source in sources:
        if source.shards and source.shards.has_loss_masks and source.tokenizes:
            yield (
                f"{source.key}.path holds conversations, and {source.key}.decode=true would lose their loss "
                "masks. Remove it to copy their ids. For anything else, prepare the conversations again."
            )
    if not FORMATS[name].carries_loss_masks:
        *others, last = (each for each in FORMATS if FORMATS[each].carries_loss_masks)
        yield (
            f"{keys[0]} holds conversations, and output.format={name} cannot carry their loss masks, so a "
            f"trainer would learn the prompts too. Set it to {', '.join(others)} or {last}."
        )
    if not PACKERS[recipe.pack.mode].keeps_conversations_whole:
        yield (
            f"{keys[0]} holds conversations, and pack.mode={recipe.pack.mode} would cut replies off from "
            "their prompts. Set pack.mode=best_fit, which cuts only plain text, or pack.mode=none."
        )
    if FORMATS[name].is_scanned_for_end_token and not tokenizer.after:
        yield (
            f"{name}'s trainer finds conversations by an end token, and tokenizer.frame="
            f"{recipe.tokenizer.frame} has none. Set tokenizer.frame=eos."
        )
    for output in earlier:
        if output.manifest.has_loss_masks and not with_the_jobs_ids([output], recipe, tokenizer):
            yield (
                f"`after` knows a conversation by its ids, and {storage.shown(output.uri)} has another "
                "tokenizer or tokenizer.special_text than this job. Use the same, or leave that output out."
            )


def with_olmos_names(recipe: Recipe) -> Recipe:
    """Unless the user has named the shards, name them as OLMo-core's fine-tuning scripts expect."""
    output = recipe.output
    if not isinstance(FORMATS[output.format], Olmo) or output.name != OutputSettings.name:
        return recipe
    digits = DIGITS_WITH_LOSS_MASKS if output.digits == OutputSettings.digits else output.digits
    return replace(recipe, output=replace(output, name=NAME_WITH_LOSS_MASKS, digits=Count(digits)))

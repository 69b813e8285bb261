"""What to tell a user whose validation would change with a mixture's weights, or lacks a source."""

from collections.abc import Iterator, Sequence

from prep.layout.splits import split_rule
from prep.recipe import Recipe
from prep.resolve.sources import ResolvedSource


def moving_validation(recipe: Recipe, sources: Sequence[ResolvedSource]) -> Iterator[str]:
    if len(recipe.mixture) < 2:
        return
    rule = split_rule(recipe.split)
    moving = [each.name for each in recipe.mixture if each.val_tokens is None and each.weight]
    if rule.makes_validation and moving:
        yield (
            f"The validation of {', '.join(moving)} changes with the weights or the budget, so losses on it "
            f"cannot be compared between mixtures. To keep it fixed, set split.mode=head, and give each "
            f"source its val_tokens, such as mixture.{moving[0]}.val_tokens=1M."
        )
    if recipe.dedup.mode != "none":
        for source in sources[1:]:
            if any(file.split == "val" for file in source.input.files):
                yield (
                    f"The validation input of {source.name} loses the documents that an earlier source has "
                    "in train, so it may change with the weights. To keep it fixed, list that source first."
                )


def wants_validation(recipe: Recipe, source: ResolvedSource) -> bool:
    has_declined = any(each.name == source.name and each.val_tokens == 0 for each in recipe.mixture)
    return split_rule(recipe.split).makes_validation and not has_declined


def remedy_for_no_validation(source: ResolvedSource) -> str:
    key = f"{source.key}.val_tokens"
    if source.has_fixed_validation:
        return f"It takes whole documents, and whole rows if it is packed: raise {key}."
    if source.name:
        return f"Set {key}, with split.mode=head. To say that it needs none, set that to 0."
    return f"Change split.{source.rule.keys[0]}, or give it more input."

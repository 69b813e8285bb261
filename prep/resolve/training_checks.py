"""Which settings a job that trains a tokenizer refuses, and which of them apply only to its shards."""

from collections.abc import Iterator
from functools import reduce

from prep.errors import UserError
from prep.recipe import Execution, Recipe, TrainTokenizer
from prep.schema import key_types

KEYS_OF_BOTH_KINDS = ("vocabulary_size", "sample_bytes", "kind")
GROUPS_FOR_SHARDS = ("shuffle", "dedup", "split", "budget", "pack", "output", "unigram_counts", "after")


def training_conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.train_tokenizer.kind == "forgebpe":
        yield from _forgebpe_conflicts(recipe)
    else:
        yield from _bpe_conflicts(recipe)


def _forgebpe_conflicts(recipe: Recipe) -> Iterator[str]:
    training, is_trained = recipe.train_tokenizer, recipe.tokenizer.name is None
    for key, value in vars(training).items():
        if key not in KEYS_OF_BOTH_KINDS and value != getattr(TrainTokenizer, key):
            yield f"train_tokenizer.{key} needs train_tokenizer.kind=bpe. Set that, or remove it."
    if is_trained and not training.sample_bytes:
        yield "forgebpe holds its text in memory, so it needs train_tokenizer.sample_bytes. Set that."
    if is_trained and recipe.source.is_chat:
        yield "A forgebpe tokenizer has no chat template. Set tokenizer.name to your model."
    if is_trained and recipe.mixture:
        yield (
            "A forgebpe tokenizer is trained on one source, not a mixture. Train it first, and set "
            "tokenizer.name; or set train_tokenizer.kind=bpe."
        )


def _bpe_conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.tokenizer.name is not None:
        yield (
            f"train_tokenizer.kind=bpe trains a tokenizer, but tokenizer.name is {recipe.tokenizer.name}. "
            "To train, set tokenizer.name=null. To use that one, choose a recipe that does not train."
        )
    if recipe.tokenizer.revision:
        yield "tokenizer.revision is for a Hub id, and this job trains its tokenizer. Set it to null."
    if recipe.train_tokenizer.only:
        yield from _conflicts_without_shards(recipe)
        return
    for source in recipe.sources.values():
        for each in source.transforms:
            if each.kind == "chat" and not each.options.get("template"):
                yield (
                    f"A tokenizer that the job trains has no chat template. Set {each.key}.template to a "
                    "Jinja file, and list its tokens in train_tokenizer.special_tokens."
                )


def _conflicts_without_shards(recipe: Recipe) -> Iterator[str]:
    if unused := list(_keys_for_shards(recipe)):
        advice = "train_tokenizer.sample_bytes limits the text that is counted."
        if "dedup.mode" in unused:
            advice = (
                "To count duplicates too, set dedup.mode=none. To leave them out, first write the corpus "
                "with output.format=text_parquet, and train on that."
            )
        elif "after" in unused:
            advice = "To leave documents out, first write the corpus with output.format=text_parquet."
        yield (
            f"This job only trains a tokenizer, so {', '.join(unused)} would do nothing. Leave that to the "
            f"job that tokenizes. {advice}"
        )


def check_execution(recipe: Recipe, execution: Execution) -> None:
    for key, value in {"output.trainer": execution.trainers, "push.dataset": execution.push_dataset}.items():
        if value and recipe.train_tokenizer.only:
            raise UserError(f"This job only trains a tokenizer, and {key} is for shards. Remove it.")


def _keys_for_shards(recipe: Recipe) -> Iterator[str]:
    """Yield the keys that are set, and that matter only once there are tokens."""
    of_execution = {hint.__metadata__[0] for hint in Execution.__annotations__.values()}
    for key in key_types():
        if key.partition(".")[0] in GROUPS_FOR_SHARDS and key not in of_execution:
            value, default = (reduce(getattr, key.split("."), each) for each in (recipe, Recipe()))
            if value != default:
                yield key
    is_set = {"tokenizer.frame": recipe.tokenizer.frame not in ("eos", "none")}
    for name, source in recipe.sources.items():
        values = {
            "val_path": source.val_path,
            "val_max_bytes": source.val_max_bytes,
            "filter.min_tokens": source.filter.min_tokens,
            "filter.max_tokens": source.filter.max_tokens,
        }
        group = f"mixture.{name}" if name else "source"
        is_set |= {f"{group}.{key}": bool(value) for key, value in values.items()}
    is_set |= {f"mixture.{each.name}.val_tokens": bool(each.val_tokens) for each in recipe.mixture}
    yield from filter(is_set.get, is_set)


def training_notices(recipe: Recipe) -> Iterator[str]:
    """Say which settings decide the shards' text, but not the text that the tokenizer is trained on."""
    sources = recipe.sources.values()
    if any(source.is_chat for source in sources):
        yield "The tokenizer is trained on what the messages say, without a chat template around them."
    if recipe.train_tokenizer.only:
        if any(source.is_code for source in sources):
            yield "fim rearranges tokens, so it changes nothing here: the files are counted as they are."
        return
    applies = {
        "filter.min_tokens": any(source.filter.min_tokens for source in sources),
        "filter.max_tokens": any(source.filter.max_tokens for source in sources),
        "after": bool(recipe.after),
        "dedup": recipe.dedup != Recipe.dedup,
        "split": recipe.split != Recipe.split,
        "budget": bool(recipe.budget.tokens or recipe.budget.train_tokens),
    }
    if later := [key for key in applies if applies[key]]:
        yield (
            "The tokenizer is trained on text from all over the input. Only the shards follow "
            f"{', '.join(later)}."
        )

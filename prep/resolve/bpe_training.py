"""`train_tokenizer.kind=bpe`, as far as the resolve step goes: what cannot apply, and what is to be read.

Training needs the workers, so it is done later. Until then the job has a stand-in for its tokenizer, with the
same size and the same special ids but no merges. So every setting is checked before any work is done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, reduce

from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.recipe import Execution, Recipe, Shuffle, TrainTokenizer
from prep.resolve.shard_tokenizer import as_plain_text, told_of_tokenizer, with_tokenizer
from prep.resolve.sources import ResolvedSource
from prep.schema import key_types
from prep.sources.blocks import cut_blocks
from prep.tokenizer.spec import TokenizerSpec

COUNTING_VERSION = 1
"""Raise it when the same recipe would count other words."""
KEYS_OF_BOTH_KINDS = ("vocabulary_size", "sample_bytes", "kind")
GROUPS_FOR_SHARDS = ("shuffle", "dedup", "split", "budget", "pack", "output", "unigram_counts", "after")


@dataclass(frozen=True)
class Training:
    settings: TrainTokenizer
    sources: Sequence[ResolvedSource]
    """As plain text, and with only their blocks of train, in the order of the files."""
    weights: Sequence[float]
    special_tokens: tuple[str, ...]
    """With those that `tokenizer.add_tokens` adds."""
    cuts_special_tokens: bool
    """Whether their text in a document becomes the token. A template's own always does."""

    @classmethod
    def of(cls, recipe: Recipe, sources: Sequence[ResolvedSource], stand_in: TokenizerSpec) -> "Training":
        def for_training(source: ResolvedSource) -> ResolvedSource:
            if any(
                each.kind == "chat" and each.options.get("template") for each in source.settings.transforms
            ):
                told_of_tokenizer(source, stand_in)  # This refuses a template whose tokens are not special.
            files = [file for file in source.input.files if file.split == "train"]
            blocks = cut_blocks(files, source.settings.block_bytes, Shuffle())
            return told_of_tokenizer(replace(as_plain_text(source), blocks=blocks), stand_in)

        weights = [each.weight for each in recipe.mixture if each.weight] or [1.0]
        trained = [for_training(source) for source in sources if source.trains]
        special, cuts = tuple(stand_in.special_tokens), recipe.tokenizer.special_text == "control"
        return cls(recipe.train_tokenizer, trained, weights, special, cuts)

    @cached_property
    def key(self) -> str:
        """Name the counts of words after all that decides them. Another vocabulary size can use the same."""
        sources = [
            (
                source.name,
                asdict(source.settings),
                source.max_passes,
                [(type(each).__name__, each.version) for each in source.pipeline.transforms],
                [file.identity for file in source.input.files],
            )
            for source in self.sources
        ]
        settings = self.settings
        counted = settings.split, settings.sample_bytes, self.special_tokens, self.cuts_special_tokens
        return fingerprint(COUNTING_VERSION, counted, sources, self.weights)


def with_stand_in(
    recipe: Recipe, sources: Sequence[ResolvedSource]
) -> tuple[list[ResolvedSource], TokenizerSpec]:
    from prep.tokenizer.bpe.vocabulary import check_training, with_merges  # It loads the compiler.

    check_training(recipe.train_tokenizer)
    stand_in = with_merges([], recipe.train_tokenizer, recipe.tokenizer)
    opened = [with_tokenizer(source, recipe.tokenizer, stand_in) for source in sources]
    for source in opened:
        if source.shards and source.shards.has_loss_masks:
            raise UserError(
                f"{source.key} holds conversations as tokens, which belong to their own tokenizer. To train "
                "on them, give their messages' text instead."
            )
    return opened, stand_in


def training_conflicts(recipe: Recipe) -> Iterator[str]:
    training, is_trained = recipe.train_tokenizer, recipe.tokenizer.name is None
    if training.kind == "forgebpe":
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
        return
    if not is_trained:
        yield (
            f"train_tokenizer.kind=bpe trains a tokenizer, but tokenizer.name is {recipe.tokenizer.name}. "
            "To train, set tokenizer.name=null. To use that one, choose a recipe that does not train."
        )
    if recipe.tokenizer.revision:
        yield "tokenizer.revision is for a Hub id, and this job trains its tokenizer. Set it to null."
    for source in () if training.only else recipe.sources.values():
        for each in source.transforms:
            if each.kind == "chat" and not each.options.get("template"):
                yield (
                    f"A tokenizer that the job trains has no chat template. Set {each.key}.template to a "
                    "Jinja file, and list its tokens in train_tokenizer.special_tokens."
                )
    if training.only and (unused := list(_keys_for_shards(recipe))):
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
        is_set |= {f"{_group(name)}.{key}": bool(value) for key, value in values.items()}
    is_set |= {f"mixture.{each.name}.val_tokens": bool(each.val_tokens) for each in recipe.mixture}
    yield from filter(is_set.get, is_set)


def _group(name: str | None) -> str:
    return f"mixture.{name}" if name else "source"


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

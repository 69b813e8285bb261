"""`train_tokenizer.kind=bpe`, in the resolve step: which text the train step is to read.

Training needs the workers, so it is done later. Until then the job has a stand-in for its tokenizer, with the
same size and the same special ids but no merges. So every setting is checked before any work is done.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.recipe import Recipe, Shuffle, TrainTokenizer
from prep.resolve.shard_tokenizer import open_shards
from prep.resolve.sources import ResolvedSource
from prep.sources.blocks import cut_blocks
from prep.tokenizer.spec import TokenizerSpec

COUNTING_VERSION = 1
"""Raise it when the same recipe would count other words."""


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
                source.with_tokenizer(stand_in)  # This refuses a template whose tokens are not special.
            files = [file for file in source.input.files if file.split == "train"]
            blocks = cut_blocks(files, source.settings.block_bytes, Shuffle())
            return replace(source.as_plain_text(), blocks=blocks).with_tokenizer(stand_in)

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
    opened = [open_shards(source, recipe.tokenizer, stand_in) for source in sources]
    for source in opened:
        if source.shards and source.shards.has_loss_masks:
            raise UserError(
                f"{source.key} holds conversations as tokens, which belong to their own tokenizer. To train "
                "on them, give their messages' text instead."
            )
    return opened, stand_in

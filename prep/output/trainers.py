"""What each trainer needs of an output, and the warnings for an output that does not suit it.

A job is checked for the trainers that `output.trainer` names. If none of those reads its format, it is also
checked for the one that the format is made for.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s, offsets_of
from prep.errors import UserError, did_you_mean
from prep.formats import FORMATS
from prep.formats.datatrove import TOKENIZER_FOLDER, loadable_name
from prep.formats.format import RowFill
from prep.formats.olmo import LOSS_MASK_WORD
from prep.output.manifest import FileRecord, Manifest
from prep.output.names import ShardNames
from prep.parts.part import narrowest_dtype
from prep.recipe import Recipe, SplitName
from prep.tokenizer.spec import TokenizerSpec

LLMC_STEP_TOKENS = 8 * 64 * 1024
"""Processes x batch x length, in llm.c's own script for GPT-2 124M."""
GPT2_END_OF_TEXT = 50256
SPEEDRUN_VAL_TOKENS = 10_485_762
SPEEDRUN_TOKENS_CHECKED: dict[SplitName, int] = {"train": 1_000_000_000, "val": SPEEDRUN_VAL_TOKENS}
"""A run reads no more than this, so later shards are not checked."""
OLMO_CONFIGS_WITHOUT_BOS = ("allenai/dolma2-tokenizer", "allenai/gpt-neox-olmo-dolma-v1_5")
TRL_MAX_LENGTH = 1024
SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
"""`datasets.load_dataset` tells the splits by these words in the files' paths."""


class SpeedrunBatch(NamedTuple):
    """One GPU's batch in modded-nanogpt, which has a table of fixed size for its documents."""

    split: SplitName
    tokens: int
    most_documents: int
    longest_document: int
    """It skips the rest of a longer one, so more documents fit."""


SPEEDRUN_BATCHES = (
    SpeedrunBatch("train", 16_384, 63, 896),
    SpeedrunBatch("train", 32_768, 95, 2048),
    SpeedrunBatch("train", 49_152, 127, 2048),
    SpeedrunBatch("val", 262_144, 895, 262_144),
)


@dataclass(frozen=True)
class Outline:
    """What is known of an output before any work."""

    recipe: Recipe
    tokenizer: TokenizerSpec
    dtype: str
    has_validation: bool
    row_fill: RowFill | None
    has_loss_masks: bool = False


ReadLengths = Callable[[FileRecord], Iterable[Int64s]]
"""Reads from the index how long a shard's documents are, in order and some at a time."""


def _nothing(*_: object) -> Iterator[str]:
    yield from ()


@dataclass(frozen=True)
class Trainer:
    """A warning is shown after the trainer's name, so it begins with a verb. It ends with a remedy."""

    formats: tuple[str, ...]
    about_settings: Callable[[Outline], Iterator[str]] = _nothing
    about_shards: Callable[[Manifest, ReadLengths], Iterator[str]] = _nothing
    owns_format: bool = False
    """Whether its first format is made for it alone."""


def check_trainers(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRAINERS:
            raise UserError(
                f"output.trainer={name} is not one of {', '.join(TRAINERS)}.{did_you_mean(name, TRAINERS)}"
            )


def unsuitable_settings(names: Sequence[str], outline: Outline) -> Iterator[str]:
    """Yield the warnings that can be given before any work."""
    format_name = outline.recipe.output.format
    for name, trainer in _trainers(names, format_name, outline.has_loss_masks).items():
        if outline.has_loss_masks and not FORMATS[trainer.formats[0]].carries_loss_masks:
            suitable = (
                other for other, each in TRAINERS.items() if FORMATS[each.formats[0]].carries_loss_masks
            )
            yield f"{name} reads no loss masks. Choose one of {', '.join(suitable)}."
            continue
        if format_name not in trainer.formats:
            yield f"{name} does not read {format_name}. Set output.format={trainer.formats[0]}."
        yield from (f"{name} {complaint}" for complaint in trainer.about_settings(outline))


def unsuitable_shards(names: Sequence[str], manifest: Manifest, lengths: ReadLengths) -> Iterator[str]:
    if manifest.shards():
        for name, trainer in _trainers(names, manifest.format, manifest.has_loss_masks).items():
            yield from (f"{name} {complaint}" for complaint in trainer.about_shards(manifest, lengths))


def _trainers(names: Sequence[str], format_name: str, has_loss_masks: bool) -> dict[str, Trainer]:
    """Add the likely trainers, unless one that is named reads the format."""
    named = {name: TRAINERS[name] for name in names}
    if any(format_name in each.formats for each in named.values()):
        return named
    likely = [name for name, each in TRAINERS.items() if each.owns_format and each.formats[0] == format_name]
    if has_loss_masks and format_name in TRAINERS["trl"].formats:
        likely.append("trl")  # It is the usual one for fine-tuning.
    return named | {name: TRAINERS[name] for name in likely}


def _only_uint16(outline: Outline, detail: str = "") -> Iterator[str]:
    if outline.dtype != "uint16":
        yield f"reads only uint16{detail}. Set output.dtype=auto, with a tokenizer of at most 65,536 ids."


def _llmc_settings(outline: Outline) -> Iterator[str]:
    return _only_uint16(outline, ", except in train_llama3.py")


def _llmc_shards(manifest: Manifest, _: ReadLengths) -> Iterator[str]:
    smallest = min(manifest.shards(), key=lambda shard: shard.tokens or 0)
    if (smallest.tokens or 0) <= LLMC_STEP_TOKENS:
        yield (
            "aborts on a shard of fewer than processes x batch x length + 1 tokens, which is "
            f"{LLMC_STEP_TOKENS + 1:,} for 8 x 64 x 1024. {smallest.name} has {smallest.tokens:,}. "
            "Set a budget or an output.shard_tokens that leaves none so small."
        )


def _speedrun_settings(outline: Outline) -> Iterator[str]:
    yield from _only_uint16(outline)
    if outline.tokenizer.before != (GPT2_END_OF_TEXT,):
        yield f"needs the id {GPT2_END_OF_TEXT} before each document. Use GPT-2 with tokenizer.frame=bos."


def _speedrun_shards(manifest: Manifest, lengths: ReadLengths) -> Iterator[str]:
    if len(manifest.shards("train")) < 2:
        yield "needs two train shards or more. Add input, or lower output.shard_tokens."
    if (tokens := manifest.tokens("val")) < SPEEDRUN_VAL_TOKENS:
        yield (
            f"needs {SPEEDRUN_VAL_TOKENS:,} validation tokens or more, and there are {tokens:,}. "
            "Set split.mode=head, and raise split.val_tokens."
        )
    for split, checked in SPEEDRUN_TOKENS_CHECKED.items():
        shards = manifest.shards(split)
        starts = accumulate((shard.tokens or 0 for shard in shards), initial=0)
        for shard, start in zip(shards, starts, strict=False):
            if start < checked and (batch := _overfull_batch(split, lengths(shard))):
                yield (
                    f"stops at a batch of {batch.tokens:,} tokens that holds more than "
                    f"{batch.most_documents} documents, and {shard.name} can give one. Raise max_num_docs "
                    "in its data loader, or drop short documents with source.filter.min_characters."
                )
                return


def _overfull_batch(split: SplitName, lengths: Iterable[Int64s]) -> SpeedrunBatch | None:
    """Find a batch that its most documents do not fill, so that it takes another. It may start at any one."""
    batches = [batch for batch in SPEEDRUN_BATCHES if batch.split == split]
    held, overlap = np.zeros(0, np.int64), max(batch.most_documents for batch in batches)
    for more in lengths:
        held = np.r_[held[-overlap:], more]
        for batch in batches:
            starts, most = offsets_of(np.minimum(held, batch.longest_document))[:-1], batch.most_documents
            if (starts[most:] - starts[:-most] <= batch.tokens).any():
                return batch
    return None


def _nanogpt_shards(manifest: Manifest, _: ReadLengths) -> Iterator[str]:
    if sorted(shard.name for shard in manifest.shards()) != ["train.bin", "val.bin"]:
        yield (
            "opens train.bin and val.bin. "
            "Set output.name='{split}', output.shard_tokens=null and a split.mode."
        )


def _nanotron_settings(outline: Outline) -> Iterator[str]:
    recipe, tokenizer, names = outline.recipe, outline.tokenizer, ShardNames.of(outline.recipe)
    if outline.has_validation and names.folders_of("val") & names.folders_of("train"):
        also = " and output.val_name=null" if recipe.output.val_name else ""
        yield (
            "reads every .ds file in a folder, so it would train on validation too. "
            f"Set output.name='{{split}}/{{number}}'{also}, and give it the folder train/."
        )
    if loadable_name(tokenizer.name) == TOKENIZER_FOLDER:
        yield (
            f"loads the tokenizer that .ds.metadata names. This one has no Hub id, so that is "
            f"`{TOKENIZER_FOLDER}`: link the output's folder of that name into nanotron's working directory."
        )
    elif recipe.tokenizer.add_tokens:
        yield (
            f"loads {tokenizer.name} from the Hub, where it lacks tokenizer.add_tokens. "
            "Push the tokenizer with them, and name that one."
        )


def _olmo_settings(outline: Outline) -> Iterator[str]:
    tokenizer = outline.tokenizer
    if outline.dtype != (assumed := narrowest_dtype(tokenizer.id_limit).name):
        yield (
            f"takes the width of a token from the vocabulary's size, so it would read these as {assumed}. "
            f"Set output.dtype=auto, or dtype={outline.dtype} in its data set's config."
        )
    if not tokenizer.after:
        yield "finds documents by scanning for EOS, and none follows them. Set tokenizer.frame=eos."
        return
    if outline.has_loss_masks:
        bos = tokenizer.before[0] if tokenizer.before else None
        yield (
            "trains on the prompts too, unless it is given the loss masks. Set label_mask_paths to the files "
            f"{LOSS_MASK_WORD}_*.npy, and in its TokenizerConfig eos_token_id={tokenizer.after[-1]} and "
            f"bos_token_id={bos}, by which it finds the conversations."
        )
    else:
        yield from _olmo_boundaries(tokenizer)
    yield from _olmo_eos_in_text(outline.recipe, tokenizer)


def _olmo_boundaries(tokenizer: TokenizerSpec) -> Iterator[str]:
    """With a BOS id in its config, a document ends at EOS followed by BOS. Without one, at every EOS."""
    config_lacks_bos = tokenizer.name in OLMO_CONFIGS_WITHOUT_BOS or tokenizer.definition.kind == "forgebpe"
    if not tokenizer.before and not config_lacks_bos:
        yield (
            "takes a whole shard for one document if its TokenizerConfig has a bos_token_id, as gpt2() has "
            "and from_hf() often gives: it then looks for EOS followed by BOS. "
            "Set bos_token_id=None in that config, or tokenizer.frame=both here."
        )
    elif tokenizer.after[-1] in tokenizer.before and config_lacks_bos:
        yield (
            "takes each BOS for a document of its own, since its id is that of EOS. "
            f"Set bos_token_id={tokenizer.after[-1]} in its TokenizerConfig, or tokenizer.frame=eos here."
        )


def _olmo_eos_in_text(recipe: Recipe, tokenizer: TokenizerSpec) -> Iterator[str]:
    splits = "finds documents by scanning for EOS, so it splits a document that"
    spellings = [text for text, id_ in tokenizer.special_tokens.items() if id_ == tokenizer.after[-1]]
    settings = [source.template for source in recipe.sources.values() or [recipe.source]]
    templates = [text for each in settings for text in (*each.cases.values(), each.default or "")]
    if not spellings:
        yield f"{splits} holds the ordinary token {tokenizer.after[-1]}. Set tokenizer.eos to a special one."
    elif tokenizer.special_text == "control":
        yield f"{splits} contains the text {spellings[0]}. Set tokenizer.special_text=text."
    elif any(spelling in template for spelling in spellings for template in templates):
        yield f"{splits} has {spellings[0]} from its template. Take it out of source.template."


def _olmo_shards(manifest: Manifest, _: ReadLengths) -> Iterator[str]:
    if count := manifest.notes.get("control_ids_in_text"):
        yield (
            f"splits a document at any EOS within it, and the tokenizer made {count:,} control ids of text. "
            "Remove that text with source.normalize.function."
        )


def _load_dataset_settings(outline: Outline) -> Iterator[str]:
    names = ShardNames.of(outline.recipe).examples(outline.has_validation)
    splits = {name: split for split in names for name in names[split]}
    if not (loaded := loaded_splits(splits)):
        fault = "take every file for train, the index too"
    elif wrong := [name for name, split in splits.items() if loaded[name] != [split]]:
        fault = f"put {wrong[0]} in {' and '.join(loaded[wrong[0]]) or 'no split'}"
    else:
        return
    yield (
        f"relies on load_dataset, which tells the splits by words in the paths, and would {fault}. "
        "Set output.name='{split}_{number}' and output.val_name=null, or give it data_files."
    )


def loaded_splits(names: Collection[str]) -> dict[str, list[str]]:
    """Return the splits in which `load_dataset` puts each file; nothing if no path holds a split's word.

    It looks at the names of the files only if no folder's name holds such a word.
    """
    for part in (posixpath.dirname, posixpath.basename):
        words = {name: re.split(r"[-._ 0-9/]", part(name)) for name in names}
        found = {
            name: [split for split, own in SPLIT_WORDS.items() if own & {*words[name]}] for name in names
        }
        if any(found.values()):
            return found
    return {}


def _transformers_settings(outline: Outline) -> Iterator[str]:
    if outline.row_fill == "padded":
        yield (
            "lets the documents of a row attend to each other if it is given attention_mask or keeps a "
            "cache. Remove that column from the data set, and set use_cache=False."
        )
    yield from _load_dataset_settings(outline)


def _trl_settings(outline: Outline) -> Iterator[str]:
    if outline.row_fill == "padded":
        yield (
            "drops position_ids and attention_mask, so the documents of a row would attend to each other. "
            "Set output.format=trl."
        )
    yield from _load_dataset_settings(outline)


def _trl_shards(manifest: Manifest, lengths: ReadLengths) -> Iterator[str]:
    documents = (some for shard in manifest.shards() for some in lengths(shard))
    longest_rows = [manifest.row_length] if manifest.row_length else map(np.max, documents)
    if any(length > TRL_MAX_LENGTH for length in longest_rows):
        yield (
            f"cuts rows at {TRL_MAX_LENGTH:,} tokens by default, and rows here can be longer. "
            "Set max_length=None in its SFTConfig."
        )


def _axolotl_settings(outline: Outline) -> Iterator[str]:
    if outline.row_fill:
        yield "takes a row for each document, and packs them itself. Set pack.mode=none."
    yield from _load_dataset_settings(outline)


def _bridge_settings(outline: Outline) -> Iterator[str]:
    if not outline.row_fill:
        yield "takes each row for a packed sequence. Set pack.mode=best_fit and pack.length to its length."


TRAINERS = {
    "llm.c": Trainer(("llmc",), _llmc_settings, _llmc_shards),
    "modded-nanogpt": Trainer(("llmc",), _speedrun_settings, _speedrun_shards),
    "nanogpt": Trainer(("raw",), _only_uint16, _nanogpt_shards),
    "megatron": Trainer(("megatron",), owns_format=True),
    "nanotron": Trainer(("datatrove",), _nanotron_settings, owns_format=True),
    "olmo-core": Trainer(("olmo",), _olmo_settings, _olmo_shards, owns_format=True),
    "transformers": Trainer(("parquet",), _transformers_settings, owns_format=True),
    "trl": Trainer(("trl", "parquet"), _trl_settings, _trl_shards, owns_format=True),
    "axolotl": Trainer(("parquet",), _axolotl_settings),
    "megatron-bridge": Trainer(("megatron_bridge",), _bridge_settings, owns_format=True),
}

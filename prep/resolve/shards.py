"""Resolves a source that is token shards: finished outputs, or the files of another tool."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from prep.errors import UserError, refuse_first
from prep.filenames import CANONICAL_MASK, UNIGRAM_COUNTS
from prep.formats import text_format
from prep.formats.foreign import FOREIGN_FORMATS, is_loss_mask_file, loss_mask_files
from prep.layout.splits import SplitRule
from prep.recipe import SPLITS, Normalize, Recipe, Template
from prep.records import Column
from prep.resolve.stored_outputs import SourceOutput, TokenShards, shards_of_outputs
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.pin import Input
from prep.sources.records import Request
from prep.sources.selection import is_data, may_hold_documents

STORED_COLUMNS = ("text", "id", "source")
"""All that token shards know of a document. `source` is its name in the mixture that made them."""
_IS_VALIDATION = re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE)

log = logging.getLogger(__name__)


def shards_among(
    pinned: Input, name: str | None, request: Request, recipe: Recipe, rule: SplitRule
) -> tuple[Input, TokenShards | None]:
    """If the input is token shards, return it with those as its files."""
    source = request.source
    manifests = [file for file in pinned.files if file.format == OUTPUT_FORMAT]
    if source.tokenizer and (manifests or source.format not in FOREIGN_FORMATS):
        raise UserError("source.tokenizer is only for shards that another tool wrote. Remove it.")
    if manifests:
        if other := next((file for file in pinned.files if file.format != OUTPUT_FORMAT), None):
            raise UserError(_both_tokens_and_text(manifests, other))
        files, shards = shards_of_outputs(list(map(SourceOutput.open, manifests)), name, source, recipe, rule)
    elif source.format in FOREIGN_FORMATS:
        files, shards = _foreign_files(pinned.files, source.format), TokenShards()
    else:
        return pinned, None
    refuse_first(_conflicts(request, recipe, shards))
    return replace(pinned, files=tuple(files)), shards


def _both_tokens_and_text(manifests: Sequence[SourceFile], text: SourceFile) -> str:
    if all(file.split != text.split for file in manifests):
        return (
            f"source.path and source.val_path must both be tokens or both be text, but only {text.shown} is "
            "text. Tokenize it first, and then name its output."
        )
    return (
        f"source.path names both token shards and text, such as {text.shown}. Make each a source of a "
        "mixture, or tokenize the text first and then name both outputs."
    )


def _conflicts(request: Request, recipe: Recipe, shards: TokenShards) -> Iterator[str]:
    source = request.source
    if source.is_chat:
        yield (
            "source.path holds tokens, and chat needs messages. Tokens keep the loss masks that they have: "
            "read them with source.transforms=[]."
        )
    needing_text = {
        f"output.format={recipe.output.format}": bool(text_format(recipe.output)),
        "source.transforms": bool(source.transforms),
        "source.template": source.template != Template(),
        "source.normalize": source.normalize != Normalize(),
    }
    key = next((key for key in needing_text if needing_text[key]), None)
    if key and shards.has_loss_masks:
        yield (
            f"source.path holds conversations as tokens, and {key} needs text, which has no loss mask. "
            "Leave it out, or prepare the conversations again from their messages."
        )
    if key and not source.decode:
        yield f"source.path holds tokens, and {key} needs text. Set source.decode=true to decode them first."
    if recipe.train_tokenizer.kind == "bpe":
        if not source.decode:
            yield "A tokenizer is trained on text, and source.path holds tokens. Set source.decode=true."
        if not shards.outputs and not source.tokenizer:
            yield "These shards do not say which tokenizer decodes them. Set source.tokenizer."
    elif not recipe.tokenizer.name:
        yield (
            "tokenizer.name=null trains a tokenizer on text, and source.path holds tokens. Name a tokenizer, "
            "or first make text of them with source.decode=true and output.format=text_jsonl."
        )
    for column in filter(_is_lacking, request.columns):
        yield (
            f"{column.setting} needs the column {column.name!r}, but token shards keep only a document's "
            f"text, id and source. Set {column.setting}=null, and use it in the job that reads the text."
        )


def _is_lacking(column: Column) -> bool:
    if not column.required or column.kind in ("text", "record"):
        return False
    stored = ("id",) if column.setting == "source.id_column" else STORED_COLUMNS
    return column.kind == "number" or column.name not in stored


def _foreign_files(found: Sequence[SourceFile], format_name: str) -> list[SourceFile]:
    found = _without_loss_masks(found)
    by_split = ([file for file in found if file.split == split] for split in SPLITS)
    files = [file for named in by_split for file in _choose_shards(named, format_name)]
    if packed := next((file for file in files if file.compression or file.format != format_name), None):
        raise UserError(f"{packed.shown} is compressed, and shards are read in ranges. Unpack it first.")
    train = [file.name for file in files if file.split == "train"]
    if 0 < len(held_out := list(filter(_IS_VALIDATION.search, train))) < len(train):
        log.warning(
            "%s seems to be validation, but source.path makes it part of train. Name the train shards with a "
            "pattern, and those of validation in source.val_path.",
            held_out[0],
        )
    return files


def _without_loss_masks(found: Sequence[SourceFile]) -> list[SourceFile]:
    """A loss mask is no shard. It is read with the shard that it is named after."""
    others = [file for file in found if not is_loss_mask_file(file.name)]
    paired = {uri for file in others for uri in loss_mask_files(file.entry.uri)}
    if lone := [file for file in found if is_loss_mask_file(file.name) and file.entry.uri not in paired]:
        raise UserError(
            f"{lone[0].shown} seems to be a loss mask, but no shard is named like it, with token_ids in "
            "place of labels_mask. Rename it, or leave it out with source.exclude."
        )
    return others


def _choose_shards(named: Sequence[SourceFile], format_name: str) -> Sequence[SourceFile]:
    """Take the files with the format's suffix. If there are none, take all, provided that they are alike."""
    suffix = FOREIGN_FORMATS[format_name].suffix
    named = [
        file for file in named if posixpath.basename(file.name) not in (UNIGRAM_COUNTS, CANONICAL_MASK)
    ] or named
    if not (shards := [file for file in named if file.stem.endswith(suffix)]):
        if len({posixpath.splitext(file.name)[1] for file in named}) > 1:
            raise UserError(
                f"source.format={format_name} reads {suffix} files, and there are none beside "
                f"{named[0].shown}. Check source.format, or name just the shards with a pattern."
            )
        return named
    others = (file for file in named if not file.stem.endswith(suffix) and not is_data(file))
    if missed := [file for file in others if may_hold_documents(file.name) or file.stem.endswith(".npy")]:
        log.warning(
            "%s is not read, since source.format=%s takes %s files. To ignore it in silence, use "
            "source.exclude.",
            *(missed[0].shown, format_name, suffix),
        )
    return shards

"""The tokenizer that an output stores."""

import orjson

from prep import storage
from prep.filenames import SAVED_SENTENCEPIECE, SAVED_TOKENIZER
from prep.output.manifest import Json, Manifest
from prep.tokenizer.sentencepiece_model import sentencepiece_definition
from prep.tokenizer.spec import Definition, TokenizerSpec
from prep.transforms.chat.origin import CONFIG


def stored_tokenizer(output_uri: str, manifest: Manifest) -> TokenizerSpec:
    """For an output of conversations, its `files` hold the config with the chat template."""
    about, (definition, added) = manifest.tokenizer, _definition_and_added_tokens(output_uri, manifest)
    return TokenizerSpec(
        definition,
        about["name"],
        about["id_limit"],
        tuple(about["before"]),
        tuple(about["after"]),
        special_tokens={token["content"]: token["id"] for token in added if token["special"]},
        special_text=manifest.recipe.tokenizer.special_text,
        max_length=None,
        files={CONFIG: _read(output_uri, CONFIG)} if manifest.has_loss_masks else {},
    )


def stored_definition(output_uri: str, manifest: Manifest) -> Definition:
    return _definition_and_added_tokens(output_uri, manifest)[0]


def has_sentencepiece(manifest: Manifest) -> bool:
    return any(file.name == SAVED_SENTENCEPIECE for file in manifest.files)


def _definition_and_added_tokens(output_uri: str, manifest: Manifest) -> tuple[Definition, list[Json]]:
    data = _read(output_uri, SAVED_TOKENIZER)
    added = orjson.loads(data).get("added_tokens") or []
    if has_sentencepiece(manifest):
        return sentencepiece_definition(_read(output_uri, SAVED_SENTENCEPIECE), added), added
    return Definition("tokenizers", data), added


def _read(output_uri: str, name: str) -> bytes:
    return bytes(storage.read(storage.join(output_uri, name)))

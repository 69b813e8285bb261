"""The tokenizer that an output stores."""

import orjson

from prep import storage
from prep.filenames import SAVED_SENTENCEPIECE, SAVED_TOKENIZER
from prep.output.manifest import Manifest
from prep.tokenizer.sentencepiece_model import sentencepiece_definition
from prep.tokenizer.spec import Definition, TokenizerSpec


def stored_tokenizer(output_uri: str, manifest: Manifest) -> TokenizerSpec:
    about, data = manifest.tokenizer, bytes(storage.read(storage.join(output_uri, SAVED_TOKENIZER)))
    added, definition = orjson.loads(data).get("added_tokens") or (), Definition("tokenizers", data)
    if has_sentencepiece(manifest):
        model = bytes(storage.read(storage.join(output_uri, SAVED_SENTENCEPIECE)))
        definition = sentencepiece_definition(model, added)
    return TokenizerSpec(
        definition,
        about["name"],
        about["id_limit"],
        tuple(about["before"]),
        tuple(about["after"]),
        special_tokens={token["content"]: token["id"] for token in added if token["special"]},
        special_text=manifest.recipe.tokenizer.special_text,
        max_length=None,
        files={},
    )


def has_sentencepiece(manifest: Manifest) -> bool:
    return any(file.name == SAVED_SENTENCEPIECE for file in manifest.files)

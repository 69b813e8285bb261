"""Writing a byte-level BPE as a `tokenizer.json`, for tokenizers that come in another form."""

import codecs
from collections.abc import Iterable, Mapping

from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.origin.json_file import Json
from prep.tokenizer.origin.tokenizer_json import TokenizerJson, added_token

ALPHABET = "".join(CHARACTERS)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def token_name(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", ALPHABET)[0]


def byte_level_bpe(
    vocabulary: Mapping[str, int],
    merges: Iterable[tuple[str, str]],
    special_tokens: Mapping[str, int],
    word_pattern: str | None,
) -> TokenizerJson:
    """With a pattern, text is cut into words, and a word that is a token is not merged but looked up."""
    pre_tokenizer: Json = BYTE_LEVEL
    if word_pattern is not None:
        split = {"type": "Split", "pattern": {"Regex": word_pattern}, "behavior": "Removed", "invert": True}
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]}
    return TokenizerJson(
        {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": id_, **added_token(token)} for token, id_ in special_tokens.items()],
            "normalizer": None,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": None,
            "decoder": BYTE_LEVEL,
            "model": {
                "type": "BPE",
                "ignore_merges": word_pattern is not None,
                "vocab": dict(vocabulary),
                "merges": list(merges),
            },
        }
    )

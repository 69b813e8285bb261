"""Tokenizers that come in another form, tiktoken's or forgebpe's, written as a `tokenizer.json`."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import orjson

from prep.errors import JobError, UserError, did_you_mean
from prep.tokenizer.byte_level import token_name
from prep.tokenizer.forgebpe.model import BYTE_IDS, Model, from_definition
from prep.tokenizer.origin.tokenizer_json import Json, TokenizerJson, added_token
from prep.tokenizer.spec import Definition

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@dataclass(frozen=True)
class TiktokenEncoding:
    name: str
    pattern: str
    ranks: Mapping[bytes, int]
    special_tokens: Mapping[str, int]

    @classmethod
    def fetch(cls, name: str) -> Self:
        import tiktoken  # Only this kind of tokenizer needs it.

        known = tiktoken.list_encoding_names()
        if name not in known:
            raise UserError(
                f"tokenizer.name: tiktoken has no encoding {name!r}.{did_you_mean(name, known)} "
                f"It has {', '.join(known)}."
            )
        try:
            encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise JobError(
                f"tiktoken could not download {name}: {error}\nRun again, or set TIKTOKEN_CACHE_DIR to a "
                "copy of tiktoken's cache from a machine that can."
            ) from error
        # tiktoken has no public API for these. Its own guide to extending an encoding reads them too.
        return cls(name, encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)

    def definition(self, special_tokens: Mapping[str, int]) -> Definition:
        content = {
            "name": self.name,
            "pattern": self.pattern,
            "special_tokens": {**self.special_tokens, **special_tokens},
            "ranks": {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()},
        }
        return Definition("tiktoken", orjson.dumps(content))

    def tokenizer_json(self) -> TokenizerJson:
        """tiktoken merges any two tokens that together are a token, so list every such pair as a merge."""
        by_rank = sorted(self.ranks, key=self.ranks.__getitem__)
        vocabulary = {token_name(token): self.ranks[token] for token in by_rank}
        merges = (
            (token[:cut], token[cut:])
            for token in vocabulary
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        )
        # An id can have two texts in tiktoken, but only one in a tokenizer.json: the first.
        text_of = {token_id: token for token, token_id in reversed(list(self.special_tokens.items()))}
        special_tokens = {text_of[token_id]: token_id for token_id in sorted(text_of)}
        pattern = {"Regex": _for_oniguruma(self.pattern)}
        split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": True}
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]}
        return byte_level_bpe(vocabulary, merges, special_tokens, pre_tokenizer, whole_words=True)


def _for_oniguruma(pattern: str) -> str:
    """Rewrite what `tokenizers` reads differently: there, `{1,3}+` repeats and `$` ends any line."""
    pattern = re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern)
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", pattern)


def as_tokenizers(definition: Definition) -> Definition:
    """Convert the definition of a forgebpe model to one that `tokenizers` can load."""
    return Definition("tokenizers", forgebpe_json(*from_definition(definition)).serialise())


def forgebpe_json(model: Model, special_tokens: Mapping[str, int]) -> TokenizerJson:
    """Write a forgebpe model as a `tokenizer.json` that gives the same ids.

    That format cannot give two ids the same bytes, but the encoder emits at most one of them anyway. A token
    that is never emitted loses its merge, and gets a name with a space, which no byte-level text contains.
    """
    names = [token_name(token) for token in model.token_bytes()]
    merges = dict(enumerate(model.merges, start=BYTE_IDS))
    if len(set(names)) < len(names):
        from prep.tokenizer.forgebpe.boundaries import build_boundaries

        for token in (~build_boundaries(model).reachable).nonzero()[0].tolist():
            names[token] = f"<unreachable {token}>"
            del merges[token]
    vocabulary = {name: token for token, name in enumerate(names)}
    named_merges = ((names[left], names[right]) for left, right in merges.values())
    return byte_level_bpe(vocabulary, named_merges, special_tokens, BYTE_LEVEL, whole_words=False)


def byte_level_bpe(
    vocabulary: Mapping[str, int],
    merges: Iterable[tuple[str, str]],
    special_tokens: Mapping[str, int],
    pre_tokenizer: Json,
    whole_words: bool,
) -> TokenizerJson:
    """With `whole_words`, a word that is a token is looked up, and not merged."""
    model = {"type": "BPE", "ignore_merges": whole_words, "vocab": dict(vocabulary), "merges": list(merges)}
    content = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id_, **added_token(token)} for token, id_ in special_tokens.items()],
        "normalizer": None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": model,
    }
    return TokenizerJson(content)

"""A tiktoken encoding: fetched by name, and written as a definition and as a `tokenizer.json`."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson
import tiktoken

from prep.errors import JobError, UserError, did_you_mean
from prep.tokenizer.origin.byte_level_bpe import byte_level_bpe, token_name
from prep.tokenizer.origin.tokenizer_json import TokenizerJson
from prep.tokenizer.spec import Definition


@dataclass(frozen=True)
class TiktokenEncoding:
    name: str
    pattern: str
    ranks: Mapping[bytes, int]
    special_tokens: Mapping[str, int]

    @classmethod
    def fetch(cls, name: str) -> Self:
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
        # tiktoken has no public way to these; its own guide to extending an encoding reads them too.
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
        """tiktoken merges any two tokens whose join is a token, so every cut of a token becomes a merge."""
        vocabulary = {
            token_name(token): self.ranks[token] for token in sorted(self.ranks, key=self.ranks.__getitem__)
        }
        merges = (
            (token[:cut], token[cut:])
            for token in vocabulary
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        )
        # An id can have two spellings in tiktoken, but only one in a tokenizer.json: the first.
        spelling = {token_id: token for token, token_id in reversed(list(self.special_tokens.items()))}
        special_tokens = {spelling[token_id]: token_id for token_id in sorted(spelling)}
        return byte_level_bpe(vocabulary, merges, special_tokens, _for_oniguruma(self.pattern))


def _for_oniguruma(pattern: str) -> str:
    """Rewrite what `tokenizers` reads otherwise: to it `{1,3}+` repeats, and `$` ends any line."""
    pattern = re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern)
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", pattern)

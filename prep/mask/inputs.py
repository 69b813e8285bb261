"""The forms in which a trainer may hand over its tokenizer, each turned into a spec."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from prep.tokenizer.spec import TokenizerSpec

if TYPE_CHECKING:
    from tiktoken import Encoding
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

AnyTokenizer: TypeAlias = (
    "str | os.PathLike[str] | TokenizerSpec | Encoding | Tokenizer | PreTrainedTokenizerBase"
)


def as_spec(tokenizer: AnyTokenizer) -> TokenizerSpec:
    # Workers come with a spec, and need not pay for the imports below.
    if isinstance(tokenizer, TokenizerSpec):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        return _from_name(os.fspath(tokenizer))

    from tiktoken import Encoding
    from tokenizers import Tokenizer

    if isinstance(tokenizer, Encoding):
        return _from_ranks(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise TypeError(
            f"A {type(tokenizer).__name__} is no tokenizer that a mask can be built from. Give a name, a "
            "path, a tokenizer of transformers or tokenizers, or ranks and a pattern as a tiktoken.Encoding."
        )
    with tempfile.TemporaryDirectory() as folder:
        backend.save(str(Path(folder) / "tokenizer.json"), pretty=False)
        return _from_name(folder)


def _from_name(name: str) -> TokenizerSpec:
    from prep.recipe import TokenizerSettings
    from prep.tokenizer.resolve import resolve_tokenizer

    return resolve_tokenizer(TokenizerSettings(name, frame="none"))


def _from_ranks(encoding: "Encoding") -> TokenizerSpec:
    from prep.tokenizer.origin.tiktoken_encoding import TiktokenEncoding

    specials = encoding._special_tokens
    stated = TiktokenEncoding(encoding.name, encoding._pat_str, encoding._mergeable_ranks, specials)
    return TokenizerSpec(
        definition=stated.definition({}),
        name=None,
        id_limit=encoding.n_vocab,
        before=(),
        after=(),
        special_tokens=specials,
        special_text="text",
        max_length=None,
        files={},
    )

"""From ids to text, with the tokenizer that an output stores.

Loading a whole tokenizer takes up to seconds, nearly all of it for the merges. Decoding needs only the
tokens' names and the `decoder` step, so only those are loaded.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, SupportsIndex

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from prep.arrays import as_binary, from_binary, offsets_of, string_buffers, token_counts
from prep.errors import UserError
from prep.filenames import SAVED_TOKENIZER, TRAINED_TOKENIZER
from prep.loader.files import ListedFiles
from prep.output.manifest import Json, Manifest
from prep.tokenizer.byte_level import token_bytes

MOST_TOKENS_IN_A_PIECE = 16
_MERGES = re.compile(rb',\s*"merges":\s*\[')
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")
_NO_MODEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_A_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class TokenText(NamedTuple):
    """The text of one token, or of several tokens that share the bytes of a character."""

    ids: list[int]
    text: str


class _ByteTable(NamedTuple):
    tokens: pa.LargeBinaryArray
    """The bytes of each id."""
    adds_a_space: bool
    """Whether the tokenizer put a space before the text."""


class Decoder:
    def __init__(self, tokenizer_json: bytes) -> None:
        config = _without_merges(tokenizer_json)
        vocabulary, added = config["model"]["vocab"], config.get("added_tokens") or ()
        if isinstance(vocabulary, dict):
            self._names = dict(zip(vocabulary.values(), vocabulary, strict=True))
        else:  # Unigram lists names and scores.
            self._names = {id_: name for id_, (name, _) in enumerate(vocabulary)}
        self._names |= {token["id"]: token["content"] for token in added}
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        only_decoder = orjson.dumps({"model": _NO_MODEL, "decoder": config.get("decoder")})
        step = Tokenizer.from_buffer(only_decoder).decoder
        self._join = step.decode if step else " ".join
        self._step, self._added_ids = config.get("decoder") or {}, {token["id"] for token in added}

    @classmethod
    def of(cls, uri: str, manifest: Manifest) -> "Decoder":
        name = TRAINED_TOKENIZER if manifest.recipe.train_tokenizer.only else SAVED_TOKENIZER
        return cls(ListedFiles(uri, manifest)[name].read_checked())

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        try:
            return str(self._join([self._names[int(id_)] for id_ in ids]))
        except KeyError as error:
            raise UserError(
                f"The output's tokenizer has no id {error}. If a shard holds it, run `shardmill verify`."
            ) from None

    def decode_many(self, documents: pa.LargeBinaryArray, dtype: str) -> pa.LargeStringArray:
        """Decode one byte string of ids for each document. Every id must be the tokenizer's."""
        tokens = from_binary(documents, np.dtype(dtype))
        bounds = offsets_of(token_counts(documents, dtype))
        if not (table := self._byte_table):
            texts = (self.decode(tokens[start:stop].tolist()) for start, stop in pairwise(bounds.tolist()))
            return pa.array(texts, pa.large_string())
        offsets, data = string_buffers(table.tokens.take(tokens))
        joined = as_binary(data, offsets[bounds])
        if table.adds_a_space:
            joined = pc.if_else(
                pc.starts_with(joined, " "), pc.binary_replace_slice(joined, 0, 1, b""), joined
            )
        try:
            return joined.cast(pa.large_string())
        except pa.ArrowInvalid:  # A document was cut within a character.
            return pa.array((each.decode(errors="replace") for each in joined.to_pylist()), pa.large_string())

    @cached_property
    def _byte_table(self) -> _ByteTable | None:
        """None unless each token stands for the same bytes wherever it is."""
        steps = self._step.get("decoders", [self._step])
        adds_a_space = steps[-1:] == [_STRIP_A_SPACE]
        if [step.get("type") for step in steps] == ["ByteLevel"]:
            as_bytes = _from_byte_level
        elif steps in (_SENTENCEPIECE_STEPS, [*_SENTENCEPIECE_STEPS, _STRIP_A_SPACE]):
            as_bytes = _from_sentencepiece
        else:
            return None
        tokens = [b""] * (1 + max(self._names))
        for id_, name in self._names.items():
            is_literal = as_bytes is _from_byte_level and id_ in self._added_ids
            tokens[id_] = name.encode() if is_literal else as_bytes(name)
        return _ByteTable(pa.array(tokens, pa.large_binary()), adds_a_space)

    def name(self, id_: int) -> str | None:
        """Return a token as the vocabulary writes it."""
        return self._names.get(id_)

    def token_text(self, id_: int) -> str:
        """Return a token's text as it appears within a text. An incomplete character is shown as bytes."""
        text, name = self.decode([id_, id_]).removeprefix(self.decode([id_])), str(self._names[id_])
        if "\N{REPLACEMENT CHARACTER}" in text and (data := token_bytes(name)):
            escaped = data.decode(errors="backslashreplace")
            return _ESCAPED_BYTE.sub(lambda byte: f"<0x{byte[1].upper()}>", escaped)
        return text or name

    def pieces(self, ids: Sequence[int]) -> Iterator[TokenText]:
        """Decode ids, and cut the text at the token boundaries.

        A token can decode differently by itself than in a text: it may lose its leading space. So each is
        decoded together with the piece before it.
        """
        before: list[int] = []
        held: list[int] = []
        for count, id_ in enumerate(ids, 1):
            held.append(id_)
            text = self.decode(before + held)
            is_unfinished = text.endswith("\N{REPLACEMENT CHARACTER}") and len(held) < MOST_TOKENS_IN_A_PIECE
            if not is_unfinished or count == len(ids):
                known = self.decode(before)
                own_text = text.removeprefix(known) if text.startswith(known) else self.decode(held)
                yield TokenText(held, own_text)
                before, held = held, []


def _from_byte_level(name: str) -> bytes:
    return token_bytes(name) or name.encode()


def _from_sentencepiece(name: str) -> bytes:
    return (
        bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(name)) else name.replace("▁", " ").encode()
    )


def _without_merges(data: bytes) -> Json:
    """Parse a `tokenizer.json`. Stop before the merges if they come last, as they usually do."""
    if merges := _MERGES.search(data):
        with suppress(orjson.JSONDecodeError):
            config: Json = orjson.loads(data[: merges.start()] + b"}}")
            if {"decoder", "added_tokens"} <= config.keys() and "vocab" in config.get("model", ()):
                return config
    return dict(orjson.loads(data))

"""The engine that defines the right ids: the tokenizer's own library, on one thread."""

import base64
import os
import re
from collections.abc import Collection
from typing import Literal, Protocol

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.engine import Encoded, joined_text
from prep.tokenizer.notes import take_notes
from prep.tokenizer.refusals import explaining_refusal
from prep.tokenizer.spec import Definition


class _Library(Protocol):
    control_ids: Collection[int]
    """The ids of the special tokens, but for the unknown token."""
    lost_bytes: Collection[int]
    """The bytes that have no token, and are dropped."""

    def encode(self, text: str, control: bool) -> NDArray[np.uint32]: ...


class ReferenceEngine:
    def __init__(self, definition: Definition) -> None:
        self._kind = definition.kind
        self._library: _Library = (_Tiktoken if self._kind == "tiktoken" else _Tokenizers)(definition.data)

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        library = self._library
        documents = [self._encode(text.as_py(), control) for text in texts]
        tokens = np.concatenate([np.empty(0, np.uint32), *documents])
        lengths = np.array([len(ids) for ids in documents], np.int64)
        control_ids = () if control else library.control_ids
        notes = take_notes(texts, tokens, lengths, control_ids=control_ids, lost_bytes=library.lost_bytes)
        return Encoded(tokens, lengths, notes, reference_bytes=len(joined_text(texts)[0]))

    def _encode(self, text: str, control: bool) -> NDArray[np.uint32]:
        with explaining_refusal(
            f"{self._kind} cannot encode the document of {len(text):,} characters that begins {text[:40]!r}",
            "Remove the document. If you have set tokenizer.engine=reference, try without that first.",
        ):
            return self._library.encode(text, control)


class _Tokenizers:
    def __init__(self, data: bytes) -> None:
        # The pool of workers is the parallelism; a pool of threads in each would only fight it.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from tokenizers import Tokenizer, models

        with explaining_refusal(
            "tokenizer.name: its tokenizer.json is not valid",
            "Check that its vocabulary holds both parts of each merge, and their join.",
        ):
            self._tokenizer = tokenizer = Tokenizer.from_buffer(data)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        model = tokenizer.model
        self.lost_bytes: Collection[int] = ()
        if isinstance(model, models.BPE):
            model.dropout = None
            steps = tokenizer.pre_tokenizer.__getstate__() if tokenizer.pre_tokenizer else b""
            if b'"ByteLevel"' in steps and model.unk_token is None and not model.byte_fallback:
                self.lost_bytes = [byte for byte in range(256) if model.token_to_id(CHARACTERS[byte]) is None]

        if unknown := getattr(model, "unk_token", None):
            unknown_id = tokenizer.token_to_id(unknown)
        else:  # Unigram does not tell its unknown token.
            stated = re.search(rb'"unk_id"\s*:\s*(\d+)', data)
            unknown_id = int(stated[1]) if stated else None
        added = tokenizer.get_added_tokens_decoder()
        self.control_ids: Collection[int] = {id_ for id_ in added if added[id_].special} - {unknown_id}

    def encode(self, text: str, control: bool) -> NDArray[np.uint32]:
        self._tokenizer.encode_special_tokens = not control
        # The "fast" call works out no offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)


class _Tiktoken:
    def __init__(self, data: bytes) -> None:
        import tiktoken

        stated = orjson.loads(data)
        self._encoding = tiktoken.Encoding(
            stated["name"],
            pat_str=stated["pattern"],
            mergeable_ranks={base64.b64decode(token): rank for token, rank in stated["ranks"].items()},
            special_tokens=stated["special_tokens"],
        )
        self.control_ids: Collection[int] = ()
        self.lost_bytes: Collection[int] = ()

    def encode(self, text: str, control: bool) -> NDArray[np.uint32]:
        allowed: Literal["all"] | set[str] = "all" if control else set()
        return self._encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())

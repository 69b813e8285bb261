"""The engine that defines the right ids: the tokenizer's own library, on one thread."""

import base64
import os
import re
from collections.abc import Collection
from typing import Protocol

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from prep.errors import UserError
from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.engine import Encoded, joined_text
from prep.tokenizer.notes import take_notes
from prep.tokenizer.spec import Definition


class _Library(Protocol):
    control_ids: Collection[int]
    """The ids of the special tokens, but for the unknown token."""
    lost_bytes: Collection[int]
    """The bytes that have no token, and are dropped."""

    def encode(self, text: str, control: bool) -> NDArray[np.uint32]: ...


class ReferenceEngine:
    def __init__(self, definition: Definition) -> None:
        libraries: dict[str, type[_Tokenizers | _Tiktoken]] = {
            "tokenizers": _Tokenizers,
            "tiktoken": _Tiktoken,
        }
        self._library: _Library = libraries[definition.kind](definition.data)

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        library = self._library
        documents = [library.encode(text.as_py(), control) for text in texts]
        tokens = np.concatenate([np.empty(0, np.uint32), *documents])
        lengths = np.array([len(ids) for ids in documents], np.int64)
        control_ids = () if control else library.control_ids
        notes = take_notes(texts, tokens, lengths, control_ids=control_ids, lost_bytes=library.lost_bytes)
        return Encoded(tokens, lengths, notes, reference_bytes=len(joined_text(texts)[0]))


class _Tokenizers:
    def __init__(self, data: bytes) -> None:
        # The pool of workers is the parallelism; a pool of threads in each would only fight it.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from tokenizers import Tokenizer, models

        try:
            self._tokenizer = tokenizer = Tokenizer.from_buffer(data)
        except ValueError as error:
            raise UserError(f"tokenizer.name: its tokenizer.json is not valid: {error}. Mend it.") from None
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
        try:
            # The "fast" call works out no offsets.
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        except BaseException as error:
            raise _refusal("tokenizers", text, error) from None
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
        try:
            return self._encoding.encode_to_numpy(
                text, allowed_special="all" if control else set(), disallowed_special=()
            )
        except BaseException as error:
            raise _refusal("tiktoken", text, error) from None


def _refusal(library: str, text: str, error: BaseException) -> BaseException:
    """Word a library's failure for the user. A Rust panic is no `Exception`, and its class has no import."""
    panic = type(error).__name__ == "PanicException"
    if not panic and (isinstance(error, MemoryError) or not isinstance(error, Exception)):
        return error
    return UserError(
        f"{library} cannot encode the document of {len(text):,} characters that begins {text[:40]!r}: "
        f"{error}. Remove the document, or set tokenizer.engine=auto if it is not."
    )

"""The engine that defines the right ids: the tokenizer's own library, on one thread."""

import base64
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Literal

import numpy as np
import orjson
import pyarrow as pa

from prep.arrays import Int64s, offsets_of
from prep.errors import UserError
from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.cuts import SafeCuts
from prep.tokenizer.engine import (
    Encoded,
    UInt8s,
    UInt32s,
    UnencodableError,
    joined_text,
    split_text,
    take_notes,
)
from prep.tokenizer.escaping import EscapingTokenizer
from prep.tokenizer.markup import UNESCAPED, LocatedTokens, MarkupBatch, is_literal, overlaps
from prep.tokenizer.sentencepiece_model import SentencePiece
from prep.tokenizer.spec import Definition

PIECE_BYTES = 256 << 10
MOST_UNCUT_BYTES = 8 << 20


@contextmanager
def as_user_error(problem: str, remedy: str) -> Iterator[None]:
    """Turn a tokenizer library's failure into a `UserError`.

    The libraries raise a plain `Exception`, or panic. A panic is not an `Exception`, and cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_failure or isinstance(error, MemoryError):
            raise
        raise UserError(f"{problem}: {error}. {remedy}") from None


class ReferenceEngine:
    """The libraries need over a hundred times a text's size in memory, so a long one is encoded in pieces."""

    def __init__(self, definition: Definition) -> None:
        self._kind = definition.kind
        self._library = _LIBRARIES[definition.kind](definition.data)

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        text, offsets = joined_text(texts)
        documents = [
            self._encode(number, text.data[start:stop], control)
            for number, (start, stop) in enumerate(pairwise(offsets.tolist()))
        ]
        tokens = np.concatenate([np.empty(0, np.uint32), *chain.from_iterable(documents)])
        lengths = np.array([sum(map(len, pieces)) for pieces in documents], np.int64)
        encoded = Encoded(tokens, lengths, reference_bytes=len(text))
        control_ids = () if control else self._library.control_ids
        return replace(encoded, notes=take_notes(texts, encoded, control_ids, self._library.lost_bytes))

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        tokens, masks = [np.empty(0, np.uint32)], [np.empty(0, np.uint8)]
        lengths, unescaped = np.zeros((2, len(markup.offsets) - 1), np.int64)
        for number, (begin, end) in enumerate(pairwise(markup.offsets.tolist())):
            with self._explaining(number, text := markup.text.data[begin:end]):
                for lead_in, start, stop in self._pieces(text):
                    piece = markup.excerpt(begin + start - len(lead_in.encode()), begin + stop)
                    found = self._library.encode_markup(piece.text, piece.literal)
                    own = slice(len(self._library.encode(lead_in, True)) if lead_in else 0, None)
                    tokens.append(found.ids[own])
                    masks.append(overlaps(piece.trained, found.starts[own], found.stops[own]).view(np.uint8))
                    lengths[number] += len(tokens[-1])
                    unescaped[number] += found.unescaped
        encoded = Encoded(np.concatenate(tokens), lengths, {}, len(markup.text), np.concatenate(masks))
        notes = take_notes(split_text(markup.text, markup.offsets), encoded, (), self._library.lost_bytes)
        return replace(encoded, notes=notes | ({UNESCAPED: unescaped} if unescaped.any() else {}))

    def _encode(self, number: int, text: memoryview, control: bool) -> list[UInt32s]:
        """Return the ids of each piece."""
        encode, pieces = self._library.encode, []
        with self._explaining(number, text):
            for lead_in, start, stop in self._pieces(text):
                ids = encode(lead_in + str(text[start:stop], "utf-8"), control)
                pieces.append(ids[len(encode(lead_in, control)) :] if lead_in else ids)
        return pieces

    @contextmanager
    def _explaining(self, number: int, text: memoryview) -> Iterator[None]:
        try:
            with as_user_error(
                f"{self._kind} cannot encode the document of {len(text):,} bytes that begins "
                f"{str(text[:40], errors='ignore')!r}",
                "Remove or split the document, or drop it with source.filter.max_characters. "
                "If you have set tokenizer.engine=reference, try without that first.",
            ):
                yield
        except UserError as error:
            raise UnencodableError(str(error), number) from None

    def _pieces(self, text: memoryview) -> list[tuple[str, int, int]]:
        """Return each piece's lead-in, start and stop. All are found first, so that a refusal is quick."""
        pieces, lead_in, start = [], "", 0
        while (earliest := start + PIECE_BYTES) < len(text):
            if not (cut := self._cuts.find(text, earliest, earliest + MOST_UNCUT_BYTES)):
                if len(text) - earliest > MOST_UNCUT_BYTES:
                    raise ValueError(
                        f"it takes at most {MOST_UNCUT_BYTES >> 20} MiB at once, and the text after byte "
                        f"{earliest:,} has no place where a cut would leave the ids the same"
                    )
                break
            pieces.append((lead_in, start, cut[1]))
            lead_in, start = cut
        return [*pieces, (lead_in, start, len(text))]

    @cached_property
    def _cuts(self) -> SafeCuts:
        return self._library.safe_cuts()


class _Tokenizers:
    def __init__(self, data: bytes) -> None:
        # The workers already use every core, so threads within each would only compete.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from tokenizers import Tokenizer, models

        with as_user_error(
            "tokenizer.name: its tokenizer.json is not valid",
            "Check that its vocabulary has both halves of each merge, and the merged token.",
        ):
            self._tokenizer = tokenizer = Tokenizer.from_buffer(data)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None  # It would trim the offsets. The frame is not its to add.
        model = tokenizer.model
        self.lost_bytes: Collection[int] = ()
        """The bytes that have no token, and are dropped."""
        if isinstance(model, models.BPE):
            model.dropout = None
            steps = tokenizer.pre_tokenizer.__getstate__() if tokenizer.pre_tokenizer else b""
            if b'"ByteLevel"' in steps and model.unk_token is None and not model.byte_fallback:
                self.lost_bytes = [byte for byte in range(256) if model.token_to_id(CHARACTERS[byte]) is None]

        if unknown := getattr(model, "unk_token", None):
            unknown_id = tokenizer.token_to_id(unknown)
        else:  # Unigram does not expose its unknown token.
            stated = re.search(rb'"unk_id"\s*:\s*(\d+)', data)
            unknown_id = int(stated[1]) if stated else None
        added = tokenizer.get_added_tokens_decoder()
        self.control_ids: Collection[int] = {id_ for id_ in added if added[id_].special} - {unknown_id}
        """The ids of the special tokens, except the unknown token."""
        self._unknown_id = unknown_id

    def encode(self, text: str, control: bool) -> UInt32s:
        self._tokenizer.encode_special_tokens = not control
        # The "fast" call does not compute offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)

    def encode_markup(self, text: UInt8s, literal: Int64s) -> LocatedTokens:
        return self._escaping.encode(text, literal)

    @cached_property
    def _escaping(self) -> EscapingTokenizer:
        return EscapingTokenizer(self._tokenizer, self._unknown_id)

    def safe_cuts(self) -> SafeCuts:
        return SafeCuts.of_tokenizers(self._tokenizer)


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
        self._pattern: str = stated["pattern"]
        self._special_ids = {text.encode(): id_ for text, id_ in stated["special_tokens"].items()}
        self.control_ids: Collection[int] = ()
        self.lost_bytes: Collection[int] = ()

    def encode(self, text: str, control: bool) -> UInt32s:
        allowed: Literal["all"] | set[str] = "all" if control else set()
        return self._encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())

    def encode_markup(self, text: UInt8s, literal: Int64s) -> LocatedTokens:
        ids, done, data = list[int](), 0, text.tobytes()
        for match in self._any_special.finditer(data):
            if not is_literal(literal, *match.span()):
                ids += self._encoding.encode_ordinary(data[done : match.start()].decode())
                ids.append(self._special_ids[match[0]])
                done = match.end()
        ids += self._encoding.encode_ordinary(data[done:].decode())
        offsets = offsets_of(
            np.array([len(each) for each in self._encoding.decode_tokens_bytes(ids)], np.int64)
        )
        return LocatedTokens(np.array(ids, np.uint32), offsets[:-1], offsets[1:])

    @cached_property
    def _any_special(self) -> re.Pattern[bytes]:
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        return re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def safe_cuts(self) -> SafeCuts:
        return SafeCuts.of_tiktoken(self._pattern, self._encoding.special_tokens_set)


_LIBRARIES: Mapping[str, Callable[[bytes], _Tokenizers | _Tiktoken | SentencePiece]] = {
    "tokenizers": _Tokenizers,
    "tiktoken": _Tiktoken,
    "sentencepiece": SentencePiece,
}

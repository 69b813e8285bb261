"""What each way of tokenizing gives the document encoder: plain text, `fim`, and conversations."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from prep.arrays import Flags, Int64s, as_binary, offsets_of, token_counts
from prep.loader.frames import FrameIds
from prep.parts.part import narrowest_dtype
from prep.records import IDS
from prep.tokenizer.engine import Encoded
from prep.tokenizer.spec import TokenizerSpec


class Tokenized(NamedTuple):
    """Each array has a value for each document."""

    lengths: Int64s
    """In tokens, with the frame."""
    payloads: Mapping[str, pa.LargeBinaryArray]
    failures: Mapping[str, Flags]
    """The documents to drop, by reason."""
    notes: Mapping[str, Int64s]
    reference_bytes: int

    @classmethod
    def framed(cls, encoded: Encoded, tokenizer: TokenizerSpec) -> "Tokenized":
        """Put the frame, such as the end token, around each document."""
        dtype, frame = narrowest_dtype(tokenizer.id_limit), FrameIds(tokenizer.before, tokenizer.after)
        documents = as_binary(encoded.tokens.astype(dtype, copy=False), offsets_of(encoded.lengths))
        ids = frame.add(documents, dtype.name)
        return cls(token_counts(ids, dtype), {IDS: ids}, {}, encoded.notes, encoded.reference_bytes)

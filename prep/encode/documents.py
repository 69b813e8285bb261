"""Tokenizes documents, and puts each one's frame, such as the end token, around it.

A conversation gets no frame, and a loss mask besides its ids.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import (
    Int64s,
    T,
    Tokens,
    as_binary,
    flags,
    from_binary,
    offsets_of,
    one_array,
    string_buffers,
    token_counts,
)
from prep.encode.conversations import REASONS as CONVERSATION_REASONS
from prep.encode.conversations import ConversationRules, markup_of
from prep.encode.fim import FimEncoder
from prep.loader.frames import FrameIds
from prep.parts.part import narrowest_dtype
from prep.recipe import Filter
from prep.records import (
    IDS,
    KEY_PREFIX,
    LOSS_MASK,
    NOTE_PREFIX,
    PAYLOAD_PREFIX,
    TEXT,
    TRAINED,
    columns_under,
    drop,
    is_kept,
    notes_of,
)
from prep.tokenizer.engine import Encoded, Engine, renumbering
from prep.tokenizer.markup import UNESCAPED
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.code.fim import ResolvedFim
from prep.transforms.template import PIECES

REASONS = {
    "no_tokens": "The tokenizer gave no token",
    "too_few_tokens": "Under filter.min_tokens",
    "too_many_tokens": "Over filter.max_tokens",
    **CONVERSATION_REASONS,
}
"""Why the encode step itself drops documents, with an explanation for the report."""


@dataclass(frozen=True)
class EncodedRecords:
    records: pa.Table
    """With the columns and the payloads that a part stores."""
    reference_bytes: int
    dtype: str

    @property
    def tokens(self) -> Tokens:
        return from_binary(one_array(self.records[IDS]), np.dtype(self.dtype))


def within_bounds(records: pa.Table, lengths: Int64s, bounds: Filter) -> pa.Table:
    """Drop the records that have too few or too many tokens."""
    failures = {
        "no_tokens": lengths == 0,
        "too_few_tokens": lengths < (bounds.min_tokens or 0),
        "too_many_tokens": lengths > (bounds.max_tokens or np.inf),
    }
    return drop(records, failures.items())


@dataclass(frozen=True)
class DocumentEncoder:
    tokenizer: TokenizerSpec
    engine: Engine
    bounds: Filter = field(default_factory=Filter)
    """Its `min_tokens` and `max_tokens` apply here. They count the frame, as the index does."""
    conversations: ConversationRules = field(default_factory=ConversationRules)
    fim: ResolvedFim | None = None

    def __call__(self, records: pa.Table) -> EncodedRecords:
        """Encode the records that the transforms have kept."""
        kept = np.flatnonzero(is_kept(records))
        documents = records if len(kept) == len(records) else records.take(kept)
        texts, dtype = one_array(documents["text"]), narrowest_dtype(self.tokenizer.id_limit)
        with renumbering(kept):
            if TRAINED in records.column_names:
                encoded = self.engine.encode_markup(markup_of(documents))
                ids, loss_masks, failures, notes = self.conversations.apply(encoded, dtype)
                payloads = {IDS: ids, LOSS_MASK: loss_masks}
            elif self.fim:
                encoded, payloads = FimEncoder(self.fim, self.engine)(documents)
                payloads[IDS], notes = self._frame(encoded), dict(encoded.notes)
                failures = {"control_token_in_text": notes.pop(UNESCAPED, np.zeros_like(kept)) > 0}
            else:
                encoded = self._encode(texts, documents[PIECES] if PIECES in records.column_names else None)
                failures, notes = {}, dict(encoded.notes)
                # A text output only counts the tokens.
                payloads = {} if TEXT in records.column_names else {IDS: self._frame(encoded)}
        if payloads:
            lengths = token_counts(payloads[IDS], dtype)
        else:
            lengths = encoded.lengths + len(self.tokenizer.before) + len(self.tokenizer.after)

        def spread(values: NDArray[T]) -> NDArray[T]:
            of_all = np.zeros(len(records), values.dtype)
            of_all[kept] = values
            return of_all

        records = within_bounds(records, spread(lengths), self.bounds)
        records = drop(records, ((reason, spread(failed)) for reason, failed in failures.items()))
        fits = is_kept(records)[kept] | (lengths == 0)

        def by_record(values: Int64s) -> Int64s:
            return spread((values * fits).astype(np.int64, copy=False))

        columns = {
            **{name: records[name] for name in ("file", "row", "id", "detail", "reason")},
            "text_bytes": by_record(np.diff(string_buffers(texts)[0]) * (lengths > 0)),
            "tokens": by_record(lengths),
            **columns_under(KEY_PREFIX, records),
            **{name: by_record(np.asarray(c.fill_null(0))) for name, c in notes_of(documents).items()},
            **{NOTE_PREFIX + name: by_record(counts) for name, counts in notes.items()},
        }
        given = {name: one_array(each) for name, each in columns_under(PAYLOAD_PREFIX, documents).items()}
        for name, runs in (given | payloads).items():
            values = from_binary(runs if fits.all() else runs.filter(fits), np.dtype(np.uint8))
            columns[name] = as_binary(values, offsets_of(by_record(np.asarray(pc.binary_length(runs)))))
        return EncodedRecords(pa.table(columns), encoded.reference_bytes, dtype.name)

    def _encode(self, texts: pa.LargeStringArray, pieces: pa.ChunkedArray | None) -> Encoded:
        """`pieces` is given if a template contains special tokens: see `SpecialTokenPieces`."""
        encoded = self.engine.encode(
            texts, control=pieces is not None or self.tokenizer.special_text == "control"
        )
        if pieces is None or pieces.null_count == len(pieces):
            return encoded
        ids = np.split(encoded.tokens, offsets_of(encoded.lengths)[1:-1])
        for at in np.flatnonzero(flags(pieces.is_valid())).tolist():
            with renumbering([at]):
                ids[at] = np.concatenate(
                    [self._encode_piece(*each) for each in enumerate(pieces[at].as_py())]
                )
        return Encoded(
            np.concatenate(ids), np.array([len(each) for each in ids]), encoded.notes, encoded.reference_bytes
        )

    def _encode_piece(self, number: int, piece: str) -> Tokens:
        if number % 2:
            return np.array([self.tokenizer.special_tokens[piece]], np.uint32)
        return self.engine.encode(pa.array([piece], pa.large_string())).tokens

    def _frame(self, encoded: Encoded) -> pa.LargeBinaryArray:
        dtype = narrowest_dtype(self.tokenizer.id_limit)
        frame = FrameIds(self.tokenizer.before, self.tokenizer.after)
        documents = as_binary(encoded.tokens.astype(dtype, copy=False), offsets_of(encoded.lengths))
        return frame.add(documents, dtype.name)

"""Turns transformed records into those that a part stores: it tokenizes the kept ones, and bounds them."""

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
    from_binary,
    offsets_of,
    one_array,
)
from prep.encode.conversations import REASONS as CONVERSATION_REASONS
from prep.encode.conversations import ConversationRules, tokenize_conversations
from prep.encode.fim import FimEncoder
from prep.encode.plain_text import tokenize_plain_text
from prep.encode.tokenized import Tokenized
from prep.parts.part import narrowest_dtype
from prep.recipe import Filter
from prep.records import (
    IDS,
    KEY_PREFIX,
    NOTE_PREFIX,
    PAYLOAD_PREFIX,
    TRAINED,
    Records,
    columns_under,
    drop,
    is_kept,
    notes_of,
)
from prep.tokenizer.engine import Engine, renumbering
from prep.tokenizer.markup import UNESCAPED
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.code.fim import ResolvedFim

REASONS = {
    "no_tokens": "The tokenizer gave no token",
    "too_few_tokens": "Under filter.min_tokens",
    "too_many_tokens": "Over filter.max_tokens",
    "control_token_in_text": "This tokenizer gives a control id for a text, even as ordinary text",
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
        with renumbering(kept):
            lengths, payloads, failures, noted, reference_bytes = self._encode(documents)
        notes = dict(noted)
        failures = {"control_token_in_text": notes.pop(UNESCAPED, np.zeros_like(kept)) > 0, **failures}

        def spread(values: NDArray[T]) -> NDArray[T]:
            of_all = np.zeros(len(records), values.dtype)
            of_all[kept] = values
            return of_all

        records = within_bounds(records, spread(lengths), self.bounds)
        records = drop(records, ((reason, spread(failed)) for reason, failed in failures.items()))
        fits = is_kept(records)[kept] | (lengths == 0)

        def by_record(values: Int64s) -> Int64s:
            """Return each document's value at its record, and 0 at every record that is dropped."""
            return spread((values * fits).astype(np.int64, copy=False))

        columns = {
            **{name: records[name] for name in ("file", "row", "id", "detail", "reason")},
            "text_bytes": by_record(np.asarray(pc.binary_length(documents["text"])) * (lengths > 0)),
            "tokens": by_record(lengths),
            **columns_under(KEY_PREFIX, records),
            **{name: by_record(np.asarray(c.fill_null(0))) for name, c in notes_of(documents).items()},
            **{NOTE_PREFIX + name: by_record(counts) for name, counts in notes.items()},
        }
        given = {name: one_array(each) for name, each in columns_under(PAYLOAD_PREFIX, documents).items()}
        for name, runs in {**given, **payloads}.items():
            values = from_binary(runs if fits.all() else runs.filter(fits), np.dtype(np.uint8))
            columns[name] = as_binary(values, offsets_of(by_record(np.asarray(pc.binary_length(runs)))))
        return EncodedRecords(
            pa.table(columns), reference_bytes, narrowest_dtype(self.tokenizer.id_limit).name
        )

    def _encode(self, documents: Records) -> Tokenized:
        if TRAINED in documents.column_names:
            return tokenize_conversations(documents, self.tokenizer, self.engine, self.conversations)
        if self.fim:
            return FimEncoder(self.fim, self.tokenizer, self.engine)(documents)
        return tokenize_plain_text(documents, self.tokenizer, self.engine)

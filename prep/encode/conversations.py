"""Tokenizes conversations with their loss masks, and cuts or drops those that a trainer could not use."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, Tokens, as_binary, flags, offsets_of, one_array, token_counts
from prep.encode.tokenized import Tokenized
from prep.errors import JobError
from prep.formats import format_of
from prep.parts.part import narrowest_dtype
from prep.recipe import Recipe
from prep.records import IDS, LITERAL, LOSS_MASK, RANGES, TRAINED, Records
from prep.tokenizer.engine import Encoded, Engine, joined_text
from prep.tokenizer.markup import NO_RANGES, MarkupBatch
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.pipeline import TransformPipeline

REASONS = {
    "longer_than_row": "The conversation does not fit a row of pack.length",
    "no_trained_tokens": "No token of the conversation has loss",
}
CUT = "conversations_cut"


class Conversations(NamedTuple):
    """A batch, with one byte string of ids and one of the loss mask for each conversation."""

    ids: pa.LargeBinaryArray
    loss_masks: pa.LargeBinaryArray
    failures: dict[str, Flags]
    """Those to drop, by reason."""
    notes: dict[str, Int64s]


@dataclass(frozen=True)
class ConversationRules:
    row_length: int | None = None
    """No conversation may be longer, since packing never cuts one."""
    cut_at: int | None = None
    """If set, a longer conversation loses its end, instead of being dropped."""
    end: int | None = None
    """An id that the format needs at each one's end. It is added, without loss, where it is missing."""

    @classmethod
    def of(
        cls, recipe: Recipe, pipeline: TransformPipeline, tokenizer: TokenizerSpec, row_length: int | None
    ) -> "ConversationRules":
        longest = pipeline.source.filter.longest_conversation(row_length)
        needs_end = format_of(recipe.output).is_scanned_for_end_token and tokenizer.after
        end = tokenizer.after[-1] if needs_end else None
        return cls(row_length, longest if pipeline.cuts_too_long else None, end)

    def apply(self, encoded: Encoded, dtype: np.dtype[np.unsignedinteger]) -> Conversations:
        assert encoded.loss_mask is not None
        tokens, lengths = encoded.tokens.astype(dtype, copy=False), encoded.lengths
        offsets, notes = offsets_of(lengths), dict(encoded.notes)
        ids, loss_masks = as_binary(tokens, offsets), as_binary(encoded.loss_mask, offsets)
        lacks_end = self._lacks_end(tokens, offsets[:-1], lengths)
        if self.cut_at and (is_long := lengths + lacks_end > self.cut_at).any():
            room = self.cut_at - (self.end is not None)
            ids = pc.if_else(is_long, pc.binary_slice(ids, 0, room * dtype.itemsize), ids)
            loss_masks = pc.if_else(is_long, pc.binary_slice(loss_masks, 0, room), loss_masks)
            lengths, notes[CUT] = np.where(is_long, room, lengths), is_long.astype(np.int64)
            lacks_end = self._lacks_end(tokens, offsets[:-1], lengths)
        if lacks_end.any():
            ids = _append(ids, lacks_end, np.array([self.end], dtype).tobytes())
            loss_masks = _append(loss_masks, lacks_end, b"\0")
        failures = {
            "longer_than_row": lengths + lacks_end > (self.row_length or np.inf),
            "no_trained_tokens": ~flags(pc.match_substring(loss_masks, b"\1")),
        }
        return Conversations(ids, loss_masks, failures, notes)

    def _lacks_end(self, tokens: Tokens, starts: Int64s, lengths: Int64s) -> Flags:
        lacking: Flags = (lengths > 0) & (self.end is not None)
        lacking[lacking] = tokens[(starts + lengths - 1)[lacking]] != self.end
        return lacking


def tokenize_conversations(
    documents: Records, tokenizer: TokenizerSpec, engine: Engine, rules: ConversationRules
) -> Tokenized:
    """A conversation gets no frame, and a loss mask besides its ids."""
    encoded, dtype = engine.encode_markup(markup_of(documents)), narrowest_dtype(tokenizer.id_limit)
    ids, loss_masks, failures, notes = rules.apply(encoded, dtype)
    payloads = {IDS: ids, LOSS_MASK: loss_masks}
    return Tokenized(token_counts(ids, dtype), payloads, failures, notes, encoded.reference_bytes)


def markup_of(documents: Records) -> MarkupBatch:
    """Return kept records as an engine takes them."""
    text, offsets = joined_text(one_array(documents["text"]))
    return MarkupBatch(text, offsets, *(_joined(documents, name, offsets) for name in (LITERAL, TRAINED)))


def _joined(documents: Records, name: str, offsets: Int64s) -> Int64s:
    """Turn each document's ranges into offsets in the whole batch. The kernel trusts them, so check them."""
    if not len(documents):
        return NO_RANGES
    lists = one_array(documents[name]).cast(RANGES)
    counts = np.asarray(lists.value_lengths().fill_null(1))
    if not (counts % 2).any():
        edges = np.asarray(lists.flatten()) + np.repeat(offsets[:-1], counts)
        is_within = (edges >= np.repeat(offsets[:-1], counts)) & (edges <= np.repeat(offsets[1:], counts))
        if is_within.all() and (np.diff(edges) >= 0).all():
            pairs = edges.reshape(-1, 2)
            ranges: Int64s = pairs[pairs[:, 0] < pairs[:, 1]].ravel()
            return ranges
    raise JobError(f"The column {name} does not hold sorted ranges of the text. This is a bug in shardmill.")


def _append(runs: pa.LargeBinaryArray, wanted: Flags, value: bytes) -> pa.LargeBinaryArray:
    tail, nothing = (pa.scalar(each, pa.large_binary()) for each in (value, b""))
    return pc.binary_join_element_wise(runs, pc.if_else(wanted, tail, nothing), nothing)

"""Turns the documents of token shards into records, for a job that has such shards as its input."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, as_binary, flags, from_binary, offsets_of, one_array, token_counts
from prep.errors import UserError
from prep.loader.decoding import Decoder
from prep.loader.frames import FrameIds
from prep.loader.shard_sets import ShardSet, StoredDocuments
from prep.output.index import IS_CONVERSATION
from prep.parts.part import narrowest_dtype
from prep.records import (
    CONVERSATION,
    IDS,
    LOSS_MASK,
    TRAINED,
    Column,
    Records,
    drop,
)
from prep.resolve.stored_outputs import TokenShards
from prep.sources.files import Slice
from prep.sources.records import Batch
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.pipeline import TransformPipeline

REASONS = {
    "cut_document": "The shards hold only a piece of it: a budget, a split or packing has cut it",
    "repeated": "A further copy of a document that the shards' mixture repeats",
}
"""Why documents of token shards are dropped as they are read, with an explanation for the report."""


class StoredRecordReader:
    """Turns stored documents into records: with their text, their ids for a tokenizer, or both."""

    def __init__(
        self, shards: TokenShards, pipeline: TransformPipeline, decodes: bool, copy_for: TokenizerSpec | None
    ) -> None:
        self._shards, self._pipeline, self._decodes, self._tokenizer = shards, pipeline, decodes, copy_for
        self._decoder = cache(Decoder)

    def __call__(self, piece: Slice) -> Iterator[Batch]:
        shard_set = self._shards.sets[piece.file.name, piece.file.split]
        for documents in shard_set.read(piece):
            _check_ids(piece, shard_set, documents)
            yield Batch(self._records(shard_set, documents), 0, documents.stored_bytes)

    def _records(self, shard_set: ShardSet, documents: StoredDocuments) -> Records:
        table, dtype, vocabulary = documents.table, documents.dtype, shard_set.vocabulary
        ids, nulls = one_array(table["ids"]), pa.nulls(len(table), pa.string())
        is_conversation = flags(table[IS_CONVERSATION])
        columns = {
            "file": table["file"].cast(pa.large_string()),
            "row": table["row"],
            "reason": nulls,
            "detail": nulls,
        }
        reasons = [("repeated", flags(table["is_repeat"])), ("cut_document", ~flags(table["is_whole"]))]
        labels = {name: one_array(table[name]).cast(pa.large_string()) for name in ("id", "source")}
        if self._decodes:
            decoder = self._decoder(vocabulary.tokenizer_json)
            labels["text"] = decoder.decode_many(vocabulary.frame.strip(ids, dtype, is_conversation), dtype)
            if shard_set.has_loss_masks:
                columns[TRAINED] = _trained_ranges(table, decoder, dtype)
            columns |= {each.field: _values(each, labels) for each in self._pipeline.request.columns}
        else:
            lengths = token_counts(ids, dtype)
            sizes = np.diff(np.round(offsets_of(lengths) * shard_set.bytes_per_token)).astype(np.int64)
            no_text = pa.repeat(pa.scalar("", pa.large_string()), len(table))
            columns |= {"id": labels["id"], "text": no_text, "text_bytes": sizes}
            is_blank = lengths <= np.where(is_conversation, 0, vocabulary.frame.size)
            reasons.append(("blank", is_blank & self._pipeline.source.filter.drop_blank))
        if self._tokenizer:
            columns[IDS] = _as_in_a_part(ids, dtype, vocabulary.frame, self._tokenizer, is_conversation)
            if self._shards.has_loss_masks:
                lengths = token_counts(columns[IDS], narrowest_dtype(self._tokenizer.id_limit).name)
                columns |= {CONVERSATION: is_conversation, LOSS_MASK: _loss_masks(table, lengths)}
        return drop(pa.table(columns), reasons)


def _values(column: Column, labels: dict[str, pa.Array]) -> pa.Array:
    """Shards have only a text, an id and a source. A job that requires another column is refused earlier."""
    count = len(labels["id"])
    if column.kind in ("number", "record"):
        return pa.nulls(count, pa.float64() if column.kind == "number" else pa.large_binary())
    values = labels.get("text" if column.kind == "text" else column.name, pa.nulls(count, pa.large_string()))
    return pa.LargeListArray.from_arrays(np.arange(count + 1), values) if column.kind == "labels" else values


def _check_ids(piece: Slice, shard_set: ShardSet, documents: StoredDocuments) -> None:
    largest = int(from_binary(one_array(documents.table["ids"]), np.dtype(documents.dtype)).max(initial=0))
    if largest >= shard_set.vocabulary.id_limit:
        raise UserError(
            f"A document of {piece.file.shown} holds the id {largest}, which its tokenizer does not have. "
            "`shardmill verify` names every bad file of that output."
        )


def _as_in_a_part(
    ids: pa.LargeBinaryArray, dtype: str, frame: FrameIds, tokenizer: TokenizerSpec, is_conversation: Flags
) -> pa.LargeBinaryArray:
    """Give documents the job's frame, and the type that parts store. Usually they have both already."""
    wanted, wanted_frame = narrowest_dtype(tokenizer.id_limit), FrameIds(tokenizer.before, tokenizer.after)
    if frame != wanted_frame:
        ids = frame.strip(ids, dtype, is_conversation)
    if wanted != dtype:
        ids = as_binary(
            from_binary(ids, np.dtype(dtype)).astype(wanted), offsets_of(token_counts(ids, dtype))
        )
    if frame == wanted_frame:
        return ids
    framed = wanted_frame.add(ids, wanted.name)
    return pc.if_else(is_conversation, ids, framed) if is_conversation.any() else framed


def _loss_masks(documents: pa.Table, lengths: Int64s) -> pa.LargeBinaryArray:
    """A conversation keeps its own. Plain text, whose frame may have changed, is trained on every token."""
    is_conversation, loss_mask = flags(documents[IS_CONVERSATION]), np.ones(lengths.sum(), np.uint8)
    if is_conversation.any():
        stored = one_array(documents["loss_mask"]).filter(is_conversation)
        loss_mask[np.repeat(is_conversation, lengths)] = from_binary(stored, np.dtype(np.uint8))
    return as_binary(loss_mask, offsets_of(lengths))


def _trained_ranges(documents: pa.Table, decoder: Decoder, dtype: str) -> pa.LargeListArray:
    """Find the trained ranges of each conversation's text, for de-duplication. Plain text gets null."""
    ids = one_array(documents["ids"])
    starts = offsets_of(token_counts(ids, dtype))
    loss_mask = from_binary(one_array(documents["loss_mask"]), np.dtype(np.bool_))
    bounds = np.union1d(starts, np.flatnonzero(np.diff(loss_mask)) + 1)
    runs = decoder.decode_many(as_binary(from_binary(ids, np.dtype(dtype)), bounds), dtype)
    offsets, trained = offsets_of(np.asarray(pc.binary_length(runs))), np.flatnonzero(loss_mask[bounds[:-1]])
    firsts = np.searchsorted(bounds, starts)
    counts = np.diff(np.searchsorted(trained, firsts))
    edges = (
        np.column_stack([offsets[trained], offsets[trained + 1]])
        - np.repeat(offsets[firsts[:-1]], counts)[:, None]
    )
    is_text = pa.array(~flags(documents[IS_CONVERSATION]))
    return pa.LargeListArray.from_arrays(2 * offsets_of(counts), edges.ravel(), mask=is_text)

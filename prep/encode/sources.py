"""The two kinds of input that parts are made from: text, which is tokenized, and tokens, which are copied."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, as_binary, flags, from_binary, offsets_of, one_array, with_columns
from prep.encode.conversations import ConversationRules
from prep.encode.documents import DocumentEncoder, EncodedRecords, within_bounds
from prep.errors import UserError
from prep.loader.decoding import Decoder
from prep.loader.frames import FrameIds
from prep.loader.shard_sets import ShardSet, StoredDocuments
from prep.output.index import IS_CONVERSATION
from prep.parts.funnel import READ
from prep.parts.part import narrowest_dtype
from prep.records import (
    BY_TOKEN_PREFIX,
    CONVERSATION,
    IDS,
    KEY_PREFIX,
    LOSS_MASK,
    Column,
    Records,
    columns_under,
    drop,
    is_kept,
)
from prep.resolve.stored_outputs import TokenShards
from prep.sources import readers
from prep.sources.files import Slice
from prep.sources.records import Batch
from prep.tokenizer.engine import Encoded, Engine
from prep.tokenizer.load import EnginePlan
from prep.tokenizer.spec import Definition, TokenizerSpec
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pipeline import TransformPipeline
from prep.transforms.tracing import Tracer, only

REASONS = {
    "cut_document": "The shards hold only a piece of it: a budget, a split or packing has cut it",
    "repeated": "A further copy of a document that the shards' mixture repeats",
}
"""Why documents of token shards are dropped as they are read, with an explanation for the report."""
Read = Callable[[Slice], Iterator[Batch]]
LoadEngine = Callable[[Definition, EnginePlan], Engine]
Encode = Callable[[Records], EncodedRecords]


class PartSource(Protocol):
    """Each `load` method runs once in a worker, and only if a part must be made."""

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides a block's parts, besides the block and the recipe."""

    def load_reader(self) -> Read: ...

    def load_transform(self, tracer: Tracer, scorer: Scorer | None) -> Callable[[Records], Records]: ...

    def load_encoder(self, load_engine: LoadEngine) -> Encode: ...


@dataclass(frozen=True)
class TextSource:
    """Files of text, or token shards that are decoded to text."""

    pipeline: TransformPipeline
    tokenizer: TokenizerSpec
    engine: EnginePlan
    shards: TokenShards | None
    conversations: ConversationRules = field(default_factory=ConversationRules)

    @property
    def identity(self) -> tuple[object, ...]:
        sets = tuple(each.identity for each in self.shards.distinct_sets) if self.shards else ()
        return (*sets, self.conversations) if self.pipeline.sets_loss_mask else sets

    def load_reader(self) -> Read:
        if self.shards:
            return _StoredRecordReader(self.shards, self.pipeline, decodes=True, copy_for=None)
        return lambda piece: readers.read(piece, self.pipeline.request)

    def load_transform(self, tracer: Tracer, scorer: Scorer | None) -> Callable[[Records], Records]:
        return self.pipeline.load(tracer, scorer)

    def load_encoder(self, load_engine: LoadEngine) -> Encode:
        engine = load_engine(self.tokenizer.definition, self.engine)
        return DocumentEncoder(self.tokenizer, engine, self.pipeline.source.filter, self.conversations)


@dataclass(frozen=True)
class ShardSource:
    """Token shards whose ids are copied. They are decoded as well, if a filter or a hash reads the text."""

    pipeline: TransformPipeline
    tokenizer: TokenizerSpec
    shards: TokenShards
    is_text_wanted: bool
    """By a later step."""
    conversations: ConversationRules = field(default_factory=ConversationRules)

    @property
    def identity(self) -> tuple[object, ...]:
        identity = self._decodes, *(each.identity for each in self.shards.distinct_sets)
        return (*identity, self.conversations) if self.shards.has_loss_masks else identity

    @property
    def _decodes(self) -> bool:
        has_blanks_to_drop = self.shards.may_hold_blanks and self.pipeline.source.filter.drop_blank
        return self.is_text_wanted or has_blanks_to_drop or not self.pipeline.only_drops_blanks

    def load_reader(self) -> Read:
        return _StoredRecordReader(self.shards, self.pipeline, self._decodes, copy_for=self.tokenizer)

    def load_transform(self, tracer: Tracer, scorer: Scorer | None) -> Callable[[Records], Records]:
        if self._decodes:
            return self.pipeline.load(tracer, scorer)
        return partial(tracer.run, [(READ, lambda records: records)])

    def load_encoder(self, load_engine: LoadEngine) -> Encode:
        return self._copy

    def _copy(self, records: Records) -> EncodedRecords:
        dtype = narrowest_dtype(self.tokenizer.id_limit)
        if self.shards.has_loss_masks:
            records = self._with_fitting_conversations(records, dtype)
        lengths = _lengths(records[IDS], dtype.name)
        records = within_bounds(records, lengths, self.pipeline.source.filter)
        kept = is_kept(records)
        sizes = pc.binary_length(records["text"]) if self._decodes else records["text_bytes"]
        columns = {
            **{name: records[name] for name in ("file", "row", "id", "detail", "reason")},
            "text_bytes": np.asarray(sizes) * kept,
            "tokens": lengths * kept,
            **columns_under(KEY_PREFIX, records),
        }
        for name, payload in columns_under(BY_TOKEN_PREFIX, records).items():
            columns[name] = payload if kept.all() else only(payload, kept).fill_null(b"")
        return EncodedRecords(pa.table(columns), 0, dtype.name)

    def _with_fitting_conversations(self, records: Records, dtype: np.dtype[np.unsignedinteger]) -> Records:
        """Plain text has its end token from the frame, so the rules add none to it. They must not drop it."""
        tokens = from_binary(one_array(records[IDS]), dtype).astype(np.uint32, copy=False)
        loss_mask = from_binary(one_array(records[LOSS_MASK]), np.dtype(np.uint8))
        encoded = Encoded(tokens, _lengths(records[IDS], dtype.name), loss_mask=loss_mask)
        ids, loss_masks, failures, _ = self.conversations.apply(encoded, dtype)
        records, is_conversation = (
            with_columns(records, {IDS: ids, LOSS_MASK: loss_masks}),
            flags(records[CONVERSATION]),
        )
        return drop(records, ((reason, failed & is_conversation) for reason, failed in failures.items()))


class _StoredRecordReader:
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
            columns |= {each.field: _values(each, labels) for each in self._pipeline.request.columns}
        else:
            lengths = _lengths(ids, dtype)
            sizes = np.diff(np.round(offsets_of(lengths) * shard_set.bytes_per_token)).astype(np.int64)
            no_text = pa.repeat(pa.scalar("", pa.large_string()), len(table))
            columns |= {"id": labels["id"], "text": no_text, "text_bytes": sizes}
            is_blank = lengths <= np.where(is_conversation, 0, vocabulary.frame.size)
            reasons.append(("blank", is_blank & self._pipeline.source.filter.drop_blank))
        if self._tokenizer:
            columns[IDS] = _as_in_a_part(ids, dtype, vocabulary.frame, self._tokenizer, is_conversation)
            if self._shards.has_loss_masks:
                lengths = _lengths(columns[IDS], narrowest_dtype(self._tokenizer.id_limit).name)
                columns |= {CONVERSATION: is_conversation, LOSS_MASK: _loss_masks(table, lengths)}
        return drop(pa.table(columns), reasons)


def _values(column: Column, labels: dict[str, pa.Array]) -> pa.Array:
    """The resolve step has refused any other column that is required."""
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
        ids = as_binary(from_binary(ids, np.dtype(dtype)).astype(wanted), offsets_of(_lengths(ids, dtype)))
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


def _lengths(ids: pa.LargeBinaryArray | pa.ChunkedArray, dtype: str) -> Int64s:
    lengths: Int64s = np.asarray(pc.binary_length(ids)) // np.dtype(dtype).itemsize
    return lengths

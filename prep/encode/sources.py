"""The two kinds of input that parts are made from: text, which is tokenized, and tokens, which are copied."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import flags, from_binary, one_array, token_counts, with_columns
from prep.encode.conversations import ConversationRules
from prep.encode.documents import DocumentEncoder, EncodedRecords, within_bounds
from prep.encode.stored_records import StoredRecordReader
from prep.parts.funnel import READ
from prep.parts.part import narrowest_dtype
from prep.records import (
    BY_TOKEN_PREFIX,
    CONVERSATION,
    IDS,
    KEY_PREFIX,
    LOSS_MASK,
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
            return StoredRecordReader(self.shards, self.pipeline, decodes=True, copy_for=None)
        return lambda piece: readers.read(piece, self.pipeline.request)

    def load_transform(self, tracer: Tracer, scorer: Scorer | None) -> Callable[[Records], Records]:
        return self.pipeline.load(tracer, scorer)

    def load_encoder(self, load_engine: LoadEngine) -> Encode:
        engine = load_engine(self.tokenizer.definition, self.engine)
        bounds = self.pipeline.source.filter
        return DocumentEncoder(self.tokenizer, engine, bounds, self.conversations, self.pipeline.fim)


@dataclass(frozen=True)
class ShardSource:
    """Token shards whose ids are copied. They are decoded as well, if a filter or a hash reads the text."""

    pipeline: TransformPipeline
    tokenizer: TokenizerSpec
    shards: TokenShards
    is_text_wanted: bool
    """Whether a later step needs the text."""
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
        return StoredRecordReader(self.shards, self.pipeline, self._decodes, copy_for=self.tokenizer)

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
        lengths = token_counts(records[IDS], dtype.name)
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
        """The rules drop only conversations. They add no end token to plain text, whose frame has one."""
        tokens = from_binary(one_array(records[IDS]), dtype).astype(np.uint32, copy=False)
        loss_mask = from_binary(one_array(records[LOSS_MASK]), np.dtype(np.uint8))
        encoded = Encoded(tokens, token_counts(records[IDS], dtype.name), loss_mask=loss_mask)
        ids, loss_masks, failures, _ = self.conversations.apply(encoded, dtype)
        records, is_conversation = (
            with_columns(records, {IDS: ids, LOSS_MASK: loss_masks}),
            flags(records[CONVERSATION]),
        )
        return drop(records, ((reason, failed & is_conversation) for reason, failed in failures.items()))

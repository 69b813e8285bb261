"""In a job with conversations, all parts are alike: each document has a loss mask, and says which kind it is.

Later steps can then mix and pack plain text and conversations without telling them apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from prep.arrays import Flags, Int64s, as_binary, flags, offsets_of, with_columns
from prep.encode.documents import EncodedRecords
from prep.encode.sources import Encode, LoadEngine, PartSource, Read
from prep.errors import UserError
from prep.loader.frames import FrameIds
from prep.records import CONVERSATION, LOSS_MASK, Records
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.tracing import Tracer


@dataclass(frozen=True)
class WithLossMasks:
    source: PartSource
    scanned_frame: FrameIds | None
    """Set if the trainer finds documents by scanning for this frame."""

    @property
    def identity(self) -> tuple[object, ...]:
        return *self.source.identity, LOSS_MASK, self.scanned_frame

    def load_reader(self) -> Read:
        return self.source.load_reader()

    def load_transform(self, tracer: Tracer, scorer: Scorer | None) -> Callable[[Records], Records]:
        return self.source.load_transform(tracer, scorer)

    def load_encoder(self, load_engine: LoadEngine) -> Encode:
        encode = self.source.load_encoder(load_engine)
        return lambda records: self._completed(encode(records))

    def _completed(self, encoded: EncodedRecords) -> EncodedRecords:
        records, added = encoded.records, {}
        has_loss_masks = LOSS_MASK in records.column_names
        if CONVERSATION not in records.column_names:  # Only token shards can hold both kinds.
            added[CONVERSATION] = np.full(len(records), has_loss_masks)
        if not has_loss_masks:
            offsets = offsets_of(np.asarray(records["tokens"]))
            added[LOSS_MASK] = as_binary(np.ones(offsets[-1], np.uint8), offsets)
        encoded = replace(encoded, records=with_columns(records, added))
        if self.scanned_frame:
            _check_boundaries(encoded, self.scanned_frame)
        return encoded


def _check_boundaries(encoded: EncodedRecords, frame: FrameIds) -> None:
    """OLMo-core ends a document at each EOS. If its config has a BOS, it ends one where BOS follows EOS."""
    tokens, offsets = encoded.tokens, offsets_of(np.asarray(encoded.records["tokens"]))
    end, is_conversation = frame.after[-1], flags(encoded.records[CONVERSATION]) & (np.diff(offsets) > 0)
    is_boundary = tokens == end
    if frame.before:
        is_boundary[:-1] &= tokens[1:] == frame.before[0]
        lacks_bos = is_conversation.copy()
        lacks_bos[is_conversation] = tokens[offsets[:-1][is_conversation]] != frame.before[0]
        if lacks_bos.any():
            raise UserError(
                f"{_name_first(encoded, lacks_bos)} does not begin with the id {frame.before[0]}, which this "
                "tokenizer.frame puts before a document. So OLMo-core would join it to the one before. Set "
                "tokenizer.frame=eos."
            )
    is_boundary[offsets[1:][is_conversation] - 1] = False
    if (is_split := is_conversation & _holding(np.flatnonzero(is_boundary), offsets)).any():
        by_bos = "" if frame.before else "If the template begins with BOS, set tokenizer.frame=both. "
        raise UserError(
            f"{_name_first(encoded, is_split)} has the end token, id {end}, between its turns, and OLMo-core "
            f"would split it there. {by_bos}Or else set tokenizer.frame=eos, and tokenizer.eos to a special "
            "token that the template does not write, such as <|endoftext|>."
        )


def _holding(positions: Int64s, offsets: Int64s) -> Flags:
    """Flag the documents that hold any of these sorted positions."""
    return np.diff(np.searchsorted(positions, offsets)) > 0


def _name_first(encoded: EncodedRecords, which: Flags) -> str:
    return f"A conversation of {encoded.records['file'][int(which.argmax())]}"

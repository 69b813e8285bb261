"""Gives new documents the keys by which they are compared with an earlier output's ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, flags, offsets_of, one_array, with_columns
from prep.fingerprint import fingerprint
from prep.loader.frames import FrameIds
from prep.parts.part import Part
from prep.parts.spans import Segments
from prep.records import CONVERSATION, IDS, KEY_PREFIX, Records, is_kept
from prep.shape.cut_documents import CutDocument, pieces_in
from prep.shape.document_ids import DocumentIds
from prep.tokenizer.load import EnginePlan, load_engine
from prep.tokenizer.spec import Definition
from prep.transforms import Transform


@dataclass(frozen=True)
class IdKeys:
    """The key columns for one tokenizer: the two halves of a hash, and the cut documents' pieces."""

    tokenizer_key: str
    control: bool
    """Whether the text of a special token gets that token's id."""
    cuts: Sequence[CutDocument]
    are_stored: bool = False
    """Whether the ids are those in the job's parts, and not made from the text."""

    @property
    def names(self) -> list[str]:
        prefix = f"{KEY_PREFIX}after:{fingerprint(self.tokenizer_key, self.control, self.are_stored)[:8]}"
        return [f"{prefix}:{name}" for name in ("high", "low", "pieces")]

    def added_to(self, records: pa.Table, ids: DocumentIds) -> pa.Table:
        hashes = ids.hashes(self.tokenizer_key)
        columns = hashes[:, 0], hashes[:, 1], pieces_in(ids, self.cuts)
        return with_columns(records, dict(zip(self.names, columns, strict=True)))


def conversations_in(part: Part) -> Flags:
    if CONVERSATION in part.records.column_names:
        return flags(part.records[CONVERSATION])
    return np.zeros(len(part.records), np.bool_)


def stored_ids(part: Part, frame: FrameIds, endings: Sequence[int], dtype: str) -> DocumentIds:
    """If the earlier output has the job's own tokenizer, the parts already hold the ids to compare."""
    records, is_conversation = np.arange(len(part.records)), conversations_in(part)
    lengths = np.maximum(0, part.lengths - np.where(is_conversation, 0, frame.size))
    starts = offsets_of(part.lengths)[:-1] + np.where(is_conversation | (lengths == 0), 0, len(frame.before))
    stored = part.read(Segments(records, records, records, lengths, starts, starts), IDS)[IDS]
    return DocumentIds.of(stored, dtype).without_endings(is_conversation, endings)


@dataclass(frozen=True)
class OtherTokenizerKeys(Transform):
    """If the earlier output has another tokenizer, the encoders also run each text through that one."""

    keys: IdKeys
    engine: EnginePlan
    _definition: Definition
    """The underscore keeps it out of fingerprints. `keys` has its hash."""

    def load(self) -> Callable[[Records], Records]:
        engine = load_engine(self._definition, self.engine)

        def add_keys(records: Records) -> Records:
            texts = one_array(pc.if_else(is_kept(records), records["text"], ""))
            encoded = engine.encode(texts, control=self.keys.control)
            return self.keys.added_to(records, DocumentIds(encoded.tokens, encoded.lengths))

        return add_keys

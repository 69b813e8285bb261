"""Reading the documents of shards that another tool wrote, by their index or by the end token.

With an index, a document's `row` is its number in its file. Without one, it is the position of its first
token, which a worker knows without reading all that comes before.

The documents of shards that have files of loss masks beside them are conversations. Those need an index.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from prep import storage
from prep.arrays import Int64s, Tokens, as_binary, cut_by_weight, with_columns
from prep.errors import UserError
from prep.loader.decoding import Decoder
from prep.loader.documents import TOKENS_IN_A_TABLE
from prep.loader.foreign_shard import (
    CHECK_THE_TOKENIZER,
    ForeignShard,
    explaining_faults,
    extent_of,
    find_index,
    find_loss_masks,
    guess_dtype,
)
from prep.loader.foreign_stream import UnindexedStream
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.shard_sets import StoredDocuments, Vocabulary
from prep.output.index import IS_CONVERSATION
from prep.parts.part import narrowest_dtype
from prep.sources.files import Slice, SourceFile
from prep.threads import map_ahead

SAMPLED_TOKENS = 1 << 18
OPEN_SHARDS = 4


@dataclass(frozen=True)
class ForeignShards:
    files: Sequence[SourceFile]
    """Those of one split, in order."""
    indexes: Sequence[storage.Entry | None]
    vocabulary: Vocabulary
    most_document_bytes: int
    plain_dtype: str
    """The type of the tokens in files that do not state it."""
    loss_masks: Sequence[storage.Entry] = ()
    """One for each file, or none at all."""
    bytes_per_token: float = 0

    @classmethod
    def find(cls, files: Sequence[SourceFile], vocabulary: Vocabulary, most_bytes: int) -> "ForeignShards":
        indexes = list(map_ahead(find_index, files, REQUESTS_AT_ONCE))
        largest = max(files, key=lambda file: file.entry.size)
        dtype = guess_dtype(largest, vocabulary.id_limit)
        return cls(files, indexes, vocabulary, most_bytes, dtype, find_loss_masks(files, indexes))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def identity(self) -> object:
        beside = [each and each.version for each in (*self.indexes, *self.loss_masks)]
        return [file.identity for file in self.files], beside

    @property
    def has_loss_masks(self) -> bool:
        return bool(self.loss_masks)

    def checked(self) -> "ForeignShards":
        """Refuse a wrong format or tokenizer before any work, and measure the text of a sample."""
        for file in self.files:
            if not storage.scheme_of(file.entry.uri):
                extent_of(file)
        number = max(range(len(self.files)), key=lambda at: self.files[at].entry.size)
        shard, frame, dtype = self._open(number), self.vocabulary.frame, self._dtype
        if not shard.index and not frame.size:
            raise UserError(
                f"{shard.file.shown} has no index, so only a token can mark its documents. "
                "Set tokenizer.frame to eos or bos."
            )
        if not shard.index and frame.after and frame.after[-1] in frame.before:
            raise UserError(
                f"{shard.file.shown} has no index, and the id {frame.after[-1]} would both begin and end its "
                "documents. Set tokenizer.frame=eos: what lies between two such ids is then one document."
            )
        sample = shard.read(0, min(shard.tokens, SAMPLED_TOKENS))
        if shard.index and len(sample):
            with explaining_faults(shard.file):
                documents = next(self._indexed(shard, 0, len(sample))).table
            if not self.loss_masks and np.mean(np.asarray(documents["is_whole"])) < 0.5:
                ids = np.frombuffer(documents["ids"][0].as_py(), dtype)
                raise UserError(
                    f"The first document of {shard.file.shown} begins with {ids[:1].tolist()} and ends with "
                    f"{ids[-1:].tolist()}, but the tokenizer puts {list(frame.before)} before a document and "
                    f"{list(frame.after)} after it. {CHECK_THE_TOKENIZER}, and tokenizer.frame to what they "
                    "have: eos, bos, both or none."
                )
        elif len(sample):
            self._stream.check_for_a_boundary(number, sample)
        body = sample[~np.isin(sample, frame.before + frame.after)]
        decoder = Decoder(self.vocabulary.tokenizer_json)
        (text,) = decoder.decode_many(as_binary(body, np.array([0, len(body)])), dtype)
        return replace(self, bytes_per_token=len(text.as_py().encode()) / max(1, len(sample)))

    def read(self, piece: Slice) -> Iterator[StoredDocuments]:
        shard = self._open(number := self._numbers[piece.file.entry.uri])
        start, stop = shard.token_at(piece.start), shard.token_at(piece.stop)
        with explaining_faults(piece.file):
            if not shard.index:
                yield from self._unindexed(number, start, stop)
            elif start < stop:
                yield from self._indexed(shard, start, stop)

    def document(self, file: SourceFile, row: int) -> StoredDocuments | None:
        """Return the document that has this `row`, in a table of its own."""
        shard = self._open(number := self._numbers[file.entry.uri])
        with explaining_faults(file):
            if shard.index:
                return next(self._numbered(shard, row, row + 1)) if 0 <= row < shard.index.count else None
            return next(self._unindexed(number, row, row + 1), None) if 0 <= row < shard.tokens else None

    def _indexed(self, shard: ForeignShard, start: int, stop: int) -> Iterator[StoredDocuments]:
        index = shard.index
        assert index
        first, end = (bisect_left(range(index.count), at, key=index.start_of) for at in (start, stop))
        return self._numbered(shard, first, index.count if stop == shard.tokens else end)

    def _numbered(self, shard: ForeignShard, first: int, end: int) -> Iterator[StoredDocuments]:
        index = shard.index
        assert index
        if first == end:
            return
        bounds = index.bounds(first, end)
        if (np.diff(bounds) < 0).any() or not 0 <= bounds[0] <= bounds[-1] <= shard.tokens:
            raise ValueError("the documents of its index are out of order")
        for rows in cut_by_weight(np.diff(bounds), TOKENS_IN_A_TABLE):
            own, low, high = bounds[rows.start : rows.stop + 1], first + rows.start, first + rows.stop
            tokens = shard.read(int(own[0]), int(own[-1]))
            found = self._as_documents(
                shard, tokens, own - own[0], np.arange(low, high), index.ids(low, high)
            )
            yield self._as_conversations(shard, found, own) if self.loss_masks else found

    def _as_conversations(
        self, shard: ForeignShard, found: StoredDocuments, bounds: Int64s
    ) -> StoredDocuments:
        """They have no frame to show that they are whole. But a tool may cut one where a file is full."""
        number = self._numbers[shard.file.entry.uri]
        is_cut = (bounds[:-1] == 0) & self._ends_within_a_document(number - 1)
        is_cut |= (bounds[1:] == shard.tokens) & self._ends_within_a_document(number)
        loss_mask = shard.read_loss_mask(self.loss_masks[number], int(bounds[0]), int(bounds[-1]))
        columns = {
            "loss_mask": as_binary(loss_mask, bounds - bounds[0]),
            "is_whole": ~is_cut,
            IS_CONVERSATION: np.ones(len(is_cut), np.bool_),
        }
        return found._replace(table=with_columns(found.table, columns))

    def _ends_within_a_document(self, number: int) -> bool:
        if not (after := self.vocabulary.frame.after) or not 0 <= number < len(self.files) - 1:
            return False
        shard = self._open(number)
        return shard.tokens > 0 and int(shard.read(shard.tokens - 1, shard.tokens)[0]) != after[-1]

    def _unindexed(self, number: int, start: int, stop: int) -> Iterator[StoredDocuments]:
        for position, tokens, starts in self._stream.documents(number, start, stop):
            bounds, ids = np.r_[starts, len(tokens)], pa.nulls(len(starts), pa.string())
            yield self._as_documents(self._open(number), tokens, bounds, position + starts, ids)

    def _as_documents(
        self, shard: ForeignShard, tokens: Tokens, bounds: Int64s, rows: Int64s, ids: pa.Array
    ) -> StoredDocuments:
        documents = as_binary(tokens, bounds)
        columns = {
            "file": pa.repeat(shard.file.name, len(rows)),
            "row": rows,
            "id": ids,
            "source": pa.nulls(len(rows), pa.string()),
            "ids": documents,
            "is_whole": self.vocabulary.frame.surrounds(documents, self._dtype) | (np.diff(bounds) == 0),
            **dict.fromkeys(("is_repeat", IS_CONVERSATION), np.zeros(len(rows), np.bool_)),
        }
        return StoredDocuments(
            pa.table(columns), self._dtype, int(bounds[-1] - bounds[0]) * shard.dtype.itemsize
        )

    @property
    def _dtype(self) -> str:
        return narrowest_dtype(self.vocabulary.id_limit).name

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {file.entry.uri: number for number, file in enumerate(self.files)}

    @cached_property
    def _open(self) -> Callable[[int], ForeignShard]:
        return lru_cache(OPEN_SHARDS)(self._open_shard)

    def _open_shard(self, number: int) -> ForeignShard:
        id_limit = self.vocabulary.id_limit
        return ForeignShard.open(self.files[number], self.indexes[number], self.plain_dtype, id_limit)

    @property
    def _stream(self) -> UnindexedStream:
        return UnindexedStream(self._open, self.indexes, self.vocabulary.frame, self.most_document_bytes)

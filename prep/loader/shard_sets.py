"""Token shards as a job's input: what both kinds offer, and the kind that is a finished output's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.arrays import with_columns
from prep.errors import UserError
from prep.loader.documents import DocumentScan
from prep.loader.frames import FrameIds
from prep.sources.files import Slice


@dataclass(frozen=True)
class Vocabulary:
    """What the ids of some shards mean."""

    tokenizer_json: bytes = field(repr=False)
    id_limit: int
    frame: FrameIds


class StoredDocuments(NamedTuple):
    table: pa.Table
    """With `file`, `row`, `id`, `source`, `ids`, `is_whole`, `is_repeat` and `is_conversation`, as a
    `DocumentScan` gives. Shards that have loss masks add `loss_mask`."""
    dtype: str
    stored_bytes: int
    """Roughly how much of the slice they stand for."""


class ShardSet(Protocol):
    """Shards that belong together, so that a document may begin in one and go on in another."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def bytes_per_token(self) -> float:
        """Of the documents' text, on average."""

    @property
    def has_loss_masks(self) -> bool: ...

    @property
    def identity(self) -> object:
        """All that decides a slice's documents, besides the slice."""

    def read(self, piece: Slice) -> Iterator[StoredDocuments]:
        """Slices that cover the shards once give each document once."""


@dataclass(frozen=True)
class OutputShards:
    """One split of a finished output, or both."""

    scan: DocumentScan
    vocabulary: Vocabulary
    bytes_per_token: float
    identity: object
    manifest_entry: storage.Entry
    token_ranges: Mapping[str, range]
    """Each shard's place among the scan's tokens, by its URI."""
    prefixes: Mapping[str | None, str]
    """What goes before the names of each source's original files, to keep them distinct."""

    @property
    def has_loss_masks(self) -> bool:
        return self.scan.has_loss_masks

    def read(self, piece: Slice) -> Iterator[StoredDocuments]:
        tokens, size = self.token_ranges[piece.file.entry.uri], piece.file.entry.size
        start, stop = (tokens.start + len(tokens) * at // size for at in (piece.start, piece.stop))
        for table in self.scan.read(start, stop, self.has_loss_masks):
            if any(self.prefixes.values()):
                table = with_columns(table, {"file": self._prefixed(table)})
            share = np.asarray(table["tokens"]).sum() / len(tokens) / self.scan.share_read
            yield StoredDocuments(table, self.scan.dtype, round(size * share))
        if storage.stat(self.manifest_entry.uri) != self.manifest_entry:
            uri = storage.shown(self.manifest_entry.uri)
            raise UserError(f"{uri} changed while its output was read. Run again once that job has finished.")

    def _prefixed(self, table: pa.Table) -> pa.ChunkedArray:
        which = pc.index_in(table["source"], pa.array(self.prefixes, pa.string()))
        return pc.binary_join_element_wise(pa.array(self.prefixes.values()).take(which), table["file"], "")

"""What a write task does: it writes one shard, its file of the document index, and its sidecar files."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from prep import storage
from prep.arrays import Int64s, offsets_of
from prep.fingerprint import fingerprint
from prep.formats.format import TOKENS_IN_A_READ, Chunk, RowFill, ShardShape, TokenFormat, sidecars_of
from prep.formats.text import ColumnTypes, TextFormat
from prep.layout.shards import Shard
from prep.loader.index import open_shard_index
from prep.output.files import Destination, OutputFiles
from prep.output.index import index_schema, index_writer
from prep.output.manifest import FileRecord
from prep.parts.spans import PADDING
from prep.parts.workspace import Workspace
from prep.records import LOSS_MASK
from prep.write.pieces import Piece, as_chunk, as_full_rows, as_they_come, fetch_pieces, in_shard_order
from prep.write.statistics import ShardObserver, Statistics
from prep.write.text import as_documents


@dataclass
class Written:
    """What one or more write tasks report to the driver."""

    files: list[FileRecord] = field(default_factory=list)
    unigram_counts: Int64s | None = None
    statistics: Statistics = field(default_factory=Statistics)
    notes: Counter[str] = field(default_factory=Counter)
    """For the manifest. Only the driver adds any."""
    trained_tokens: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    """By source and split. Empty without loss masks."""

    def add(self, other: "Written") -> None:
        self.files += other.files
        self.statistics.add(other.statistics)
        self.trained_tokens.update(other.trained_tokens)
        if other.unigram_counts is not None:
            so_far = 0 if self.unigram_counts is None else self.unigram_counts
            self.unigram_counts = so_far + other.unigram_counts


@dataclass(frozen=True)
class ShardWriter:
    """The task that writes any one shard of a job."""

    destination: Destination
    format: TokenFormat | TextFormat
    dtype: str
    row_length: int | None
    row_fill: RowFill | None
    count_ids_below: int | None
    """Set if unigram counts are wanted."""
    tokenizer_name: str | None
    column_types: ColumnTypes
    """For a text format that has types."""
    has_loss_masks: bool = False

    def __call__(self, work: Workspace, shard: Shard) -> Written:
        # The spans count too: a part that was made again may differ, if the user's code reads other data.
        spans = [(span.part, span.start, span.stop, span.first_document) for span in shard.spans]
        types = [(name, str(each.arrow_type)) for name, each in self.column_types.items()]
        key = fingerprint(shard.name, shard.index_name, shard.rows, spans, types)
        return write_once(work, self.destination, key, lambda: self._write(work, shard))

    def _write(self, work: Workspace, shard: Shard) -> Written:
        files, observer = OutputFiles(self.destination), ShardObserver(shard)
        shape = ShardShape(
            self.dtype, shard.tokens, self.tokenizer_name, self.row_length, self.row_fill, self.has_loss_masks
        )
        payloads = [*self.format.payloads, LOSS_MASK] if self.has_loss_masks else self.format.payloads
        loss_mask_file = self.format.loss_mask_file(shard.name) if self.has_loss_masks else None
        counts, trained = None, Counter[str | None]()
        if self.count_ids_below and shard.split == "train":
            counts = np.zeros(self.count_ids_below, np.int64)

        def pieces() -> Iterator[Piece]:
            for piece in fetch_pieces(work, shard, payloads):
                if not self.format.trains_first_token:
                    piece = piece.without_loss_on_first_tokens()
                trained.update(piece.trained_by_source())
                if loss_mask_sink and piece.loss_mask is not None:
                    loss_mask_sink.write(piece.loss_mask.view(np.uint8).data)
                add_to_index(piece.index)
                observer.observe(piece)
                if counts is not None:
                    _count_ids(piece, counts)
                yield piece

        with (
            files.create(shard.index_name) as index_sink,
            index_writer(index_sink, index_schema(self.has_loss_masks)) as add_to_index,
            files.create(loss_mask_file) if loss_mask_file else nullcontext() as loss_mask_sink,
            files.create(shard.name, shard.split, shard.tokens) as sink,
        ):
            if isinstance(self.format, TextFormat):
                self.format.write(sink, map(as_documents, pieces()), self.column_types)
            else:
                self.format.write(sink, shape, self._chunks(shard, pieces()))
        index_uri = self.destination.uri_of(shard.index_name)
        for name, sidecar in sidecars_of(self.format, shard.name).items():
            with open_shard_index(index_uri) as documents, files.create(name) as sink:
                sidecar.write(sink, shape, documents)
        by_source = Counter[tuple[str | None, str]]({(name, shard.split): trained[name] for name in trained})
        return Written(files.records, counts, observer.finish(), trained_tokens=by_source)

    def _chunks(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[Chunk]:
        if not self.row_length or self.row_fill != "full":
            return map(as_chunk, pieces)
        runs = in_shard_order(pieces, self.dtype) if shard.rows else as_they_come(pieces)
        return as_full_rows(runs, self.row_length)


def _count_ids(piece: Piece, counts: Int64s) -> None:
    """Add a piece's tokens to the counts, except for its padding."""
    # A few million at a time, since bincount widens its input to 64 bits.
    for at in range(0, len(piece.tokens), TOKENS_IN_A_READ):
        counts += np.bincount(piece.tokens[at : at + TOKENS_IN_A_READ], minlength=len(counts))
    is_padding, lengths = piece.segments.document == PADDING, piece.segments.length
    np.subtract.at(counts, piece.tokens[offsets_of(lengths)[:-1][is_padding]], lengths[is_padding])


def write_once(work: Workspace, destination: Destination, key: str, write: Callable[[], Written]) -> Written:
    """Write a file and those that go with it, unless a record in scratch shows that an earlier run has."""
    if record := work.saved(work.name("write", key)):
        files = [FileRecord(**file) for file in record["files"]]
        if _versions(destination, files) == record["versions"]:  # Or else they have been written over.
            counts = record["counts"] and np.array(record["counts"], np.int64)
            trained = Counter(
                {(source, split): count for (source, split), count in record.get("trained", ())}
            )
            return Written(files, counts, Statistics.from_json(record["statistics"]), trained_tokens=trained)
    written = storage.retry_broken_transfers(write)()
    record = {
        "files": written.files,
        "versions": _versions(destination, written.files),
        "counts": written.unigram_counts,
        "statistics": written.statistics.to_json(),
        "trained": list(written.trained_tokens.items()),
    }
    work.save(work.name("write", key), record)
    return written


def _versions(destination: Destination, files: list[FileRecord]) -> str:
    entries = (storage.stat(destination.uri_of(file.name)) for file in files)
    return fingerprint([entry and (entry.size, entry.version) for entry in entries])

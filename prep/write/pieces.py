"""Fetches a shard's payloads from the parts, a span at a time, with their rows of the index."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, Tokens, from_binary, offsets_of, rows_at
from prep.formats.format import TOKENS_IN_A_READ, Chunk, Contents
from prep.layout.shards import Shard
from prep.output.index import IS_CONVERSATION, SCHEMA
from prep.parts.spans import PADDING, Segments, Span
from prep.parts.workspace import Workspace
from prep.records import CONVERSATION, IDS, LOSS_MASK
from prep.threads import map_ahead

PARTS_AHEAD, TOKENS_AHEAD = 3, 3 << 24


@dataclass(frozen=True)
class Piece:
    """What one span gives to a shard."""

    segments: Segments
    tokens: Tokens
    """Empty in a text output."""
    payloads: dict[str, pa.LargeBinaryArray]
    """All others, with a value for each segment."""
    index: pa.Table
    row_lengths: Int64s
    """Of its documents, or of the rows into which best-fit packing has put them."""
    loss_mask: Flags | None = None

    def trained_by_source(self) -> dict[str | None, int]:
        if self.loss_mask is None:
            return {}
        if self.index["source"].null_count:
            return {None: int(np.count_nonzero(self.loss_mask))}
        counts = np.add.reduceat(self.loss_mask, offsets_of(self.segments.length)[:-1], dtype=np.int64)
        counts, sources = counts[self.segments.document != PADDING], self.index["source"]
        names = pc.unique(sources).to_pylist()
        return {name: int(counts[np.asarray(pc.equal(sources, name))].sum()) for name in names}

    def without_loss_on_first_tokens(self) -> "Piece":
        if self.loss_mask is None:
            return self
        loss_mask = self.loss_mask.copy()
        loss_mask[offsets_of(self.segments.length)[:-1]] = False
        return replace(self, loss_mask=loss_mask)


def fetch_pieces(work: Workspace, shard: Shard, wanted: Sequence[str]) -> Iterator[Piece]:
    positions = shard.rows.positions() if shard.rows else None

    def fetch(placed: tuple[Span, int]) -> Piece:
        span, offset = placed
        part = work.open(span.part)
        segments = span.segments(part.records, offset)
        if shard.rows and positions is not None:
            segments = shard.rows.move(segments, positions)
        index = index_rows(shard, segments, part.records, span.first_row)
        payloads = part.read(segments, *wanted)
        tokens = from_binary(payloads.pop(IDS, pa.array([], pa.large_binary())), np.dtype(work.dtype))
        loss_mask = from_binary(payloads.pop(LOSS_MASK), np.dtype(np.bool_)) if LOSS_MASK in wanted else None
        return Piece(segments, tokens, payloads, index, segments.row_lengths(part.records), loss_mask)

    offsets = accumulate((span.tokens for span in shard.spans), initial=0)
    ahead = min(PARTS_AHEAD, TOKENS_AHEAD // max(span.tokens for span in shard.spans))
    return map_ahead(fetch, zip(shard.spans, offsets, strict=False), ahead)


def index_rows(shard: Shard, segments: Segments, records: pa.Table, first_row: int) -> pa.Table:
    if PADDING in segments.document:
        segments = segments[segments.document != PADDING]
    names = [name for name in ("file", "row", "id", "source") if name in records.column_names]
    origin = rows_at(records.select(names), segments.record)
    columns = [
        pa.repeat(shard.split, len(origin)),
        pa.repeat(shard.name, len(origin)),
        segments.target,
        segments.length,
        segments.document,
        segments.skipped,
        origin["file"],
        pc.add(origin["row"], first_row),
        origin["id"],
        origin["source"] if "source" in names else pa.nulls(len(origin)),
    ]
    rows = pa.table(columns, SCHEMA.names).cast(SCHEMA)
    if CONVERSATION in records.column_names:
        return rows.append_column(IS_CONVERSATION, records[CONVERSATION].take(segments.record))
    return rows


Run = tuple[Tokens, Int64s]
"""Consecutive tokens of a shard, and the offsets in the shard of the segments that start among them."""


def as_they_come(pieces: Iterable[Piece]) -> Iterator[Run]:
    return ((piece.tokens, piece.segments.target) for piece in pieces)


def in_shard_order(pieces: Iterable[Piece], dtype: str) -> Iterator[Run]:
    """Sort segments that arrive in any order. Their tokens pass through a temporary file, to save memory."""
    width, targets = np.dtype(dtype).itemsize, []
    with tempfile.TemporaryFile() as file:
        for piece in pieces:
            segments = np.split(
                piece.tokens.astype(dtype, copy=False), offsets_of(piece.segments.length)[1:-1]
            )
            for target, tokens in zip(piece.segments.target.tolist(), segments, strict=False):
                file.seek(target * width)
                file.write(tokens.data)
            targets.append(piece.segments.target)
        starts, at = np.sort(np.concatenate(targets)), 0
        file.seek(0)
        while data := file.read(TOKENS_IN_A_READ * width):
            first, stop = np.searchsorted(starts, [at, at := at + len(data) // width])
            yield np.frombuffer(data, dtype), starts[first:stop]


def as_full_rows(runs: Iterable[Run], length: int) -> Iterator[Chunk]:
    """Cut a shard's tokens into chunks of whole rows. A document that crosses a row's end is cut there."""
    rest: Run | None = None
    offset = 0
    for tokens, starts in runs:
        if rest:
            tokens, starts = np.concatenate([rest[0], tokens]), np.r_[rest[1], starts]
        rows = len(tokens) // length
        row_bounds = offset + np.arange(rows + 1) * length
        offset, within = int(row_bounds[-1]), np.searchsorted(starts, row_bounds[-1])
        bounds: Int64s = np.union1d(starts[:within], row_bounds)
        yield Chunk(tokens[: rows * length], np.diff(row_bounds), Contents.of_documents(np.diff(bounds)))
        rest = tokens[rows * length :], starts[within:]


def as_chunk(piece: Piece) -> Chunk:
    """Each span holds whole documents, or the whole rows of best-fit packing."""
    contents = Contents(piece.segments.length, piece.segments.document == PADDING)
    return Chunk(piece.tokens, piece.row_lengths, contents, piece.loss_mask)

"""Stores the rows of best-fit packing, as parts that point into the parts that hold the tokens.

A window's rows are in random order, so whoever reads some of them must fetch most of the window. Where that
would happen many times, as with very long documents, the tokens are first copied into the order of the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, as_binary, cut_by_weight, stable_order
from prep.parts.pointers import Pointers
from prep.parts.spans import ENDS_ROW, PADDING, Span
from prep.parts.workspace import Workspace
from prep.records import IDS, LOSS_MASK
from prep.shape.windows import is_written, point_into, spans_of, store_in_parts

BYTES_IN_A_PART = 1 << 27
"""A write task holds the tokens of one part at a time."""
MOST_READS_OF_A_WINDOW = 4
"""Beyond this a copy is cheaper: it takes two reads and a write."""
PACKED_ROW = "packed_row"
"""The column that holds each piece's row while the pieces are copied."""


@dataclass(frozen=True)
class RowSettings:
    length: int
    pad_id: int | None
    """None leaves a row as short as its documents are."""
    seed: int
    """For the order of the rows."""
    shard_tokens: int | None


class RowPieces(NamedTuple):
    """Pieces of some records, in the records' order, and the row that each goes into."""

    record: Int64s
    skipped: Int64s
    length: Int64s
    row: Int64s


class StoredRows(NamedTuple):
    """What one task has stored."""

    spans: list[Span]
    row_count: int
    """Zero if the spans do not hold rows yet, but pieces that are to be copied."""


def needs_copying(window_tokens: float, width: float, shard_tokens: int | None) -> bool:
    """A window is read once for each part and each shard that begins in it."""
    reads = window_tokens * width / BYTES_IN_A_PART + window_tokens / (shard_tokens or math.inf)
    return reads > MOST_READS_OF_A_WINDOW


@dataclass(frozen=True)
class RowWriter:
    """Its two `store` methods return each part's tokens, and the rows, for a task to save."""

    length: int
    padding: Span | None
    """One row of padding, stored as a document. Each padded row ends with a piece of it."""

    @classmethod
    def prepare(cls, work: Workspace, settings: RowSettings) -> "RowWriter":
        if settings.pad_id is None:
            return cls(settings.length, None)
        bounds = np.array([0, settings.length])
        payloads = {
            IDS: as_binary(np.full(settings.length, settings.pad_id, work.dtype), bounds),
            LOSS_MASK: as_binary(np.zeros(settings.length, np.uint8), bounds),  # Unused without loss masks.
        }
        record = pa.table({"row": [0], "document": [PADDING], "tokens": [settings.length], **payloads})
        work.store_once(name := work.name("padding"), lambda: record)
        return cls(settings.length, Span(name, 0, settings.length))

    def store_rows(
        self, work: Workspace, name: str, records: Pointers, pieces: RowPieces
    ) -> tuple[list[int], int]:
        sizes = np.bincount(pieces.row, pieces.length).astype(np.int64)
        if self.padding:
            padded = np.flatnonzero(sizes < self.length)
            record, room = np.full_like(padded, len(records.records)), self.length - sizes[padded]
            more = RowPieces(record, np.zeros_like(padded), room, padded)
            pieces = RowPieces(*map(np.concatenate, zip(pieces, more, strict=True)))
            records = Pointers.join([records, point_into(work, [self.padding])])
            sizes[:] = self.length
        order = stable_order(pieces.row)
        record, skipped, length, row = (each[order] for each in pieces)
        rows = records.pieces(record, skipped, length).with_columns(
            **{ENDS_ROW: np.diff(row, append=-1) != 0}
        )
        # As few parts as may be, and of about one size.
        total = int(sizes.sum())
        limit = math.ceil(total / math.ceil(total / _tokens_in_a_part(work)))
        cuts = [slice(*np.searchsorted(row, [cut.start, cut.stop])) for cut in cut_by_weight(sizes, limit)]
        return store_in_parts(work, name, rows, cuts), len(sizes)

    def store_for_copying(
        self, work: Workspace, name: str, records: Pointers, pieces: RowPieces
    ) -> tuple[list[int], int]:
        """Sort each stretch of the pieces by row. Once it is copied, any run of rows is one range of it."""
        cuts = cut_by_weight(pieces.length, _tokens_in_a_part(work))
        order = np.concatenate([cut.start + stable_order(pieces.row[cut]) for cut in cuts])
        record, skipped, length, row = (each[order] for each in pieces)
        stretches = records.pieces(record, skipped, length).with_columns(**{PACKED_ROW: row})
        return store_in_parts(work, name, stretches, cuts), 0

    def finish(self, work: Workspace, stored: Sequence[StoredRows]) -> list[StoredRows]:
        """On the driver: copy what was stored for copying, and store its rows."""
        if not (waiting := [each.spans for each in stored if not each.row_count]):
            return list(stored)
        copies = iter(list(work.map("pack", copy_pieces, list(chain(*waiting)))))
        tasks = [[next(copies) for _ in stretches] for stretches in waiting]
        joined = iter(list(work.map("pack", self.join_copies, tasks)))
        return [each if each.row_count else next(joined) for each in stored]

    def join_copies(self, work: Workspace, copies: list[Span]) -> StoredRows:
        def store() -> tuple[list[int], int]:
            copied = _with_rows(work, copies)
            rows = np.asarray(copied.records[PACKED_ROW])
            pieces = RowPieces(np.arange(len(rows)), np.zeros_like(rows), copied.lengths, rows)
            return self.store_rows(work, name, copied, pieces)

        name = work.name("join", copies)
        tokens, row_count = work.save_once(name, store)
        return StoredRows(spans_of(work, name, tokens), row_count)


def copy_pieces(work: Workspace, pieces: Span) -> Span:
    name = work.name("copy", pieces)
    work.store_once(name, lambda: _with_rows(work, [pieces]).read())
    return replace(pieces, part=name)


def _with_rows(work: Workspace, spans: Sequence[Span]) -> Pointers:
    return point_into(work, spans, is_wanted=lambda name: is_written(name) or name == PACKED_ROW)


def _tokens_in_a_part(work: Workspace) -> int:
    return BYTES_IN_A_PART // np.dtype(work.dtype).itemsize

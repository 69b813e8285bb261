"""`pack.mode=best_fit`: rows of limited length, in which only documents longer than a row are cut.

The method is best-fit decreasing (Ding et al., arXiv 2404.10830), over fixed windows of documents. Its tasks
read and store only tables, whose rows point into the parts that hold the tokens.

A window's rows are in random order, so whoever reads some of them must fetch most of the window. Where that
would happen many times, as with very long documents, the tokens are first copied into the order of the rows.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, as_binary, cut_by_weight, offsets_of, stable_order
from prep.fingerprint import permutation
from prep.parts.pointers import Pointers
from prep.parts.spans import ENDS_ROW, PADDING, Segments, Span
from prep.parts.volume import Volume
from prep.parts.workspace import Workspace
from prep.recipe import SplitName
from prep.records import IDS
from prep.shape.windows import is_written, point_into, spans_of, store_in_parts

DOCUMENTS_IN_A_WINDOW = 1 << 14
"""This number decides stored bytes. The last window also takes the remainder, so that no window is small."""
TOKENS_IN_A_TASK, TOKENS_FOR_A_DOCUMENT = 1 << 24, 16
"""A task takes the windows that begin among so many tokens. Each document counts for a few more."""
BYTES_IN_A_PART = 1 << 27
"""A write task holds the tokens of one part at a time."""
MOST_READS_OF_A_WINDOW = 4
"""Beyond this a copy is cheaper: it takes two reads and a write."""
SPANS_IN_A_COUNT = 8
PACKED_ROW = "packed_row"
"""A column with each piece's row, counted from the first of its task."""


@dataclass(frozen=True)
class RowSettings:
    length: int
    pad_id: int | None
    """None leaves a row as short as its documents are."""
    seed: int
    """For the order of the rows."""
    shard_tokens: int | None


@dataclass(frozen=True)
class _Windows:
    """Consecutive windows of a stream, from number `first` on. They are one task's work."""

    first: int
    spans: Sequence[Span]
    offsets: list[int]
    """The stream's documents before each span."""
    start: int
    stop: int
    """The windows are these documents of the stream."""


class _Stored(NamedTuple):
    spans: list[Span]
    rows: int
    """Zero if the spans do not hold rows yet, but pieces that are to be copied."""


def pack_best_fit(
    work: Workspace, spans: Sequence[Span], settings: RowSettings, split: SplitName
) -> tuple[list[Span], int]:
    """Return a stream in which each span holds whole rows, and the number of rows."""
    if not spans:
        return [], 0
    batches = [spans[at : at + SPANS_IN_A_COUNT] for at in range(0, len(spans), SPANS_IN_A_COUNT)]
    counts = np.fromiter(chain.from_iterable(work.map("pack", count_documents, batches)), np.int64)
    padding = _store_padding(work, settings)
    stored = list(work.map("pack", partial(arrange, settings, split, padding), _in_tasks(spans, counts)))
    if unfinished := {at: each.spans for at, each in enumerate(stored) if not each.rows}:
        copies = iter(list(work.map("pack", copy_pieces, list(chain(*unfinished.values())))))
        tasks = [[next(copies) for _ in pieces] for pieces in unfinished.values()]
        for at, rows in zip(
            unfinished, work.map("pack", partial(join_copies, settings, padding), tasks), strict=True
        ):
            stored[at] = rows
    return [span for each in stored for span in each.spans], sum(each.rows for each in stored)


def estimate_best_fit(split: Volume, length: int, shard_tokens: int | None) -> float:
    """Estimate what is stored. Each row may add a piece of a document, or of padding."""
    if not split.tokens:
        return 0
    rows, width = -(-split.tokens // length), split.payload_bytes / split.tokens
    pieces = split.pointed_to(TOKENS_IN_A_TASK)
    tables = pieces.table_bytes + pieces.row_bytes * rows / split.documents
    window = split.tokens / max(1, split.documents // DOCUMENTS_IN_A_WINDOW)
    copies = 2 * tables + split.payload_bytes if _needs_copying(window, width, shard_tokens) else 0
    return tables + copies + length * width


def _needs_copying(window_tokens: float, width: float, shard_tokens: int | None) -> bool:
    """A window is read once for each part and each shard that begins in it."""
    reads = window_tokens * width / BYTES_IN_A_PART + window_tokens / (shard_tokens or math.inf)
    return reads > MOST_READS_OF_A_WINDOW


def _in_tasks(spans: Sequence[Span], counts: Int64s) -> list[_Windows]:
    offsets, weights = offsets_of(counts), TOKENS_FOR_A_DOCUMENT * counts + [span.tokens for span in spans]
    total = int(offsets[-1])
    window_count = max(1, total // DOCUMENTS_IN_A_WINDOW)
    # The first window that begins in or after each run of spans.
    firsts = {
        -(-int(offsets[cut.start]) // DOCUMENTS_IN_A_WINDOW)
        for cut in cut_by_weight(weights, TOKENS_IN_A_TASK)
    }
    starts = sorted(first * DOCUMENTS_IN_A_WINDOW for first in firsts if first < window_count)
    tasks = []
    for start, stop in pairwise([*starts, total]):
        its = slice(int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop)))
        tasks.append(_Windows(start // DOCUMENTS_IN_A_WINDOW, spans[its], offsets[its].tolist(), start, stop))
    return tasks


def _store_padding(work: Workspace, settings: RowSettings) -> Span | None:
    """Store one row of padding, as a document. Each padded row ends with a piece of it."""
    if settings.pad_id is None:
        return None
    ids = as_binary(np.full(settings.length, settings.pad_id, work.dtype), np.array([0, settings.length]))
    record = pa.table(
        {
            "row": [0],
            "document": [PADDING],
            "tokens": [settings.length],
            IDS: ids,
        }
    )
    work.store_once(name := work.name("padding"), lambda: record)
    return Span(name, 0, settings.length)


def best_fit(lengths: Int64s, capacity: int) -> Int64s:
    """Give each piece a row: the longest first, each into the fullest row that has room for it.

    A row that takes a piece is then the fullest for the next of that length too, so it takes all that fit.
    """
    sizes, counts = np.unique(lengths, return_counts=True)
    open_rows: list[tuple[int, int]] = []  # The room that is left, and the row.
    takers, amounts, row_count = [], [], 0
    for length, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (at := bisect_left(open_rows, (length, 0))) < len(open_rows):
                room, row = open_rows.pop(at)
            else:
                room, row, row_count = capacity, row_count, row_count + 1
            takers.append(row)
            amounts.append(amount := min(left, room // length))
            left -= amount
            if room := room - amount * length:
                insort(open_rows, (room, row))
    rows = np.empty(len(lengths), np.int64)
    rows[stable_order(capacity - lengths)] = np.repeat(takers, amounts)
    return rows


def count_documents(work: Workspace, spans: Sequence[Span]) -> list[int]:
    return [len(span.segments(work.records(span.part)).length) for span in spans]


def arrange(
    settings: RowSettings, split: SplitName, padding: Span | None, work: Workspace, task: _Windows
) -> _Stored:
    """Cut the documents into pieces that fit a row, and give each piece its row."""

    def within(number: int, segments: Segments) -> Segments:
        return segments[max(0, task.start - task.offsets[number]) : task.stop - task.offsets[number]]

    def store() -> tuple[list[int], int]:
        documents = point_into(work, task.spans, within).with_numbered_files()
        size, whole = settings.length, documents.lengths
        firsts = offsets_of(-(-whole // size))
        document = np.repeat(np.arange(len(whole)), np.diff(firsts))
        skipped = (np.arange(len(document)) - firsts[document]) * size
        lengths = np.minimum(whole[document] - skipped, size)

        starts = np.arange(max(1, len(whole) // DOCUMENTS_IN_A_WINDOW)) * DOCUMENTS_IN_A_WINDOW
        rows, row_count = np.empty_like(lengths), 0
        for number, (first, stop) in enumerate(pairwise([*firsts[starts], len(rows)]), task.first):
            fitted = best_fit(lengths[first:stop], size)
            order = permutation(fitted.max() + 1, ("rows", settings.seed, split), number)
            rows[first:stop], row_count = row_count + order[fitted], row_count + len(order)

        width = np.dtype(work.dtype).itemsize
        if not _needs_copying(np.add.reduceat(whole, starts).max(), width, settings.shard_tokens):
            return _store_rows(
                work, name, settings, padding, documents, _Pieces(document, skipped, lengths, rows)
            )
        cuts = cut_by_weight(lengths, BYTES_IN_A_PART // width)
        order = np.concatenate([cut.start + stable_order(rows[cut]) for cut in cuts])
        pieces = documents.pieces(document[order], skipped[order], lengths[order])
        return store_in_parts(work, name, pieces.with_columns(**{PACKED_ROW: rows[order]}), cuts), 0

    name = work.name("pack", split, task)
    tokens, row_count = work.save_once(name, store)
    return _Stored(spans_of(work, name, tokens), row_count)


def copy_pieces(work: Workspace, pieces: Span) -> Span:
    """Copy a stretch of a window, whose pieces are sorted by row. Any run of rows is then one range of it."""
    name = work.name("copy", pieces)
    work.store_once(name, lambda: _all_pieces(work, [pieces]).read())
    return replace(pieces, part=name)


def join_copies(settings: RowSettings, padding: Span | None, work: Workspace, copies: list[Span]) -> _Stored:
    def store() -> tuple[list[int], int]:
        copied = _all_pieces(work, copies)
        rows = np.asarray(copied.records[PACKED_ROW])
        pieces = _Pieces(np.arange(len(rows)), np.zeros_like(rows), copied.lengths, rows)
        return _store_rows(work, name, settings, padding, copied, pieces)

    name = work.name("join", copies)
    tokens, row_count = work.save_once(name, store)
    return _Stored(spans_of(work, name, tokens), row_count)


def _all_pieces(work: Workspace, spans: Sequence[Span]) -> Pointers:
    return point_into(work, spans, is_wanted=lambda name: is_written(name) or name == PACKED_ROW)


class _Pieces(NamedTuple):
    record: Int64s
    skipped: Int64s
    length: Int64s
    row: Int64s


def _store_rows(
    work: Workspace,
    name: str,
    settings: RowSettings,
    padding: Span | None,
    records: Pointers,
    pieces: _Pieces,
) -> tuple[list[int], int]:
    """Store pieces of the records in the order of their rows. Return each part's tokens, and the rows."""
    sizes = np.bincount(pieces.row, pieces.length).astype(np.int64)
    if padding:
        padded = np.flatnonzero(sizes < settings.length)
        record, room = np.full_like(padded, len(records.records)), settings.length - sizes[padded]
        more = _Pieces(record, np.zeros_like(padded), room, padded)
        pieces = _Pieces(*map(np.concatenate, zip(pieces, more, strict=True)))
        records = Pointers.join([records, point_into(work, [padding])])
        sizes[:] = settings.length
    order = stable_order(pieces.row)
    record, skipped, length, row = (each[order] for each in pieces)
    rows = records.pieces(record, skipped, length).with_columns(**{ENDS_ROW: np.diff(row, append=-1) != 0})
    # As few parts as may be, and of about one size.
    total = int(sizes.sum())
    limit = math.ceil(total / math.ceil(total * np.dtype(work.dtype).itemsize / BYTES_IN_A_PART))
    cuts = [slice(*np.searchsorted(row, [cut.start, cut.stop])) for cut in cut_by_weight(sizes, limit)]
    return store_in_parts(work, name, rows, cuts), len(sizes)

"""`pack.mode=best_fit`: rows of limited length, in which only documents longer than a row are cut.

The method is best-fit decreasing (Ding et al., arXiv 2404.10830), over fixed windows of documents. Its tasks
read only tables. `prep.shape.packed_rows` stores the rows that they arrange.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import numpy as np

from prep.arrays import Int64s, cut_by_weight, offsets_of, stable_order
from prep.fingerprint import permutation
from prep.parts.spans import Segments, Span
from prep.parts.volume import Volume
from prep.parts.workspace import Workspace
from prep.recipe import SplitName
from prep.shape.packed_rows import RowPieces, RowSettings, RowWriter, StoredRows, needs_copying
from prep.shape.windows import point_into, spans_of

DOCUMENTS_IN_A_WINDOW = 1 << 14
"""This number decides stored bytes. The last window also takes the remainder, so that no window is small."""
TOKENS_IN_A_TASK, TOKENS_FOR_A_DOCUMENT = 1 << 24, 16
"""A task takes the windows that begin among so many tokens. Each document counts for a few more."""
SPANS_IN_A_COUNT = 8


@dataclass(frozen=True)
class _PackingTask:
    """Consecutive windows of a stream, from number `first` on."""

    first: int
    spans: Sequence[Span]
    offsets: list[int]
    """The stream's documents before each span."""
    start: int
    stop: int
    """The windows are these documents of the stream."""


def pack_best_fit(
    work: Workspace, spans: Sequence[Span], settings: RowSettings, split: SplitName
) -> tuple[list[Span], int]:
    """Return a stream in which each span holds whole rows, and the number of rows."""
    if not spans:
        return [], 0
    batches = [spans[at : at + SPANS_IN_A_COUNT] for at in range(0, len(spans), SPANS_IN_A_COUNT)]
    counts = np.fromiter(chain.from_iterable(work.map("pack", count_documents, batches)), np.int64)
    writer = RowWriter.prepare(work, settings)
    arranged = work.map("pack", partial(arrange, settings, split, writer), _in_tasks(spans, counts))
    stored = writer.finish(work, list(arranged))
    return [span for each in stored for span in each.spans], sum(each.row_count for each in stored)


def estimate_best_fit(split: Volume, length: int, shard_tokens: int | None) -> float:
    """Estimate what is stored. Each row may add a piece of a document, or of padding."""
    if not split.tokens:
        return 0
    rows, width = -(-split.tokens // length), split.payload_bytes / split.tokens
    pieces = split.pointed_to(TOKENS_IN_A_TASK)
    tables = pieces.table_bytes + pieces.row_bytes * rows / split.documents
    window = split.tokens / max(1, split.documents // DOCUMENTS_IN_A_WINDOW)
    copies = 2 * tables + split.payload_bytes if needs_copying(window, width, shard_tokens) else 0
    return tables + copies + length * width


def _in_tasks(spans: Sequence[Span], counts: Int64s) -> list[_PackingTask]:
    tokens = np.array([span.tokens for span in spans], np.int64)
    offsets, weights = offsets_of(counts), tokens + TOKENS_FOR_A_DOCUMENT * counts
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
        tasks.append(
            _PackingTask(start // DOCUMENTS_IN_A_WINDOW, spans[its], offsets[its].tolist(), start, stop)
        )
    return tasks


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
    settings: RowSettings, split: SplitName, writer: RowWriter, work: Workspace, task: _PackingTask
) -> StoredRows:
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

        pieces, largest = RowPieces(document, skipped, lengths, rows), np.add.reduceat(whole, starts).max()
        if needs_copying(largest, np.dtype(work.dtype).itemsize, settings.shard_tokens):
            return writer.store_for_copying(work, name, documents, pieces)
        return writer.store_rows(work, name, documents, pieces)

    name = work.name("pack", split, task)
    tokens, row_count = work.save_once(name, store)
    return StoredRows(spans_of(work, name, tokens), row_count)

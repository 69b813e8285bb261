"""`pack.mode=best_fit`: rows of limited length, in which only documents longer than a row are cut.

The method is best-fit decreasing (Ding et al., arXiv 2404.10830), over fixed windows of documents.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, as_binary, concat, offsets_of
from prep.fingerprint import permutation
from prep.parts.spans import ENDS_ROW, PADDING, Span
from prep.parts.volume import Volume
from prep.parts.workspace import Workspace
from prep.recipe import SplitName
from prep.records import IDS
from prep.shape.windows import RangeReader

DOCUMENTS_IN_A_WINDOW = 1 << 14
"""This number decides stored bytes. The last window also takes the remainder, so that no window is small."""
TOKENS_IN_A_PART = 1 << 23
SPANS_IN_A_COUNT = 32
PIECE_ROW_BYTES = 16
"""What a piece's row has more than its document's: `document` and `skipped`."""


@dataclass(frozen=True)
class RowSettings:
    length: int
    pad_id: int | None
    """None leaves a row as short as its documents are."""
    seed: int
    """For the order of the rows."""


@dataclass(frozen=True)
class _PackingWindow:
    split: SplitName
    number: int
    spans: Sequence[Span]
    first: int
    stop: int
    """The window is documents `first` to `stop` of these spans."""


@dataclass(frozen=True)
class _PackedPart:
    """Rows `first` to `stop` of a window."""

    window: _PackingWindow
    first: int
    stop: int
    tokens: int


def pack_best_fit(
    work: Workspace, spans: Sequence[Span], rows: RowSettings, split: SplitName
) -> tuple[list[Span], int]:
    """Return a stream in which each span holds whole rows, and the number of rows."""
    batches = [spans[at : at + SPANS_IN_A_COUNT] for at in range(0, len(spans), SPANS_IN_A_COUNT)]
    counts = [count for batch in work.map("pack", count_documents, batches) for count in batch]
    windows = _windows(split, spans, offsets_of(np.array(counts, np.int64))) if spans else []
    measured = work.map("pack", partial(measure_parts, rows), windows)
    parts = [
        _PackedPart(window, *size) for window, sizes in zip(windows, measured, strict=True) for size in sizes
    ]
    stream = list(work.map("pack", partial(fill_rows, rows), parts))
    return stream, sum(part.stop - part.first for part in parts)


def estimate_best_fit(split: Volume, length: int) -> float:
    """Estimate the bytes of the packed parts. Each row may add a piece of a document, or of padding."""
    if not split.tokens:
        return 0
    rows = -(-split.tokens // length)
    tables = replace(split, payload_bytes=0).times(1 + rows / split.documents)
    packed = replace(
        tables, tokens=rows * length, payload_bytes=split.with_tokens(rows * length).payload_bytes
    )
    return packed.copied(max(TOKENS_IN_A_PART, length), PIECE_ROW_BYTES).bytes


def _windows(split: SplitName, spans: Sequence[Span], offsets: Int64s) -> list[_PackingWindow]:
    total = int(offsets[-1])
    starts = range(0, max(1, total - DOCUMENTS_IN_A_WINDOW + 1), DOCUMENTS_IN_A_WINDOW)
    windows = []
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], total], strict=True)):
        first, end = int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))
        before = int(offsets[first])
        windows.append(_PackingWindow(split, number, spans[first:end], start - before, stop - before))
    return windows


def best_fit(lengths: Int64s, capacity: int) -> Int64s:
    """Give each piece a row: the longest first, each into the fullest row that has room for it."""
    rows = np.empty(len(lengths), np.int64)
    open_rows: list[tuple[int, int]] = []  # The room that is left, and the row.
    count = 0
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(open_rows, (length, 0))
        room, row = open_rows.pop(at) if at < len(open_rows) else (capacity, count)
        rows[piece], count = row, max(count, row + 1)
        if room > length:
            insort(open_rows, (room - length, row))
    return rows


def _arrange(
    settings: RowSettings, work: Workspace, window: _PackingWindow
) -> tuple[RangeReader, Int64s, Int64s, Int64s]:
    """Cut a window's documents into pieces that fit a row. Return each piece's start, length and row."""
    reader, size = RangeReader(work, window.spans), settings.length
    starts, lengths = reader.starts[window.first : window.stop], reader.lengths[window.first : window.stop]
    pieces = -(-lengths // size)
    document = np.repeat(np.arange(len(lengths)), pieces)
    skipped = (np.arange(len(document)) - offsets_of(pieces)[document]) * size
    lengths = np.minimum(lengths[document] - skipped, size)
    rows = best_fit(lengths, size)
    order = permutation(rows.max() + 1, ("rows", settings.seed, window.split), window.number)
    return reader, starts[document] + skipped, lengths, order[rows]


def count_documents(work: Workspace, spans: Sequence[Span]) -> list[int]:
    return [len(span.segments(work.records(span.part)).length) for span in spans]


def measure_parts(
    settings: RowSettings, work: Workspace, window: _PackingWindow
) -> list[tuple[int, int, int]]:
    """Divide a window's rows into parts. Return each one's first row, its stop, and its number of tokens."""
    *_, lengths, rows = _arrange(settings, work, window)
    sizes = np.bincount(rows, lengths).astype(np.int64)
    if settings.pad_id is not None:
        sizes[:] = settings.length
    bounds = [*range(0, len(sizes), max(1, TOKENS_IN_A_PART // settings.length)), len(sizes)]
    return [(first, stop, int(sizes[first:stop].sum())) for first, stop in pairwise(bounds)]


def fill_rows(settings: RowSettings, work: Workspace, part: _PackedPart) -> Span:
    """Store some rows of a window as a part."""

    def in_rows() -> pa.Table:
        reader, starts, lengths, rows = _arrange(settings, work, part.window)
        mine = (rows >= part.first) & (rows < part.stop)
        pieces, rows = reader.read(starts[mine], lengths[mine]), rows[mine] - part.first
        if settings.pad_id is not None:
            room = settings.length - np.bincount(rows, lengths[mine]).astype(np.int64)
            padded = np.flatnonzero(room)
            padding = {
                "document": np.full(len(padded), PADDING),
                "skipped": np.zeros_like(padded),
                "tokens": room[padded],
                IDS: as_binary(np.full(room.sum(), settings.pad_id, work.dtype), offsets_of(room[padded])),
            }
            pieces, rows = concat([pieces, pa.table(padding)]), np.r_[rows, padded]
        order = np.argsort(rows, kind="stable")
        return pieces.take(order).append_column(ENDS_ROW, pa.array(np.diff(rows[order], append=-1) != 0))

    name = work.name("pack", part)
    work.store_once(name, in_rows)
    return Span(name, 0, part.tokens)

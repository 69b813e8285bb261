"""Runs steps on a batch of records, times them, and notes in the funnel's columns what each one took."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, with_columns
from prep.parts.funnel import ENTERED, EXCERPT_BYTES, FUNNEL_PREFIX, LOST_PREFIX, READ, STEP, count_earlier
from prep.records import Records, columns_under, is_kept
from prep.runner import Item

MOST_EXCERPTS = 32
"""For each reason in a batch. The report needs fewer, but a budget may not reach them all."""

FunnelColumns = dict[str, pa.Array | pa.ChunkedArray]


class Tracer:
    """With `whole_texts` it keeps the text of each dropped record, and otherwise excerpts of a few."""

    def __init__(self, whole_texts: bool = False) -> None:
        self._whole_texts = whole_texts
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[step] += time.perf_counter() - started

    def timing_each(self, step: str, items: Iterator[Item]) -> Iterator[Item]:
        """Count the time that it takes to get each item, and not what is done with it."""
        while True:
            with self.timing(step):
                item = next(items, None)
            if item is None:
                return
            yield item

    def take_seconds(self) -> dict[str, float]:
        """Return each step's time since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def run(self, steps: Sequence[tuple[str, Callable[[Records], Records]]], records: Records) -> Records:
        """Take a reader's records through the named steps. These do not see the funnel's columns."""
        columns: FunnelColumns = {}
        before = pa.table({"reason": pa.nulls(len(records), pa.string())})
        # Reading and the column filter come before the template, so their drops wait for it to make the text.
        waiting = [(READ, records)]
        for name, function in steps:
            with self.timing(name):
                records = function(records)
            waiting.append((name, records))
            if "text" in records.column_names:
                for step, result in waiting:
                    after = _with_text(result, records)
                    self._note(columns, step, _with_text(before, records), after)
                    before = after
                waiting = []
        return with_columns(records, columns)

    def follow(self, step: str, before: Records, after: Records) -> Records:
        """Carry the funnel's columns over a step that builds a new table, and changes no text."""
        columns = columns_under(FUNNEL_PREFIX, before)
        self._note(columns, step, before, with_columns(after, {"text": before["text"]}))
        return with_columns(after, columns)

    def _note(self, columns: FunnelColumns, step: str, before: Records, after: Records) -> None:
        has_dropped = before["reason"].null_count != after["reason"].null_count
        if not has_dropped and _memory_of(before["text"]) == _memory_of(after["text"]):
            return
        entered, left = is_kept(before), is_kept(after)
        if (lost := _sizes(before) * entered - _sizes(after) * left).any():
            columns[LOST_PREFIX + step] = pa.array(lost + np.asarray(columns.get(LOST_PREFIX + step, 0)))
        if has_dropped:
            dropped = entered & ~left
            new = {
                STEP: pc.if_else(dropped, step, pa.scalar(None, pa.string())),
                ENTERED: self._texts(before, after, dropped),
            }
            for name, values in new.items():
                columns[name] = pc.coalesce(values, columns[name]) if name in columns else values

    def _texts(self, before: Records, after: Records, dropped: Flags) -> pa.ChunkedArray:
        if self._whole_texts:
            return only(before["text"], dropped)
        shown = dropped.copy()
        shown[dropped] = count_earlier(after["reason"].filter(dropped)) < MOST_EXCERPTS
        return pc.binary_slice(only(before["text"], shown), 0, EXCERPT_BYTES)


def only(texts: pa.ChunkedArray, wanted: Flags) -> pa.ChunkedArray:
    """Return the wanted texts as bytes, and null in place of the others."""
    chunks, start = [], 0
    for chunk in texts.cast(pa.large_binary()).chunks:  # Arrow's own `take` would first copy them into one.
        unwanted = ~wanted[start : (start := start + len(chunk))]
        chunks.append(chunk.take(pa.array(np.arange(len(chunk)), mask=unwanted)) if unwanted.any() else chunk)
    return pa.chunked_array(chunks, pa.large_binary())


def _with_text(records: Records, later: Records) -> Records:
    return records if "text" in records.column_names else records.append_column("text", later["text"])


def _sizes(records: Records) -> Int64s:
    return np.asarray(pc.binary_length(records["text"]).fill_null(0), np.int64)


def _memory_of(texts: pa.ChunkedArray) -> list[object]:
    """Most steps hand on the very array that they got, which this shows without a look at its values."""
    return [(each.offset, len(each), [at and at.address for at in each.buffers()]) for each in texts.chunks]

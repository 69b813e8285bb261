"""Helpers for Arrow and NumPy arrays that several packages use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

Int64s = NDArray[np.int64]
Flags = NDArray[np.bool_]
Tokens = NDArray[np.unsignedinteger[Any]]
T = TypeVar("T", bound=np.generic)
LONGEST_COPIED_IN_BULK = 256
"""In bytes. For a longer range, a turn of a Python loop costs about as much as the copy."""


def offsets_of(lengths: Int64s) -> Int64s:
    """Return where each of these lengths starts when they are laid end to end, and then the total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def cut_by_weight(weights: Int64s, limit: int) -> list[slice]:
    """Cut a sequence into runs that weigh about `limit`. A run exceeds that by less than its last item."""
    starts = np.flatnonzero(np.diff(offsets_of(weights)[:-1] // limit, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(weights)])]


def flags(condition: pa.Array | pa.ChunkedArray) -> Flags:
    """Return where a condition is true, rather than false or null."""
    return np.asarray(condition.fill_null(False))


def string_buffers(texts: pa.LargeStringArray) -> tuple[Int64s, NDArray[np.uint8]]:
    """Return views of an array's offsets and bytes."""
    _, offsets, data = texts.buffers()
    if not len(texts):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    return (
        np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8),
        np.frombuffer(data or b"", np.uint8),
    )


def as_binary(values: NDArray[Any], offsets: Int64s) -> pa.LargeBinaryArray:
    """View runs of numbers as byte strings, which Arrow gathers and joins at the speed of memcpy."""
    buffers = [None, pa.py_buffer(offsets * values.itemsize), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def from_binary(runs: pa.LargeBinaryArray, dtype: np.dtype[T]) -> NDArray[T]:
    """Undo `as_binary`: return the numbers of all runs, end to end."""
    offsets, data = string_buffers(runs)
    return data[offsets[0] : offsets[-1]].view(dtype)


def token_counts(ids: pa.LargeBinaryArray | pa.ChunkedArray, dtype: DTypeLike) -> Int64s:
    """Return how many tokens each of the byte strings that `as_binary` has made holds."""
    lengths: Int64s = np.asarray(pc.binary_length(ids)) // np.dtype(dtype).itemsize
    return lengths


def merge_adjacent(starts: Int64s, stops: Int64s, gap: int = 0) -> tuple[Int64s, Int64s]:
    """Join sorted ranges that are at most `gap` apart."""
    if not len(starts):
        return starts, stops
    apart = starts[1:] - stops[:-1] > gap
    return starts[np.r_[True, apart]], stops[np.r_[apart, True]]


def stable_order(numbers: Int64s) -> Int64s:
    """Sort numbers that are not negative. If they fit 16 bits, NumPy does that in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max(initial=0))), kind="stable")


def group_positions(labels: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Yield each label that occurs, with its positions, both in order. The labels are small numbers."""
    counts, order = np.bincount(labels), stable_order(labels)
    bounds = offsets_of(counts)
    for label in np.flatnonzero(counts).tolist():
        yield label, order[bounds[label] : bounds[label + 1]]


def copy_ranges(
    source: NDArray[np.uint8], starts: Int64s, sizes: Int64s, target: NDArray[np.uint8], places: Int64s
) -> None:
    """Copy ranges of `source` to these places in `target`. Short ones go together with all of their size."""

    def every_range(data: NDArray[np.uint8], size: int) -> NDArray[np.void]:
        return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))

    is_long = sizes > LONGEST_COPIED_IN_BULK
    old, new = source.data, target.data
    for start, size, place in zip(*(each[is_long].tolist() for each in (starts, sizes, places)), strict=True):
        new[place : place + size] = old[start : start + size]
    for size, its in group_positions(np.where(is_long, 0, sizes)):
        if size:
            every_range(target, size)[places[its]] = every_range(source, size)[starts[its]]


def rows_at(table: pa.Table, positions: Int64s) -> pa.Table:
    """Like `take`, but copy nothing if the positions are consecutive."""
    if len(positions) and (np.diff(positions) == 1).all():
        return table.slice(positions[0], len(positions))
    return table.take(positions)


def one_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column in one piece, without the copy that `combine_chunks` always makes."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def regroup(
    tables: Iterable[pa.Table], weigh: Callable[[pa.Table], Int64s], limit: int
) -> Iterator[pa.Table]:
    """Cut a stream of rows into new tables. Each ends with the row that takes its weight to `limit`.

    The cuts depend on the rows alone, not on how they arrived, so stored bytes may depend on them.
    """
    held: list[pa.Table] = []
    room = limit
    for table in tables:
        weights = offsets_of(weigh(table))
        start = 0
        while (stop := int(np.searchsorted(weights, weights[start] + room))) <= len(table):
            yield concat([*held, table.slice(start, stop - start)])
            held, room, start = [], limit, stop
        if start < len(table):
            held.append(table.slice(start))
            room -= int(weights[-1] - weights[start])
    if held:
        yield concat(held)


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables; a column that only some of them have is null in the others."""
    return pa.concat_tables(tables, promote_options="default")


def with_columns(table: pa.Table, columns: Mapping[str, object]) -> pa.Table:
    """Add these columns, or put them in place of those with their names."""
    return pa.table({name: table[name] for name in table.column_names} | dict(columns))

"""Joining fragments into documents, a table at a time.

A table of fragments has the index's columns, `in_train`, and each one's `start` in its split. Pieces are the
fragments, or the ends of them, whose tokens make up the documents. Their `owner` is their document's row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import (
    Flags,
    Int64s,
    as_binary,
    flags,
    from_binary,
    merge_adjacent,
    offsets_of,
    with_columns,
)
from prep.formats.format import TOKENS_IN_A_READ
from prep.loader.output import SplitArray
from prep.output.index import IS_CONVERSATION
from prep.recipe import SplitName

TOKENS_WORTH_A_REQUEST = 1 << 16
_ORIGIN = ("source", "document", "document_offset", "file", "row", "id", IS_CONVERSATION)


def stops_of(fragments: pa.Table) -> Int64s:
    return np.asarray(pc.add(fragments["start"], fragments["tokens"]))


def continues(fragments: pa.Table) -> Flags:
    """Whether each fragment takes up its document where the one before has left off."""
    offsets = np.asarray(fragments["document_offset"])
    follows = offsets[1:] == (offsets + np.asarray(fragments["tokens"]))[:-1]
    return _is_same_document(fragments) & _after_false(follows, len(fragments))


def documents_of(pieces: pa.Table, begins: Flags) -> pa.Table:
    """Sum up pieces that are in order. `begins` marks the first of each document."""
    firsts = pieces if begins.all() else pieces.filter(begins)
    owners, in_train = np.cumsum(begins) - 1, flags(pieces["in_train"])
    columns = {
        "tokens": np.bincount(owners, np.asarray(pieces["tokens"])).astype(np.int64),
        "in_train": np.bincount(owners, in_train) > 0,
        "in_val": np.bincount(owners, ~in_train) > 0,
        "is_repeat": np.zeros(len(firsts), np.bool_),
    }
    return with_columns(firsts.select(_ORIGIN), columns)


def join_by_number(fragments: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return documents and pieces, given fragments sorted by document and offset. Repeats overlap."""
    begins, offsets = ~_is_same_document(fragments), np.asarray(fragments["document_offset"])
    owners, ends = np.cumsum(begins) - 1, offsets + np.asarray(fragments["tokens"])
    # One running maximum serves all documents, if each one's offsets are moved past those of the one before.
    shifts = offsets_of(np.maximum.reduceat(ends, np.flatnonzero(begins)))[owners]
    reached = np.where(begins, offsets, np.r_[0, np.maximum.accumulate(ends + shifts)[:-1]] - shifts)
    gaps = np.cumsum(offsets > reached)
    is_after_a_gap = gaps > gaps[begins][owners]
    new_tokens = np.where(is_after_a_gap, 0, np.maximum(0, ends - reached))
    pieces = with_columns(fragments, {"start": stops_of(fragments) - new_tokens, "tokens": new_tokens})
    documents = documents_of(pieces, begins)
    is_broken = np.bincount(owners, is_after_a_gap | flags(fragments["may_be_cut"])) > 0

    copies = np.maximum(1, np.bincount(owners, offsets == 0).astype(np.int64))
    which, firsts = np.repeat(np.arange(len(copies)), copies), offsets_of(copies)[:-1]
    is_repeat = np.arange(len(which)) != firsts[which]
    columns = {
        "tokens": np.where(is_repeat, 0, np.asarray(documents["tokens"])[which]),
        "is_whole": ((offsets[begins] == 0) & ~is_broken)[which] & ~is_repeat,
        "is_repeat": is_repeat,
    }
    pieces = with_columns(pieces, {"owner": firsts[owners]}).filter(new_tokens > 0)
    return with_columns(documents.take(which), columns), pieces


def gather(tokens_of: Callable[[SplitName], SplitArray[Any]], pieces: pa.Table, dtype: str) -> NDArray[Any]:
    """Return the pieces' tokens or loss masks, end to end. Pieces that are stored that way are not copied."""
    if not pieces:
        return np.empty(0, dtype)
    in_train, starts, stops = flags(pieces["in_train"]), np.asarray(pieces["start"]), stops_of(pieces)
    if (starts[1:] == stops[:-1]).all() and in_train.min() == in_train.max():
        return tokens_of("train" if in_train[0] else "val")[starts[0] : stops[-1]]
    order, runs = np.lexsort((starts, in_train)), []
    # Without a limit on a read, a sparse choice of pieces could fetch the whole split at once.
    is_apart = np.diff(in_train[order]) | (np.diff(starts[order] // TOKENS_IN_A_READ) != 0)
    for near in np.split(order, np.flatnonzero(is_apart) + 1):
        tokens = tokens_of("train" if in_train[near[0]] else "val")
        for low, high in zip(*merge_adjacent(starts[near], stops[near], TOKENS_WORTH_A_REQUEST), strict=True):
            within = near[slice(*np.searchsorted(starts[near], [low, high]))]
            bounds = np.stack([starts[within], stops[within]], axis=1).ravel() - low
            runs.append(as_binary(tokens[low:high], bounds).take(np.arange(0, len(bounds), 2)))
    return from_binary(pa.concat_arrays(runs).take(np.argsort(order)), np.dtype(dtype))


def _is_same_document(fragments: pa.Table) -> Flags:
    """Whether each fragment is of the same document as the one before."""
    numbers, sources = np.asarray(fragments["document"]), fragments["source"].fill_null("")
    return _after_false((np.diff(numbers) == 0) & flags(pc.equal(sources[1:], sources[:-1])), len(fragments))


def _after_false(values: Flags, length: int) -> Flags:
    result = np.zeros(length, np.bool_)
    result[1:] = values
    return result

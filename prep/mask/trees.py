"""How each token is built: the tree of merges that BPE makes of its own bytes.

Wherever a token comes out of a text, no merge has crossed its ends, so its bytes have merged just as they do
alone. One tree a token therefore describes every text, and a merge that tops no tree never happens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s, offsets_of
from prep.compiled import compiled, inlined
from prep.tokenizer.forgebpe.model import BYTE_IDS, NONE, Model
from prep.tokenizer.forgebpe.seams import build_seams
from prep.tokenizer.pipeline import Pipeline

Int32s = NDArray[np.int32]
NEVER = np.iinfo(np.int32).max


class Trees(NamedTuple):
    """By token. A byte, or a token that merging never gives, has the parts NONE and the time 0."""

    left: Int32s
    right: Int32s
    time: Int32s
    """The highest rank in the tree. Ranks count from 1, and a token's own need not be its highest."""


class Merges(NamedTuple):
    """A tokenizer's merges, sorted by left part and then by right part."""

    byte_token: Int32s
    """By byte: its token, or NONE."""
    first: Int64s
    """By token: where the merges begin of which it is the left part."""
    right: Int32s
    rank: Int32s
    merged: Int32s


def index_merges(pipeline: Pipeline, size: int) -> Merges:
    byte_token = np.array([pipeline.vocabulary.get(bytes([byte]), NONE) for byte in range(256)], np.int32)
    order = np.argsort(pipeline.merges[:, 0] << 32 | pipeline.merges[:, 1])
    left, right, merged, rank = np.ascontiguousarray(pipeline.merges[order].T, np.int32)
    return Merges(byte_token, offsets_of(np.bincount(left, minlength=size)), right, rank + 1, merged)


def grow_trees(spellings: Sequence[bytes], merges: Merges) -> Trees:
    last, left, right, time = merge_words(spellings, merges)
    whole = last == np.arange(len(spellings))  # Only all of its bytes can make the token itself.
    return Trees(np.where(whole, left, NONE), np.where(whole, right, NONE), np.where(whole, time, 0))


def merge_words(words: Sequence[bytes], merges: Merges) -> Int32s:
    """Run BPE on each word. Return four rows: its last token, the parts of its last merge, its top rank."""
    offsets = offsets_of(np.fromiter(map(len, words), np.int64, len(words)))
    pieces = merges.byte_token[np.frombuffer(b"".join(words), np.uint8)]
    results = np.full((4, len(words)), NONE, np.int32)
    _merge_words(merges, pieces, np.empty_like(pieces), offsets, results)
    return results


def forgebpe_trees(model: Model, size: int) -> tuple[Trees, Int64s]:
    """Return the trees, which a `.model` states outright, and the tokens that never come out."""
    seams = build_seams(model)
    trees = Trees(np.full(size, NONE, np.int32), np.full(size, NONE, np.int32), np.zeros(size, np.int32))
    merged = BYTE_IDS + np.flatnonzero(seams.reachable[BYTE_IDS:])
    trees.left[merged], trees.right[merged], trees.time[merged] = (
        seams.left[merged],
        seams.right[merged],
        merged,
    )
    return trees, np.flatnonzero(~seams.reachable)


@compiled
def _merge_words(merges: Merges, pieces: Int32s, joins: Int32s, offsets: Int64s, results: Int32s) -> None:
    """`joins[at]` is the merge of the pieces at `at` and `at + 1`, or NONE. Words are short: no heap."""
    for word in range(len(offsets) - 1):
        start, end = offsets[word], offsets[word + 1] - 1
        for at in range(start, end):
            joins[at] = _find(merges, pieces[at], pieces[at + 1])
        left, right, time = NONE, NONE, 0
        while True:
            best, best_rank = NONE, NEVER
            for at in range(start, end):
                if joins[at] != NONE and merges.rank[joins[at]] < best_rank:
                    best, best_rank = at, merges.rank[joins[at]]
            if best == NONE:
                break
            left, right, time = pieces[best], pieces[best + 1], max(time, best_rank)
            pieces[best] = merges.merged[joins[best]]
            for at in range(best + 1, end):
                pieces[at], joins[at] = pieces[at + 1], joins[at + 1]
            end -= 1
            for at in range(max(start, best - 1), min(end, best + 1)):
                joins[at] = _find(merges, pieces[at], pieces[at + 1])
        if start <= end:
            results[0, word], results[1, word] = pieces[end], left
            results[2, word], results[3, word] = right, time


@inlined
def _find(merges: Merges, left: int, right: int) -> int:
    if left == NONE:
        return NONE
    low, high = int(merges.first[left]), int(merges.first[left + 1])
    while low < high:
        middle = (low + high) >> 1
        if merges.right[middle] == right:
            return middle
        if merges.right[middle] < right:
            low = middle + 1
        else:
            high = middle
    return NONE

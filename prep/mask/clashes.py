"""The pairs of tokens that BPE never leaves side by side within a word.

Each token has a merge tree: the merges that BPE makes of its own bytes. Wherever BPE emits a token, no merge
has crossed its ends, so its bytes have merged just as they do alone. One tree per token therefore describes
every text, and a merge that is at the top of no tree never happens.

While BPE builds a token, its last piece grows along the right edge of its merge tree, and its first piece
along the left edge. Call the merge at the top of a tree a *rule*. If token p ends in the piece a, and token x
starts with the piece b, at the time of the rule (a, b), then the rule joins them, and BPE does not emit
(p, x): the two *clash*.

Of equal merges the left one goes first. So a last piece lasts until just before the time of the token above
it, and a first piece until just after. A rule whose rank is below its time (Llama 3 has some) applies as soon
as both halves exist. Where two such rules compete for a piece, the pair's bit is left clear.

Make each token a child of its left half, the earliest first, and list children before their parent. The
tokens that start with b at a given time are then b and its later children with their descendants: one run of
that list. A row of the mask is a union of such runs, so the work grows with the set bits, not with V x V.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s, offsets_of
from prep.compiled import compiled, inlined
from prep.tokenizer.forgebpe.boundaries import build_boundaries
from prep.tokenizer.forgebpe.model import BYTE_IDS, NONE, Model
from prep.tokenizer.pipeline import Bpe

Int32s = NDArray[np.int32]
NEVER = np.iinfo(np.int32).max


class Trees(NamedTuple):
    """By token. A byte, or a token that merging never gives, has the halves NONE and the time 0."""

    left: Int32s
    right: Int32s
    time: Int32s
    """The highest rank in the tree. Ranks count from 1, and a token's own need not be its highest."""


class Merges(NamedTuple):
    """A tokenizer's merges, sorted by left half and then by right half."""

    byte_token: Int32s
    """By byte: its token, or NONE."""
    first: Int64s
    """By token: the first merge that has it as the left half."""
    right: Int32s
    rank: Int32s
    merged: Int32s


def index_merges(model: Bpe, size: int) -> Merges:
    byte_token = np.array([model.vocabulary.get(bytes([byte]), NONE) for byte in range(256)], np.int32)
    order = np.argsort(model.merges[:, 0] << 32 | model.merges[:, 1])
    left, right, merged, rank = np.ascontiguousarray(model.merges[order].T, np.int32)
    return Merges(byte_token, offsets_of(np.bincount(left, minlength=size)), right, rank + 1, merged)


def grow_trees(token_bytes: Sequence[bytes], merges: Merges) -> Trees:
    last, left, right, time = merge_words(token_bytes, merges)
    whole = last == np.arange(len(token_bytes))  # Only all of its bytes can make the token itself.
    return Trees(np.where(whole, left, NONE), np.where(whole, right, NONE), np.where(whole, time, 0))


def merge_words(words: Sequence[bytes], merges: Merges) -> Int32s:
    """Run BPE on each word. Return four rows: its last token, the halves of its last merge, its top rank."""
    offsets = offsets_of(np.fromiter(map(len, words), np.int64, len(words)))
    pieces = merges.byte_token[np.frombuffer(b"".join(words), np.uint8)]
    results = np.full((4, len(words)), NONE, np.int32)
    _merge_words(merges, pieces, np.empty_like(pieces), offsets, results)
    return results


def forgebpe_trees(model: Model, size: int) -> tuple[Trees, Int64s]:
    """Return the trees, which a `.model` lists directly, and the tokens that are never emitted."""
    boundaries = build_boundaries(model)
    trees = Trees(np.full(size, NONE, np.int32), np.full(size, NONE, np.int32), np.zeros(size, np.int32))
    merged = BYTE_IDS + np.flatnonzero(boundaries.reachable[BYTE_IDS:])
    trees.left[merged], trees.right[merged] = boundaries.left[merged], boundaries.right[merged]
    trees.time[merged] = merged
    return trees, np.flatnonzero(~boundaries.reachable)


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


class Clashes(NamedTuple):
    """Rules are sorted by left half, then by time."""

    columns: Int32s
    """The tokens, with children before their parent."""
    run_start: Int64s
    """By rule: the run of `columns` that start with its right half at its time."""
    run_stop: Int64s
    first_rule: Int64s
    """By token: the first rule that has it as the left half."""
    right: Int32s
    """By token: its right half, or NONE."""
    inherited_stop: Int64s
    """By token: the end of those rules of its right half that come before this token is made."""


def find_clashes(trees: Trees) -> Clashes:
    left, right, time = trees
    size = len(left)

    def key(half: Int32s, when: Int32s) -> Int64s:
        return half.astype(np.int64) << 32 | when

    # A rule is identified by the token that it makes, so a token's rules are also its children.
    rules = np.flatnonzero(left != NONE)
    rules = rules[np.argsort(key(left[rules], time[rules]), kind="stable")]
    keys = key(left[rules], time[rules])
    first_rule = offsets_of(np.bincount(left[rules], minlength=size))

    place, subtree_start = np.empty(size, np.int64), np.empty(size, np.int64)
    _list_children_first(left, rules, first_rule, place, subtree_start)
    columns = np.empty(size, np.int32)
    columns[place] = np.arange(size)

    # If the right half is the last piece to be made, its child with the same time could precede the rule.
    half = right[rules]
    child = np.searchsorted(keys, key(half, np.maximum(time[rules], time[half] + 1)))
    has_child = child < first_rule[half + 1]
    run_start = place[half]
    run_start[has_child] = subtree_start[rules[child[has_child]]]
    inherited_stop = np.searchsorted(keys, key(right, time))
    return Clashes(columns, run_start, place[half] + 1, first_rule, right, inherited_stop)


@compiled
def _list_children_first(
    parent: Int32s, children: Int64s, first_child: Int64s, place: Int64s, subtree_start: Int64s
) -> None:
    next_child, listed = first_child.copy(), 0
    for root in range(len(parent)):
        if parent[root] != NONE:
            continue
        token, subtree_start[root] = root, listed
        while token != NONE:
            if next_child[token] < first_child[token + 1]:
                next_child[token] += 1
                token = children[next_child[token] - 1]
                subtree_start[token] = listed
            else:
                place[token] = listed
                token, listed = parent[token], listed + 1

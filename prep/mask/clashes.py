"""The pairs of tokens that BPE never leaves side by side within a word.

While a token is built, its last piece climbs the right edge of its tree, and its first piece the left edge.
Call the merge at the top of a tree a *rule*. If p's last piece is a, and x's first piece is b, when the time
of the rule (a, b) comes, then the rule joins them and (p, x) does not come out: the two *clash*.

Ties go to the left. So a piece is last until just before the time of the token above it, and first until
just after. A rule whose rank is below its time (Llama 3 has some) applies as soon as both parts exist;
where two such rules compete for a piece, the pair is left clear.

Hang each token under its left part, the earliest first, and list children before their parent. The tokens
that start with b at some time are then b and its later children with all below them: one run of that list.
A row of the mask is a union of such runs, so the work goes with the bits that are set, not with V x V.
"""

from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s, offsets_of
from prep.compiled import compiled
from prep.mask.trees import Int32s, Trees
from prep.tokenizer.forgebpe.model import NONE


class Clashes(NamedTuple):
    """Rules are sorted by left part, then by time."""

    columns: Int32s
    """The tokens, in the order that makes runs."""
    run_start: Int64s
    """By rule: the run of `columns` that start with its right part at its time."""
    run_stop: Int64s
    first_rule: Int64s
    """By token: where the rules begin of which it is the left part."""
    right: Int32s
    """By token: its right part, or NONE."""
    inherited_stop: Int64s
    """By token: where the rules of its right part end that came before the token took that part in."""


def find_clashes(trees: Trees) -> Clashes:
    left, right, time = trees
    size = len(left)

    def key(part: Int32s, when: Int32s) -> Int64s:
        return part.astype(np.int64) << 32 | when

    # A rule is known by the token that it makes, so one list holds a token's rules and its children.
    rules = np.flatnonzero(left != NONE)
    rules = rules[np.argsort(key(left[rules], time[rules]), kind="stable")]
    keys = key(left[rules], time[rules])
    first_rule = offsets_of(np.bincount(left[rules], minlength=size))

    place, subtree_start = np.empty(size, np.int64), np.empty(size, np.int64)
    _list_children_first(left, rules, first_rule, place, subtree_start)
    columns = np.empty(size, np.int32)
    columns[place] = np.arange(size)

    # Where the right part is itself the last thing made, a child of the same time could precede the rule.
    part = right[rules]
    child = np.searchsorted(keys, key(part, np.maximum(time[rules], time[part] + 1)))
    has_child = child < first_rule[part + 1]
    run_start = place[part]
    run_start[has_child] = subtree_start[rules[child[has_child]]]
    return Clashes(
        columns, run_start, place[part] + 1, first_rule, right, np.searchsorted(keys, key(right, time))
    )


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

"""A trie of a model's tokens, to find the longest that a text goes on with.

It is a double array: byte `b` leads from node `n` to node `base[n] + b`, if the parent of that node is `n`.
The nodes interleave with hardly a gap, so the whole trie stays in the CPU's cache.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.compiled import compiled, inlined
from prep.tokenizer.forgebpe.model import BYTE_IDS, NONE, Model

NODE = np.dtype([("base", np.uint32), ("parent", np.uint32)])
NO_PARENT = 0
ROOT = 1


class Trie(NamedTuple):
    nodes: NDArray[np.void]
    longest: NDArray[np.int32]
    """By node: the longest token on the way to it."""
    shorter: NDArray[np.int32]
    """By token: the longest other token that it starts with."""
    length: NDArray[np.int32]
    """By token: how many bytes it spells."""


@inlined
def longest_token(trie: Trie, text: NDArray[np.uint8], start: int) -> int:
    node = np.uint64(ROOT)
    for position in range(start, len(text)):
        child = np.uint64(trie.nodes[node]["base"]) + text[np.uint64(position)]
        if trie.nodes[child]["parent"] != node:
            break
        node = child
    return int(trie.longest[node])


def build_trie(model: Model, reachable: NDArray[np.bool_]) -> Trie:
    spellings = model.spellings()
    tokens = np.array(sorted(np.flatnonzero(reachable).tolist(), key=spellings.__getitem__))
    length = np.array([len(spelling) for spelling in spellings], np.int32)
    letters = np.frombuffer(b"".join(spellings), np.uint8)
    # Only a node that branches can leave gaps, and fewer nodes branch than there are tokens.
    room = len(letters) + BYTE_IDS * (len(tokens) + 2)
    trie = Trie(np.zeros(room, NODE), np.zeros(room, np.int32), np.full(len(length), NONE, np.int32), length)
    trie.longest[ROOT] = NONE
    used = _insert_tokens(trie, tokens, (np.cumsum(length) - length)[tokens], letters)
    return trie._replace(nodes=trie.nodes[:used].copy(), longest=trie.longest[:used].copy())


@compiled
def _insert_tokens(
    trie: Trie, tokens: NDArray[np.int64], starts: NDArray[np.int64], letters: NDArray[np.uint8]
) -> int:
    """The tokens are sorted by their bytes, so those below a node are a range. Return the nodes needed."""
    nodes, first_free, used = trie.nodes, BYTE_IDS, 0
    pending = [(ROOT, 0, 0, len(tokens))]
    while pending:
        node, depth, first, stop = pending.pop()
        if trie.length[tokens[first]] == depth:
            trie.shorter[tokens[first]], trie.longest[node] = trie.longest[node], tokens[first]
            first += 1
        if first == stop:
            continue
        onward = [letters[starts[index] + depth] for index in range(first, stop)]
        while nodes[first_free]["parent"] != NO_PARENT:
            first_free += 1
        base = first_free - onward[0]
        while not _has_room(nodes, base, onward):
            base += 1
        nodes[node]["base"], used = base, max(used, base + BYTE_IDS)
        run_start = 0
        for run_stop in range(1, len(onward) + 1):
            if run_stop == len(onward) or onward[run_stop] != onward[run_start]:
                child = base + onward[run_start]
                nodes[child]["parent"], trie.longest[child] = node, trie.longest[node]
                pending.append((child, depth + 1, first + run_start, first + run_stop))
                run_start = run_stop
    return used


@compiled
def _has_room(nodes: NDArray[np.void], base: int, onward: list[int]) -> bool:
    for letter in onward:  # noqa: SIM110 (numba compiles no generator)
        if nodes[base + letter]["parent"] != NO_PARENT:
            return False
    return True

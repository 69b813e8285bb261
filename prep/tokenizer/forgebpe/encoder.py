"""The forgebpe encoder: one pass from left to right, with no merging at all.

A sequence of tokens is a text's encoding exactly if each token, and each pair of neighbours, is the encoding
of its own bytes. So take the longest token that matches next and may follow the previous token. If there is
none, take the previous token back and try a shorter one. A prefix has only one encoding, so no position is
reached twice, and the only memory needed is the output.

The method is the backtracking encoder of GitHub's `bpe` crate (github.com/github/rust-gems).
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, offsets_of
from prep.compiled import compiled, inlined
from prep.tokenizer.engine import Encoded, UInt8s, UInt32s, joined_text
from prep.tokenizer.forgebpe.boundaries import Boundaries, build_boundaries, may_follow
from prep.tokenizer.forgebpe.model import BYTE_IDS, NONE, Model, from_definition
from prep.tokenizer.markup import NO_RANGES, MarkupBatch, is_literal, overlaps
from prep.tokenizer.spec import Definition

NODE = np.dtype([("base", np.uint32), ("parent", np.uint32)])
NO_PARENT = 0
ROOT = 1


class Trie(NamedTuple):
    """A model's tokens as a double-array trie, to find the longest that matches at a position.

    Byte `b` leads from node `n` to node `base[n] + b`, if the parent of that node is `n`. The nodes
    interleave with hardly a gap, so the whole trie stays in the CPU's cache.
    """

    nodes: NDArray[np.void]
    longest: NDArray[np.int32]
    """By node: the longest token on the way to it."""
    shorter: NDArray[np.int32]
    """By token: the longest other token that it starts with."""
    length: NDArray[np.int32]
    """By token: its length in bytes."""


@inlined
def longest_token(trie: Trie, text: UInt8s, start: int) -> int:
    node = np.uint64(ROOT)
    for position in range(start, len(text)):
        child = np.uint64(trie.nodes[node]["base"]) + text[np.uint64(position)]
        if trie.nodes[child]["parent"] != node:
            break
        node = child
    return int(trie.longest[node])


def build_trie(model: Model, reachable: NDArray[np.bool_]) -> Trie:
    token_bytes = model.token_bytes()
    tokens = np.array(sorted(np.flatnonzero(reachable).tolist(), key=token_bytes.__getitem__))
    length = np.array([len(token) for token in token_bytes], np.int32)
    letters = np.frombuffer(b"".join(token_bytes), np.uint8)
    # Only a node that branches can leave gaps, and fewer nodes branch than there are tokens.
    room = len(letters) + BYTE_IDS * (len(tokens) + 2)
    trie = Trie(np.zeros(room, NODE), np.zeros(room, np.int32), np.full(len(length), NONE, np.int32), length)
    trie.longest[ROOT] = NONE
    used = _insert_tokens(trie, tokens, (np.cumsum(length) - length)[tokens], letters)
    return trie._replace(nodes=trie.nodes[:used].copy(), longest=trie.longest[:used].copy())


@compiled
def _insert_tokens(trie: Trie, tokens: Int64s, starts: Int64s, letters: UInt8s) -> int:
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


class ForgeEngine:
    def __init__(self, definition: Definition) -> None:
        model, special_tokens = from_definition(definition)
        self._all_pairs = build_boundaries(model)
        self._trie = build_trie(model, self._all_pairs.reachable)
        self._control_ids = {token.encode(): token_id for token, token_id in special_tokens.items()}

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        text, offsets = joined_text(texts)
        return self._encode(text, offsets, control, NO_RANGES)

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        encoded = self._encode(markup.text, markup.offsets, True, markup.literal)
        sizes = np.zeros(max([len(self._trie.length), *self._control_ids.values()]) + 1, np.int64)
        sizes[: len(self._trie.length)] = self._trie.length
        sizes[list(self._control_ids.values())] = [len(text) for text in self._control_ids]
        places = offsets_of(sizes[encoded.tokens])
        return replace(encoded, loss_mask=overlaps(markup.trained, places[:-1], places[1:]).view(np.uint8))

    def _encode(self, text: UInt8s, offsets: Int64s, control: bool, literal: Int64s) -> Encoded:
        if not (control and self._control_ids):
            return self._encode_pieces(text, offsets, np.full(len(offsets) - 1, NONE))
        cuts, control_ids, first_pieces = _cut_at_control_tokens(text, offsets, self._control_ids, literal)
        pieces = self._encode_pieces(text, cuts, control_ids)
        return Encoded(pieces.tokens, np.add.reduceat(pieces.lengths, first_pieces))

    def _encode_pieces(self, text: UInt8s, cuts: Int64s, control_ids: Int64s) -> Encoded:
        # Room for one token per byte. Pages that are never written take no memory.
        tokens, lengths = np.empty(len(text), np.uint32), np.empty(len(control_ids), np.int64)
        text.flags.writeable = False  # numba would compile once for each kind of buffer.
        _encode_pieces(self._trie, self._all_pairs, text, cuts, control_ids, tokens, lengths)
        tokens.resize(int(lengths.sum()), refcheck=False)
        return Encoded(tokens, lengths)


def _cut_at_control_tokens(
    text: UInt8s, offsets: Int64s, ids: Mapping[bytes, int], literal: Int64s
) -> tuple[Int64s, Int64s, Int64s]:
    """Return the bounds of the pieces, each piece's control id or NONE, and each document's first piece."""
    pattern = re.compile(b"|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
    cuts, first_pieces = [0], []
    control_ids: list[int] = []
    for end in offsets[1:].tolist():
        first_pieces.append(len(control_ids))
        for match in pattern.finditer(text.data, cuts[-1], end):
            if not is_literal(literal, *match.span()):
                cuts += match.span()
                control_ids += [NONE, ids[match[0]]]
        cuts.append(end)
        control_ids.append(NONE)
    return np.array(cuts, np.int64), np.array(control_ids, np.int64), np.array(first_pieces, np.int64)


@compiled
def _encode_pieces(
    trie: Trie,
    boundaries: Boundaries,
    text: UInt8s,
    cuts: Int64s,
    control_ids: Int64s,
    tokens: UInt32s,
    lengths: Int64s,
) -> None:
    count = 0
    for piece in range(len(lengths)):
        if control_ids[piece] == NONE:
            own_text = text[cuts[piece] : cuts[piece + 1]]
            lengths[piece] = _encode_text(trie, boundaries, own_text, tokens[count:])
        else:
            lengths[piece], tokens[count] = 1, control_ids[piece]
        count += lengths[piece]


@inlined
def _encode_text(trie: Trie, boundaries: Boundaries, text: UInt8s, tokens: UInt32s) -> int:
    count = position = 0
    while position < len(text):
        token = longest_token(trie, text, position)
        while count and not may_follow(boundaries, tokens[count - 1], token):
            while trie.shorter[token] == NONE:
                count -= 1
                token = tokens[count]
                position -= trie.length[token]
            token = trie.shorter[token]
        tokens[count] = token
        count += 1
        position += trie.length[token]
    return count

"""Cut added tokens out of the text: the leftmost match first, and of those the longest."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.compiled import compiled, inlined
from prep.tokenizer.characters import DIGIT, LETTER, NUMBER, WHITE
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.kernel.intrinsics import between, equal, load_text, lowest_bit
from prep.tokenizer.kernel.pairs import ABSENT, PairMap, look_up, pair_key
from prep.tokenizer.kernel.text import TEXT, SegmentedText, character, character_before
from prep.tokenizer.kernel.view import View
from prep.tokenizer.pipeline import METASPACE, AddedToken

# A trie node at which a token ends holds that token's id, shifted left of these flags.
TOKEN, SPECIAL, SINGLE_WORD, LSTRIP, RSTRIP, CONTROL = 1, 2, 4, 8, 16, 32
FLAG_BITS = 6

_UNDERSCORE = ord("_")


class AddedTokenTrie(NamedTuple):
    edges: PairMap
    """From a node and a byte to a node. The root is 0."""
    nodes: View
    first_bytes: View
    """For each byte that begins a token: that byte, and the lowest and highest byte that can follow it."""


def build_trie(
    tokens: Sequence[tuple[str, AddedToken]], control_ids: Collection[int], *, metaspace: bool
) -> tuple[list[tuple[int, int, int]], Int64s, UInt8s]:
    """Return the edges, nodes and first bytes of a trie of tokens, each given with the text that it matches.

    With `metaspace`, a space in the text matches a METASPACE too, so the text need not be rewritten.
    """
    edges: dict[tuple[int, int], int] = {}
    nodes = [0]
    for text, token in tokens:
        node = 0
        for letter in text:
            parent = node
            for byte in letter.encode():
                node = edges.setdefault((node, byte), len(nodes))
                if node == len(nodes):
                    nodes.append(0)
            if metaspace and letter == METASPACE:
                edges[parent, ord(" ")] = node
        flags = [(SPECIAL, token.special), (SINGLE_WORD, token.single_word)]
        flags += [(LSTRIP, token.lstrip), (RSTRIP, token.rstrip), (CONTROL, token.id in control_ids)]
        nodes[node] = token.id << FLAG_BITS | TOKEN | sum(flag for flag, is_set in flags if is_set)
    first_bytes = []
    for first in range(256):
        if child := edges.get((0, first)):
            seconds = [byte for byte in range(256) if nodes[child] or (child, byte) in edges]
            first_bytes += [first, seconds[0], seconds[-1]]
    rows = [(node, byte, child) for (node, byte), child in edges.items()]
    return rows, np.array(nodes, np.int64), np.array(first_bytes, np.uint8)


def cut_added_tokens(
    segments: SegmentedText, trie: AddedTokenTrie, kinds: View, control: bool, undecided: NDArray[np.bool_]
) -> SegmentedText:
    """Give each added token a segment. Set `undecided` for documents that only the reference can encode."""
    text, bounds, ids = View(segments.text), View(segments.bounds), View(segments.ids)
    literal, unsure = View(segments.literal), np.zeros(ids.size, np.uint8)
    room = ids.size + text.size // 16
    while True:
        new_bounds, new_ids = np.empty(room + 1, np.int64), np.empty(room, np.int64)
        results = View(new_bounds), View(new_ids), View(unsure)
        count = _cut(text, bounds, ids, literal, trie, kinds, control, *results)
        if count <= room:
            break
        room = count
    new_bounds[count] = text.size
    undecided[segments.documents_at(segments.bounds[np.flatnonzero(unsure)])] = True
    return replace(segments, bounds=new_bounds[: count + 1], ids=new_ids[:count])


@compiled
def _cut(
    text: View,
    bounds: View,
    ids: View,
    literal: View,
    trie: AddedTokenTrie,
    kinds: View,
    control: bool,
    new_bounds: View,
    new_ids: View,
    unsure: View,
) -> int:
    """Return the number of new segments, and write as many as there is room for."""
    count = next_literal = 0
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        taken = at = start
        while ids[segment] == TEXT:
            left, at, token = _next_match(text, trie, at, end)
            if not token:
                break
            if token & SPECIAL and not control:
                continue  # It stays text, but still hides any token that overlaps it.
            if token & CONTROL:
                while next_literal < literal.size and literal[next_literal + 1] <= left:
                    next_literal += 2
                if next_literal < literal.size and literal[next_literal] < at:
                    # If it is only partly literal, the rest may be another token, or a normalizer's prefix.
                    unsure[segment] |= left < literal[next_literal] or literal[next_literal + 1] < at
                    continue
            if token & SINGLE_WORD:
                before, after = text[left - 1] if left > start else 0, text[at] if at < end else 0
                if _is_ascii_word(kinds, before) or _is_ascii_word(kinds, after):
                    continue
                # Outside ASCII, word characters depend on a Unicode table that the reference does not expose.
                unsure[segment] |= (before | after) >= 0x80
            if left < taken:
                # The token before has stripped the white space that this one begins with.
                unsure[segment] = 1
                break
            left, right = _stripped(text, kinds, token, taken, left, at, end)
            if left > taken:
                count = _append(new_bounds, new_ids, count, taken, TEXT)
            count = _append(new_bounds, new_ids, count, left, token >> FLAG_BITS)
            taken = right
        if taken < end:
            count = _append(new_bounds, new_ids, count, taken, ids[segment])
    return count


@inlined
def _next_match(text: View, trie: AddedTokenTrie, at: int, end: int) -> tuple[int, int, int]:
    """Return the start, end and node of the next token; the node is 0 if there is none."""
    for base in range(at, end, 63):
        data = load_text(text, base)
        places = 0
        for row in range(0, trie.first_bytes.size, 3):
            second = between(data, trie.first_bytes[row + 1], trie.first_bytes[row + 2])
            places |= equal(data, trie.first_bytes[row]) & second >> 1
        places &= ~(-1 << 63)
        while places:
            left = base + lowest_bit(places)
            places &= places - 1
            node = token = right = 0
            for position in range(left, end):
                node = look_up(trie.edges, pair_key(node, text[position]))
                if node == ABSENT:
                    break
                if trie.nodes[node]:
                    token, right = trie.nodes[node], position + 1
            if token:
                return left, right, token
    return end, end, 0


@inlined
def _stripped(
    text: View, kinds: View, token: int, start: int, left: int, right: int, end: int
) -> tuple[int, int]:
    """Widen a token over the white space that its `lstrip` and `rstrip` flags remove."""
    while token & LSTRIP and left > start:
        before = character_before(text, start, left)
        if not kinds[character(text, before)[0]] & WHITE:
            break
        left = before
    while token & RSTRIP and right < end:
        code_point, width = character(text, right)
        if not kinds[code_point] & WHITE:
            break
        right = min(right + width, end)
    return left, right


@inlined
def _is_ascii_word(kinds: View, byte: int) -> bool:
    return (byte < 0x80) & (kinds[byte] & (LETTER | NUMBER | DIGIT) != 0) | (byte == _UNDERSCORE)


@inlined
def _append(bounds: View, ids: View, count: int, start: int, id_: int) -> int:
    if count < ids.size:
        bounds[count], ids[count] = start, id_
    return count + 1

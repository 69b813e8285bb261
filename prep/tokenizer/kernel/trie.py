"""Find the tokens that begin at each of many characters: the search that Unigram and WordPiece share.

A walk down a trie waits for memory at every step, and the CPU cannot predict where it ends. So many walks go
in lockstep. Each turn takes one step in all of them, with no branch, and the waits overlap.

The trie is a *double array* (Aoe, 1989): characters are numbered, each node has a *base*, and its child for a
character is in the slot at the base plus that number. No two nodes share a base, so a slot that is labelled
with the right character is the right child.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s, offsets_of
from prep.compiled import Arrays, compiled, inlined, subroutine
from prep.tokenizer.characters import WHITE, code_points_of
from prep.tokenizer.engine import UInt32s
from prep.tokenizer.kernel.cache import SHORT_WORD
from prep.tokenizer.kernel.intrinsics import choose
from prep.tokenizer.kernel.text import character
from prep.tokenizer.kernel.view import View, on_huge_pages, zeros
from prep.tokenizer.pipeline import require

LOCKSTEP_SYMBOLS = 512
"""About how many characters are searched together: as many as stay in the first-level cache."""
MOST_WALKS = LOCKSTEP_SYMBOLS + SHORT_WORD + 2

END, _FOREIGN = 0, 1
"""The symbols that follow a word, and that stand for a character which no token has."""

# A node is its label, then its base, then the id of the token that ends there. A leaf has the base 0.
_FIELD_BITS = 21
_FIELD = _NO_ID = (1 << _FIELD_BITS) - 1
_NO_NODE = _NO_ID << 2 * _FIELD_BITS

# A match is a token's id, then its length in characters, then the index of the next shorter match.
_LENGTH = (1 << 32 - _FIELD_BITS) - 1
NO_MATCH = 0
"""Both a match of no length, and the index at which `Lattice.matches` holds it."""


class TokenTrie(NamedTuple):
    symbols: View
    """By code point, the character's number. Higher code points use the last entry."""
    nodes: View
    root: int
    """The root's base."""


class Lattice(NamedTuple):
    """A few words and the tokens that occur in them. The first five have an element for each character."""

    symbols: View
    """The characters, by their numbers. END follows each word."""
    places: View
    """Where each is in the text."""
    longest: View
    """The index of the longest match that begins there."""
    chosen: View
    """The matches that the model has chosen."""
    totals: View
    """Unigram's scores."""
    heads: View
    """Where each word begins, then where the next would."""
    matches: View
    origins: View
    """For each walk, the position where it began."""
    walks: View
    """For each walk that goes on: `origin << 21 | base`."""
    reached: View
    """For each walk, what is in its next slot. The label is 0 if that is the child."""


def new_lattice(longest_word: int) -> Lattice:
    size = max(longest_word + 2, MOST_WALKS)
    symbols, places, longest, chosen = (zeros(size, np.uint32) for _ in range(4))
    heads, origins, walks, reached = (zeros(2 * MOST_WALKS, np.int64) for _ in range(4))
    # Only the pages that are written take memory. A few matches for each walk are usual.
    matches = View(np.zeros(MOST_WALKS * (_LENGTH + 1), np.int64))
    return Lattice(
        symbols, places, longest, chosen, zeros(size, np.int64), heads, matches, origins, walks, reached
    )


@inlined
def match_of(id_: int, length: int) -> int:
    return length << _FIELD_BITS | id_


@inlined
def id_of(match: int) -> int:
    return match & _FIELD


@inlined
def length_of(match: int) -> int:
    return match >> _FIELD_BITS & _LENGTH


@inlined
def shorter(lattice: Lattice, match: int) -> int:
    """Return the next shorter match that begins at the same character, or NO_MATCH."""
    return lattice.matches[match >> 32]


@inlined
def after_white(kinds: View, text: View, at: int, end: int) -> int:
    while at < end:
        code_point, width = character(text, at)
        if not kinds[code_point] & WHITE:
            break
        at += width
    return at


@inlined
def symbol_of(trie: TokenTrie, code_point: int) -> int:
    return trie.symbols[min(code_point, trie.symbols.size - 1)]


@inlined
def read_symbols(trie: TokenTrie, lattice: Lattice, size: int, text: View, at: int, end: int) -> int:
    """Append a word's characters and END to the first `size` symbols. Return the new size."""
    while at < end:
        code_point, width = character(text, at)
        lattice.symbols[size], lattice.places[size] = symbol_of(trie, code_point), at
        size += 1
        at += width
    lattice.symbols[size], lattice.places[size] = END, end
    return size + 1


@inlined
def begin_walk(lattice: Lattice, walk: int, base: int, position: int) -> None:
    lattice.origins[walk], lattice.walks[walk] = position, position << _FIELD_BITS | base
    lattice.longest[position] = NO_MATCH


@subroutine
def find_matches(trie: TokenTrie, lattice: Lattice, walks: int) -> int:
    """Take each walk to its end, and list the tokens on its way. Return the index after the last match."""
    found, length = NO_MATCH + 1, 0
    while walks:
        for walk in range(walks):
            symbol = lattice.symbols[(lattice.walks[walk] >> _FIELD_BITS) + length]
            lattice.reached[walk] = trie.nodes[(lattice.walks[walk] & _FIELD) + symbol] ^ symbol
        length += 1
        remaining = 0
        for walk in range(walks):
            node = choose(lattice.reached[walk] & _FIELD == 0, lattice.reached[walk], _NO_NODE)
            position = lattice.walks[walk] >> _FIELD_BITS
            base, id_ = node >> _FIELD_BITS & _FIELD, node >> 2 * _FIELD_BITS
            before = lattice.longest[position]
            lattice.matches[found] = before << 32 | match_of(id_, length)
            lattice.longest[position] = choose(id_ != _NO_ID, found, before)
            found += id_ != _NO_ID
            lattice.walks[remaining] = position << _FIELD_BITS | base
            remaining += base != 0
        walks = remaining
    return found


def load_trie(tables: Arrays) -> TokenTrie:
    return TokenTrie(
        View(tables["trie.symbols"]), on_huge_pages(tables["trie.nodes"]), int(tables["trie.root"])
    )


def base_after(trie: TokenTrie, text: str) -> int:
    """Return the base from which to find the rest of the tokens that begin with a text."""
    base = trie.root
    for code_point in map(ord, text):
        symbol = trie.symbols[min(code_point, trie.symbols.size - 1)]
        node = trie.nodes[base + symbol]
        base = node >> _FIELD_BITS & _FIELD if node & _FIELD == symbol else 0
    return base


def trie_tables(vocabulary: Mapping[bytes, int]) -> Arrays:
    """There must be a token, and none may be empty."""
    texts = [token.decode() for token in vocabulary]
    lengths = np.array([len(text) for text in texts])
    require(lengths.max() <= _LENGTH, f"It has a token of over {_LENGTH:,} characters.")
    code_points = code_points_of("".join(texts))
    # Common characters get low numbers, so that most nodes' children are close together.
    letters, counts = np.unique(code_points, return_counts=True)
    symbols = np.full(int(letters.max()) + 2, _FOREIGN, np.uint32)
    symbols[letters[np.argsort(-counts, kind="stable")]] = _FOREIGN + 1 + np.arange(len(letters))
    parents, labels, children = _edges(symbols[code_points], lengths)

    # Nodes with many children are the hardest to place, so they go first.
    child_counts = np.bincount(parents, minlength=len(code_points) + 1)
    inner = np.argsort(-child_counts, kind="stable")[: np.count_nonzero(child_counts)]
    ordered = labels[np.lexsort((labels, parents, -child_counts[parents]))]
    placed, symbol_count = np.zeros(len(inner), np.int64), _FOREIGN + 1 + len(letters)
    used = View(np.zeros(_FIELD, np.uint8)), View(np.zeros(_FIELD + symbol_count, np.uint8))
    _place_nodes(View(offsets_of(child_counts[inner])), View(ordered), *used, View(placed))
    require(placed.all(), "Its vocabulary is too large for the kernel's tables.")

    bases, ids = np.zeros_like(child_counts), np.full_like(child_counts, _NO_ID)
    bases[inner], ids[np.cumsum(lengths)] = placed, list(vocabulary.values())
    nodes = np.full(placed.max() + symbol_count, _NO_NODE | _FIELD)
    nodes[bases[parents] + labels] = (ids[children] << _FIELD_BITS | bases[children]) << _FIELD_BITS | labels
    return {"trie.symbols": symbols, "trie.nodes": nodes, "trie.root": np.array(bases[0])}


def _edges(symbols: UInt32s, lengths: Int64s) -> tuple[Int64s, Int64s, Int64s]:
    """Return the parents, labels and children in the trie of tokens whose symbols are given end to end.

    A node's number is where its text ends in the shortest token that begins so. The root is 0.
    """
    order = np.argsort(lengths, kind="stable")
    ends = np.cumsum(lengths)[order]
    at, nodes, levels = ends - lengths[order], np.zeros(len(ends), np.int64), []
    while len(at):
        keys, first, edge_of = np.unique(
            nodes << _FIELD_BITS | symbols[at], return_index=True, return_inverse=True
        )
        at = at + 1
        levels.append((keys >> _FIELD_BITS, keys & _FIELD, at[first]))
        goes_on = at < ends
        at, ends, nodes = at[goes_on], ends[goes_on], at[first][edge_of[goes_on]]
    parents, labels, children = np.concatenate(levels, axis=1)
    return parents, labels, children


@compiled
def _place_nodes(bounds: View, labels: View, used_bases: View, used_slots: View, bases: View) -> None:
    """Give each node the first base at which its children fit, or stop if there is none.

    The search goes on from the last node's first slot while the nodes have equally many children.
    """
    slot = count = 0
    for node in range(bases.size):
        first, stop = bounds[node], bounds[node + 1]
        base = max(slot - labels[first], 1) if stop - first == count else 1
        while True:
            if base >= used_bases.size:
                return
            child = first
            while child < stop and not used_slots[base + labels[child]]:
                child += 1
            if child == stop and not used_bases[base]:
                break
            base += 1
        bases[node], used_bases[base] = base, 1
        for child in range(first, stop):
            used_slots[base + labels[child]] = 1
        slot, count = base + labels[first], stop - first

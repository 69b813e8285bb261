"""Find the tokens that begin at each of many characters: the search that Unigram and WordPiece share.

A walk down a trie waits for memory at every step, and the CPU cannot predict where it ends. So many walks go
in lockstep. Each turn takes one step in all of them, with no branch, and the waits overlap.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from prep.compiled import Arrays, inlined, subroutine
from prep.tokenizer.characters import WHITE
from prep.tokenizer.kernel.cache import SHORT_WORD
from prep.tokenizer.kernel.intrinsics import choose, prefetch
from prep.tokenizer.kernel.pairs import (
    ABSENT,
    KEY_BITS,
    NOTHING,
    PairMap,
    load_pairs,
    pair_key,
    pair_tables,
    slot_of,
    value_in,
)
from prep.tokenizer.kernel.text import character
from prep.tokenizer.kernel.view import View, zeros
from prep.tokenizer.pipeline import require

LOCKSTEP_SYMBOLS = 512
"""About how many characters are searched together: as many as stay in the first-level cache."""
MOST_WALKS = LOCKSTEP_SYMBOLS + SHORT_WORD + 2

# A match is a token's id, then its length in characters, then the index of the next shorter match.
_LENGTH_BITS = 32 - KEY_BITS
_LENGTH = (1 << _LENGTH_BITS) - 1
NO_MATCH = 0
"""Both a match of no length, and the index at which `Lattice.matches` holds it."""


class TokenTrie(NamedTuple):
    edges: PairMap
    """From a node and a code point to a node."""
    root: int
    """The nodes before it are those at which a token ends, and each is numbered by that token's id."""


class Lattice(NamedTuple):
    """A few words and the tokens that occur in them. The first five have an element for each character."""

    symbols: View
    """The code points. NOTHING follows each word."""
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
    """For each walk that goes on: `node << 32 | origin`."""
    asked: View
    """For each walk, the key and the slot of its next edge."""


def new_lattice(longest_word: int) -> Lattice:
    size = max(longest_word + 2, MOST_WALKS)
    symbols, places, longest, chosen = (zeros(size, np.uint32) for _ in range(4))
    heads, origins, walks, asked = (zeros(2 * MOST_WALKS, np.int64) for _ in range(4))
    # Only the pages that are written take memory. A few matches for each walk are usual.
    matches = View(np.zeros(MOST_WALKS * (_LENGTH + 1), np.int64))
    return Lattice(
        symbols, places, longest, chosen, zeros(size, np.int64), heads, matches, origins, walks, asked
    )


@inlined
def match_of(id_: int, length: int) -> int:
    return length << KEY_BITS | id_


@inlined
def id_of(match: int) -> int:
    return match & NOTHING


@inlined
def length_of(match: int) -> int:
    return match >> KEY_BITS & _LENGTH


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
def read_symbols(lattice: Lattice, size: int, text: View, at: int, end: int) -> int:
    """Append a word's characters and NOTHING to the first `size` symbols. Return the new size."""
    while at < end:
        code_point, width = character(text, at)
        lattice.symbols[size], lattice.places[size] = code_point, at
        size += 1
        at += width
    lattice.symbols[size], lattice.places[size] = NOTHING, end
    return size + 1


@inlined
def begin_walk(lattice: Lattice, walk: int, node: int, position: int) -> None:
    lattice.origins[walk], lattice.walks[walk] = position, node << 32 | position
    lattice.longest[position] = NO_MATCH


@subroutine
def find_matches(trie: TokenTrie, lattice: Lattice, walks: int) -> int:
    """Take each walk to its end, and list the tokens on its way. Return the index after the last match."""
    found, length = NO_MATCH + 1, 0
    while walks:
        for walk in range(walks):
            entry = lattice.walks[walk]
            key = pair_key(entry >> 32, lattice.symbols[(entry & 0xFFFFFFFF) + length])
            slot = slot_of(trie.edges, key)
            prefetch(trie.edges.entries, slot)
            lattice.asked[2 * walk], lattice.asked[2 * walk + 1] = key, slot
        length += 1
        remaining = 0
        for walk in range(walks):
            position = lattice.walks[walk] & 0xFFFFFFFF
            node = value_in(trie.edges, lattice.asked[2 * walk + 1], lattice.asked[2 * walk])
            before, is_token = lattice.longest[position], node < trie.root
            lattice.matches[found] = before << 32 | match_of(node, length)
            lattice.longest[position] = choose(is_token, found, before)
            found += is_token
            lattice.walks[remaining] = node << 32 | position
            remaining += node != ABSENT
        walks = remaining
    return found


def load_trie(tables: Arrays) -> TokenTrie:
    return TokenTrie(load_pairs(tables, "trie"), int(tables["trie.root"]))


def trie_tables(vocabulary: Mapping[bytes, int]) -> Arrays:
    """Build the trie a level at a time. No token may be empty."""
    texts = [token.decode() for token in vocabulary]
    ids, lengths = np.array(list(vocabulary.values()), np.int64), np.array(list(map(len, texts)), np.int64)
    require(lengths.max(initial=0) <= _LENGTH, f"It has a token of over {_LENGTH:,} characters.")
    code_points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    root = int(ids.max(initial=0)) + 1
    ends = np.cumsum(lengths)
    at, nodes, unused = ends - lengths, np.full(len(ids), root), root + 1
    edges = [np.empty((0, 3), np.int64)]
    while len(ids):
        keys, edge_of = np.unique(nodes << KEY_BITS | code_points[at], return_inverse=True)
        goes_on = at + 1 < ends
        children = np.full(len(keys), -1)
        children[edge_of[~goes_on]] = ids[~goes_on]
        inner = np.flatnonzero(children < 0)
        children[inner] = unused + np.arange(len(inner))
        unused += len(inner)
        require(unused < NOTHING, "Its vocabulary is too large for the kernel's tables.")
        edges.append(np.column_stack([keys >> KEY_BITS, keys & NOTHING, children]))
        ids, at, ends, nodes = ids[goes_on], at[goes_on] + 1, ends[goes_on], children[edge_of[goes_on]]
    return {"trie.root": np.array(root), **pair_tables("trie", np.concatenate(edges))}

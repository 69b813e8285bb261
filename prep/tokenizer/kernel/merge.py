"""Byte-pair merging: always the pair of the lowest rank, and of those the leftmost.

One word's merges form a chain, each waiting on table look-ups that miss the CPU's cache. So short words are
merged in *lockstep*: a turn makes one merge in each and only asks for the ranks of the new pairs, which have
arrived by the next. A long word gets a heap instead, since a search of all its pairs for each merge would
take quadratic time.
"""

from typing import NamedTuple

import numpy as np

from prep.compiled import inlined
from prep.tokenizer.kernel.alphabet import Alphabet, wide_symbol
from prep.tokenizer.kernel.intrinsics import fill, least, lesser, load, prefetch
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING, Pairs, look_up, pair_key, slot_of, value_in
from prep.tokenizer.kernel.span import Span, zeros
from prep.tokenizer.kernel.utf8 import FIRST_LEAD

SHORT_WORD = 512
"""The most bytes of a word that is merged in lockstep, and cached."""
LOCKSTEP_SYMBOLS = 2048
"""About how many symbols are merged together: as many as stay in the first-level cache."""
LANES = 16

# A pair's priority is its rank and then its place in the word, so one vector minimum finds both.
_PLACE_BITS = 10
_PLACE = (1 << _PLACE_BITS) - 1
_NO_MERGE = ABSENT << _PLACE_BITS


class Model(NamedTuple):
    alphabet: Alphabet
    ranks: Pairs
    merged: Span
    """The token that each rank makes."""


class Chains(NamedTuple):
    """Words as doubly linked lists of symbols, each with NOTHING at both ends."""

    symbols: Span
    following: Span
    preceding: Span
    priorities: Span
    """Of each symbol with the one that follows it."""
    queue: Span
    """The words that are still merging in lockstep, or the heap of a long word."""
    chosen: Span
    """The priority of each one's next merge."""
    asked: Span
    """For each pair whose rank is being fetched: its key; then its slot, its place, and that in its word."""


def new_chains(longest_word: int) -> Chains:
    size = max(longest_word, LOCKSTEP_SYMBOLS + SHORT_WORD) + 4 * LANES
    symbols, following, preceding, priorities = (zeros(size, np.uint32) for _ in range(4))
    # Each merge takes one pair off the heap and puts at most two on.
    queue = zeros(2 * size, np.int64)
    chosen, asked = zeros(LOCKSTEP_SYMBOLS, np.uint32), zeros(2 * size, np.int64)
    return Chains(symbols, following, preceding, priorities, queue, chosen, asked)


@inlined
def spell(
    model: Model, chains: Chains, head: int, text: Span, at: int, end: int, asked: int
) -> tuple[int, int]:
    """Chain a word's first symbols after `head`, and rank each pair or ask for its rank.

    Return the place after the last symbol, and the new number of ranks asked for.
    """
    alphabet = model.alphabet
    chains.symbols[head] = previous = NOTHING
    place, byte_before, was_wide = head, 0, False
    while at < end:
        byte = text[at]
        symbol, width = alphabet.byte_ids[byte], 1
        if byte >= FIRST_LEAD:
            symbol, width = wide_symbol(alphabet, text, at, text[max(at - 1, 0)])
        at += width
        if symbol == NOTHING:
            continue
        if was_wide | (width > 1):
            _ask_rank(model, chains, asked, pair_key(previous, symbol), head, place)
            asked += 1
        else:
            rank = alphabet.byte_ranks[byte_before << 8 | byte]
            chains.priorities[place] = rank << _PLACE_BITS | place - head
        chains.following[place], chains.preceding[place + 1] = place + 1, place
        place += 1
        chains.symbols[place] = previous = symbol
        byte_before, was_wide = byte, width > 1
    chains.following[place], chains.symbols[place + 1] = place + 1, NOTHING
    return place + 1, asked


@inlined
def read_out(chains: Chains, head: int, ids: Span, count: int) -> int:
    """Append a word's symbols to `ids`, and return the new count."""
    place = chains.following[head]
    while chains.symbols[place] != NOTHING:
        ids[count] = chains.symbols[place]
        count += 1
        place = chains.following[place]
    return count


@inlined
def _join(model: Model, chains: Chains, place: int, rank: int) -> tuple[int, int, int]:
    """Merge a symbol with the next. Return the place before it, and the keys of the two new pairs."""
    symbol, before, gone = model.merged[rank], chains.preceding[place], chains.following[place]
    after = chains.following[gone]
    chains.symbols[place], chains.following[place], chains.preceding[after] = symbol, after, place
    chains.priorities[gone] = _NO_MERGE
    return before, pair_key(chains.symbols[before], symbol), pair_key(symbol, chains.symbols[after])


@inlined
def enqueue(chains: Chains, word: int, head: int, tail: int) -> int:
    """Make a short word the given one of the lockstep. Return the head for the next."""
    chains.priorities[head] = _NO_MERGE
    fill(chains.priorities, tail - 1, _NO_MERGE, LANES)
    chains.queue[word] = head << 32 | tail - 1
    return (tail + LANES) & -LANES


@inlined
def merge_in_lockstep(model: Model, chains: Chains, words: int, asked: int) -> None:
    while words:
        _take_ranks(model, chains, asked)
        words = _choose_merges(model, chains, words)
        for word in range(words):
            head, priority = chains.queue[word] >> 32, chains.chosen[word]
            place = head + (priority & _PLACE)
            before, left, right = _join(model, chains, place, priority >> _PLACE_BITS)
            _ask_rank(model, chains, 2 * word, left, head, before)
            _ask_rank(model, chains, 2 * word + 1, right, head, place)
        asked = 2 * words


@inlined
def _choose_merges(model: Model, chains: Chains, words: int) -> int:
    """Find each word's next merge, and drop the words that have none. Return how many remain."""
    remaining = 0
    for word in range(words):
        entry = chains.queue[word]
        head, last = entry >> 32, entry & 0xFFFFFFFF
        lowest = load(chains.priorities, head, LANES)
        for at in range(head + LANES, last, LANES):
            lowest = lesser(lowest, load(chains.priorities, at, LANES))
        priority = least(lowest)
        prefetch(model.merged, min(priority >> _PLACE_BITS, model.merged.size))
        chains.queue[remaining], chains.chosen[remaining] = entry, priority
        remaining += priority < _NO_MERGE
    return remaining


@inlined
def _ask_rank(model: Model, chains: Chains, number: int, key: int, head: int, place: int) -> None:
    slot = slot_of(model.ranks, key)
    prefetch(model.ranks.entries, slot)
    chains.asked[2 * number], chains.asked[2 * number + 1] = key, slot << 32 | place << 16 | place - head


@inlined
def _take_ranks(model: Model, chains: Chains, count: int) -> None:
    for number in range(count):
        key, where = chains.asked[2 * number], chains.asked[2 * number + 1]
        rank = value_in(model.ranks, where >> 32, key)
        chains.priorities[where >> 16 & 0xFFFF] = rank << _PLACE_BITS | where & _PLACE


@inlined
def merge_by_heap(model: Model, chains: Chains, text: Span, at: int, end: int) -> None:
    """Merge one word, with its head at 0. Priorities are bare ranks here, and tell stale entries."""
    size = 0
    for place in range(1, spell(model, chains, 0, text, at, end, 0)[0]):
        key = pair_key(chains.symbols[place], chains.symbols[place + 1])
        size = _push(chains, size, place, look_up(model.ranks, key))
    while size:
        rank, place = chains.queue[0] >> 32, chains.queue[0] & 0xFFFFFFFF
        size = _pop(chains.queue, size)
        if chains.priorities[place] == rank:
            before, left, right = _join(model, chains, place, rank)
            size = _push(chains, size, before, look_up(model.ranks, left))
            size = _push(chains, size, place, look_up(model.ranks, right))


@inlined
def _push(chains: Chains, size: int, place: int, rank: int) -> int:
    chains.priorities[place] = rank
    if rank == ABSENT:
        return size
    heap, entry, hole = chains.queue, rank << 32 | place, size
    while hole and heap[hole - 1 >> 1] > entry:
        heap[hole] = heap[hole - 1 >> 1]
        hole = hole - 1 >> 1
    heap[hole] = entry
    return size + 1


@inlined
def _pop(heap: Span, size: int) -> int:
    size -= 1
    entry, hole, child = heap[size], 0, 1
    while child < size:
        child += heap[child + 1] < heap[child]
        if heap[child] >= entry:
            break
        heap[hole] = heap[child]
        hole, child = child, 2 * child + 1
    heap[hole] = entry
    return size

"""Byte-pair merging: always the pair of the lowest rank, and of those the leftmost.

Each merge in a word depends on the last, and waits for table look-ups that miss the CPU's cache. So short
words are merged in *lockstep*: each turn makes one merge in every word and prefetches the ranks of the new
pairs, which have arrived by the next turn. A long word uses a heap instead, since searching all its pairs for
each merge would take quadratic time.
"""

from typing import NamedTuple

import numpy as np

from prep.compiled import Arrays, inlined, subroutine
from prep.tokenizer.kernel.alphabet import Alphabet, multibyte_symbol
from prep.tokenizer.kernel.cache import SHORT_WORD
from prep.tokenizer.kernel.intrinsics import fill, least, lesser, load, prefetch
from prep.tokenizer.kernel.pairs import (
    ABSENT,
    NOTHING,
    PairMap,
    load_pairs,
    look_up,
    pair_key,
    slot_of,
    value_in,
)
from prep.tokenizer.kernel.text import FIRST_LEAD
from prep.tokenizer.kernel.view import View, on_huge_pages, zeros
from prep.tokenizer.kernel.words import WordList, word_encoder

IDS_PER_BYTE = 1
LOCKSTEP_SYMBOLS = 2048
"""About how many symbols are merged together: as many as stay in the first-level cache."""
LANES = 16

# A pair's priority is its rank and then its position in the word, so one vector minimum finds both.
_PLACE_BITS = 10
_PLACE = (1 << _PLACE_BITS) - 1
_NO_MERGE = ABSENT << _PLACE_BITS


class BpeModel(NamedTuple):
    alphabet: Alphabet
    ranks: PairMap
    merged: View
    """By rank, the token that the merge makes."""


class Chains(NamedTuple):
    """Words as doubly linked lists of symbols, each with NOTHING at both ends."""

    symbols: View
    following: View
    preceding: View
    priorities: View
    """For each symbol, the priority of merging it with the next."""
    queue: View
    """The words that are still merging in lockstep, or the heap of a long word."""
    heads: View
    """Where each word of the lockstep begins."""
    chosen: View
    """The priority of each queued word's next merge."""
    asked: View
    """For each pair whose rank is being fetched: its key, then its slot, position and offset in its word."""


def new_scratch(longest_word: int) -> Chains:
    size = max(longest_word, LOCKSTEP_SYMBOLS + SHORT_WORD) + 4 * LANES
    symbols, following, preceding, priorities = (zeros(size, np.uint32) for _ in range(4))
    # Each merge takes one pair off the heap and puts at most two on.
    queue = zeros(2 * size, np.int64)
    heads, chosen = (zeros(LOCKSTEP_SYMBOLS, np.uint32) for _ in range(2))
    return Chains(symbols, following, preceding, priorities, queue, heads, chosen, zeros(2 * size, np.int64))


def load_model(tables: Arrays) -> BpeModel:
    alphabet = Alphabet(*(View(tables[name]) for name in Alphabet._fields))
    return BpeModel(alphabet, load_pairs(tables, "ranks"), on_huge_pages(tables["merged"]))


@subroutine
def _encode(
    model: BpeModel, chains: Chains, text: View, listed: WordList, count: int, ids: View, written: int
) -> int:
    if count and listed.ends[0] - listed.starts[0] > SHORT_WORD:
        _merge_by_heap(model, chains, text, listed.starts[0], listed.ends[0])
        return _read_out(chains, 0, ids, written)
    done = 0
    while done < count:
        group = head = asked = 0
        while done + group < count and head < LOCKSTEP_SYMBOLS:
            at, end = listed.starts[done + group], listed.ends[done + group]
            tail, asked = _link_symbols(model, chains, head, text, at, end, asked)
            chains.heads[group] = head
            head = _enqueue(chains, group, head, tail)
            group += 1
        _merge_in_lockstep(model, chains, group, asked)
        for word in range(group):
            written = _read_out(chains, chains.heads[word], ids, written)
            listed.id_ends[done + word] = written
        done += group
    return written


@inlined
def _link_symbols(
    model: BpeModel, chains: Chains, head: int, text: View, at: int, end: int, asked: int
) -> tuple[int, int]:
    """Link a word's initial symbols after `head`, and look up or prefetch the rank of each pair.

    Return the position after the last symbol, and the new number of ranks being fetched.
    """
    alphabet = model.alphabet
    chains.symbols[head] = previous = NOTHING
    place, byte_before, was_multibyte = head, 0, False
    while at < end:
        byte = text[at]
        symbol, width = alphabet.byte_ids[byte], 1
        if byte >= FIRST_LEAD:
            symbol, width = multibyte_symbol(alphabet, text, at, text[max(at - 1, 0)])
        at += width
        if symbol == NOTHING:
            continue
        if was_multibyte | (width > 1):
            _ask_rank(model, chains, asked, pair_key(previous, symbol), head, place)
            asked += 1
        else:
            rank = alphabet.byte_ranks[byte_before << 8 | byte]
            chains.priorities[place] = rank << _PLACE_BITS | place - head
        chains.following[place], chains.preceding[place + 1] = place + 1, place
        place += 1
        chains.symbols[place] = previous = symbol
        byte_before, was_multibyte = byte, width > 1
    chains.following[place], chains.symbols[place + 1] = place + 1, NOTHING
    return place + 1, asked


@inlined
def _read_out(chains: Chains, head: int, ids: View, count: int) -> int:
    """Append a word's symbols to `ids`, and return the new count."""
    place = chains.following[head]
    while chains.symbols[place] != NOTHING:
        ids[count] = chains.symbols[place]
        count += 1
        place = chains.following[place]
    return count


@inlined
def _join(model: BpeModel, chains: Chains, place: int, rank: int) -> tuple[int, int, int]:
    """Merge a symbol with the next. Return the position before it, and the keys of the two new pairs."""
    symbol, before, gone = model.merged[rank], chains.preceding[place], chains.following[place]
    after = chains.following[gone]
    chains.symbols[place], chains.following[place], chains.preceding[after] = symbol, after, place
    chains.priorities[gone] = _NO_MERGE
    return before, pair_key(chains.symbols[before], symbol), pair_key(symbol, chains.symbols[after])


@inlined
def _enqueue(chains: Chains, word: int, head: int, tail: int) -> int:
    """Put a short word at index `word` of the lockstep queue. Return the head for the next word."""
    chains.priorities[head] = _NO_MERGE
    fill(chains.priorities, tail - 1, _NO_MERGE, LANES)
    chains.queue[word] = head << 32 | tail - 1
    return (tail + LANES) & -LANES


@inlined
def _merge_in_lockstep(model: BpeModel, chains: Chains, words: int, asked: int) -> None:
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
def _choose_merges(model: BpeModel, chains: Chains, words: int) -> int:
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
def _ask_rank(model: BpeModel, chains: Chains, number: int, key: int, head: int, place: int) -> None:
    slot = slot_of(model.ranks, key)
    prefetch(model.ranks.entries, slot)
    chains.asked[2 * number], chains.asked[2 * number + 1] = key, slot << 32 | place << 16 | place - head


@inlined
def _take_ranks(model: BpeModel, chains: Chains, count: int) -> None:
    for number in range(count):
        key, where = chains.asked[2 * number], chains.asked[2 * number + 1]
        rank = value_in(model.ranks, where >> 32, key)
        chains.priorities[where >> 16 & 0xFFFF] = rank << _PLACE_BITS | where & _PLACE


@inlined
def _merge_by_heap(model: BpeModel, chains: Chains, text: View, at: int, end: int) -> None:
    """Merge one word, with its head at 0. Priorities are plain ranks here, and reveal stale heap entries."""
    size = 0
    for place in range(1, _link_symbols(model, chains, 0, text, at, end, 0)[0]):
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
def _pop(heap: View, size: int) -> int:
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


encode_words = word_encoder(_encode)

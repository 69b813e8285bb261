"""BPE's merges, from counted words: merge the most frequent pair of neighbours, again and again.

They are those of `BpeTrainer` in `tokenizers`. Overlapping pairs count, so `aaa` has its pair twice, though
it merges once, from the left. A tie goes to the pair with the smallest ids.

A merge visits only the positions of its own pair, so a long word costs no more than many short ones. Each
pair that it creates contains the new token. So a pair gets all of its positions at once, and its count can
then only fall. The heap may therefore hold counts that are too high: they are corrected at the top.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.compiled import compiled, inlined
from prep.tokenizer.bpe.counting import WordCounts
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.kernel.intrinsics import prefetch
from prep.tokenizer.kernel.view import View

BYTES = 256
MOST_DISTINCT_BYTES = 1 << 29
"""Positions have 32 bits, and each byte may be listed under three pairs."""
NONE = -1
FLOOR_STEP = 4
"""Most pairs are too rare ever to be merged. So the heap has only those above a falling floor."""

PLACE = np.dtype([("token", np.int32), ("pair", np.int32), ("times", np.int64)])
"""A byte of a word, and the word's count. A token is noted at its first and at its last byte, so both of its
neighbours can be found. The pair that it begins is noted at the first. An empty place separates two words.
"""
PLACE_BYTES, FETCHED_AHEAD = PLACE.itemsize, 8
PAIR = np.dtype([("left", np.int32), ("right", np.int32), ("count", np.int64), ("end", np.int64)])
"""Two tokens, how often they are neighbours now, and where their positions end in `positions`."""

HeapEntry = tuple[int, int, int]
"""A pair's negated count, its two tokens as one number, and the pair's own number."""
Pairs = NDArray[np.void]


class _Words(NamedTuple):
    places: NDArray[np.void]
    place_bytes: View
    """The same memory, for prefetching."""
    positions: NDArray[np.int32]
    """For one pair after another, the positions that it had when it first appeared, from left to right."""
    sizes: Int64s
    """Of each token, in bytes."""
    numbering: Int64s
    """Scratch for `_add_pairs`: the pairs' numbers by `_short_key`."""
    longest_token: int


def find_merges(
    words: WordCounts,
    wanted: int,
    byte_order: Sequence[int],
    min_count: int = 1,
    longest_token: int = MOST_DISTINCT_BYTES,
) -> list[tuple[int, int]]:
    """Return the two tokens of each merge. There may be fewer merges than wanted.

    `byte_order` gives the byte of each of the first 256 tokens. Token 256 is the first merge's.
    """
    wanted = min(wanted, len(words.text))
    places = np.empty(len(words.text) + len(words.sizes) + 1, PLACE)
    state = _Words(
        places,
        View(places.view(np.uint8)),
        np.empty(3 * len(words.text) + FETCHED_AHEAD, np.int32),  # Pages that are never written cost nothing.
        np.ones(BYTES + wanted, np.int64),
        np.full(max(BYTES**2, 2 * (BYTES + wanted)), NONE),
        longest_token,
    )
    changed = _lay_out(state, words.text, words.sizes, words.counts, np.argsort(byte_order))
    merges = np.empty((wanted, 2), np.int64)
    found = _merge_all(state, changed, np.zeros(BYTES**2, PAIR), min_count, merges)
    return [(left, right) for left, right in merges[:found].tolist()]


@compiled
def _lay_out(words: _Words, text: UInt8s, sizes: Int64s, counts: Int64s, tokens: Int64s) -> NDArray[np.int32]:
    """Fill the places with the words' bytes. Return the positions that begin a pair."""
    places, starts = words.places, np.empty(len(text) - len(sizes), np.int32)
    places[0]["token"], position = NONE, 1
    for word in range(len(sizes)):
        for offset in range(sizes[word] + 1):
            place = places[position]
            place["token"] = tokens[text[position - word - 1]] if offset < sizes[word] else NONE
            place["pair"], place["times"] = NONE, counts[word]
            if offset + 1 < sizes[word]:
                starts[position - 2 * word - 1] = position
            position += 1
    return starts


@compiled
def _merge_all(
    words: _Words, changed: NDArray[np.int32], pairs: Pairs, min_count: int, merges: Int64s
) -> int:
    """Fill in the merges, and return their number. Pair 0 is none: it only says where pair 1 begins."""
    heap = [_heap_entry(pairs, 0) for _ in range(0)]
    known, floor, count = 1, 1 << 62, len(changed)
    for merge in range(len(merges)):
        # The new pairs are of two bytes, or else of the newest token and another.
        needed = known + min(count, len(words.numbering))
        if len(pairs) < needed:
            pairs = _grown(pairs, 2 * needed, known)
        first, known = known, _add_pairs(words, pairs, known, changed, count)
        _offer(heap, pairs, first, known, floor)
        best = _pop_most_frequent(heap, pairs, floor)
        while best == NONE:
            if floor == min_count:
                return merge
            floor = max(min_count, _highest_count(pairs, known) // FLOOR_STEP)
            _offer(heap, pairs, 1, known, floor)
            best = _pop_most_frequent(heap, pairs, floor)
        left, right = pairs[best]["left"], pairs[best]["right"]
        merges[merge, 0], merges[merge, 1] = left, right
        words.sizes[BYTES + merge] = words.sizes[left] + words.sizes[right]
        count = _merge(words, pairs, best, BYTES + merge, changed)
    return len(merges)


@compiled
def _grown(pairs: Pairs, size: int, used: int) -> Pairs:
    grown = np.empty(size, pairs.dtype)
    for pair in range(used):
        grown[pair] = pairs[pair]
    return grown


@inlined
def _highest_count(pairs: Pairs, known: int) -> int:
    highest = 0
    for pair in range(1, known):
        highest = max(highest, pairs[pair]["count"])
    return highest


@inlined
def _heap_entry(pairs: Pairs, pair: int) -> HeapEntry:
    return -pairs[pair]["count"], pairs[pair]["left"] << 32 | pairs[pair]["right"], pair


@compiled
def _offer(heap: list[HeapEntry], pairs: Pairs, first: int, stop: int, floor: int) -> None:
    for pair in range(first, stop):
        if pairs[pair]["count"] >= floor:
            heapq.heappush(heap, _heap_entry(pairs, pair))


@compiled
def _pop_most_frequent(heap: list[HeapEntry], pairs: Pairs, floor: int) -> int:
    """Return the pair, or NONE if no count reaches the floor."""
    while heap:
        negated_count, _, pair = heapq.heappop(heap)
        if pairs[pair]["count"] == -negated_count:
            return pair
        _offer(heap, pairs, pair, pair + 1, floor)
    return NONE


@inlined
def _merge(words: _Words, pairs: Pairs, pair: int, token: int, changed: NDArray[np.int32]) -> int:
    """Merge the pair wherever it still occurs. List the positions that begin a new pair, and count them."""
    places, sizes, count = words.places, words.sizes, 0
    for index in range(pairs[pair - 1]["end"], pairs[pair]["end"]):
        prefetch(words.place_bytes, PLACE_BYTES * words.positions[index + FETCHED_AHEAD])
        position = words.positions[index]
        if places[position]["pair"] != pair:
            continue
        second, after = position + sizes[pairs[pair]["left"]], position + sizes[token]
        _forget_pair(places, pairs, position)
        _forget_pair(places, pairs, second)
        places[position]["token"] = places[after - 1]["token"] = token
        # If the token before is the new one too, the last turn of this loop has listed it.
        neighbour = places[position - 1]["token"]
        if neighbour not in (NONE, token):
            _forget_pair(places, pairs, position - sizes[neighbour])
            changed[count] = position - sizes[neighbour]
            count += 1
        if places[after]["token"] != NONE:
            changed[count] = position
            count += 1
    return count


@inlined
def _forget_pair(places: NDArray[np.void], pairs: Pairs, position: int) -> None:
    place = places[position]
    if place["pair"] != NONE:
        pairs[place["pair"]]["count"] -= place["times"]
        place["pair"] = NONE


@inlined
def _add_pairs(words: _Words, pairs: Pairs, first: int, changed: NDArray[np.int32], count: int) -> int:
    """Number the pairs at the changed positions from `first`, and sort those by pair. Return the total."""
    places, sizes, numbering, known = words.places, words.sizes, words.numbering, first
    for index in range(count):
        place = places[changed[index]]
        left = place["token"]
        right = places[changed[index] + sizes[left]]["token"]
        if sizes[left] + sizes[right] > words.longest_token:
            continue
        key = _short_key(left, right)
        if numbering[key] < first:
            numbering[key], new = known, pairs[known]
            new["left"], new["right"], new["count"], new["end"] = left, right, 0, 0
            known += 1
        place["pair"] = numbering[key]
        pairs[place["pair"]]["count"] += place["times"]
        pairs[place["pair"]]["end"] += 1

    # A counting sort: `end` has counted the pair's positions, and now moves from their start to their end.
    start = pairs[first - 1]["end"]
    for pair in range(first, known):
        pairs[pair]["end"], start = start, start + pairs[pair]["end"]
    for index in range(count):
        pair = places[changed[index]]["pair"]
        if pair != NONE:
            words.positions[pairs[pair]["end"]] = changed[index]
            pairs[pair]["end"] += 1
    return known


@inlined
def _short_key(left: int, right: int) -> int:
    """Number the pairs that can be new at the same time: two bytes, or the newest token and a neighbour."""
    if max(left, right) < BYTES:
        return left * BYTES + right
    return 2 * min(left, right) + (left < right)

"""An index of the word n-grams of benchmarks' items, and the search for them in documents.

An n-gram's key is a polynomial of its words' hashes, so moving on by one word takes two multiplications.
Nearly every place in a document is ruled out by one look at a Bloom filter of the n-grams' first words.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, offsets_of
from prep.compiled import compiled, inlined
from prep.transforms.word_hashes import BASE, IDEOGRAPHS, Hashes, hash_words

WORDS_FOR_EACH_TELLING_ONE = 3
"""An n-gram says nothing unless a third of its words are telling, and differ from each other."""
UNTELLING_WORDS = """
    a b c d e f g h i j k l m n o p q r s t u v w x y z
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty monday tuesday wednesday thursday friday saturday sunday
    january february march april may june july august september october november december
"""
"""Like numbers, these come in runs that anyone might write."""
MOST_WORDS_MATCHED_WHOLE = 50
"""Of a longer text that has no telling n-gram, only so many are compared."""
BOILERPLATE_ITEMS, BOILERPLATE_SHARE = 10, 0.01
"""An n-gram that more items of one benchmark have, by both measures, is its template and not an item."""
FILTER_BITS_FOR_A_KEY = 16


def _hashes_of(text: str) -> Hashes:
    return hash_words(pa.array([text], pa.large_string())).hashes


@cache
def _ideographs() -> Hashes:
    return _hashes_of("".join(chr(code) for start, stop in IDEOGRAPHS for code in range(start, stop)))


class Ngrams(NamedTuple):
    keys: Hashes
    anchors: Hashes
    """The key of each one's first words: as many as the shortest n-gram may have."""
    items: NDArray[np.int32]

    @classmethod
    def of(
        cls, texts: pa.LargeStringArray, items: NDArray[np.int32], shortest: int, longest: int
    ) -> "Ngrams":
        """Return one benchmark's n-grams of `longest` words.

        A text that has none, because it is short or mostly arithmetic, may still give one: all of it.
        """
        words = hash_words(texts, keep_digits=True)
        is_telling = ~(words.is_number | np.isin(words.hashes, _hashes_of(UNTELLING_WORDS)))
        # A Chinese character is hashed as a word, but says about half as much as one.
        halves = offsets_of(2 - np.isin(words.hashes, _ideographs()))
        ends = np.searchsorted(halves, halves[:-1] + 2 * longest)
        long_enough = np.flatnonzero(np.diff(halves[words.offsets]) >= 2 * shortest)
        keys, anchors, owners = _cut(
            words.hashes, is_telling, ends, words.offsets, long_enough, shortest, longest
        )
        return cls(keys, anchors, items[owners])

    def distinctive(self, item_count: int) -> "Ngrams":
        """Keep each n-gram once for each item that has it, and leave out the benchmark's boilerplate."""
        ordered = self._take(np.lexsort((self.items, self.keys)))
        is_new = np.ones(len(self.keys), np.bool_)
        is_new[1:] = (np.diff(ordered.keys) != 0) | (np.diff(ordered.items) != 0)
        distinct = ordered._take(is_new)
        _, sharers = np.unique(distinct.keys, return_counts=True)
        is_rare = sharers <= max(BOILERPLATE_ITEMS, BOILERPLATE_SHARE * item_count)
        return distinct._take(np.repeat(is_rare, sharers))

    @classmethod
    def join(cls, several: list["Ngrams"]) -> "Ngrams":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    def _take(self, which: Int64s | Flags) -> "Ngrams":
        return Ngrams(self.keys[which], self.anchors[which], self.items[which])


class Overlaps(NamedTuple):
    """One entry for each pair of a text and an item that share an n-gram, in the order of the texts."""

    texts: list[int]
    items: list[int]
    ngrams: list[int]
    """At how many places the text has an n-gram of the item."""


@dataclass(frozen=True)
class NgramIndex:
    keys: Hashes
    """Sorted."""
    items: NDArray[np.int32]
    bloom_filter: Hashes
    """Of the keys and their anchors."""
    shortest: int
    longest: int
    item_count: int

    @classmethod
    def of(cls, ngrams: Ngrams, shortest: int, longest: int) -> "NgramIndex":
        members = np.concatenate([ngrams.anchors, ngrams.keys])
        bloom_filter = np.zeros(1 << (len(members) * FILTER_BITS_FOR_A_KEY // 64).bit_length(), np.uint64)
        _fill(bloom_filter, members)
        longest = max(2 * longest, MOST_WORDS_MATCHED_WHOLE)  # Chinese n-grams have twice as many words.
        order = np.argsort(ngrams.keys, kind="stable")
        item_count = int(ngrams.items.max(initial=0)) + 1
        return cls(ngrams.keys[order], ngrams.items[order], bloom_filter, shortest, longest, item_count)

    def search(self, texts: pa.LargeStringArray) -> Overlaps:
        words = hash_words(texts, keep_digits=True)
        tables = self.keys.view(), self.items.view(), self.bloom_filter.view()
        for table in tables:  # As Ray's shared arrays are. numba would compile once for each kind.
            table.flags.writeable = False
        sizes = self.shortest, self.longest, self.item_count
        return Overlaps(*_search(words.hashes, words.offsets, *tables, *sizes))


@inlined
def _key(words: Hashes, start: int, length: int) -> np.uint64:
    key = np.uint64(0)
    for at in range(start, start + length):
        key = key * BASE + words[at]
    return key


@inlined
def _place_in(bloom_filter: Hashes, key: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return a cell of the filter, and two bits of it."""
    one, last = np.uint64(1), np.uint64(63)
    bits = one << (key >> np.uint64(58)) | one << (key >> np.uint64(52) & last)
    return key >> np.uint64(16) & np.uint64(len(bloom_filter) - 1), bits


@inlined
def _may_hold(bloom_filter: Hashes, key: np.uint64) -> bool:
    cell, bits = _place_in(bloom_filter, key)
    return bool(bloom_filter[cell] & bits == bits)


@compiled
def _fill(bloom_filter: Hashes, keys: Hashes) -> None:
    for key in keys:
        cell, bits = _place_in(bloom_filter, key)
        bloom_filter[cell] |= bits


@inlined
def _distinct_telling_words(words: Hashes, is_telling: Flags, start: int, length: int) -> int:
    count = 0
    for at in range(start, start + length):
        is_first = is_telling[at]
        for earlier in range(start, at):
            is_first &= words[earlier] != words[at]
        count += is_first
    return count


@compiled
def _cut(
    words: Hashes,
    is_telling: Flags,
    ends: Int64s,
    offsets: Int64s,
    texts: Int64s,
    shortest: int,
    longest: int,
) -> tuple[Hashes, Hashes, Int64s]:
    """Return the key, the anchor and the text of each n-gram of these texts that says something.

    `ends` has, for each word, where the n-gram that starts with it would end.
    """
    keys, anchors, owners = np.empty_like(words), np.empty_like(words), np.empty(len(words), np.int64)
    count = 0
    for text in texts:
        first, stop, count_before = offsets[text], offsets[text + 1], count
        for start in range(first, stop):
            if ends[start] > stop:
                break
            length = ends[start] - start
            telling = _distinct_telling_words(words, is_telling, start, length)
            if telling * WORDS_FOR_EACH_TELLING_ONE >= longest:
                keys[count], anchors[count] = _key(words, start, length), _key(words, start, shortest)
                count += 1
        if count == count_before:
            length = min(stop - first, max(2 * longest, MOST_WORDS_MATCHED_WHOLE))
            telling = _distinct_telling_words(words, is_telling, first, length)
            if telling * WORDS_FOR_EACH_TELLING_ONE >= shortest:
                keys[count], anchors[count] = _key(words, first, length), _key(words, first, shortest)
                count += 1
        owners[count_before:count] = text
    return keys[:count], anchors[:count], owners[:count]


@compiled
def _search(
    words: Hashes,
    offsets: Int64s,
    keys: Hashes,
    items: NDArray[np.int32],
    bloom_filter: Hashes,
    shortest: int,
    longest: int,
    item_count: int,
) -> tuple[list[int], list[int], list[int]]:
    found_texts, found_items, ngrams = [0][:0], [0][:0], [0][:0]  # Empty lists whose type numba can tell.
    latest = np.full(item_count, -1)  # Each item's last entry in these.
    leaving = np.uint64(1)
    for _ in range(shortest - 1):
        leaving *= BASE
    for text in range(len(offsets) - 1):
        first, stop = offsets[text], offsets[text + 1]
        rest = _key(words, first, min(shortest - 1, stop - first))
        for start in range(first, stop - shortest + 1):
            key = rest * BASE + words[start + shortest - 1]
            rest = key - words[start] * leaving
            if not _may_hold(bloom_filter, key):
                continue
            for end in range(start + shortest, min(start + longest, stop) + 1):
                at = np.searchsorted(keys, key) if _may_hold(bloom_filter, key) else len(keys)
                while at < len(keys) and keys[at] == key:
                    item = int(items[at])
                    if latest[item] < 0 or found_texts[latest[item]] != text:
                        latest[item] = len(ngrams)
                        found_texts.append(text)
                        found_items.append(item)
                        ngrams.append(0)
                    ngrams[latest[item]] += 1
                    at += 1
                key = key * BASE + words[min(end, stop - 1)]
    return found_texts, found_items, ngrams

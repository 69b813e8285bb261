"""Counts words in a hash table, whose size follows the distinct words and not the text.

An entry holds a word's first 16 bytes beside its count. So counting nearly any word reads one cache line, and
those of the next few words are fetched meanwhile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s, offsets_of
from prep.compiled import compiled, inlined
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.kernel.intrinsics import load_integers, mix, prefetch
from prep.tokenizer.kernel.view import View, zeros

KEY_BYTES = 16
LOW, HIGH, PLACE, COUNT = range(ENTRY := 4)
"""An entry: two halves of the key, `start << 32 | size` of the word in the table's text, and its count."""
_SIZE = 0xFFFFFFFF
_WORDS, _BYTES = range(2)
_BURST = 32
_FIRST_ENTRIES = 1 << 19
_BYTES_FOR_AN_ENTRY = 8
_LOW_FACTOR, _HIGH_FACTOR = 0x243F6A8885A308D3, 0x452821E638D01377
_KEY_MASKS = b"".join((b"\xff" * size).ljust(KEY_BYTES, b"\0") for size in range(KEY_BYTES + 1))


@dataclass(frozen=True)
class WordCounts:
    """Distinct words, in the order in which they first occurred."""

    text: UInt8s
    """The words, end to end."""
    sizes: Int64s
    counts: Int64s


class _WordTable(NamedTuple):
    entries: View
    """Open addressing, and at most half full. A free entry's count is 0."""
    text: View
    used: View
    """How many words it has, and how many bytes of `text` they take."""
    key_masks: View
    hashes: View
    """Of the words of a burst."""


class WordCounter:
    def __init__(self) -> None:
        self._table = _new_table(_FIRST_ENTRIES, _BYTES_FOR_AN_ENTRY * _FIRST_ENTRIES)

    @property
    def distinct_bytes(self) -> int:
        return self._table.used[_BYTES]

    def add(self, text: UInt8s, bounds: Int64s, times: Int64s | int = 1) -> None:
        """Count each word between two neighbouring bounds, so many times."""
        counts = np.full(len(bounds) - 1, times) if isinstance(times, int) else times
        words, done = (View(text), View(bounds), View(counts)), 0
        while (done := _add_words(self._table, *words, done)) < len(counts):
            self._grow(int(bounds[done + 1] - bounds[done]))

    def merge(self, other: WordCounts) -> None:
        self.add(other.text, offsets_of(other.sizes), other.counts)

    def counts(self) -> WordCounts:
        entries = self._table.entries.array.reshape(-1, ENTRY)
        filled = np.flatnonzero(entries[:, COUNT])
        filled = filled[np.argsort(entries[filled, PLACE])]
        text = self._table.text.array[: self.distinct_bytes].copy()
        return WordCounts(text, entries[filled, PLACE] & _SIZE, entries[filled, COUNT])

    def _grow(self, next_word_bytes: int) -> None:
        old = self._table
        entries, words = old.entries.size // ENTRY, old.used[_WORDS]
        entries *= 2 if 2 * words >= entries else 1
        text_bytes = max(_BYTES_FOR_AN_ENTRY * entries, 2 * (self.distinct_bytes + next_word_bytes))
        self._table = _new_table(entries, text_bytes)
        self._table.text.array[: old.used[_BYTES]] = old.text.array[: old.used[_BYTES]]
        self._table.used.array[:] = old.used.array
        _move_entries(old, self._table)


def _new_table(entries: int, text_bytes: int) -> _WordTable:
    return _WordTable(
        zeros(ENTRY * entries, np.int64),
        zeros(text_bytes, np.uint8),
        View(np.zeros(2, np.int64)),
        View(np.frombuffer(_KEY_MASKS, np.int64)),
        View(np.zeros(_BURST, np.int64)),
    )


@compiled
def _add_words(table: _WordTable, text: View, bounds: View, counts: View, first: int) -> int:
    """Count the words from `first` on. Return the first for which there is no room, or else their number."""
    for burst in range(first, counts.size, _BURST):
        stop = min(burst + _BURST, counts.size)
        for word in range(burst, stop):
            table.hashes[word - burst] = _hash(table, text, bounds[word], bounds[word + 1])
            prefetch(table.entries, _entry_at(table, ENTRY * table.hashes[word - burst]))
        for word in range(burst, stop):
            start, end = bounds[word], bounds[word + 1]
            entry = _find(table, text, start, end, table.hashes[word - burst])
            if not table.entries[entry + COUNT] and not _insert(table, entry, text, start, end):
                return word
            table.entries[entry + COUNT] += counts[word]
    return counts.size


@compiled
def _move_entries(old: _WordTable, new: _WordTable) -> None:
    for source in range(0, old.entries.size, ENTRY):
        if old.entries[source + COUNT]:
            start, size = old.entries[source + PLACE] >> 32, old.entries[source + PLACE] & _SIZE
            entry = _entry_at(new, ENTRY * _hash(old, old.text, start, start + size))
            while new.entries[entry + COUNT]:
                entry = _entry_at(new, entry + ENTRY)
            for field in range(ENTRY):
                new.entries[entry + field] = old.entries[source + field]


@inlined
def _key(table: _WordTable, text: View, start: int, end: int) -> tuple[int, int]:
    """Return a word's first 16 bytes, padded with zeros."""
    low, high = load_integers(text, start)
    size = min(end - start, KEY_BYTES)
    return low & table.key_masks[2 * size], high & table.key_masks[2 * size + 1]


@inlined
def _hash(table: _WordTable, text: View, start: int, end: int) -> int:
    hashed = end - start
    for piece in range(start, end, KEY_BYTES):
        low, high = _key(table, text, piece, end)
        hashed = mix(low ^ _LOW_FACTOR, high ^ _HIGH_FACTOR ^ hashed * _LOW_FACTOR)
    return hashed


@inlined
def _entry_at(table: _WordTable, position: int) -> int:
    return position & table.entries.size - 1


@inlined
def _find(table: _WordTable, text: View, start: int, end: int, hashed: int) -> int:
    """Return the word's entry, or the free one where it belongs."""
    low, high = _key(table, text, start, end)
    entries, entry = table.entries, _entry_at(table, ENTRY * hashed)
    while entries[entry + COUNT]:
        place = entries[entry + PLACE]
        difference = entries[entry + LOW] ^ low | entries[entry + HIGH] ^ high | place & _SIZE ^ end - start
        done = KEY_BYTES
        while not difference and start + done < end:
            difference = text[start + done] ^ table.text[(place >> 32) + done]
            done += 1
        if not difference:
            break
        entry = _entry_at(table, entry + ENTRY)
    return entry


@inlined
def _insert(table: _WordTable, entry: int, text: View, start: int, end: int) -> bool:
    """Give a free entry to a word, if the table has room."""
    used, size = table.used, end - start
    if 2 * ENTRY * used[_WORDS] >= table.entries.size or used[_BYTES] + size > table.text.size:
        return False
    for at in range(size):
        table.text[used[_BYTES] + at] = text[start + at]
    table.entries[entry + LOW], table.entries[entry + HIGH] = _key(table, text, start, end)
    table.entries[entry + PLACE] = used[_BYTES] << 32 | size
    used[_WORDS] += 1
    used[_BYTES] += size
    return True

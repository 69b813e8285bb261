"""A fixed map from two integers to a third, whose look-up has no branch and reads one entry.

It holds the merges, the tries of tokens, and SentencePiece's joinable characters. Most look-ups are for
an absent pair, which probing is slow to find out. So the hash is perfect: keys fall into small buckets, and
each bucket has a *pilot*, found by trial, that sends its keys to free slots (Pibiri and Trani's PTHash).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prep.arrays import Int64s
from prep.compiled import Arrays, inlined
from prep.tokenizer.kernel.intrinsics import choose, shift_down
from prep.tokenizer.kernel.view import View, on_huge_pages

# An entry is left, right and value in 64 bits.
KEY_BITS = 21
VALUE_BITS = 22
NOTHING = (1 << KEY_BITS) - 1
"""A key that is in no pair."""
ABSENT = (1 << VALUE_BITS) - 1
"""The value of a pair that is not in the map; larger than any real value."""

_BUCKET_FACTOR = 0x5851F42D4C957F2D
_SLOT_FACTOR = 0x2545F4914F6CDD1D
_KEYS_PER_BUCKET = 3
_LOAD = 0.8


class PairMap(NamedTuple):
    pilots: View
    entries: View


@inlined
def look_up(pairs: PairMap, key: int) -> int:
    """Return the pair's value, or ABSENT."""
    return value_in(pairs, slot_of(pairs, key), key)


@inlined
def pair_key(left: int, right: int) -> int:
    return left << KEY_BITS | right


@inlined
def slot_of(pairs: PairMap, key: int) -> int:
    hashed = key * _BUCKET_FACTOR
    pilot = pairs.pilots[shift_down(hashed, 32) * pairs.pilots.size >> 32]
    slot: int = shift_down((hashed ^ pilot) * _SLOT_FACTOR, 32) * pairs.entries.size >> 32
    return slot


@inlined
def value_in(pairs: PairMap, slot: int, key: int) -> int:
    entry = pairs.entries[slot]
    value: int = choose(shift_down(entry, VALUE_BITS) == key, entry & ABSENT, ABSENT)
    return value


def build_pairs(rows: ArrayLike) -> tuple[NDArray[np.uint16], Int64s]:
    """Return the pilots and entries for rows of (left, right, value). No pair may come twice."""
    left, right, values = np.asarray(rows, np.int64).reshape(-1, 3).T.astype(np.uint64)
    keys = left << KEY_BITS | right
    hashed = keys * _BUCKET_FACTOR
    pilots = np.zeros(len(keys) // _KEYS_PER_BUCKET + 1, np.uint16)
    entries = np.full(int(len(keys) / _LOAD) + 64, -1, np.int64)
    packed = (keys << VALUE_BITS | values).view(np.int64)

    buckets = _scale(hashed, len(pilots))
    order = np.argsort(buckets, kind="stable")
    sizes = np.bincount(buckets)[buckets[order]]
    claims = np.zeros(len(entries), np.int64)
    # Large buckets are the hardest to place, so they go first. Those of one size are tried together.
    for size in np.unique(sizes)[::-1]:
        waiting = order[sizes == size].reshape(-1, size)
        for pilot in range(1 << 16):
            slots = _scale((hashed[waiting] ^ pilot) * _SLOT_FACTOR, len(entries))
            free = np.flatnonzero((entries[slots] == -1).all(axis=1))
            claims[slots[free]] = waiting[free]
            placed = free[(claims[slots[free]] == waiting[free]).all(axis=1)]
            entries[slots[placed]] = packed[waiting[placed]]
            pilots[buckets[waiting[placed, 0]]] = pilot
            waiting = np.delete(waiting, placed, axis=0)
            if not len(waiting):
                break
        else:
            raise ValueError("No pilot places these pairs: is one listed twice?")
    return pilots, entries


def _scale(hashed: NDArray[np.uint64], size: int) -> Int64s:
    return ((hashed >> 32) * size >> 32).astype(np.int64)


def pair_tables(name: str, rows: ArrayLike) -> Arrays:
    """Return the arrays of a `PairMap`, named for a tokenizer's tables."""
    return dict(zip([f"{name}.pilots", f"{name}.entries"], build_pairs(rows), strict=True))


def load_pairs(tables: Arrays, name: str) -> PairMap:
    return PairMap(on_huge_pages(tables[f"{name}.pilots"]), on_huge_pages(tables[f"{name}.entries"]))

"""A seeded permutation of any size. Each position is computed by itself, so the order takes no memory.

A Feistel network permutes all numbers of a given bit width. A result that is too large goes through it again
until it fits, which keeps it a permutation. Saved states rely on this order, so it must never change.
"""

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.fingerprint import GOLDEN_RATIO, split_mix

ROUNDS = 8
FEWEST_HALF_BITS = 3
"""Narrower halves reach too few of the possible orders."""

Words = NDArray[np.uint64]


def shuffled(positions: Int64s, count: int, seed: int) -> Int64s:
    """Return the items at these positions of an endless stream: `count` items, in a new order each epoch."""
    epochs, items = np.divmod(positions.astype(np.uint64), np.uint64(count))
    keys = split_mix(split_mix(np.array([seed % (1 << 64)], np.uint64)) + epochs)
    half_bits = max(FEWEST_HALF_BITS, ((count - 1).bit_length() + 1) // 2)
    waiting = np.arange(len(items))
    while len(waiting):
        items[waiting] = _feistel(items[waiting], keys[waiting], half_bits)
        waiting = waiting[items[waiting] >= count]
    return np.asarray(items, np.int64)


def _feistel(values: Words, keys: Words, half_bits: int) -> Words:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for round_ in range(ROUNDS):
        left, right = right, left ^ (split_mix(keys + (right * ROUNDS + round_) * GOLDEN_RATIO) & mask)
    return np.asarray(left << half_bits | right, np.uint64)

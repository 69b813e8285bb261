"""Seeded order. It is our own, since libraries change theirs between versions."""

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.fingerprint import fingerprint


def random_ranks(numbers: NDArray[np.integer], *key: object) -> NDArray[np.uint64]:
    """Give each number 64 random bits that depend on it and on `key` alone.

    This is SplitMix64, a bijection, so no two numbers tie.
    """
    seed = np.uint64(int(fingerprint(*key)[:16], 16))
    ranks = seed + (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    ranks = (ranks ^ (ranks >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    ranks = (ranks ^ (ranks >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(ranks ^ (ranks >> np.uint64(31)))


def permutation(count: int, *key: object) -> Int64s:
    """Return the numbers below `count` in an order that depends on `key` alone."""
    return np.argsort(random_ranks(np.arange(count), *key))

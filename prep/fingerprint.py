"""Stable hashes of values, and the seeded orders that are derived from them.

Fingerprints name finished work in storage. The shuffle is our own, since libraries change theirs between
versions and ours decides stored bytes.
"""

import hashlib

import numpy as np
import orjson
from numpy.typing import NDArray

from prep.arrays import Int64s

FINGERPRINT_LENGTH = 32
GOLDEN_RATIO = 0x9E3779B97F4A7C15


def fingerprint(*values: object) -> str:
    """Hash JSON-like values, arrays and dataclasses to 128 bits, alike on every machine."""
    data = orjson.dumps(values, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    return hashlib.sha256(data).hexdigest()[:FINGERPRINT_LENGTH]


def split_mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64. It is a bijection, so different words give different results."""
    words = words + GOLDEN_RATIO
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return np.asarray(words ^ (words >> 31), np.uint64)


def random_ranks(numbers: NDArray[np.integer], *key: object) -> NDArray[np.uint64]:
    """Give each number 64 random bits that depend on it and on `key` alone. No two numbers tie."""
    return split_mix(np.uint64(int(fingerprint(*key)[:16], 16)) + numbers.astype(np.uint64) * GOLDEN_RATIO)


def permutation(count: int, *key: object) -> Int64s:
    """Return the numbers below `count` in an order that depends on `key` alone."""
    return np.argsort(random_ranks(np.arange(count), *key))

"""MinHash signatures, compiled.

Each of `bands * rows` hash functions is applied to every word n-gram of a text, and its least value is kept.
Two texts agree in one such value with a probability equal to the Jaccard similarity of their n-grams. A band
is a hash of `rows` of the values. All of it is integer arithmetic, so every CPU gives the same result.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, cut_by_weight, string_buffers
from prep.compiled import compiled, inlined
from prep.fingerprint import random_ranks
from prep.transforms.word_hashes import BASE, Hashes, hash_words, scramble

Uint32s = NDArray[np.uint32]

BYTES_AT_A_TIME = 1 << 18
"""So that the words' hashes are still in the CPU's cache when they are signed."""
LANES = 64
"""The functions are padded to a multiple of this, so that the vector loop over them leaves no remainder."""


def sign(texts: pa.LargeStringArray, ngram: int, bands: int, rows: int) -> Hashes:
    """Return a row of bands for each text. It is all zeros for a text of fewer than `ngram` words."""
    functions = np.arange(-(-bands * rows // LANES) * LANES)
    factors = random_ranks(functions, "minhash").astype(np.uint32) | np.uint32(1)
    signatures = np.zeros((len(texts), bands), np.uint64)
    for cut in cut_by_weight(np.diff(string_buffers(texts)[0]), BYTES_AT_A_TIME):
        words = hash_words(texts[cut])
        _sign(words.hashes, words.offsets, ngram, factors, rows, signatures[cut])
    return signatures


@compiled
def _sign(
    words: Hashes, offsets: Int64s, ngram: int, factors: Uint32s, rows: int, signatures: Hashes
) -> None:
    least, grams = np.empty_like(factors), np.empty(len(words), np.uint64)
    count = max(0, len(words) - ngram + 1)
    grams[:] = 0
    for place in range(ngram):
        following = words[place:]
        for at in range(count):
            grams[at] = grams[at] * BASE + following[at]
    for at in range(count):
        grams[at] = scramble(grams[at])

    for text in range(len(signatures)):
        first, last = offsets[text], offsets[text + 1] - ngram
        if last < first:
            continue
        least[:] = 0xFFFFFFFF
        # Four n-grams a pass, which saves loads and stores. To take the last one again changes no minimum.
        for at in range(first, last + 1, 4):
            a, b, c, d = (
                grams[at],
                grams[min(at + 1, last)],
                grams[min(at + 2, last)],
                grams[min(at + 3, last)],
            )
            for function in range(len(factors)):
                factor = factors[function]
                one, other = min(_hash(a, factor), _hash(b, factor)), min(_hash(c, factor), _hash(d, factor))
                least[function] = min(least[function], min(one, other))
        for band in range(signatures.shape[1]):
            value = np.uint64(0)
            for function in range(band * rows, (band + 1) * rows):
                value = scramble(value + BASE + least[function])
            signatures[text, band] = value


@inlined
def _hash(gram: np.uint64, factor: np.uint32) -> np.uint32:
    """One 32-bit multiplication. All 64 bits of the n-gram count, or short texts would match by chance."""
    return np.uint32(np.uint32(gram) * factor + np.uint32(gram >> np.uint64(32)))

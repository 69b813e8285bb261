"""Neighbours within a document, against the output's canonical mask."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from prep.arrays import Int64s, Tokens
from prep.mask import GPT2_WRONG_BITS, first_forbidden, load_mask
from prep.mask.build import Mask

_LOADING = threading.Lock()


@dataclass(frozen=True)
class ForbiddenPair:
    shard: str
    place: str
    """Of the second token."""
    ids: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.place} is {self.ids[1]}, which the mask forbids after {self.ids[0]}"


@dataclass(frozen=True)
class StoredMask:
    uri: str
    sha256: str

    @property
    def bits(self) -> Mask:
        with _LOADING:
            return _load(self)

    def forbidden(self, tokens: Tokens, seams: Int64s) -> Iterator[int]:
        """Yield each position, but for the seams, whose token may not follow the one before it."""
        bits, start = self.bits, 0
        while (found := first_forbidden(bits, tokens[start:], seams - start)) is not None:
            yield (start := start + found)

    def is_wrong_about(self, ids: tuple[int, int]) -> bool:
        """Whether this is GPT-2's published mask, and the pair one of those that it should not forbid."""
        if ids not in GPT2_WRONG_BITS:
            return False
        known = np.array(list(GPT2_WRONG_BITS), np.uint32).ravel()
        # Its mark is that it has all of those bits.
        return len(list(self.forbidden(known, np.arange(0, len(known), 2)))) == len(GPT2_WRONG_BITS)


@lru_cache(maxsize=1)
def _load(mask: StoredMask) -> Mask:
    """A process fetches a mask once, however many shards it checks."""
    return load_mask(mask.uri)

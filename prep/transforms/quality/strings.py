"""A hash set of slices of one text. It holds lines, n-grams, stop words and spaCy's special cases.

Slices with equal hashes are compared byte by byte, so a collision never changes a result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.tokenizer.engine import as_texts, joined_text
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.text import length

KEY_BYTES = 16
ABSENT = -1
_LOW_FACTOR, _HIGH_FACTOR = 0x243F6A8885A308D3, 0x452821E638D01377
_SPARSE_SLICES = 1 << 16
"""A set has at least 4 slots for each of so many slices, which is fast, and 2 for each further one."""


class Slices(NamedTuple):
    """Slice `i` is the text from `bounds[i]` to `bounds[i + width]`."""

    text: View
    bounds: View
    width: int
    slots: View
    """Open addressing. A slot holds a slice's number plus 1, or else 0."""
    mask: int


def new_slots(most_slices: int) -> View:
    return View(np.empty(8 * (most_slices + 1), np.uint32))


def set_of(strings: Sequence[str]) -> Slices:
    text, bounds = joined_text(as_texts(strings))
    whole, ends, slots = View(text), View(bounds), new_slots(len(strings))
    return Slices(whole, ends, 1, slots, _add_all(whole, ends, slots))


@compiled
def _add_all(text: View, bounds: View, slots: View) -> int:
    slices = empty_set(text, bounds, 1, slots, bounds.size - 1)
    for number in range(bounds.size - 1):
        add(slices, number)
    return slices.mask


@inlined
def empty_set(text: View, bounds: View, width: int, slots: View, most_slices: int) -> Slices:
    size: int = 2 << simd.highest_bit(2 * (most_slices + min(most_slices, _SPARSE_SLICES)) + 1)
    for slot in range(size):
        slots[slot] = 0
    return Slices(text, bounds, width, slots, size - 1)


@inlined
def key_at(text: View, at: int, end: int) -> tuple[int, int]:
    """Return up to 16 bytes, inverted and padded with zeros. UTF-8 has no 0xFF, so sizes never collide."""
    low, high = simd.load_integers(text, at)
    bits = 8 * (end - at)
    low_mask = simd.choose(bits >= 64, -1, (1 << (bits & 63)) - 1)
    high_mask = simd.choose(bits >= 128, -1, simd.choose(bits >= 64, (1 << (bits & 63)) - 1, 0))
    return ~low & low_mask, ~high & high_mask


@inlined
def hash_key(low: int, high: int) -> int:
    hashed: int = simd.mix(low ^ _LOW_FACTOR, high ^ _HIGH_FACTOR)
    return hashed


@subroutine
def are_equal(text: View, at: int, other: View, other_at: int, size: int) -> bool:
    for step in range(0, size, KEY_BYTES):
        if key_at(text, at + step, at + size) != key_at(other, other_at + step, other_at + size):
            return False
    return True


@inlined
def _slot_of(slices: Slices, text: View, at: int, end: int) -> int:
    """Return the slot that holds an equal slice, or else the empty one where it belongs."""
    hashed, piece = 0, at
    while piece < end:
        low, high = key_at(text, piece, end)
        hashed, piece = hash_key(low ^ hashed, high), piece + KEY_BYTES
    slot = hashed >> 20 & slices.mask
    while slices.slots[slot]:
        held = slices.slots[slot] - 1
        start = slices.bounds[held]
        size = slices.bounds[held + slices.width] - start
        if size == end - at and are_equal(text, at, slices.text, start, size):
            break
        slot = slot + 1 & slices.mask
    return slot


@subroutine
def number_of(slices: Slices, text: View, at: int, end: int) -> int:
    """Return the number of the slice that equals this text, or `ABSENT`."""
    return slices.slots[_slot_of(slices, text, at, end)] - 1


@inlined
def add(slices: Slices, number: int) -> int:
    """Add a slice unless an equal one is there. Return the number of the one that the set holds."""
    slot = _slot_of(slices, slices.text, slices.bounds[number], slices.bounds[number + slices.width])
    if not slices.slots[slot]:
        slices.slots[slot] = number + 1
    return slices.slots[slot] - 1


@subroutine
def count_repeats(text: View, bounds: View, count: int, slots: View) -> tuple[int, int]:
    """`bounds` has a start and an end for each piece. Count those that repeat one, and their characters."""
    seen, repeats, characters = empty_set(text, bounds, 1, slots, count), 0, 0
    for number in range(0, 2 * count, 2):
        if add(seen, number) != number:
            repeats += 1
            characters += length(text, bounds[number], bounds[number + 1])
    return repeats, characters

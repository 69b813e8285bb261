"""What the split rules share: their view of the text, and the loop that drives them.

Each rule is written twice. `word_end` follows its regular expression, one character at a time. `starts` gets
a window of 64 bytes as bit masks, and finds nearly all word starts with a few shifts. Where that would be
hard it marks the position as in doubt, and `word_end` decides.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prep.compiled import inlined
from prep.errors import UserError
from prep.tokenizer.characters import DIGIT, LETTER, LOWER, NUMBER, SYMBOL, UPPER, WHITE
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.pairs import PairMap
from prep.tokenizer.kernel.text import FIRST_CONTINUATION, FIRST_LEAD, TEXT, character, multibyte_character
from prep.tokenizer.kernel.view import View

TAB, RETURN, SPACE = b"\t\r "

# Windows overlap, so that a rule needs no state: it may look one byte ahead and four back. (The window has
# three more before those, since the first bytes may belong to a character that began outside it.)
BEHIND = 7
STRIDE = 56
STRIDE_MASK = (1 << STRIDE) - 1
WINDOW_KINDS = 64 + 4
_MOST_BYTES = (1 << 32) - (1 << 16)
"""Positions are kept in 32 bits."""


def new_bitmap(size: int) -> UInt8s:
    """Return a bit for each byte, of which only the end's is set. Rules write 64 at once, so it is padded."""
    if size > _MOST_BYTES:
        raise UserError("The kernel takes under 4 GiB of text at once. Split the largest document.")
    bitmap = np.zeros(8 * (size // 64 + 2), np.uint8)
    bitmap[size >> 3] = 1 << (size & 7)
    return bitmap


class Scan(NamedTuple):
    text: View
    kinds: View
    """By code point."""
    window_kinds: View
    """Room for the kind of each byte of a window."""
    joinable: PairMap
    """The pairs of neighbouring characters that some merge joins. Only SentencePiece's rule uses them."""
    ascii_joinable: View
    """The same for ASCII, as a flag for each `left << 7 | right`."""


class WindowMasks(NamedTuple):
    """Masks with a bit for each byte, the first byte lowest. So `mask << 1` means "follows such a byte".

    Every byte of a multi-byte character has that character's kind. Bytes outside the segment are in no mask.
    """

    bytes: simd.Vector
    inside: int
    multibyte: int
    first: int
    """The first byte of each character."""
    letter: int
    number: int
    white: int
    other: int
    digit: int
    upper: int
    lower: int


@inlined
def bits_within(base: int, start: int, end: int) -> int:
    """Return a bit for each of the 64 positions from `base` that is in a range. At least one must be."""
    bits: int = -1 << max(start - base, 0) & simd.shift_down(-1, max(base + 64 - end, 0))
    return bits


@inlined
def read_window(scan: Scan, base: int, start: int, end: int, digits: bool) -> WindowMasks:
    data = simd.load_text(scan.text, base)
    inside = bits_within(base, start, end)
    multibyte = simd.having(data, 0x80) & inside
    first = inside & ~simd.between(data, FIRST_CONTINUATION, FIRST_LEAD - 1)
    upper = simd.between(data, ord("A"), ord("Z")) & inside
    lower = simd.between(data, ord("a"), ord("z")) & inside
    white = (simd.equal(data, SPACE) | simd.between(data, TAB, RETURN)) & inside
    ascii_digit = simd.between(data, ord("0"), ord("9")) & inside
    letter, number, digit = upper | lower, 0 if digits else ascii_digit, ascii_digit if digits else 0
    if multibyte:
        leads = multibyte & first
        while leads:
            at = simd.lowest_bit(leads)
            leads &= leads - 1
            simd.fill(scan.window_kinds, at, scan.kinds[multibyte_character(scan.text, base + at)[0]], 4)
        kinds = simd.load(scan.window_kinds, 0, 64)
        letter |= simd.having(kinds, LETTER) & multibyte
        number |= simd.having(kinds, NUMBER) & multibyte
        white |= simd.having(kinds, WHITE) & multibyte
        digit |= simd.having(kinds, DIGIT) & multibyte if digits else 0
        upper |= simd.having(kinds, UPPER) & multibyte
        lower |= simd.having(kinds, LOWER) & multibyte
    other = inside & ~(letter | number | white | digit)
    return WindowMasks(data, inside, multibyte, first, letter, number, white, other, digit, upper, lower)


@inlined
def peek(scan: Scan, at: int, end: int) -> tuple[int, int]:
    """Return the kind of the character at a position, and where the next begins. The end has no kind."""
    if at >= end:
        return 0, at
    code_point, width = character(scan.text, at)
    return scan.kinds[code_point], min(at + width, end)


@inlined
def skip(scan: Scan, at: int, end: int, kinds: int) -> int:
    """Return the end of a run of characters that have any of the kinds."""
    while True:
        kind, after = peek(scan, at, end)
        if not kind & kinds:
            return at
        at = after


@inlined
def mark_segments(
    scan: Scan,
    bounds: View,
    ids: View,
    bitmap: View,
    starts: Callable[[WindowMasks], tuple[int, int]],
    word_end: Callable[[Scan, int, int], int],
    digits: bool,
) -> None:
    """Mark the start of each segment, and of each word in those that are text."""
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        bitmap[start >> 3] |= 1 << (start & 7)
        if ids[segment] != TEXT:
            continue
        settled = start
        for at in range(start & ~7, end, STRIDE):
            window = read_window(scan, at - BEHIND, start, end, digits)
            sure, doubts = starts(window)
            simd.set_bits(bitmap, at >> 3, (sure & ~doubts & window.first) >> BEHIND & STRIDE_MASK)
            doubts = (doubts & window.first) >> BEHIND & STRIDE_MASK
            while doubts:
                doubt = at + simd.lowest_bit(doubts)
                doubts &= doubts - 1
                if doubt > settled:
                    settled = _mark_before(bitmap, doubt)
                while settled < doubt:
                    settled = word_end(scan, settled, end)
                    bitmap[settled >> 3] |= 1 << (settled & 7)


@inlined
def mark_delimited(
    scan: Scan, bounds: View, ids: View, bitmap: View, starts: Callable[[WindowMasks, int], int]
) -> None:
    """Like `mark_segments`, for a rule that cuts at single characters, and so is never in doubt.

    `starts` also gets the bytes of the multi-byte characters that have the flag SYMBOL.
    """
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        bitmap[start >> 3] |= 1 << (start & 7)
        if ids[segment] != TEXT:
            continue
        for at in range(start & ~7, end, STRIDE):
            window = read_window(scan, at - BEHIND, start, end, False)
            marks = simd.having(simd.load(scan.window_kinds, 0, 64), SYMBOL) & window.multibyte
            simd.set_bits(bitmap, at >> 3, (starts(window, marks) & window.first) >> BEHIND & STRIDE_MASK)


@inlined
def _mark_before(bitmap: View, at: int) -> int:
    index = at >> 3
    bits = bitmap[index] & (1 << (at & 7)) - 1
    while not bits:
        index -= 1
        bits = bitmap[index]
    position: int = 8 * index + simd.highest_bit(bits)
    return position

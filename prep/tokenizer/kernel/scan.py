"""What the split rules share: their view of the text, and the loop that drives them.

A rule is written twice. `word_end` is its regular expression, one character at a time. `starts` gets 64 bytes
as bit masks, and finds nearly all word starts with a few shifts; where that would be hard it returns a
*doubt*, and `word_end` settles it.
"""

from collections.abc import Callable
from typing import NamedTuple

from prep.compiled import inlined
from prep.tokenizer.characters import DIGIT, LETTER, LOWER, NUMBER, UPPER, WHITE
from prep.tokenizer.kernel.intrinsics import (
    Vector,
    between,
    equal,
    fill,
    having,
    highest_bit,
    load,
    load_text,
    lowest_bit,
    set_bits,
    shift_down,
)
from prep.tokenizer.kernel.pairs import Pairs
from prep.tokenizer.kernel.segments import TEXT
from prep.tokenizer.kernel.span import Span
from prep.tokenizer.kernel.utf8 import FIRST_CONTINUATION, FIRST_LEAD, character, wide_character

TAB, LINE_FEED, RETURN, SPACE, APOSTROPHE, SLASH = b"\t\n\r '/"

# Windows overlap, so that a rule needs no state: it may look one byte ahead and four back. (Three more lie
# before those, since the first bytes may belong to a character that began outside the window.)
BEHIND = 7
STRIDE = 56
JUDGED = (1 << STRIDE) - 1
WINDOW_KINDS = 64 + 4


class Scan(NamedTuple):
    text: Span
    kinds: Span
    """By code point."""
    window_kinds: Span
    """Room for the kind of each byte of a window."""
    bridges: Pairs
    """The neighbouring characters that some merge joins. Only SentencePiece's rule has them."""
    ascii_bridges: Span
    """The same for ASCII, as a flag for each `left << 7 | right`."""


class Window(NamedTuple):
    """A bit for each byte, the first lowest: `mask << 1` says "follows one of those".

    Every byte of a wide character has that character's kind. Bytes outside the segment are in no mask.
    """

    bytes: Vector
    inside: int
    wide: int
    first: int
    """Begins a character."""
    letter: int
    number: int
    white: int
    other: int
    digit: int
    upper: int
    lower: int


@inlined
def bits_within(base: int, start: int, end: int) -> int:
    """Return a bit for each of the 64 positions from `base` that lies in a range. At least one must."""
    bits: int = -1 << max(start - base, 0) & shift_down(-1, max(base + 64 - end, 0))
    return bits


@inlined
def read_window(scan: Scan, base: int, start: int, end: int, digits: bool) -> Window:
    data = load_text(scan.text, base)
    inside = bits_within(base, start, end)
    wide = having(data, 0x80) & inside
    first = inside & ~between(data, FIRST_CONTINUATION, FIRST_LEAD - 1)
    upper = between(data, ord("A"), ord("Z")) & inside
    lower = between(data, ord("a"), ord("z")) & inside
    white = (equal(data, SPACE) | between(data, TAB, RETURN)) & inside
    figure = between(data, ord("0"), ord("9")) & inside
    letter, number, digit = upper | lower, 0 if digits else figure, figure if digits else 0
    if wide:
        leads = wide & first
        while leads:
            at = lowest_bit(leads)
            leads &= leads - 1
            fill(scan.window_kinds, at, scan.kinds[wide_character(scan.text, base + at)[0]], 4)
        kinds = load(scan.window_kinds, 0, 64)
        letter |= having(kinds, LETTER) & wide
        number |= having(kinds, NUMBER) & wide
        white |= having(kinds, WHITE) & wide
        digit |= having(kinds, DIGIT) & wide if digits else 0
        upper |= having(kinds, UPPER) & wide
        lower |= having(kinds, LOWER) & wide
    other = inside & ~(letter | number | white | digit)
    return Window(data, inside, wide, first, letter, number, white, other, digit, upper, lower)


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
    bounds: Span,
    ids: Span,
    bitmap: Span,
    starts: Callable[[Window], tuple[int, int]],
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
            set_bits(bitmap, at >> 3, (sure & ~doubts & window.first) >> BEHIND & JUDGED)
            doubts = (doubts & window.first) >> BEHIND & JUDGED
            while doubts:
                doubt = at + lowest_bit(doubts)
                doubts &= doubts - 1
                if doubt > settled:
                    settled = _mark_before(bitmap, doubt)
                while settled < doubt:
                    settled = word_end(scan, settled, end)
                    bitmap[settled >> 3] |= 1 << (settled & 7)


@inlined
def _mark_before(bitmap: Span, at: int) -> int:
    index = at >> 3
    bits = bitmap[index] & (1 << (at & 7)) - 1
    while not bits:
        index -= 1
        bits = bitmap[index]
    position: int = 8 * index + highest_bit(bits)
    return position

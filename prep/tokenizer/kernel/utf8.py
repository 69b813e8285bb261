"""Reading characters. If the text is not valid UTF-8 the ids mean nothing, but no read leaves the arrays."""

from prep.compiled import inlined
from prep.tokenizer.characters import CODE_POINTS
from prep.tokenizer.kernel.intrinsics import load_integers
from prep.tokenizer.kernel.span import Span

FIRST_CONTINUATION = 0x80
FIRST_LEAD = 0xC0
"""Bytes from here up begin a *wide* character, one of several bytes."""


def is_utf8(token: bytes) -> bool:
    return token.decode(errors="ignore").encode() == token


@inlined
def wide_character(text: Span, at: int) -> tuple[int, int]:
    """Return the code point and the width of the wide character at a position."""
    four = load_integers(text, at)[0]
    lead = four & 0xFF
    width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    # Decode as if it had four bytes, then drop the bits of those that it has not.
    bits = (lead & 0x7F >> width) << 18 | (four & 0x3F00) << 4 | (four >> 10 & 0xFC0) | (four >> 24 & 0x3F)
    return min(bits >> 24 - 6 * width, CODE_POINTS - 1), width


@inlined
def character(text: Span, at: int) -> tuple[int, int]:
    """Return the code point and the width of the character at a position."""
    if text[at] < FIRST_LEAD:
        return text[at], 1
    return wide_character(text, at)


@inlined
def character_before(text: Span, start: int, at: int) -> int:
    """Return where the character that ends at `at` begins, which is not before `start`."""
    at -= 1
    while at > start and FIRST_CONTINUATION <= text[at] < FIRST_LEAD:
        at -= 1
    return at

"""Python's methods of `str`, for compiled code. Each works on the bytes of UTF-8 from `at` up to `end`."""

from prep.compiled import inlined, subroutine
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import ENDS_LINE, NOT_SPACE

WINDOW = 64
"""The bytes that one vector holds."""
SPACE, NEWLINE, RETURN = b" \n\r"
Three = tuple[int, ...]
"""Three bytes."""
DOTS = tuple(b"...")


@inlined
def decode(text: View, at: int) -> tuple[int, int]:
    """Return a character's code point, and where the next one starts."""
    lead = text[at]
    if lead < 0x80:
        return lead, at + 1
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    code = lead & 0x7F >> size
    for follower in range(at + 1, at + size):
        code = code << 6 | text[follower] & 0x3F
    return code, at + size


@inlined
def character_start(text: View, at: int) -> int:
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at


@inlined
def lanes_before(end: int, at: int) -> int:
    """Return a bit for each byte of the window at `at` that comes before `end`."""
    return -1 if end - at >= WINDOW else (1 << end - at) - 1


@subroutine
def count_bytes(text: View, at: int, end: int, low: int, high: int) -> int:
    count = 0
    for window in range(at, end, WINDOW):
        count += simd.count_bits(
            simd.between(simd.load_text(text, window), low, high) & lanes_before(end, window)
        )
    return count


@inlined
def length(text: View, at: int, end: int) -> int:
    """In characters."""
    return end - at - count_bytes(text, at, end, 0x80, 0xBF)


@subroutine
def find(text: View, at: int, end: int, byte: int) -> int:
    """Return where the byte first is, or else `end`."""
    for window in range(at, end, WINDOW):
        found = simd.equal(simd.load_text(text, window), byte)
        if found:
            return int(min(window + simd.lowest_bit(found), end))
    return end


@subroutine
def copy(text: View, at: int, end: int, target: View, to: int) -> int:
    """Return where the copy ends. The target needs a spare window after that."""
    for window in range(at, end, WINDOW):
        simd.store(target, to + window - at, simd.load_text(text, window))
    return to + end - at


@subroutine
def skip_space(traits: View, text: View, at: int, end: int) -> int:
    while at < end:
        code, after = decode(text, at)
        if traits[code] & NOT_SPACE:
            break
        at = after
    return at


@subroutine
def strip(traits: View, text: View, at: int, end: int) -> tuple[int, int]:
    at = skip_space(traits, text, at, end)
    while at < end:
        last = character_start(text, end - 1)
        if traits[decode(text, last)[0]] & NOT_SPACE:
            break
        end = last
    return at, end


@inlined
def chunk_end(traits: View, text: View, at: int, end: int) -> int:
    """Return where the first white space is, or else `end`. Only a few bytes can begin white space."""
    while at < end:
        window = simd.load_text(text, at)
        suspects = (
            simd.between(window, 0, SPACE) | simd.equal(window, 0xC2) | simd.between(window, 0xE1, 0xE3)
        )
        at += int(simd.lowest_bit(suspects))
        if suspects and at < end:
            code, after = decode(text, at)
            if not traits[code] & NOT_SPACE:
                return at
            at = after
    return end


@subroutine
def count_chunks(traits: View, text: View, at: int, end: int, enough: int) -> int:
    """Return `len(text.split())`, but stop counting at `enough`."""
    count, at = 0, skip_space(traits, text, at, end)
    while count < enough and at < end:
        count, at = count + 1, skip_space(traits, text, chunk_end(traits, text, at, end), end)
    return count


@subroutine
def line_end(traits: View, text: View, at: int, end: int) -> tuple[int, int]:
    """Return where a line of `splitlines` ends, and where the next one starts."""
    while at < end:
        window = simd.load_text(text, at)
        suspects = simd.between(window, NEWLINE, 0x1E) | simd.equal(window, 0xC2) | simd.equal(window, 0xE2)
        at += simd.lowest_bit(suspects)
        if suspects and at < end:
            code, after = decode(text, at)
            if traits[code] & ENDS_LINE:
                return at, after + (code == RETURN and after < end and text[after] == NEWLINE)
            at = after
    return end, end


@inlined
def starts_with(text: View, at: int, end: int, three: Three) -> bool:
    return end - at >= 3 and text[at] == three[0] and text[at + 1] == three[1] and text[at + 2] == three[2]


@inlined
def ends_with(text: View, at: int, end: int, three: Three) -> bool:
    return starts_with(text, max(at, end - 3), end, three)

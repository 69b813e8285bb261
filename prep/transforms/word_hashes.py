"""Cuts texts into normalized words, and gives each word a 64-bit hash. Compare texts by n-grams of these.

As in FineWeb's MinHash, case and accents are ignored, punctuation counts as a space, and each number is `0`.
FineWeb lists 130 marks as punctuation; here every punctuation mark and every symbol is one.

Scripts without spaces need no dictionary. Each Chinese character is a word. A run of Thai, Lao, Khmer,
Burmese or kana is cut after a fixed third of its letters, so the same text is always cut in the same places.

The hashes decide which documents are dropped, so they must be the same on every node and in every year.
Python's Unicode tables change with its version. Those of Unicode 3.2, which it keeps for domain names, never
do, and Unicode promises not to change how a known character's case is folded. A later character counts as a
letter, unless one of the ranges below holds it.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from unicodedata import ucd_3_2_0 as unicode

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, string_buffers
from prep.compiled import Arrays, cached_arrays, compiled, inlined

Hashes = NDArray[np.uint64]

# A character's kind is one of these three, and then any of the flags.
SEPARATOR, SPACED, UNSPACED = range(3)
SCRIPT = 3
ENDS_WORD, DIGIT, IGNORED, DECIMAL_POINT = 4, 8, 16, 32

IDEOGRAPHS = ((0x3005, 0x3008), (0x3400, 0x4DC0), (0x4E00, 0xA000), (0xF900, 0xFB00), (0x20000, 0x40000))
OTHER_UNSPACED = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x3040, 0x3100))
LATER_SYMBOLS = ((0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE10, 0xFE20), (0x1F000, 0x1FC00))
LATER_MARKS = ((0x0300, 0x0370), (0x1AB0, 0x1B00), (0x1DC0, 0x1E00), (0x2064, 0x2070), (0xE0000, 0xE1000))
DECIMAL_POINTS = ".,\u060c\u066b"
ZERO_WIDTH_SPACE, SOFT_HYPHEN = 0x200B, 0xAD
LETTERS_IN_AN_UNSPACED_WORD = 3
FOLDED = 0x20000
"""No character from here on has a case or an accent."""
BASE = np.uint64(0x9E3779B97F4A7C15)
"""A word's hash is a polynomial in this, whose coefficients are the word's code points."""
ZERO = ord("0")


@dataclass(frozen=True)
class HashedWords:
    hashes: Hashes
    """Of all the texts' words, end to end."""
    is_number: Flags
    """Whether each word is all digits."""
    offsets: Int64s
    """Where each text's words start, and then their count."""


def hash_words(texts: pa.LargeStringArray, keep_digits: bool = False) -> HashedWords:
    """A null has no words. With `keep_digits`, 12 and 13 differ, and `3.14` is the words `3` and `14`."""
    offsets, data = string_buffers(texts.fill_null("") if texts.null_count else texts)
    most = (offsets[-1] - offsets[0]) // 2 + len(offsets)  # Two words in a row take at least three bytes.
    hashes, is_number = np.empty(most, np.uint64), np.empty(most, np.bool_)
    offsets.flags.writeable = data.flags.writeable = False  # numba compiles again for a writable array.
    starts = _hash_words(data, offsets, _character_tables(), keep_digits, hashes, is_number)
    return HashedWords(hashes[: starts[-1]], is_number[: starts[-1]], starts)


class _CharacterTables(NamedTuple):
    """By code point. A character may fold to several, so it takes a hash `h` to `h * factor + term`."""

    kinds: NDArray[np.uint8]
    factors: Hashes
    terms: Hashes


@cache
def _character_tables() -> _CharacterTables:
    return _CharacterTables(**cached_arrays(__name__, "numpy", "characters", _make_tables))


def _make_tables() -> Arrays:
    kinds = np.full(0x200000, SPACED, np.uint8)  # Whatever four bytes can encode.
    for ranges, kind in (
        (IDEOGRAPHS, UNSPACED | ENDS_WORD),
        (OTHER_UNSPACED, UNSPACED),
        (LATER_SYMBOLS, SEPARATOR),
        (LATER_MARKS, IGNORED),
    ):
        for start, stop in ranges:
            kinds[start:stop] = kind
    factors, terms = np.full(FOLDED, BASE), np.arange(FOLDED, dtype=np.uint64)
    for code in range(FOLDED):
        category = unicode.category(character := chr(code))
        if category in ("Mn", "Me", "Cf"):
            kinds[code] = IGNORED
        elif category[0] in "PSZ" or category in ("Cc", "No"):
            kinds[code] = SEPARATOR
        elif category == "Nd":
            kinds[code], terms[code] = SPACED | DIGIT, ZERO + unicode.decimal(character, 0)
        elif category[0] in "LMN" and not 0x3400 <= code < 0xA000:
            kinds[code], factors[code], terms[code] = _letter(_folded(character))
    kinds[ZERO_WIDTH_SPACE], kinds[SOFT_HYPHEN] = SEPARATOR, IGNORED
    kinds[list(map(ord, DECIMAL_POINTS))] = SEPARATOR | DECIMAL_POINT
    return {"kinds": kinds, "factors": factors, "terms": terms}


def _folded(text: str) -> list[int]:
    def bare(text: str) -> str:
        return "".join(each for each in unicode.normalize("NFKD", text) if unicode.category(each) != "Mn")

    return list(map(ord, bare(bare(text).casefold())))


def _letter(codes: list[int]) -> tuple[int, int, int]:
    """Return the kind, the factor and the term of a letter that folds to these code points."""
    if not codes:
        return IGNORED, 1, 0
    kind, term, last = SPACED, 0, codes[-1]
    if any(start <= last < stop for start, stop in IDEOGRAPHS):
        kind = UNSPACED | ENDS_WORD
    elif any(start <= last < stop for start, stop in OTHER_UNSPACED):
        kind = UNSPACED if last % LETTERS_IN_AN_UNSPACED_WORD else UNSPACED | ENDS_WORD
    for code in codes:
        term = term * int(BASE) + code
    return kind, pow(int(BASE), len(codes), 1 << 64), term % (1 << 64)


@compiled
def _hash_words(
    data: NDArray[np.uint8],
    offsets: Int64s,
    tables: _CharacterTables,
    keep_digits: bool,
    hashes: Hashes,
    is_number: Flags,
) -> Int64s:
    """The CPU cannot predict where a word ends. So each character stores the hash so far, with no branch."""
    kinds, factors, terms = tables
    starts, count = np.zeros(len(offsets), np.int64), np.uint64(0)
    for text in range(len(offsets) - 1):
        at, stop = offsets[text], offsets[text + 1]
        script, value, digits = SEPARATOR, np.uint64(0), 0
        while at < stop:
            code, at = _character(data, at, stop)
            kind = int(kinds[code])
            if kind & (IGNORED | DIGIT):
                if kind & IGNORED:
                    continue
                if not keep_digits:
                    code, at = np.uint64(ZERO), _number_end(data, at, stop, kinds)
            goes_on = script == kind & SCRIPT
            hashes[count], is_number[count] = value, digits != 0
            count += np.uint64((script != SEPARATOR) & (not goes_on))
            factor, term = (factors[code], terms[code]) if code < FOLDED else (BASE, code)
            value = (value * factor & np.uint64(-np.int64(goes_on))) + term
            digits = (digits | DIGIT * (not goes_on)) & kind
            script = kind & (SCRIPT | ENDS_WORD)  # With ENDS_WORD it equals no character's script.
        hashes[count], is_number[count] = value, digits != 0
        count += np.uint64(script != SEPARATOR)
        starts[text + 1] = count
    for word in range(count):
        hashes[word] = scramble(hashes[word])
    return starts


@inlined
def _character(data: NDArray[np.uint8], at: int, stop: int) -> tuple[np.uint64, int]:
    """Decode UTF-8. Return the code point, and where the next one starts."""
    code = np.int64(data[np.uint64(at)])
    if code < 0xC0:
        return np.uint64(code), at + 1
    size = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
    code &= 0x7F >> size
    for following in range(at + 1, min(at + size, stop)):
        code = code << 6 | data[np.uint64(following)] & 0x3F
    return np.uint64(code), at + size


@inlined
def _number_end(data: NDArray[np.uint8], at: int, stop: int, kinds: NDArray[np.uint8]) -> int:
    """Skip the rest of a number: its digits, and at most one decimal part."""
    end, allowed = at, DIGIT | DECIMAL_POINT
    while at < stop:
        code, at = _character(data, at, stop)
        if not kinds[code] & allowed:
            break
        if kinds[code] & DIGIT:
            end = at
        else:
            allowed = DIGIT
    return end


@inlined
def scramble(value: np.uint64) -> np.uint64:
    """SplitMix64's last step, for compiled code: a bijection in which each bit affects all the others."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)

"""What kind of character each code point is, according to the installed reference library.

Python, tiktoken, and the regular expressions, `Digits` step and normalizer of `tokenizers` each use their own
version of Unicode, and they differ on thousands of characters. So we ask the one that decides the ids.
"""

import numpy as np
from numpy.typing import NDArray

from prep.compiled import cached_arrays
from prep.tokenizer.pipeline import HAN_AND_KANA

CODE_POINTS = 0x110000
_IN_USE = np.concatenate([np.arange(0x30000), np.arange(0xE0000, 0xE1000)])
"""The other planes hold only ideographs and private use. Leaving them out saves seconds."""

# A character has one of these five kinds.
LETTER = 1
NUMBER = 2
WHITE = 4
OTHER = 8
DIGIT = 16
"""What the `Digits` step isolates, in a pipeline that has one."""

# Flags that are added to the kind. A letter without case has both, and so does a combining mark.
UPPER = 32
LOWER = 64
# The flags of `deepseek_kinds`, which has none for case.
SYMBOL = 32
"""Punctuation too."""
CJK = 128

# The flags of `nfc_flags`.
UNSTABLE = 1
"""NFC may change this character, or join it to one before."""
COMBINING = 2
"""NFC sorts runs of such characters."""


def character_kinds(library: str, *, digits: bool) -> NDArray[np.uint8]:
    """Return each code point's kind for "tokenizers" or "tiktoken". Only with `digits` is any a DIGIT."""
    name = f"kinds{digits:d}"
    return cached_arrays(__name__, library, name, lambda: {name: _find_kinds(library, digits)})[name]


def deepseek_kinds() -> NDArray[np.uint8]:
    """Return each code point's kind for DeepSeek's rule, in which a mark is a LETTER."""

    def find() -> NDArray[np.uint8]:
        kinds = character_kinds("tokenizers", digits=False).copy()
        kinds &= LETTER | NUMBER | WHITE | OTHER
        others = _text(np.flatnonzero(kinds == OTHER))
        kinds[_code_points(_select_by_tokenizers(others, r"\p{P}\p{S}"))] |= SYMBOL
        kinds[_code_points(_select_by_tokenizers(others, r"\p{M}"))] = LETTER
        kinds[_code_points(_select_by_tokenizers(_text(_IN_USE), HAN_AND_KANA))] |= CJK
        return kinds

    return cached_arrays(__name__, "tokenizers", "deepseek", lambda: {"kinds": find()})["kinds"]


def nfc_flags() -> NDArray[np.uint8]:
    """Return each code point's flags. Text is in NFC if it has no UNSTABLE and no two COMBINING in a row."""
    return cached_arrays(__name__, "tokenizers", "nfc", lambda: {"nfc": _find_nfc_flags()})["nfc"]


def _find_kinds(library: str, digits: bool) -> NDArray[np.uint8]:
    select = _select_by_tokenizers if library == "tokenizers" else _select_by_tiktoken
    assigned = select(_text(np.arange(CODE_POINTS)), r"\p{Cn}\p{Co}", invert=True)
    kinds = np.full(CODE_POINTS, OTHER, np.uint8)
    for kind, members in {LETTER: r"\p{L}", NUMBER: r"\p{N}", WHITE: r"\s"}.items():
        kinds[_code_points(select(assigned, members))] = kind
    cases = {UPPER: r"\p{Lu}\p{Lt}", LOWER: r"\p{Ll}", UPPER | LOWER: r"\p{Lm}\p{Lo}\p{M}"}
    for case, members in cases.items():
        kinds[_code_points(select(assigned, members))] |= case
    if digits:
        kinds[_code_points(_digits(_text(_IN_USE)))] = DIGIT
    return kinds


def _find_nfc_flags() -> NDArray[np.uint8]:
    from tokenizers.normalizers import NFC, NFD

    characters = _text(_IN_USE[_IN_USE >= 0x80])
    flags = np.zeros(CODE_POINTS, np.uint8)
    # These marks have the highest and the lowest combining class. NFD swaps them unless a character of
    # class 0 stands between them.
    high, low = "\u0345", "\u0334"
    probes = NFD().normalize_str("\n".join(f"{high}{each}{low}" for each in characters)).split("\n")
    for character, probe in zip(characters, probes, strict=True):
        if probe[0] != high:
            flags[ord(character)] |= COMBINING
    changed = [c for c, probe in zip(characters, probes, strict=True) if probe[1:-1] != c]
    decomposed = {character: NFD().normalize_str(character) for character in changed}
    for character, pieces in decomposed.items():
        flags[_code_points(pieces[1:])] |= UNSTABLE
        if NFC().normalize_str(character) != character:
            flags[ord(character)] |= UNSTABLE
    for character, pieces in decomposed.items():
        flags[ord(character)] |= flags[ord(pieces[0])]
    return flags


def _text(code_points: NDArray[np.int64]) -> str:
    surrogate = (code_points >= 0xD800) & (code_points < 0xE000)
    return code_points[~surrogate].astype("<u4").tobytes().decode("utf-32-le")


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _select_by_tokenizers(text: str, members: str, *, invert: bool = False) -> str:
    from tokenizers import Regex, normalizers

    remove = normalizers.Replace(Regex(f"[{'' if invert else '^'}{members}]+"), "")
    # In slices, since the library keeps 16 bytes of offsets for each byte.
    return "".join(remove.normalize_str(text[at : at + 0x4000]) for at in range(0, len(text), 0x4000))


def _select_by_tiktoken(text: str, members: str, *, invert: bool = False) -> str:
    import tiktoken

    # tiktoken skips the text that its pattern does not match.
    pattern = f"[{'^' if invert else ''}{members}]{{1,16}}"
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("kinds", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return bytes(encoding.encode_ordinary(text)).decode()


def _digits(text: str) -> str:
    from tokenizers.pre_tokenizers import Digits

    # With an "x" between any two characters, only a digit can be alone in its piece.
    split = Digits(individual_digits=True).pre_tokenize_str
    slices = ("x" + "x".join(text[at : at + 0x4000]) + "x" for at in range(0, len(text), 0x4000))
    return "".join(piece for each in slices for piece, _ in split(each) if len(piece) == 1 and piece != "x")

"""What kind of character each code point is, according to the installed reference library.

Python, tiktoken, and the regular expressions, `Digits` step and normalizer of `tokenizers` each use their own
version of Unicode, and they differ on thousands of characters. So we ask the one that decides the ids.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from prep.compiled import cached_arrays
from prep.tokenizer.pipeline import HAN_AND_KANA, METASPACE

CODE_POINTS = 0x110000
IN_USE = np.concatenate([np.arange(0x30000), np.arange(0xE0000, 0xE1000)])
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
# The flags of `deepseek_kinds` and `delimiter_kinds`, which have none for case.
SYMBOL = 32
"""Punctuation too."""
CJK = 64


def kinds_for_rule(rule: str, library: str) -> NDArray[np.uint8]:
    """Return each code point's kind, as a split rule of the kernel reads it."""
    if rule == "qwen3_5":
        return kinds_with_marks_as_letters(library)
    if rule in ("metaspace", "whitespace", "bert"):
        return delimiter_kinds(rule)
    return deepseek_kinds() if rule == "deepseek" else character_kinds(library, digits=rule == "starcoder")


def character_kinds(library: str, *, digits: bool) -> NDArray[np.uint8]:
    """Return each code point's kind for "tokenizers" or "tiktoken". Only with `digits` is any a DIGIT."""
    name = f"kinds{digits:d}"
    return cached_arrays(__name__, library, name, lambda: {name: _find_kinds(library, digits)})[name]


def deepseek_kinds() -> NDArray[np.uint8]:
    """Return each code point's kind for DeepSeek's rule, in which a mark is a LETTER."""

    def find() -> NDArray[np.uint8]:
        kinds = character_kinds("tokenizers", digits=False).copy()
        kinds &= LETTER | NUMBER | WHITE | OTHER
        others = text_of(np.flatnonzero(kinds == OTHER))
        kinds[code_points_of(_select_by_tokenizers(others, r"\p{P}\p{S}"))] |= SYMBOL
        kinds[code_points_of(_select_by_tokenizers(others, r"\p{M}"))] = LETTER
        kinds[code_points_of(_select_by_tokenizers(text_of(IN_USE), HAN_AND_KANA))] |= CJK
        return kinds

    return cached_arrays(__name__, "tokenizers", "deepseek", lambda: {"kinds": find()})["kinds"]


def kinds_with_marks_as_letters(library: str) -> NDArray[np.uint8]:
    kinds = character_kinds(library, digits=False)
    return np.where(kinds == OTHER | UPPER | LOWER, np.uint8(LETTER), kinds)


def delimiter_kinds(rule: str) -> NDArray[np.uint8]:
    """Return each code point's kind for Unigram's or WordPiece's rule. It cuts at those flagged SYMBOL."""

    def find() -> NDArray[np.uint8]:
        from tokenizers.pre_tokenizers import BertPreTokenizer

        kinds = character_kinds("tokenizers", digits=False).copy()
        kinds &= LETTER | NUMBER | WHITE | OTHER
        marks = _isolated(BertPreTokenizer().pre_tokenize_str, text_of(IN_USE)) if is_bert else METASPACE
        kinds[code_points_of(marks)] |= SYMBOL
        return kinds

    is_bert = rule == "bert"
    return cached_arrays(__name__, "tokenizers", f"delimiters{is_bert:d}", lambda: {"kinds": find()})["kinds"]


def _find_kinds(library: str, digits: bool) -> NDArray[np.uint8]:
    select = _select_by_tokenizers if library == "tokenizers" else _select_by_tiktoken
    assigned = select(text_of(np.arange(CODE_POINTS)), r"\p{Cn}\p{Co}", invert=True)
    kinds = np.full(CODE_POINTS, OTHER, np.uint8)
    for kind, members in {LETTER: r"\p{L}", NUMBER: r"\p{N}", WHITE: r"\s"}.items():
        kinds[code_points_of(select(assigned, members))] = kind
    cases = {UPPER: r"\p{Lu}\p{Lt}", LOWER: r"\p{Ll}", UPPER | LOWER: r"\p{Lm}\p{Lo}\p{M}"}
    for case, members in cases.items():
        kinds[code_points_of(select(assigned, members))] |= case
    if digits:
        kinds[code_points_of(_digits(text_of(IN_USE)))] = DIGIT
    return kinds


def text_of(code_points: NDArray[np.int64]) -> str:
    surrogate = (code_points >= 0xD800) & (code_points < 0xE000)
    return code_points[~surrogate].astype("<u4").tobytes().decode("utf-32-le")


def code_points_of(text: str) -> NDArray[np.uint32]:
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

    return _isolated(Digits(individual_digits=True).pre_tokenize_str, text)


def _isolated(split: Callable[[str], list[tuple[str, object]]], text: str) -> str:
    """Return the characters that a pre-tokenizer gives a piece of their own."""
    # With an "x" between any two characters, only those can be alone in their piece.
    slices = ("x" + "x".join(text[at : at + 0x4000]) + "x" for at in range(0, len(text), 0x4000))
    return "".join(piece for each in slices for piece, _ in split(each) if len(piece) == 1 and piece != "x")

"""Which characters a set holds. The reference library is asked, since each has its own version of Unicode."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from prep.arrays import Flags
from prep.tokenizer.characters import CODE_POINTS, code_points_of, text_of
from prep.tokenizer.kernel.splitting.syntax import CharacterSet, Literal, OneOf

# The sets that pre-tokenizers have built in. No regular expression of the library's is the same as these.
DIGITS, PUNCTUATION, WHITE_SPACE, WORD, NOT_WORD = (
    OneOf(f"(?#{name})") for name in ("digits", "punctuation", "white space", "word", "not word")
)

_SLICE = 0x4000
"""`tokenizers` keeps 16 bytes of offsets for each byte, so it gets this many characters at a time."""


def members(characters: CharacterSet, library: str) -> Flags:
    """Return a flag for each code point."""
    if isinstance(characters, Literal):
        return _flags(characters.character)
    return np.unpackbits(_packed_members(characters, library), count=CODE_POINTS).view(np.bool_)


@cache
def _packed_members(characters: OneOf, library: str) -> Any:
    from tokenizers import Regex, normalizers, pre_tokenizers

    if library == "tiktoken":
        flags = _flags(_matched_by_tiktoken(characters.source))
    elif characters == DIGITS:
        flags = _set_apart(pre_tokenizers.Digits(individual_digits=False), _everything())
    elif characters == PUNCTUATION:
        flags = _set_apart(pre_tokenizers.Punctuation("contiguous"), _everything())
    elif characters == WHITE_SPACE:
        split = pre_tokenizers.WhitespaceSplit().pre_tokenize_str
        flags = ~_flags("".join(piece for text in _slices(_everything()) for piece, _ in split(text)))
    elif characters == NOT_WORD:
        flags = _set_apart(
            pre_tokenizers.Whitespace(), text_of(np.flatnonzero(~members(WHITE_SPACE, library)))
        )
    elif characters == WORD:
        flags = ~members(NOT_WORD, library) & ~members(WHITE_SPACE, library)
    else:
        remove = normalizers.Replace(Regex(f"(?:{characters.source})+"), "").normalize_str
        flags = ~_flags("".join(map(remove, _slices(_everything()))))
    return np.packbits(flags)


def _set_apart(pre_tokenizer: Any, characters: str) -> Flags:
    """For a step that cuts text into runs of two kinds, return the kind that `x` is not."""
    runs = (pre_tokenizer.pre_tokenize_str(f"x{text}")[1::2] for text in _slices(characters))
    return _flags("".join(piece for pieces in runs for piece, _ in pieces))


def _matched_by_tiktoken(source: str) -> str:
    import tiktoken

    # tiktoken skips the text that its pattern does not match.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding(
        "set", pat_str=f"(?:{source}){{1,8}}", mergeable_ranks=ranks, special_tokens={}
    )
    return encoding.encode_to_numpy(_everything()).astype(np.uint8).tobytes().decode()


def _everything() -> str:
    return text_of(np.arange(CODE_POINTS))


def _slices(text: str) -> Iterator[str]:
    return (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))


def _flags(characters: str) -> Flags:
    flags = np.zeros(CODE_POINTS, np.bool_)
    flags[code_points_of(characters)] = True
    return flags

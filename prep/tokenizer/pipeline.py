"""A tokenizer's whole pipeline as plain data. The `recognition` package reads it from a tokenizer's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

PATTERNS = {
    "gpt2": (
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    ),
    "llama3": (_CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITE,),
    "qwen": (_CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITE,),
    "qwen3_5": (
        _CONTRACTION + "|" + _PREFIX + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _WHITE,
    ),
    "cl100k": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    ),
    "o200k": (
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _WHITE,
    ),
    "tekken": (
        f"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _WHITE,
    ),
}
"""The regular expressions that split text into words, by the kernel's rule for each. `++` is tiktoken's."""

HAN_AND_KANA = "\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff"
DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    f"[{HAN_AND_KANA}]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
"""Each splits the pieces that the one before has made."""

RULE_OF_PATTERN = {pattern: rule for rule, forms in PATTERNS.items() for pattern in forms}

NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}

METASPACE = "\u2581"
"""The character that SentencePiece writes for a space."""

Prefix = Literal["none", "always", "if_missing", "first_if_missing", "every_word"]
Step = dict[str, Any]


class Unrecognised(Exception):  # noqa: N818
    """The pipeline is not one that we know in full. The message is a sentence that says why."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of the text before the model sees it. The flags are those of `tokenizers`."""

    content: str
    id: int
    special: bool
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Bpe:
    vocabulary: Mapping[bytes, int] = field(repr=False)
    """The tokens by their bytes. SentencePiece's keep METASPACE; its fallbacks read `<0x0A>`."""
    merges: NDArray[np.int64] = field(repr=False)
    """Rows of (left id, right id, merged id, rank). The lowest rank goes first, then the leftmost."""
    whole_words: bool
    """Whether a word that is in the vocabulary is that token, whatever the merges say."""
    unknown_id: int | None = None
    by_character: bool = False
    """Whether a word starts from its characters rather than from its bytes."""
    word_end: bytes = b""
    """A marker that goes before the last character of each word. See `recognition.markers`."""
    unknown: bytes | None = None
    """The marker that replaces a character with no token. It is None if the model falls back to bytes."""
    fuses_unknown: bool = False
    """Whether a run of such characters gets one marker."""


@dataclass(frozen=True)
class Unigram:
    vocabulary: Mapping[bytes, int] = field(repr=False)
    scores: NDArray[np.float64] = field(repr=False)
    """By id. A word is cut into the tokens whose scores have the highest sum."""
    unknown_id: int
    byte_fallback: bool
    """Whether unknown text becomes tokens such as `<0x0A>`."""


@dataclass(frozen=True)
class WordPiece:
    vocabulary: Mapping[bytes, int] = field(repr=False)
    continuation: bytes
    """What a token begins with if it goes on with a word: `##`."""
    most_characters: int
    """A longer word is unknown."""
    unknown_id: int


ModelT = TypeVar("ModelT", bound=Bpe | Unigram | WordPiece, covariant=True)


@dataclass(frozen=True)
class Pipeline(Generic[ModelT]):
    rule: str
    """How text is split into words: a key of PATTERNS, "starcoder", "deepseek", "sentencepiece" or "regex".

    "starcoder" isolates each digit, then splits as "gpt2" does. "sentencepiece" does not split, and reads a
    space as METASPACE. "regex" runs `splitters`, whatever they are. Those are BPE's rules.
    Unigram's are "metaspace" and "whitespace", and WordPiece's is "bert".
    """
    model: ModelT
    added: tuple[AddedToken, ...] = field(repr=False)
    normalizers: tuple[Step, ...] = field(default=(), repr=False)
    """The normalizer's steps, as its file states them, except those that the two fields below stand for."""
    prefix: Prefix = "none"
    """Which runs of text between added tokens get a leading space. "first" means a document's first.

    With "every_word", Unigram gives one to each word that lacks it.
    """
    replaces_spaces: bool = False
    """Whether it is the normalizer that writes METASPACE, so that `normalized` added tokens see it."""
    splitters: tuple[Step, ...] = field(default=(), repr=False)
    """The pre-tokenizer's steps, for the rule "regex"."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unrecognised(otherwise)


def flattened(step: Step | None, members: str) -> list[Step]:
    """Flatten a normalizer or a pre-tokenizer into a list."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in flattened(member, members)]
    return [step]


def names(steps: list[Step]) -> str:
    return " and ".join(step["type"] for step in steps) or "nothing"

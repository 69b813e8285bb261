"""Seams that a split rule never cuts: two tokens that meet at one lie in the same word.

Merges stay within words, so a clash forbids a pair only at such a seam. The proofs below ask how a word can
end, and hold for any text. They therefore hold after a normalizer or a prefix space, which only change the
text, and between added tokens, which only shorten it. With `ignore_merges` a word may come out whole
instead of merged, but then it has no seam at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import product

import numpy as np
from numpy.typing import NDArray


class Edge(IntEnum):
    """What lies at one end of a token."""

    LETTER = 0
    NUMBER = 1
    OTHER = 2
    SPACE = 3
    """U+0020."""
    NEWLINE = 4
    """A carriage return or a line feed."""
    BLANK = 5
    """Any other white space."""
    UNKNOWN = 6
    """Part of a character whose class the token's own bytes do not settle."""
    CONTINUATION = 7
    """At the start only: the rest of a character."""
    CLOSED = 8
    """At the end only: the last token of a contraction, which is a word whatever follows."""
    EXEMPT = 9
    """No text: padding, or a special, added or framing token."""


@dataclass(frozen=True)
class SeamRule:
    uncut: frozenset[tuple[Edge, Edge]]
    """Pairs of (end of the previous token, start of the next)."""
    contractions: tuple[str, ...]


def _seams(ends: Sequence[Edge], starts: Sequence[Edge]) -> frozenset[tuple[Edge, Edge]]:
    return frozenset(product(ends, starts))


L, N, O = Edge.LETTER, Edge.NUMBER, Edge.OTHER  # noqa: E741
_ENDINGS = ("s", "t", "re", "ve", "m", "ll", "d")

WITHIN_A_CHARACTER = _seams([edge for edge in Edge if edge != Edge.EXEMPT], [Edge.CONTINUATION])
"""Every split rule cuts between characters."""

#     's|'t|'re|'ve|'m|'ll|'d| ?L+| ?N+| ?O+|\s+(?!\S)|\s+
# Contractions aside, a word that ends in L, N or O is a greedy run, and has left none of its class behind.
# A word of white space stops one short of the end of its run, unless the run is one character. If that is a
# space, the alternatives that start with a space have taken it first. So no word ends in a space before L,
# N or O.
# Cut: an apostrophe from letters (`!'s`), and white space from white space (`a  b`).
GPT2 = SeamRule(
    WITHIN_A_CHARACTER | {(L, L), (N, N), (O, O)} | _seams([Edge.SPACE], [L, N, O]),
    tuple(f"'{ending}" for ending in _ENDINGS),
)

# The same, after a step that cuts on both sides of each digit (SmolLM2, StarCoder).
GPT2_LONE_DIGITS = SeamRule(frozenset(seam for seam in GPT2.uncut if N not in seam), GPT2.contractions)

#     (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\nLN]?L+|N{1,3}| ?O+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
# Qwen has N for N{1,3}; cl100k also keeps white space whole at the end of a text, which only cuts less.
# Runs of L and O are greedy as above, and O takes the newlines after it as well. The last character of a run
# of white space goes to the letters after it unless it is a newline, and to O if it is a space. A word that
# ends in a newline has taken all that follow directly, and the last two alternatives are tried only where the
# run has no newline left: so no word of white space stops just before one.
# Cut: N from N (`1234`), O from letters (`..a`), and white space from any but a newline.
LLAMA3 = SeamRule(
    WITHIN_A_CHARACTER
    | {(L, L), (O, O), (Edge.SPACE, O)}
    | _seams([Edge.SPACE, Edge.BLANK], [L])
    | _seams([O, Edge.SPACE, Edge.BLANK, Edge.NEWLINE], [Edge.NEWLINE]),
    (
        *(f"'{''.join(cased)}" for end in _ENDINGS for cased in product(*zip(end, end.upper(), strict=True))),
        "'\N{LATIN SMALL LETTER LONG S}",  # Case folding makes it an s.
    ),
)

# How the error handler `surrogateescape` spells the bytes that are part of no whole character.
_STRAY_CONTINUATIONS = range(0xDC80, 0xDCC0)
_STRAY_BYTES = range(0xDC80, 0xDD00)


def token_edges(
    spellings: Sequence[bytes], classify: Callable[[str], Edge]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the `Edge` at the start and at the end of each token, as far as its own bytes tell."""
    texts = [spelling.decode(errors="surrogateescape") for spelling in spellings]
    firsts, lasts = [text[:1] for text in texts], [text[-1:] for text in texts]
    at_end = {
        character: Edge.UNKNOWN if ord(character) in _STRAY_BYTES else classify(character)
        for character in {*firsts, *lasts} - {""}
    } | {"": Edge.EXEMPT}
    at_start = at_end | dict.fromkeys(map(chr, _STRAY_CONTINUATIONS), Edge.CONTINUATION)
    return np.fromiter(map(at_start.get, firsts), np.uint8), np.fromiter(map(at_end.get, lasts), np.uint8)

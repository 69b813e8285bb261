"""GPT-2's own vocabulary keeps the mask that modded-nanogpt published, bit for bit, so that losses compare.

That mask differs from ours at the seams of broken characters. It sets no bit within a character. And it takes
a token that ends in part of a character to end in a letter, which is wrong for the seven pairs below.
"""

import hashlib
from collections.abc import Sequence

from prep.mask.seams import GPT2, WITHIN_A_CHARACTER, Edge, SeamRule
from prep.mask.trees import Trees

PUBLISHED = SeamRule(GPT2.uncut - WITHIN_A_CHARACTER | {(Edge.UNKNOWN, Edge.LETTER)}, GPT2.contractions)

GPT2_WRONG_BITS = frozenset(
    {(114, 49960), (239, 18803), (248, 42234), (248, 44112), (31204, 18803), (31204, 42234), (31204, 44112)}
)
"""The pairs that GPT-2's mask forbids although they occur: a symbol's last bytes, then one of four kanji.

A full-width colon before U+9ED2 gives (248, 44112).
"""

_TOKENS = 50_256
_SHA256 = "1a1a310ff4f2949050b8e1d16126768db9bfa2626111c9c413f5a4c4d7baf4fb"


def is_gpt2(spellings: Sequence[bytes], trees: Trees) -> bool:
    """Whether these are GPT-2's tokens and merges, whatever the file's form and its added tokens."""
    if trees.time[_TOKENS:].any():
        return False
    digest = hashlib.sha256(b"".join(spellings[:_TOKENS]))
    digest.update(trees.left[:_TOKENS].astype("<i4").tobytes())
    return digest.hexdigest() == _SHA256

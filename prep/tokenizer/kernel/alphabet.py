"""The symbols that a word starts from: its bytes, or where that changes nothing, whole characters.

In Chinese or Russian text most byte-level merges only put characters together again. Those can be skipped for
a character that becomes one token by some rank, if until that rank nothing else can touch its pieces, and no
merge wants the token. A SentencePiece model starts from characters in any case.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.compiled import inlined
from prep.tokenizer.kernel.intrinsics import load_integers
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING
from prep.tokenizer.kernel.span import Span
from prep.tokenizer.kernel.utf8 import FIRST_CONTINUATION, FIRST_LEAD, is_utf8, wide_character
from prep.tokenizer.pipeline import METASPACE, Pipeline
from prep.tokenizer.stored import Arrays

_NEVER = ABSENT + 1 << 32 | NOTHING


class Alphabet(NamedTuple):
    byte_ids: Span
    """Each byte's token, or NOTHING if the byte is dropped."""
    byte_ranks: Span
    """By two bytes, the rank of their tokens' merge."""
    characters: Span
    """By code point: the first rank at which it is whole, above its token. The last stands for all after."""
    thefts: Span
    """By the bytes around a character's edge, the first rank that takes a piece of a character across it."""


@inlined
def wide_symbol(alphabet: Alphabet, text: Span, at: int, byte_before: int) -> tuple[int, int]:
    """Return the token and width of a wide character, or of its first byte if it must be merged."""
    code_point, width = wide_character(text, at)
    entry = alphabet.characters[min(code_point, alphabet.characters.size - 1)]
    eight = load_integers(text, at)[0]
    last_two = eight >> 8 * (width - 1)
    left = alphabet.thefts[byte_before << 8 | eight & 0xFF]
    right = alphabet.thefts[(last_two & 0xFF) << 8 | last_two >> 8 & 0xFF]
    if entry >> 32 <= min(left, right):
        return entry & NOTHING, width
    return alphabet.byte_ids[eight & 0xFF], 1


def build_alphabet(pipeline: Pipeline) -> Arrays:
    ids = pipeline.vocabulary
    byte_ids = np.array([ids.get(bytes([byte]), NOTHING) for byte in range(256)], np.uint32)
    short = {token.decode(): token for token in ids if 1 < len(token) <= 4 and is_utf8(token)}
    wide = {ord(letter): token for letter, token in short.items() if len(letter) == 1}
    if pipeline.rule == "sentencepiece":
        for byte in np.flatnonzero(byte_ids == NOTHING).tolist():
            byte_ids[byte] = ids.get(b"<0x%02X>" % byte, NOTHING)
        byte_ids[ord(" ")] = ids[METASPACE.encode()]
        entries = {code_point: ids[token] for code_point, token in wide.items()}
        thefts = np.zeros((256, 256), np.uint32)
    else:
        entries = _merged_characters(pipeline, wide, byte_ids.tolist())
        thefts = _thefts(pipeline, byte_ids)
    characters = np.full(max(entries, default=0) + 2, _NEVER, np.int64)
    characters[list(entries)] = list(entries.values())
    ranks = _ranks_among(pipeline, byte_ids.tolist())
    byte_ranks = [ranks.get(pair, (ABSENT,))[0] for pair in product(byte_ids.tolist(), repeat=2)]
    return {
        "byte_ids": byte_ids,
        "byte_ranks": np.array(byte_ranks, np.uint32),
        "characters": characters,
        "thefts": thefts.ravel(),
    }


def _ranks_among(pipeline: Pipeline, ids: list[int]) -> dict[tuple[int, int], tuple[int, int]]:
    """Return the rank and the result of each merge of two of these tokens."""
    merges = pipeline.merges[np.isin(pipeline.merges[:, :2], ids).all(axis=1)]
    return {(left, right): (rank, made) for left, right, made, rank in merges.tolist()}


def _merged_characters(pipeline: Pipeline, wide: dict[int, bytes], byte_ids: list[int]) -> dict[int, int]:
    """Return the entries of the characters that merge into one token before any merge wants that token."""
    pieces = [id_ for token, id_ in pipeline.vocabulary.items() if len(token) < 4 and not token.isascii()]
    ranks = _ranks_among(pipeline, pieces)
    first_use = np.full(max(pipeline.vocabulary.values(), default=0) + 1, ABSENT)
    for side in (0, 1):
        np.minimum.at(first_use, pipeline.merges[:, side], pipeline.merges[:, 3])
    entries = {}
    for code_point, token in wide.items():
        symbols, whole_at = [byte_ids[byte] for byte in token], 0
        while merges := [
            (ranks[pair][0], at, pair) for at, pair in enumerate(pairwise(symbols)) if pair in ranks
        ]:
            rank, at, pair = min(merges)
            symbols[at : at + 2], whole_at = [ranks[pair][1]], max(whole_at, rank + 1)
        if len(symbols) == 1 and whole_at <= first_use[symbols[0]]:
            entries[code_point] = whole_at << 32 | symbols[0]
    return entries


def _thefts(pipeline: Pipeline, byte_ids: NDArray[np.uint32]) -> NDArray[np.uint32]:
    first, last = np.zeros((2, max(pipeline.vocabulary.values(), default=0) + 1), np.int64)
    is_head, is_tail = np.zeros((2, len(first)), np.bool_)
    for token, id_ in pipeline.vocabulary.items():
        first[id_], last[id_] = token[0], token[-1]
        if len(token) < 4 and not token.decode(errors="ignore"):
            is_head[id_], is_tail[id_] = token[0] >= FIRST_LEAD, FIRST_CONTINUATION <= token[0] < FIRST_LEAD
    left, right, _, ranks = pipeline.merges.T
    takes = is_tail[left] | is_head[right]
    thefts = np.full((256, 256), ABSENT, np.uint32)
    np.minimum.at(thefts, (last[left[takes]], first[right[takes]]), ranks[takes].astype(np.uint32))
    # Beyond a dropped byte may lie anything.
    thefts[byte_ids == NOTHING, :] = thefts[:, byte_ids == NOTHING] = 0
    return thefts

"""The symbols that a word starts from: its bytes, or whole characters where that gives the same result.

In Chinese or Russian text, most byte-level merges only put characters together again. Suppose a character's
bytes become one token at some rank. Its merges can be skipped if, before that rank, no merge joins one of its
pieces to a neighbour and no merge uses the token. A SentencePiece model always starts from characters.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from prep.compiled import Arrays, inlined
from prep.tokenizer.engine import UInt32s
from prep.tokenizer.kernel.intrinsics import load_integers
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING
from prep.tokenizer.kernel.text import FIRST_CONTINUATION, FIRST_LEAD, is_utf8, multibyte_character
from prep.tokenizer.kernel.view import View
from prep.tokenizer.pipeline import METASPACE, Bpe, Pipeline

_NEVER = ABSENT + 1 << 32 | NOTHING


class Alphabet(NamedTuple):
    byte_ids: View
    """Each byte's token, or NOTHING if the byte is dropped."""
    byte_ranks: View
    """By two bytes, the rank of their tokens' merge."""
    characters: View
    """By code point: `rank << 32 | token`, whole from that rank on. Higher code points use the last entry."""
    crossings: View
    """By the two bytes at a character boundary: the first rank that merges a partial character across it."""


@inlined
def multibyte_symbol(alphabet: Alphabet, text: View, at: int, byte_before: int) -> tuple[int, int]:
    """Return the token and width of a multi-byte character, or of its first byte if it needs merging."""
    code_point, width = multibyte_character(text, at)
    entry = alphabet.characters[min(code_point, alphabet.characters.size - 1)]
    eight = load_integers(text, at)[0]
    last_two = eight >> 8 * (width - 1)
    left = alphabet.crossings[byte_before << 8 | eight & 0xFF]
    right = alphabet.crossings[(last_two & 0xFF) << 8 | last_two >> 8 & 0xFF]
    if entry >> 32 <= min(left, right):
        return entry & NOTHING, width
    return alphabet.byte_ids[eight & 0xFF], 1


def build_alphabet(pipeline: Pipeline[Bpe]) -> Arrays:
    ids = pipeline.model.vocabulary
    byte_ids = np.array([ids.get(bytes([byte]), NOTHING) for byte in range(256)], np.uint32)
    short = {token.decode(): token for token in ids if 1 < len(token) <= 4 and is_utf8(token)}
    multibyte = {ord(letter): token for letter, token in short.items() if len(letter) == 1}
    if pipeline.model.by_character:
        for byte in np.flatnonzero(byte_ids == NOTHING).tolist():
            byte_ids[byte] = ids.get(b"<0x%02X>" % byte, NOTHING)
        if pipeline.rule == "sentencepiece":
            byte_ids[ord(" ")] = ids[METASPACE.encode()]
        entries = {code_point: ids[token] for code_point, token in multibyte.items()}
        crossings = np.zeros((256, 256), np.uint32)
    else:
        entries = (
            {} if _cuts_characters(pipeline) else _merged_characters(pipeline, multibyte, byte_ids.tolist())
        )
        crossings = _crossings(pipeline, byte_ids)
    characters = np.full(max(entries, default=0) + 2, _NEVER, np.int64)
    characters[list(entries)] = list(entries.values())
    ranks = _ranks_among(pipeline, byte_ids.tolist())
    byte_ranks = [ranks.get(pair, (ABSENT,))[0] for pair in product(byte_ids.tolist(), repeat=2)]
    return {
        "byte_ids": byte_ids,
        "byte_ranks": np.array(byte_ranks, np.uint32),
        "characters": characters,
        "crossings": crossings.ravel(),
    }


def _cuts_characters(pipeline: Pipeline[Bpe]) -> bool:
    """A step after ByteLevel may end a word within a character, and a marker goes before its last byte."""
    kinds = [step["type"] for step in pipeline.splitters]
    return "ByteLevel" in kinds[:-1] or bool(pipeline.model.word_end)


def _ranks_among(pipeline: Pipeline[Bpe], ids: list[int]) -> dict[tuple[int, int], tuple[int, int]]:
    """Return the rank and the result of each merge of two of these tokens."""
    merges = pipeline.model.merges[np.isin(pipeline.model.merges[:, :2], ids).all(axis=1)]
    return {(left, right): (rank, made) for left, right, made, rank in merges.tolist()}


def _merged_characters(
    pipeline: Pipeline[Bpe], tokens: dict[int, bytes], byte_ids: list[int]
) -> dict[int, int]:
    """Return the entries of the characters that merge into one token before any merge uses that token."""
    pieces = [
        id_ for token, id_ in pipeline.model.vocabulary.items() if len(token) < 4 and not token.isascii()
    ]
    ranks = _ranks_among(pipeline, pieces)
    first_use = np.full(max(pipeline.model.vocabulary.values(), default=0) + 1, ABSENT)
    for side in (0, 1):
        np.minimum.at(first_use, pipeline.model.merges[:, side], pipeline.model.merges[:, 3])
    entries = {}
    for code_point, token in tokens.items():
        symbols, whole_at = [byte_ids[byte] for byte in token], 0
        while merges := [(*ranks[pair], at) for at, pair in enumerate(pairwise(symbols)) if pair in ranks]:
            rank, made, at = min(merges, key=lambda merge: merge[0])
            symbols[at : at + 2], whole_at = [made], max(whole_at, rank + 1)
        if len(symbols) == 1 and whole_at <= first_use[symbols[0]]:
            entries[code_point] = whole_at << 32 | symbols[0]
    return entries


def _crossings(pipeline: Pipeline[Bpe], byte_ids: UInt32s) -> UInt32s:
    first, last = np.zeros((2, max(pipeline.model.vocabulary.values(), default=0) + 1), np.int64)
    is_head, is_tail = np.zeros((2, len(first)), np.bool_)
    for token, id_ in pipeline.model.vocabulary.items():
        first[id_], last[id_] = token[0], token[-1]
        if len(token) < 4 and not token.decode(errors="ignore"):
            is_head[id_], is_tail[id_] = token[0] >= FIRST_LEAD, FIRST_CONTINUATION <= token[0] < FIRST_LEAD
    left, right, _, ranks = pipeline.model.merges.T
    takes = is_tail[left] | is_head[right]
    crossings = np.full((256, 256), ABSENT, np.uint32)
    np.minimum.at(crossings, (last[left[takes]], first[right[takes]]), ranks[takes].astype(np.uint32))
    # When a byte is dropped, any other byte may become the neighbour.
    crossings[byte_ids == NOTHING, :] = crossings[:, byte_ids == NOTHING] = 0
    return crossings

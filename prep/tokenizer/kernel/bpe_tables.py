"""The tables of a BPE model."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.compiled import Arrays
from prep.tokenizer.kernel.alphabet import build_alphabet
from prep.tokenizer.kernel.cache import MOST_PINNED_BYTES, MOST_PINNED_WORDS, SHORT_WORD
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING, pair_tables
from prep.tokenizer.kernel.text import is_utf8
from prep.tokenizer.pipeline import METASPACE, NEVER_IN_UTF8, PATTERNS, Bpe, Pipeline, require

_ALWAYS_SPLIT = re.compile(rb"[A-Za-z0-9][]>]")
"""No word of any rule in PATTERNS has a closing bracket after a letter or a digit."""


def build_tables(pipeline: Pipeline[Bpe]) -> tuple[Arrays, Int64s]:
    """Return the tables, and the ids that the model can make of text."""
    _check_sizes(pipeline)
    pipeline = _without_unused_merges(pipeline)
    left, right, made, ranks = pipeline.model.merges.T
    merged = np.zeros(ranks.max(initial=0) + 1, np.uint32)
    merged[ranks] = made
    alphabet = build_alphabet(pipeline)
    byte_ids = alphabet["byte_ids"]
    reachable = [made, byte_ids, alphabet["characters"] & NOTHING]
    if pipeline.model.whole_words:
        reachable.append(_possible_words(pipeline))
    lost = [byte for byte in range(256) if byte_ids[byte] == NOTHING and byte not in NEVER_IN_UTF8]
    tables = {
        "whole_words": np.array(pipeline.model.whole_words),
        "merged": merged,
        "sizes": _sizes(pipeline, byte_ids),
        "lost_bytes": np.array([] if pipeline.model.by_character else lost, np.uint8),
        **pair_tables("ranks", np.column_stack([left, right, ranks])),
        **alphabet,
        **_joinable(pipeline),
        **_words(pipeline),
    }
    return tables, np.concatenate(reachable)


def _possible_words(pipeline: Pipeline[Bpe]) -> list[int]:
    """Tekken's vocabulary holds `<s>` and `[INST]`. Ruling those out saves counting them in every batch."""
    vocabulary = pipeline.model.vocabulary
    if pipeline.rule not in PATTERNS:
        return list(vocabulary.values())
    return [id_ for token, id_ in vocabulary.items() if not _ALWAYS_SPLIT.search(token)]


def _check_sizes(pipeline: Pipeline[Bpe]) -> None:
    too_large = pipeline.model.merges[:, 3].max(initial=0) >= ABSENT
    if pipeline.model.whole_words:
        sizes = [len(token) for token in pipeline.model.vocabulary]
        too_large |= len(sizes) > MOST_PINNED_WORDS or sum(sizes) > MOST_PINNED_BYTES
        too_large |= max(sizes, default=0) > SHORT_WORD
    require(not too_large, "Its vocabulary is too large for the kernel's tables.")


def _sizes(pipeline: Pipeline[Bpe], byte_ids: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return how many bytes of text each of the model's tokens stands for. A METASPACE stands for a space."""
    tokens, ids = list(pipeline.model.vocabulary), list(pipeline.model.vocabulary.values())
    if pipeline.rule == "sentencepiece":
        tokens = [token.replace(METASPACE.encode(), b" ") for token in tokens]
    sizes = np.zeros(max(ids, default=0) + 1, np.uint32)
    sizes[ids] = [len(token) for token in tokens]
    sizes[byte_ids[byte_ids != NOTHING]] = 1
    return sizes


def _joinable(pipeline: Pipeline[Bpe]) -> Arrays:
    """Return the pairs of characters that some merge joins, if the pipeline's rule needs them."""
    joined: set[tuple[str, str]] = set()
    if pipeline.rule == "sentencepiece":
        text_of = {id_: token.decode() for token, id_ in pipeline.model.vocabulary.items()}
        joined = {
            (text_of[left][-1], text_of[right][0]) for left, right in pipeline.model.merges[:, :2].tolist()
        }

    def as_written(letter: str) -> Iterable[int]:
        return map(ord, {METASPACE: METASPACE + " ", " ": ""}.get(letter, letter))

    rows = sorted((a, b, 0) for left, right in joined for a in as_written(left) for b in as_written(right))
    ascii_joinable = np.zeros(1 << 14, np.uint8)
    ascii_joinable[[left << 7 | right for left, right, _ in rows if left | right < 0x80]] = 1
    return {"ascii_joinable": ascii_joinable, **pair_tables("joinable", rows)}


def _words(pipeline: Pipeline[Bpe]) -> Arrays:
    """Return the tokens that encode as themselves, for the cache. The commonest go last, to evict others."""
    made = set(pipeline.model.merges[:, 2].tolist())
    words = [
        word for word in pipeline.model.vocabulary.items() if pipeline.model.whole_words or word[1] in made
    ]
    if pipeline.rule == "sentencepiece":
        words = [(token.replace(METASPACE.encode(), b" "), id_) for token, id_ in words if b" " not in token]
    words = sorted((word for word in words if is_utf8(word[0])), key=lambda word: -word[1])
    return {
        "words.text": np.frombuffer(b"".join(word for word, _ in words), np.uint8),
        "words.bounds": np.cumsum([0, *(len(word) for word, _ in words)]),
        "words.ids": np.array([id_ for _, id_ in words], np.int64),
    }


def _without_unused_merges(pipeline: Pipeline[Bpe]) -> Pipeline[Bpe]:
    """Drop the merges that no text can cause. The ids stay the same, and each merged token encodes as itself.

    A converted vocabulary lists every way to cut a token in two: Llama 3 has 280,147 merges for 128,000
    tokens. But wherever a token forms, its symbols merge as they would alone. So we encode each token alone
    and keep the merges that happen. The table of pairs halves, and more of it stays in the CPU's cache.
    """
    merges = pipeline.model.merges
    if len(merges):
        merges = merges[_used_merges(merges, *_initial_symbols(pipeline))]
    ranks = np.unique(merges[:, 3], return_inverse=True)[1]
    return replace(pipeline, model=replace(pipeline.model, merges=np.column_stack([merges[:, :3], ranks])))


def _initial_symbols(pipeline: Pipeline[Bpe]) -> tuple[Int64s, Int64s]:
    """Return the initial symbols of all tokens, end to end, and how many each token has."""
    ids, tokens = pipeline.model.vocabulary, [token for token in pipeline.model.vocabulary if token]
    if pipeline.model.by_character:
        texts = [token.decode() for token in tokens]
        units = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        alphabet, numbers = np.unique(units, return_inverse=True)
        unit_ids = [ids.get(chr(unit).encode(), NOTHING) for unit in alphabet.tolist()]
        return np.array(unit_ids)[numbers], np.array([len(each) for each in texts])
    byte_ids = np.array([ids.get(bytes([byte]), NOTHING) for byte in range(256)])
    return byte_ids[np.frombuffer(b"".join(tokens), np.uint8)], np.array([len(each) for each in tokens])


def _used_merges(merges: Int64s, symbols: Int64s, sizes: Int64s) -> NDArray[np.bool_]:
    """Merge all words at once, one merge per word in each step. Return whether each merge was used."""
    none = len(merges)
    order = np.argsort(merges[:, 0] << 32 | merges[:, 1])
    keys = merges[order, 0] << 32 | merges[order, 1]
    ranks, used = np.append(merges[:, 3], merges[:, 3].max() + 1), np.zeros(none, np.bool_)

    def merge_at(places: Int64s) -> Int64s:
        wanted = symbols[places] << 32 | symbols.take(places + 1, mode="clip")
        found = np.searchsorted(keys, wanted).clip(max=none - 1)
        return np.where(keys[found] == wanted, order[found], none)

    rows = merge_at(np.arange(len(symbols)))
    while len(sizes):
        ends = np.cumsum(sizes)
        rows[ends - 1] = none
        places = np.minimum.reduceat(ranks[rows] << 32 | np.arange(len(rows)), ends - sizes) & 0xFFFFFFFF
        merging = rows[places] != none
        places = places[merging]
        used[rows[places]], symbols[places] = True, merges[rows[places], 2]
        kept = np.repeat(merging, sizes)
        kept[places + 1] = False
        places = np.cumsum(kept)[places] - 1
        symbols, rows, sizes = symbols[kept], rows[kept], sizes[merging] - 1
        changed = np.concatenate([places, (places - 1).clip(min=0)])
        rows[changed] = merge_at(changed)
    return used

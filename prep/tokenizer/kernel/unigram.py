"""Unigram: of all ways to cut a word into tokens, the one whose scores have the highest sum (Viterbi).

The sums are float64, added from left to right as the reference adds them, so near ties fall the same way. Of
two equal sums, the one whose last token is longer wins. The model also does the work of the Metaspace step,
which saves rewriting the text: it reads a word's first space as METASPACE, or puts one before the word.
"""

from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s
from prep.compiled import Arrays, inlined, subroutine
from prep.tokenizer.kernel import trie
from prep.tokenizer.kernel.intrinsics import as_bits, as_float, choose, prefetch
from prep.tokenizer.kernel.scan import SPACE
from prep.tokenizer.kernel.text import character
from prep.tokenizer.kernel.trie import (
    END,
    LOCKSTEP_SYMBOLS,
    MOST_WALKS,
    NO_MATCH,
    Lattice,
    TokenTrie,
    id_of,
    length_of,
)
from prep.tokenizer.kernel.view import View, on_huge_pages
from prep.tokenizer.kernel.words import WordList, word_encoder
from prep.tokenizer.pipeline import METASPACE, Pipeline, Unigram

IDS_PER_BYTE = 2
"""A word of one byte may give a METASPACE too."""
new_scratch = trie.new_lattice

_UNKNOWN_PENALTY = 10.0
_METASPACE = ord(METASPACE)


class UnigramModel(NamedTuple):
    trie: TokenTrie
    scores: View
    """By id, the bits of a float64."""
    unknown_id: int
    unknown_score: float
    """The score of a character that is not a token."""
    byte_ids: View
    """The tokens for the bytes of unknown text, or empty."""
    kinds: View
    drops_white: bool
    prefixes_words: bool


def build_tables(pipeline: Pipeline[Unigram]) -> tuple[Arrays, Int64s]:
    """Return the tables, and the ids that the model can make of text."""
    model = pipeline.model
    byte_ids = [model.vocabulary[b"<0x%02X>" % byte] for byte in range(256) if model.byte_fallback]
    tables = {
        "scores": model.scores,
        "unknown_id": np.array(model.unknown_id),
        "byte_ids": np.array(byte_ids, np.uint32),
        **trie.trie_tables(model.vocabulary),
    }
    return tables, np.arange(len(model.scores))


def load_model(tables: Arrays) -> UnigramModel:
    return UnigramModel(
        trie.load_trie(tables),
        on_huge_pages(tables["scores"].view(np.int64)),
        int(tables["unknown_id"]),
        float(tables["scores"].min()) - _UNKNOWN_PENALTY,
        View(tables["byte_ids"]),
        View(tables["kinds"]),
        drops_white=str(tables["rule"]) == "whitespace",
        prefixes_words=str(tables["prefix"]) == "every_word",
    )


@subroutine
def _encode(
    model: UnigramModel, lattice: Lattice, text: View, listed: WordList, count: int, ids: View, written: int
) -> int:
    done = 0
    while done < count:
        group = size = 0
        while done + group < count and size < LOCKSTEP_SYMBOLS:
            size = _read_word(
                model, lattice, size, text, listed.starts[done + group], listed.ends[done + group]
            )
            group += 1
            lattice.heads[group] = size
        unreached = as_bits(-np.inf)
        for position in range(size):
            lattice.totals[position] = unreached
        for word in range(group):
            lattice.totals[lattice.heads[word]] = as_bits(0.0)
        for first in range(0, size, MOST_WALKS):
            _extend_paths(model, lattice, first, min(first + MOST_WALKS, size))
        for word in range(group):
            written = _read_out(
                model, lattice, text, lattice.heads[word], lattice.heads[word + 1] - 1, ids, written
            )
            listed.id_ends[done + word] = written
        done += group
    return written


@inlined
def _read_word(model: UnigramModel, lattice: Lattice, head: int, text: View, at: int, end: int) -> int:
    """Append a word to the symbols as the Metaspace step would leave it. Return their new size."""
    if model.drops_white:
        at = trie.after_white(model.kinds, text, at, end)
    size = head
    if at < end:
        is_space = text[at] == SPACE
        if is_space or (model.prefixes_words and character(text, at)[0] != _METASPACE):
            lattice.symbols[head], lattice.places[head] = trie.symbol_of(model.trie, _METASPACE), at
            size, at = head + 1, at + is_space
    return trie.read_symbols(model.trie, lattice, size, text, at, end)


@subroutine
def _extend_paths(model: UnigramModel, lattice: Lattice, first: int, stop: int) -> None:
    """Extend the best path to each of these positions by every token that begins there.

    At each position, `totals` is the sum of the best path that ends there, and `chosen` is its last token.
    """
    for position in range(first, stop):
        trie.begin_walk(lattice, position - first, model.trie.root, position)
    for index in range(trie.find_matches(model.trie, lattice, stop - first)):
        prefetch(model.scores, id_of(lattice.matches[index]))
    for position in range(first, stop):
        total = as_float(lattice.totals[position])
        match, length = lattice.matches[lattice.longest[position]], 0
        while match != NO_MATCH:
            length = length_of(match)
            _offer(lattice, position + length, as_float(model.scores[id_of(match)]) + total, match)
            match = trie.shorter(lattice, match)
        if length != 1 and lattice.symbols[position] != END:
            _offer(lattice, position + 1, model.unknown_score + total, trie.match_of(model.unknown_id, 1))


@inlined
def _offer(lattice: Lattice, end: int, total: float, match: int) -> None:
    is_better = total > as_float(lattice.totals[end])
    lattice.totals[end] = choose(is_better, as_bits(total), lattice.totals[end])
    lattice.chosen[end] = choose(is_better, match, lattice.chosen[end])


@inlined
def _read_out(
    model: UnigramModel, lattice: Lattice, text: View, head: int, end: int, ids: View, written: int
) -> int:
    """Append the ids of a word's best path, which is known from its end backwards."""
    first = written
    while end > head:
        match = lattice.chosen[end]
        start = end - length_of(match)
        as_bytes = False
        if id_of(match) == model.unknown_id:
            # Unknown neighbours fuse. The text of the unknown token itself counts as one of them.
            while start > head and id_of(lattice.chosen[start]) == model.unknown_id:
                start -= length_of(lattice.chosen[start])
            is_own_text = length_of(match) > 1 and length_of(match) == end - start
            as_bytes = model.byte_ids.size > 0 and not is_own_text
        if as_bytes:
            for at in range(lattice.places[end] - 1, lattice.places[start] - 1, -1):
                ids[written] = model.byte_ids[text[at]]
                written += 1
        else:
            ids[written] = id_of(match)
            written += 1
        end = start
    last = written - 1
    while first < last:
        ids[first], ids[last] = ids[last], ids[first]
        first, last = first + 1, last - 1
    return written


encode_words = word_encoder(_encode)

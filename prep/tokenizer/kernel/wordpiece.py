"""WordPiece: the longest token that begins a word, then the longest that goes on from there, to its end.

A word that cannot be finished, or is too long, is one unknown token. The tokens that go on with a word begin
with `##`, so they are found by walking on from the node of `##` in the trie of all tokens.
"""

from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s
from prep.compiled import Arrays, inlined, subroutine
from prep.tokenizer.characters import SYMBOL, delimiter_kinds
from prep.tokenizer.kernel import trie
from prep.tokenizer.kernel.trie import END, LOCKSTEP_SYMBOLS, NO_MATCH, Lattice, TokenTrie, id_of, length_of
from prep.tokenizer.kernel.view import View
from prep.tokenizer.kernel.words import WordList, word_encoder
from prep.tokenizer.pipeline import Pipeline, WordPiece

IDS_PER_BYTE = 1
new_scratch = trie.new_lattice


class WordPieceModel(NamedTuple):
    trie: TokenTrie
    continuing: int
    """The base of the node of `##`."""
    most_characters: int
    unknown_id: int
    kinds: View


def build_tables(pipeline: Pipeline[WordPiece]) -> tuple[Arrays, Int64s]:
    """Return the tables, and the ids that the model can make of text."""
    model, kinds = pipeline.model, delimiter_kinds(pipeline.rule)

    def can_occur(token: bytes) -> bool:
        """Punctuation is a word of its own, so no text gives `[CLS]`."""
        text = token.removeprefix(model.continuation).decode()
        return len(text) <= 1 or not any(kinds[ord(letter)] & SYMBOL for letter in text)

    tables = {
        "continuation": np.frombuffer(model.continuation, np.uint8),
        "most_characters": np.array(min(model.most_characters, 1 << 32)),
        "unknown_id": np.array(model.unknown_id),
        **trie.trie_tables(model.vocabulary),
    }
    return tables, np.array([id_ for token, id_ in model.vocabulary.items() if can_occur(token)], np.int64)


def load_model(tables: Arrays) -> WordPieceModel:
    tokens = trie.load_trie(tables)
    continuing = trie.base_after(tokens, tables["continuation"].tobytes().decode())
    most_characters, unknown_id = int(tables["most_characters"]), int(tables["unknown_id"])
    return WordPieceModel(tokens, continuing, most_characters, unknown_id, View(tables["kinds"]))


@subroutine
def _encode(
    model: WordPieceModel, lattice: Lattice, text: View, listed: WordList, count: int, ids: View, written: int
) -> int:
    done = 0
    while done < count:
        group = size = walks = 0
        while done + group < count and size < LOCKSTEP_SYMBOLS:
            head, end = size, listed.ends[done + group]
            at = trie.after_white(model.kinds, text, listed.starts[done + group], end)
            size = trie.read_symbols(model.trie, lattice, head, text, at, end)
            lattice.chosen[head] = NO_MATCH
            trie.begin_walk(lattice, walks, model.trie.root, head)
            walks += size - 1 - head <= model.most_characters
            group += 1
            lattice.heads[group] = size
        _choose_tokens(model, lattice, walks)
        for word in range(group):
            written = _read_out(model, lattice, lattice.heads[word], ids, written)
            listed.id_ends[done + word] = written
        done += group
    return written


@inlined
def _choose_tokens(model: WordPieceModel, lattice: Lattice, walks: int) -> None:
    """Find one more token of every word in each turn, and put it in `chosen` at its first character."""
    while walks:
        trie.find_matches(model.trie, lattice, walks)
        remaining = 0
        for walk in range(walks):
            position = lattice.origins[walk]
            match = lattice.matches[lattice.longest[position]]
            lattice.chosen[position] = match
            position += length_of(match)
            trie.begin_walk(lattice, remaining, model.continuing, position)
            remaining += (match != NO_MATCH) & (lattice.symbols[position] != END)
        walks = remaining


@inlined
def _read_out(model: WordPieceModel, lattice: Lattice, position: int, ids: View, written: int) -> int:
    first = written
    while lattice.symbols[position] != END:
        match = lattice.chosen[position]
        if match == NO_MATCH:
            ids[first] = model.unknown_id
            return first + 1
        ids[written] = id_of(match)
        written += 1
        position += length_of(match)
    return written


encode_words = word_encoder(_encode)

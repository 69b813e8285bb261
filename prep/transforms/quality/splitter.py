"""Splits texts into spaCy's words and sentences, without spaCy. The four filters of a worker share one."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, offsets_of
from prep.tokenizer.engine import as_texts, joined_text
from prep.tokenizer.kernel.view import View, zeros
from prep.transforms.quality import words
from prep.transforms.quality.chunks import MOST_CHUNK_BYTES, ChunkRules, SpecialCases
from prep.transforms.quality.matcher import Machine
from prep.transforms.quality.strings import set_of
from prep.transforms.quality.tables import from_json, tables_for
from prep.transforms.quality.words import PhraseTrie, Tokens

CACHE_ENTRIES = 1 << 17
_STACK_PER_CHARACTER = 4
_THIS_THREAD = threading.local()


class Passages(NamedTuple):
    """Documents or lines: passage `i` is the text from `starts[i]` to `ends[i]`."""

    text: View
    starts: View
    ends: View

    @classmethod
    def of(cls, texts: pa.LargeStringArray) -> "Passages":
        text, offsets = joined_text(texts)
        return cls(View(text), View(offsets[:-1]), View(offsets[1:]))

    @property
    def sizes(self) -> Int64s:
        return np.asarray(self.ends.array - self.starts.array)

    def only(self, chosen: np.ndarray) -> "Passages":
        return Passages(self.text, View(self.starts.array[chosen]), View(self.ends.array[chosen]))


class Splitter:
    def __init__(self, language: str, cache_entries: int = CACHE_ENTRIES) -> None:
        self.language = language
        arrays = tables_for(language)
        self.probe_answers = from_json(arrays.pop("answers"))
        strings: list[str] = from_json(arrays.pop("strings"))
        self.most_chunks_in_a_word = max((len(string.split()) for string in strings), default=1)
        table, room = {name: View(array) for name, array in arrays.items()}, MOST_CHUNK_BYTES + 1
        self.traits = table["traits"]
        machine = Machine(
            table["code"],
            table["rows"],
            classes=View(np.zeros(room, np.uint16)),
            stack=View(np.zeros(_STACK_PER_CHARACTER * room, np.int64)),
            entered=View(np.zeros(room, np.int64)),
        )
        longest = max((len(string.encode()) for string in strings), default=0)
        cases = SpecialCases(
            set_of(strings), longest, table["case_bounds"], table["case_cuts"], table["begins_phrase"]
        )
        starts, is_cut = View(np.zeros(room, np.int64)), View(np.zeros(room, np.uint8))
        self._rules = ChunkRules(
            self.traits, table["classes"], table["programs"], machine, cases, starts, is_cut
        )
        self._trie = PhraseTrie(table["edges"], table["children"], table["ends_phrase"])
        self._cache = zeros(cache_entries * words.ENTRY_SIZE, np.int64)
        self._last: tuple[Passages, Tokens] | None = None

    def split(self, passages: Passages) -> Tokens:
        sizes = passages.sizes
        # At worst each byte is a token. Memory that is never written costs nothing.
        room = int(sizes.max(initial=0)) + words.CACHED_TOKENS
        first_pass, found = (View(np.empty(each * room, np.int64)) for each in (1, words.FOUND_SIZE))
        tokens = Tokens(View(np.empty(sizes.sum(), np.int64)), View(np.zeros(len(sizes) + 1, np.int64)))
        words.split_texts(self._rules, self._trie, self._cache, *passages, first_pass, found, tokens)
        return tokens

    def split_once(self, passages: Passages) -> tuple[View, View, View]:
        """Return the tokens, and where each passage's begin and end. The last call's are used if they fit."""
        if self._last is None or (numbers := _numbers_among(passages, self._last[0])) is None:
            self._last = None  # Free its memory first.
            self._last, numbers = (passages, self.split(passages)), np.arange(passages.starts.size)
        values, bounds = self._last[1]
        return values, View(bounds.array[numbers]), View(bounds.array[numbers + 1])

    def count(self, passages: Passages) -> tuple[Int64s, Int64s]:
        """Return the number of words and of sentences in each passage."""
        return _counts(self.split(passages))

    def words_and_sentences(self, texts: Sequence[str]) -> list[tuple[list[str], int]]:
        """Return each text's words and its number of sentences, to compare them with spaCy's."""
        passages = Passages.of(as_texts(texts))
        counts, sentences = _counts(tokens := self.split(passages))
        starts, ends = np.zeros((2, counts.sum()), np.int64)
        words.locate_words(tokens, passages.starts, View(starts), View(ends))
        text, bounds = passages.text.array.tobytes(), offsets_of(counts).tolist()
        found = [text[start:end].decode() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return [(found[bounds[at] : bounds[at + 1]], count) for at, count in enumerate(sentences.tolist())]


def shared_splitter(language: str) -> Splitter:
    """Each thread has its own, since an inline job's workers are threads and the kernel releases the GIL."""
    splitters: dict[str, Splitter] = vars(_THIS_THREAD)
    if language not in splitters:
        splitters[language] = Splitter(language)
    return splitters[language]


def _counts(tokens: Tokens) -> tuple[Int64s, Int64s]:
    word_counts, sentences = np.zeros((2, tokens.bounds.size - 1), np.int64)
    words.count_words_and_sentences(tokens, View(word_counts), View(sentences))
    return word_counts, sentences


def _numbers_among(passages: Passages, earlier: Passages) -> Int64s | None:
    """Return which of the earlier passages these are, if all are. Arrow never changes a text in place."""
    if passages.text.address != earlier.text.address or not earlier.starts.size:
        return None
    numbers = np.searchsorted(earlier.starts.array, passages.starts.array, "right") - 1
    same = earlier.only(numbers)
    is_same = (same.starts.array == passages.starts.array) & (same.ends.array == passages.ends.array)
    return numbers if is_same.all() else None

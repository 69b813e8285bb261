"""The kernel as an engine: four passes over a batch, in the order of the reference's own steps."""

import importlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.compiled import compiled
from prep.errors import UserError
from prep.tokenizer.engine import Encoded, Engine, joined_text
from prep.tokenizer.kernel.added import Trie, cut_added_tokens
from prep.tokenizer.kernel.alphabet import Alphabet
from prep.tokenizer.kernel.cache import learn_words, new_cache
from prep.tokenizer.kernel.intrinsics import count_bits, equal, load_text
from prep.tokenizer.kernel.merge import Model, new_chains
from prep.tokenizer.kernel.normalize import add_prefix, to_nfc
from prep.tokenizer.kernel.pairs import Pairs
from prep.tokenizer.kernel.scan import WINDOW_KINDS, Scan, bits_within
from prep.tokenizer.kernel.segments import Segments
from prep.tokenizer.kernel.span import Span, zeros
from prep.tokenizer.kernel.words import COPY_LANES, encode_words, new_round
from prep.tokenizer.notes import take_notes
from prep.tokenizer.pipeline import Prefix
from prep.tokenizer.stored import Arrays

_MOST_BYTES = (1 << 32) - (1 << 16)
"""Positions are kept in 32 bits."""
_USUAL_LONGEST_WORD = 1 << 14


class KernelEngine:
    """Not for two threads at once: the cache changes as it is read."""

    def __init__(self, tables: Arrays, reference: Callable[[], Engine]) -> None:
        """`reference` gives the engine for the rare document that the kernel cannot decide."""
        self._reference = reference
        rule = str(tables["rule"])
        self._mark_words = importlib.import_module(f"prep.tokenizer.kernel.rules.{rule}").mark_words
        self._sentencepiece = rule == "sentencepiece"
        self._prefix = cast(Prefix, str(tables["prefix"]))
        self._kinds, self._nfc_flags = Span(tables["kinds"]), Span(tables["nfc_flags"])
        self._control_ids: list[int] = tables["control_ids"].tolist()
        self._lost_bytes = Span(tables["lost_bytes"])
        self._raw_tries, self._normalized_tries = _tries(tables, "raw"), _tries(tables, "normalized")
        self._bridges = _pairs(tables, "bridges"), Span(tables["ascii_bridges"])
        self._model = Model(
            Alphabet(*(Span(tables[name]) for name in Alphabet._fields)),
            _pairs(tables, "ranks"),
            _on_huge_pages(tables["merged"]),
        )
        self._cache, self._round, self._chains = new_cache(), new_round(), new_chains(_USUAL_LONGEST_WORD)
        text, bounds, ids = (Span(tables[f"words.{name}"]) for name in ("text", "bounds", "ids"))
        learn_words(self._cache, text, bounds, ids, bool(tables["whole_words"]))

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        undecided = np.zeros(len(texts), np.bool_)
        segments = self._segment(Segments.of_documents(*joined_text(texts)), control, undecided)
        tokens, offsets = self._encode_words(segments, self._find_words(segments))
        lengths = np.diff(offsets[np.searchsorted(segments.bounds, segments.documents)])
        reference_bytes = 0
        if undecided.any():
            redone = self._reference().encode(texts.filter(undecided), control=control)
            tokens, lengths = _replace_documents(tokens, lengths, undecided, redone)
            reference_bytes = redone.reference_bytes
        return Encoded(tokens, lengths, self._notes(texts, tokens, lengths, control), reference_bytes)

    def _segment(self, segments: Segments, control: bool, undecided: NDArray[np.bool_]) -> Segments:
        """Passes 1 and 2: cut out the added tokens, and normalize the rest."""
        if trie := self._raw_tries[control]:
            segments = cut_added_tokens(segments, trie, self._kinds, control, undecided)
        if self._nfc_flags.size:
            segments = to_nfc(segments, self._nfc_flags)
        if self._prefix == "always":  # This prefix is a normalizer's; the others are a pre-tokenizer's.
            segments = add_prefix(segments, self._prefix, metaspace=True)
        if trie := self._normalized_tries[control]:
            segments = cut_added_tokens(segments, trie, self._kinds, control, undecided)
        if self._prefix in ("if_missing", "first_if_missing"):
            segments = add_prefix(segments, self._prefix, metaspace=self._sentencepiece)
        return segments

    def _find_words(self, segments: Segments) -> NDArray[np.uint8]:
        """Pass 3: return a bit for each byte, set where a word begins."""
        bitmap = _new_bitmap(len(segments.text))
        scan = Scan(Span(segments.text), self._kinds, Span(np.zeros(WINDOW_KINDS, np.uint8)), *self._bridges)
        self._mark_words(scan, Span(segments.bounds), Span(segments.ids), Span(bitmap))
        return bitmap

    def _encode_words(
        self, segments: Segments, bitmap: NDArray[np.uint8]
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Pass 4: return the ids, and the offsets that bound each segment's."""
        longest = _bound_on_longest_word(bitmap)
        chains = self._chains if longest <= _USUAL_LONGEST_WORD else new_chains(longest)
        # No byte gives more than one id. Pages that are never written cost nothing.
        # Arrow's pool gives back the last batch's pages, where NumPy would have new ones cleared each time.
        tokens = np.frombuffer(pa.allocate_buffer(4 * (len(segments.text) + COPY_LANES)), np.uint32)
        offsets = np.empty(len(segments.bounds), np.int64)
        batch = Span(segments.text), Span(segments.bounds), Span(segments.ids), Span(bitmap)
        state = self._model, self._cache, chains, self._round
        offsets[-1] = encode_words(*batch, *state, Span(tokens), Span(offsets))
        return tokens[: offsets[-1]], offsets

    def _notes(
        self,
        texts: pa.LargeStringArray,
        tokens: NDArray[np.uint32],
        lengths: NDArray[np.int64],
        control: bool,
    ) -> dict[str, NDArray[np.int64]]:
        notes = take_notes(
            texts, tokens, lengths, control_ids=() if control else self._control_ids, lost_bytes=()
        )
        if self._lost_bytes.size:
            text, offsets = joined_text(texts)
            counts = np.zeros(len(texts), np.int64)
            _count_bytes(Span(text), Span(offsets), self._lost_bytes, Span(counts))
            if counts.any():
                notes["bytes_without_token"] = counts
        return notes


def _on_huge_pages(array: NDArray[Any]) -> Span:
    span = zeros(len(array), array.dtype)
    span.array[:] = array
    return span


def _pairs(tables: Arrays, name: str) -> Pairs:
    return Pairs(_on_huge_pages(tables[f"{name}.pilots"]), _on_huge_pages(tables[f"{name}.entries"]))


def _tries(tables: Arrays, name: str) -> list[Trie | None]:
    """Return the trie to search without `control`, and with it."""
    trie = Trie(_pairs(tables, name), Span(tables[f"{name}.nodes"]), Span(tables[f"{name}.openers"]))
    return [trie if needed else None for needed in tables[f"{name}.needed"]]


def _new_bitmap(size: int) -> NDArray[np.uint8]:
    """Return a bitmap in which only the end is marked, in whole int64 and with one to spare."""
    if size > _MOST_BYTES:
        raise UserError(
            "The kernel takes under 4 GiB of text at once. Cut the largest document into several."
        )
    bitmap = np.zeros(8 * (size // 64 + 2), np.uint8)
    bitmap[size >> 3] = 1 << (size & 7)
    return bitmap


def _bound_on_longest_word(bitmap: NDArray[np.uint8]) -> int:
    unmarked = np.flatnonzero(bitmap.view(np.int64) == 0)
    run_ends = np.flatnonzero(np.diff(unmarked, prepend=-2, append=-2) != 1)
    return 64 * (int(np.diff(run_ends).max(initial=0)) + 2)


def _replace_documents(
    tokens: NDArray[np.uint32], lengths: NDArray[np.int64], chosen: NDArray[np.bool_], redone: Encoded
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    new_lengths = lengths.copy()
    new_lengths[chosen] = redone.lengths
    replaced = np.repeat(chosen, new_lengths)
    new_tokens = np.empty(len(replaced), np.uint32)
    new_tokens[replaced], new_tokens[~replaced] = redone.tokens, tokens[~np.repeat(chosen, lengths)]
    return new_tokens, new_lengths


@compiled
def _count_bytes(text: Span, offsets: Span, wanted: Span, counts: Span) -> None:
    for document in range(counts.size):
        start, end = offsets[document], offsets[document + 1]
        for base in range(start, end, 64):
            data, found = load_text(text, base), 0
            for index in range(wanted.size):
                found |= equal(data, wanted[index])
            counts[document] += count_bits(found & bits_within(base, start, end))

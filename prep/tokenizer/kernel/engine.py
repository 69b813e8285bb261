"""The kernel as an engine: four passes over a batch, in the order of the reference's own steps."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, T
from prep.compiled import Arrays, compile_in_another_process, compiled
from prep.tokenizer.engine import (
    Encoded,
    Engine,
    UInt8s,
    UInt32s,
    count_by_document,
    joined_text,
    renumbering,
    split_text,
)
from prep.tokenizer.kernel.added import AddedTokenTrie, cut_added_tokens
from prep.tokenizer.kernel.cache import new_cache, preload_words
from prep.tokenizer.kernel.intrinsics import count_bits, equal, load_text
from prep.tokenizer.kernel.loss import loss_mask
from prep.tokenizer.kernel.normalize import NormalizingPass, add_prefix
from prep.tokenizer.kernel.pairs import load_pairs
from prep.tokenizer.kernel.scan import WINDOW_KINDS, Scan, bits_within, new_bitmap
from prep.tokenizer.kernel.splitting.splitter import RegexSplitter, mark_pieces
from prep.tokenizer.kernel.text import TEXT, SegmentedText
from prep.tokenizer.kernel.view import View
from prep.tokenizer.kernel.words import COPY_LANES, WordBatch, new_buffers
from prep.tokenizer.markup import UNESCAPED, MarkupBatch
from prep.tokenizer.pipeline import Prefix

_USUAL_LONGEST_WORD = 1 << 14


class KernelEngine:
    """Not thread-safe: encoding changes the word cache."""

    def __init__(
        self, tables: Arrays, reference: Callable[[], Engine], *, has_spare_core: bool = False
    ) -> None:
        """`reference` gives the engine for the rare document that the kernel cannot decide."""
        self._reference = reference
        rule = str(tables["rule"])
        self._splitter = RegexSplitter(tables) if rule == "regex" else None
        if not self._splitter:
            self._mark_words = importlib.import_module(f"prep.tokenizer.kernel.rules.{rule}").mark_words
        self._reads_metaspace = rule in ("sentencepiece", "metaspace", "regex")
        self._prefix = cast(Prefix, str(tables["prefix"]))
        self._kinds = View(tables["kinds"])
        self._normalize = NormalizingPass(orjson.loads(tables["normalizers"].tobytes()))
        self._is_control = View(np.append(np.bincount(tables["control_ids"]), 0).astype(np.uint8))
        self._forgeable_ids: list[int] = tables["forgeable_ids"].tolist()
        self._lost_bytes, self._sizes = View(tables["lost_bytes"]), View(tables["sizes"])
        self._raw_tries, self._normalized_tries = _tries(tables, "raw"), _tries(tables, "normalized")
        self._joinable = load_pairs(tables, "joinable"), View(tables["ascii_joinable"])
        self._algorithm = importlib.import_module(f"prep.tokenizer.kernel.{tables['model']}")
        self._model = self._algorithm.load_model(tables)
        self._scratch = self._algorithm.new_scratch(_USUAL_LONGEST_WORD)
        self._cache, self._buffers = new_cache(), new_buffers()
        if has_spare_core:  # Pass 4 takes about as long to compile as all the rest.
            types = np.uint8, np.int64, np.int64, np.uint8, np.uint32, np.int64
            batch = WordBatch(*(View(np.zeros(0, each)) for each in types))
            state = self._model, self._scratch, self._cache, self._buffers
            compile_in_another_process(self._algorithm.encode_words, batch, *state)
        if len(tables["words.ids"]):
            text, bounds, ids = (View(tables[f"words.{name}"]) for name in ("text", "bounds", "ids"))
            preload_words(self._cache, text, bounds, ids, bool(tables["whole_words"]))

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        undecided = np.zeros(len(texts), np.bool_)
        segments = self._segment(SegmentedText.of_documents(*joined_text(texts)), control, undecided)
        segments, bitmap = self._split(segments, undecided)
        tokens, offsets = self._encode_words(segments, bitmap)
        lengths = np.diff(offsets[np.searchsorted(segments.bounds, segments.documents)])
        encoded = Encoded(tokens, lengths)
        if undecided.any():
            with renumbering(np.flatnonzero(undecided)):
                redone = self._reference().encode(texts.filter(undecided), control=control)
            encoded = _replace_documents(encoded, undecided, redone)
        return replace(encoded, notes=self._notes(texts, encoded, control))

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        undecided = np.zeros(len(markup.offsets) - 1, np.bool_)
        segments = SegmentedText.of_documents(markup.text, markup.offsets)
        segments = replace(segments, literal=markup.literal, trained=markup.trained)
        segments = self._segment(segments, True, undecided)
        segments, bitmap = self._split(segments, undecided)
        tokens, offsets = self._encode_words(segments, bitmap)
        ends = offsets[np.searchsorted(segments.bounds, segments.documents)]
        if self._forgeable_ids:  # The model itself may have made a control id. The reference counts those.
            from_model = tokens.copy()
            from_model[offsets[:-1][segments.ids != TEXT]] = max(self._forgeable_ids) + 1
            undecided |= count_by_document(self._forgeable_ids, from_model, ends[1:]) > 0
        mask = loss_mask(segments, tokens, offsets, self._sizes, undecided)
        encoded = Encoded(tokens, np.diff(ends), loss_mask=mask)
        notes = self._notes(split_text(markup.text, markup.offsets), encoded, control=True)
        if len(documents := np.flatnonzero(undecided)):
            with renumbering(documents):
                redone = self._reference().encode_markup(markup.select(documents))
            encoded = _replace_documents(encoded, undecided, redone)
            if UNESCAPED in redone.notes:
                notes[UNESCAPED] = np.zeros(len(undecided), np.int64)
                notes[UNESCAPED][documents] = redone.notes[UNESCAPED]
        return replace(encoded, notes=notes)

    def _segment(self, segments: SegmentedText, control: bool, undecided: NDArray[np.bool_]) -> SegmentedText:
        """Passes 1 and 2: cut out the added tokens, and normalize the rest."""
        if trie := self._raw_tries[control]:
            segments = cut_added_tokens(segments, trie, self._kinds, control, undecided)
        segments = self._normalize(segments, watch_heads=self._prefix == "first_if_missing")
        if self._prefix == "always":  # This prefix is a normalizer's; the others are a pre-tokenizer's.
            segments = add_prefix(segments, self._prefix, metaspace=True)
        if trie := self._normalized_tries[control]:
            segments = cut_added_tokens(segments, trie, self._kinds, control, undecided)
        if self._prefix in ("if_missing", "first_if_missing"):
            segments = add_prefix(segments, self._prefix, metaspace=self._reads_metaspace)
        undecided[list(segments.undecided)] = True
        return segments

    def _split(self, segments: SegmentedText, undecided: NDArray[np.bool_]) -> tuple[SegmentedText, UInt8s]:
        """Pass 3: return the text for the model, and a bit for each of its bytes, set where a word begins."""
        if not self._splitter:
            return segments, self._find_words(segments)
        segments, words = self._splitter.split(segments)
        undecided[list(segments.undecided)] = True
        return segments, mark_pieces(segments, words, new_bitmap(len(segments.text)))

    def _find_words(self, segments: SegmentedText) -> UInt8s:
        bitmap = new_bitmap(len(segments.text))
        scan = Scan(View(segments.text), self._kinds, View(np.zeros(WINDOW_KINDS, np.uint8)), *self._joinable)
        self._mark_words(scan, View(segments.bounds), View(segments.ids), View(bitmap))
        return bitmap

    def _encode_words(self, segments: SegmentedText, bitmap: UInt8s) -> tuple[UInt32s, Int64s]:
        """Pass 4: return the ids, and the offset of each segment's ids in them."""
        longest = _bound_on_longest_word(bitmap)
        scratch = self._scratch if longest <= _USUAL_LONGEST_WORD else self._algorithm.new_scratch(longest)
        most_ids = self._algorithm.IDS_PER_BYTE * len(segments.text)
        # Pages that are never written cost nothing.
        # Arrow's pool reuses the last batch's pages. NumPy would get new ones, which the system must zero.
        tokens = np.frombuffer(pa.allocate_buffer(4 * (most_ids + COPY_LANES)), np.uint32)
        offsets = np.empty(len(segments.bounds), np.int64)
        given = View(segments.text), View(segments.bounds), View(segments.ids), View(bitmap)
        batch = WordBatch(*given, View(tokens), View(offsets))
        offsets[-1] = self._algorithm.encode_words(batch, self._model, scratch, self._cache, self._buffers)
        return tokens[: offsets[-1]], offsets

    def _notes(self, texts: pa.LargeStringArray, encoded: Encoded, control: bool) -> dict[str, Int64s]:
        """Return what `take_notes` would, several times faster."""
        control_ids, lost_bytes = np.zeros((2, len(texts)), np.int64)
        if self._is_control.size > 1 and not control:
            _count_ids(View(encoded.tokens), View(encoded.lengths), self._is_control, View(control_ids))
        if self._lost_bytes.size:
            text, offsets = joined_text(texts)
            _count_bytes(View(text), View(offsets), self._lost_bytes, View(lost_bytes))
        notes = {"control_ids_in_text": control_ids, "bytes_without_token": lost_bytes}
        return {name: counts for name, counts in notes.items() if counts.any()}


def _tries(tables: Arrays, name: str) -> list[AddedTokenTrie | None]:
    """Return the trie to search without `control`, and with it."""
    nodes, first_bytes = View(tables[f"{name}.nodes"]), View(tables[f"{name}.first_bytes"])
    trie = AddedTokenTrie(load_pairs(tables, name), nodes, first_bytes)
    return [trie if needed else None for needed in tables[f"{name}.needed"]]


def _bound_on_longest_word(bitmap: UInt8s) -> int:
    unmarked = np.flatnonzero(bitmap.view(np.int64) == 0)
    run_ends = np.flatnonzero(np.diff(unmarked, prepend=-2, append=-2) != 1)
    return 64 * (int(np.diff(run_ends).max(initial=0)) + 2)


def _replace_documents(encoded: Encoded, chosen: NDArray[np.bool_], redone: Encoded) -> Encoded:
    lengths = encoded.lengths.copy()
    lengths[chosen] = redone.lengths
    replaced, kept = np.repeat(chosen, lengths), ~np.repeat(chosen, encoded.lengths)

    def spliced(old: NDArray[T], new: NDArray[T]) -> NDArray[T]:
        values = np.empty(len(replaced), old.dtype)
        values[replaced], values[~replaced] = new, old[kept]
        return values

    joined = Encoded(spliced(encoded.tokens, redone.tokens), lengths, reference_bytes=redone.reference_bytes)
    if encoded.loss_mask is None or redone.loss_mask is None:
        return joined
    return replace(joined, loss_mask=spliced(encoded.loss_mask, redone.loss_mask))


@compiled
def _count_ids(tokens: View, lengths: View, is_wanted: View, counts: View) -> None:
    """The last flag of `is_wanted` stands for all higher ids."""
    end = 0
    for document in range(counts.size):
        start, end, count = end, end + lengths[document], 0
        for at in range(start, end):
            count += is_wanted[min(tokens[at], is_wanted.size - 1)]
        counts[document] = count


@compiled
def _count_bytes(text: View, offsets: View, wanted: View, counts: View) -> None:
    for document in range(counts.size):
        start, end = offsets[document], offsets[document + 1]
        for base in range(start, end, 64):
            data, found = load_text(text, base), 0
            for index in range(wanted.size):
                found |= equal(data, wanted[index])
            counts[document] += count_bits(found & bits_within(base, start, end))

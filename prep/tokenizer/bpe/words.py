"""Splits text into the words that training counts, by the rule that the kernel will encode it with."""

import importlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.recipe import WordSplit
from prep.tokenizer.characters import kinds_for_rule
from prep.tokenizer.engine import UInt8s, joined_text
from prep.tokenizer.kernel.pairs import PairMap
from prep.tokenizer.kernel.scan import WINDOW_KINDS, Scan, new_bitmap
from prep.tokenizer.kernel.text import SegmentedText
from prep.tokenizer.kernel.view import View

BITMAP_BYTES_AT_ONCE = 1 << 15
"""A word's position takes eight bytes, so those of a large document are listed a few at a time."""


class WordSplitter:
    def __init__(self, split: WordSplit) -> None:
        self._mark_words = importlib.import_module(f"prep.tokenizer.kernel.rules.{split}").mark_words
        self._kinds = View(kinds_for_rule(split, "tokenizers"))

    def __call__(self, texts: pa.LargeStringArray) -> Iterator[tuple[UInt8s, Int64s]]:
        """Yield the texts' bytes, and the bounds of the next words: their starts, and the last one's end."""
        segments = SegmentedText.of_documents(*joined_text(texts))
        bitmap, bounds = self._word_starts(segments), np.zeros(0, np.int64)
        for at in range(0, len(bitmap), BITMAP_BYTES_AT_ONCE):
            bits = np.unpackbits(bitmap[at : at + BITMAP_BYTES_AT_ONCE], bitorder="little").view(np.bool_)
            bounds = np.concatenate([bounds[-1:], 8 * at + np.flatnonzero(bits)])
            if len(bounds) > 1:
                yield segments.text, bounds

    def _word_starts(self, segments: SegmentedText) -> UInt8s:
        """Return a bit for each byte, set where a word begins, and at the end of the text."""
        bitmap = new_bitmap(len(segments.text))
        # Only SentencePiece's rule reads the joinable pairs. With the engine's types, the code is shared.
        joinable = PairMap(View(np.zeros(1, np.uint16)), View(np.zeros(1, np.int64)))
        window, ascii_joinable = (View(np.zeros(WINDOW_KINDS, np.uint8)) for _ in range(2))
        scan = Scan(View(segments.text), self._kinds, window, joinable, ascii_joinable)
        self._mark_words(scan, View(segments.bounds), View(segments.ids), View(bitmap))
        return bitmap

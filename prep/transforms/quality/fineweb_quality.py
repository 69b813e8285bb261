"""`fineweb_quality`: FineWeb's own rules on a document's lines."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from prep.compiled import compiled
from prep.errors import UserError
from prep.recipe import Fraction
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import TERMINAL_PUNCTUATION, table_of
from prep.transforms.quality.rules import Bound, Examine, Measures, QualityFilter, new_counts, ratio, scratch
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.strings import count_repeats, new_slots
from prep.transforms.quality.text import (
    NEWLINE,
    character_start,
    count_bytes,
    count_chunks,
    decode,
    find,
    length,
    skip_space,
)

_COUNTS = 7
_LENGTH, _NEWLINES, _CHUNKS, _LINES, _ENDED_LINES, _SHORT_LINES, _REPEATED = range(_COUNTS)


@dataclass(frozen=True, kw_only=True)
class FineWebQuality(QualityFilter):
    """The options have datatrove's names."""

    line_punct_thr: Fraction | None = Fraction(0.12)
    line_punct_exclude_zero: bool = False
    stop_chars: tuple[str, ...] = ()
    """The marks that may end a line. If there are none, those of `TERMINAL_PUNCTUATION`."""
    short_line_thr: Fraction | None = Fraction(0.67)
    short_line_length: int = 30
    char_duplicates_ratio: Fraction | None = Fraction(0.01)
    new_line_ratio: float | None = 0.3

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "empty": "It has no text",
            "line_punct_ratio": "Too few of its lines end in punctuation",
            "short_line_ratio": "Too many of its lines are short",
            "char_dup_ratio": "Too much of its text is in repeated lines",
            "list_ratio": "It has too many lines for its words",
        }

    def pin(self) -> QualityFilter:
        if wrong := [each for each in self.stop_chars if len(each) != 1]:
            raise UserError(f"stop_chars takes a list of single characters, and not {wrong[0]!r}.")
        return super().pin()

    def examiner(self) -> Examine:
        return partial(self._examine, View(table_of(self.stop_chars or TERMINAL_PUNCTUATION)))

    def _examine(self, is_stop: View, splitter: Splitter, documents: Passages) -> Measures:
        most = int(documents.sizes.max(initial=0)) + 2
        counts, columns = new_counts(documents, _COUNTS)
        # Words are needed only to show that there are enough, and counting chunks nearly always shows that.
        chunks_for_a_line = splitter.most_chunks_in_a_word / max(self.new_line_ratio or 0, 1e-3)
        room = scratch(most, np.int64), new_slots(most)
        _count(splitter.traits, is_stop, self.short_line_length, chunks_for_a_line, documents, *room, counts)
        characters, newlines, chunks, lines, ended_lines, short_lines, repeated = columns

        words = -(-chunks // splitter.most_chunks_in_a_word)
        if self.new_line_ratio is not None:
            is_doubtful = ratio(newlines, words) > self.new_line_ratio
            words[is_doubtful] = splitter.count(documents.only(is_doubtful))[0]
        ended = ratio(ended_lines, lines)
        if self.line_punct_exclude_zero:
            ended[ended == 0] = np.nan
        return Measures(
            [
                Bound("empty", "lines", lines, least=1),
                Bound(
                    "line_punct_ratio",
                    "share of lines that end in punctuation",
                    ended,
                    least=self.line_punct_thr,
                ),
                Bound(
                    "short_line_ratio",
                    "share of short lines",
                    ratio(short_lines, lines),
                    most=self.short_line_thr,
                ),
                Bound(
                    "char_dup_ratio",
                    "share of the text in repeated lines",
                    ratio(repeated, characters - newlines),
                    most=self.char_duplicates_ratio,
                ),
                Bound(
                    "list_ratio", "newlines for each word", ratio(newlines, words), most=self.new_line_ratio
                ),
            ]
        )


@compiled
def _count(
    traits: View,
    is_stop: View,
    short_length: int,
    chunks_for_a_line: float,
    documents: Passages,
    bounds: View,
    slots: View,
    counts: View,
) -> None:
    text = documents.text
    for number in range(documents.starts.size):
        at, end, row = documents.starts[number], documents.ends[number], number * _COUNTS
        newlines = count_bytes(text, at, end, NEWLINE, NEWLINE)
        counts[row + _LENGTH], counts[row + _NEWLINES] = length(text, at, end), newlines
        counts[row + _CHUNKS] = count_chunks(traits, text, at, end, int(newlines * chunks_for_a_line) + 1)
        lines = 0
        while at < end:
            stop = find(text, at, end, NEWLINE)
            if skip_space(traits, text, at, stop) < stop:
                bounds[2 * lines], bounds[2 * lines + 1], lines = at, stop, lines + 1
                counts[row + _ENDED_LINES] += is_stop[decode(text, character_start(text, stop - 1))[0]]
                counts[row + _SHORT_LINES] += length(text, at, stop) <= short_length
            at = stop + 1
        counts[row + _LINES], counts[row + _REPEATED] = lines, count_repeats(text, bounds, lines, slots)[1]

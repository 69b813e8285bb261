"""`gopher_quality`: Gopher's rules on the number and the kind of a document's words."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.errors import UserError
from prep.recipe import Fraction
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import LETTER, NOT_SPACE, NOT_SYMBOL
from prep.transforms.quality.chunks import length_of, size_of, stride_of
from prep.transforms.quality.rules import Bound, Examine, Measures, QualityFilter, new_counts, ratio
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.strings import ABSENT, Slices, number_of, set_of
from prep.transforms.quality.text import (
    DOTS,
    Three,
    count_bytes,
    ends_with,
    find,
    line_end,
    starts_with,
    strip,
)

ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")

_COUNTS = 10
_WORDS, _REAL_WORDS, _REAL_LENGTH, _WITH_LETTER, _STOP_WORDS = range(5)
_HASHES, _ELLIPSES, _LINES, _BULLET_LINES, _ELLIPSIS_LINES = range(5, _COUNTS)
_HASH, _HYPHEN = b"#-"
_ELLIPSIS, _BULLET = tuple("…".encode()), tuple("•".encode())


@dataclass(frozen=True, kw_only=True)
class GopherQuality(QualityFilter):
    """The options have datatrove's names. As there, 0 turns a rule off."""

    min_doc_words: int | None = 50
    max_doc_words: int | None = 100_000
    min_avg_word_length: float | None = 3
    max_avg_word_length: float | None = 10
    max_symbol_word_ratio: float | None = 0.1
    max_bullet_lines_ratio: Fraction | None = Fraction(0.9)
    max_ellipsis_lines_ratio: Fraction | None = Fraction(0.3)
    max_non_alpha_words_ratio: Fraction | None = Fraction(0.8)
    """In spite of its name, the least share of the words that must have a letter."""
    min_stop_words: int | None = 2
    stop_words: tuple[str, ...] = ENGLISH_STOP_WORDS

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "gopher_short_doc": "It has too few words",
            "gopher_long_doc": "It has too many words",
            "gopher_below_avg_threshold": "Its words are too short on average",
            "gopher_above_avg_threshold": "Its words are too long on average",
            "gopher_too_many_hashes": "It has too many # signs",
            "gopher_too_many_ellipsis": "It has too many ellipses",
            "gopher_too_many_bullets": "Too many of its lines start with a bullet",
            "gopher_too_many_end_ellipsis": "Too many of its lines end in an ellipsis",
            "gopher_below_alpha_threshold": "Too few of its words have a letter",
            "gopher_enough_stop_words": "It has too few of the stop words",
        }

    def pin(self) -> QualityFilter:
        remedy = "Set stop_words, or turn the rule off with min_stop_words=null."
        is_english = self.language in ("en", "eng")  # The second is datatrove's code, which spaCy knows too.
        if self.min_stop_words and not is_english and self.stop_words == ENGLISH_STOP_WORDS:
            raise UserError(
                f"the stop words are English, so language={self.language} would keep little. {remedy}"
            )
        if (self.min_stop_words or 0) > len(set(self.stop_words)):
            raise UserError(
                f"min_stop_words is more than there are stop words, so it keeps nothing. {remedy}"
            )
        return super().pin()

    def examiner(self) -> Examine:
        return partial(self._examine, set_of(self.stop_words))

    def _examine(self, stop_words: Slices, splitter: Splitter, documents: Passages) -> Measures:
        counts, columns = new_counts(documents, _COUNTS)
        last_seen_in = View(np.full(len(self.stop_words), -1))
        tokens = splitter.split_once(documents)
        _count(
            splitter.traits, documents, *tokens, stop_words, last_seen_in, self.min_stop_words or 0, counts
        )

        words, real, real_length, with_letter, stops, hashes, ellipses, lines, bullets, trailing = columns
        mean_length, symbols = ratio(real_length, real), self.max_symbol_word_ratio or None
        return Measures(
            [
                Bound("gopher_short_doc", "words", real, least=self.min_doc_words),
                Bound("gopher_long_doc", "words", real, most=self.max_doc_words or None),
                Bound(
                    "gopher_below_avg_threshold",
                    "mean word length",
                    mean_length,
                    least=self.min_avg_word_length,
                ),
                Bound(
                    "gopher_above_avg_threshold",
                    "mean word length",
                    mean_length,
                    most=self.max_avg_word_length or None,
                ),
                Bound("gopher_too_many_hashes", "# signs for each word", ratio(hashes, words), most=symbols),
                Bound(
                    "gopher_too_many_ellipsis", "ellipses for each word", ratio(ellipses, words), most=symbols
                ),
                Bound(
                    "gopher_too_many_bullets",
                    "share of lines with a bullet",
                    ratio(bullets, lines),
                    most=self.max_bullet_lines_ratio or None,
                ),
                Bound(
                    "gopher_too_many_end_ellipsis",
                    "share of lines that end in an ellipsis",
                    ratio(trailing, lines),
                    most=self.max_ellipsis_lines_ratio or None,
                ),
                Bound(
                    "gopher_below_alpha_threshold",
                    "share of words with a letter",
                    ratio(with_letter, words),
                    least=self.max_non_alpha_words_ratio,
                ),
                Bound("gopher_enough_stop_words", "stop words", stops, least=self.min_stop_words),
            ]
        )


@compiled
def _count(
    traits: View,
    documents: Passages,
    tokens: View,
    firsts: View,
    stops: View,
    stop_words: Slices,
    last_seen_in: View,
    enough_stop_words: int,
    counts: View,
) -> None:
    text = documents.text
    for number in range(documents.starts.size):
        start, end, row = documents.starts[number], documents.ends[number], number * _COUNTS
        _count_words(tokens, firsts[number], stops[number], counts, row)
        _count_lines(traits, text, start, end, counts, row)
        counts[row + _HASHES] = count_bytes(text, start, end, _HASH, _HASH)
        counts[row + _ELLIPSES] = _count_three(text, start, end, DOTS)
        counts[row + _ELLIPSES] += _count_three(text, start, end, _ELLIPSIS)
        at = start
        for index in range(firsts[number], stops[number]):
            if counts[row + _STOP_WORDS] >= enough_stop_words:
                break
            word = number_of(stop_words, text, at, at + size_of(tokens[index]))
            if word != ABSENT and tokens[index] & NOT_SPACE and last_seen_in[word] != number:
                last_seen_in[word] = number
                counts[row + _STOP_WORDS] += 1
            at += stride_of(tokens[index])


@inlined
def _count_words(tokens: View, first: int, stop: int, counts: View, row: int) -> None:
    words, real_words, real_length, with_letter = 0, 0, 0, 0
    for index in range(first, stop):
        token = tokens[index]
        is_real = token & (NOT_SPACE | NOT_SYMBOL) == NOT_SPACE | NOT_SYMBOL
        words += token & NOT_SPACE != 0
        real_words += is_real
        real_length += length_of(token) if is_real else 0
        with_letter += token & LETTER != 0
    counts[row + _WORDS], counts[row + _WITH_LETTER] = words, with_letter
    counts[row + _REAL_WORDS], counts[row + _REAL_LENGTH] = real_words, real_length


@inlined
def _count_lines(traits: View, text: View, at: int, end: int, counts: View, row: int) -> None:
    while at < end:
        stop, after = line_end(traits, text, at, end)
        first, last = strip(traits, text, at, stop)
        counts[row + _LINES] += 1
        if first < last:
            counts[row + _BULLET_LINES] += text[first] == _HYPHEN or starts_with(text, first, last, _BULLET)
            counts[row + _ELLIPSIS_LINES] += ends_with(text, first, last, DOTS) or ends_with(
                text, first, last, _ELLIPSIS
            )
        at = after


@subroutine
def _count_three(text: View, at: int, end: int, three: Three) -> int:
    """Count the copies of three bytes that do not overlap."""
    count, at = 0, find(text, at, end, three[0])
    while at < end:
        is_there = starts_with(text, at, end, three)
        count, at = count + is_there, find(text, at + (3 if is_there else 1), end, three[0])
    return count

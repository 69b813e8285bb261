"""`c4_quality`: C4's rules, which remove lines from a document, and drop it if too little is left."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.tokenizer.engine import split_text
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import DIGIT
from prep.transforms.quality.rules import Bound, Examine, Measures, QualityFilter, new_counts, scratch
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.strings import ABSENT, Slices, number_of, set_of
from prep.transforms.quality.text import (
    DOTS,
    NEWLINE,
    WINDOW,
    chunk_end,
    copy,
    count_chunks,
    decode,
    ends_with,
    find,
    lanes_before,
    length,
    line_end,
    skip_space,
    strip,
)

_POLICIES = (
    "terms of use",
    "privacy policy",
    "cookie policy",
    "uses cookies",
    "use of cookies",
    "use cookies",
)
_CITATIONS = ("[edit]", "[citation needed]")
_LONGEST_CITATION = max(map(len, _CITATIONS))
_OPENING, _CLOSING, _CURLY = b"[]{"
_LINE_ENDS = tuple(b".?!\"'")
_KELVIN_SIGN = "\u212a"
"""Only its lower case, `k`, can make a phrase of characters that are not ASCII."""

_COUNTS = 5
_LOREM_IPSUM, _CURLY_BRACKET, _LINES, _START, _END = range(_COUNTS)
_KEEP, _REMOVE = -1, -2
"""What may become of a line, besides the first two counts, which drop its document."""


@dataclass(frozen=True, kw_only=True)
class C4Quality(QualityFilter):
    """The options have datatrove's names."""

    max_word_length: int | None = 1000
    remove_citations: bool = True
    filter_no_terminal_punct: bool = False
    min_words_per_line: int | None = 3
    filter_lorem_ipsum: bool = True
    filter_javascript: bool = True
    filter_curly_bracket: bool = True
    filter_policy: bool = True
    min_num_sentences: int | None = 5

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "lorem_ipsum": 'It contains "lorem ipsum"',
            "curly_bracket": "It contains a curly bracket",
            "too_few_sentences": "Too few sentences are left",
        }

    def examiner(self) -> Examine:
        policies = {spelling for each in _POLICIES for spelling in (each, each.replace("k", _KELVIN_SIGN))}
        rules = _LineRules(
            longest_word=np.iinfo(np.int64).max if self.max_word_length is None else self.max_word_length,
            removes_citations=self.remove_citations,
            citations=set_of(_CITATIONS),
            needs_end_mark=self.filter_no_terminal_punct,
            least_words=self.min_words_per_line or 0,
            lorem_ipsum=set_of(["lorem ipsum"] if self.filter_lorem_ipsum else []),
            javascript=set_of(["javascript"] if self.filter_javascript else []),
            drops_curly=self.filter_curly_bracket,
            policies=set_of(sorted(policies) if self.filter_policy else []),
        )
        return partial(self._examine, rules)

    def _examine(self, rules: "_LineRules", splitter: Splitter, documents: Passages) -> Measures:
        room = int((documents.sizes + 1).sum())
        lines = Passages(scratch(room + WINDOW, np.uint8), scratch(room, np.int64), scratch(room, np.int64))
        counts, (lorem_ipsum, curly_bracket, line_counts, starts, ends) = new_counts(documents, _COUNTS)
        _keep_lines(splitter.traits, rules, documents, lines, counts)

        # Each line counts as a sentence at least, so only documents with few lines need to be split.
        owners = np.repeat(np.arange(len(line_counts)), line_counts)
        doubtful = np.flatnonzero(line_counts[owners] < (self.min_num_sentences or 0))
        sentences = line_counts.copy()
        np.add.at(sentences, owners[doubtful], np.maximum(splitter.count(lines.only(doubtful))[1] - 1, 0))

        bounds = [
            Bound("lorem_ipsum", 'lines with "lorem ipsum"', lorem_ipsum, most=0),
            Bound("curly_bracket", "lines with {", curly_bracket, most=0),
            Bound("too_few_sentences", "sentences", sentences, least=self.min_num_sentences),
        ]
        texts_and_gaps = split_text(lines.text.array, np.r_[0, np.stack([starts, ends], axis=1).ravel()])
        return Measures(bounds, texts_and_gaps.take(np.arange(1, len(texts_and_gaps), 2)))


class _LineRules(NamedTuple):
    longest_word: int
    removes_citations: bool
    citations: Slices
    needs_end_mark: bool
    least_words: int
    lorem_ipsum: Slices
    javascript: Slices
    drops_curly: bool
    policies: Slices


@compiled
def _keep_lines(traits: View, rules: _LineRules, documents: Passages, kept: Passages, counts: View) -> None:
    """Copy the lines that stay into `kept`, each with a newline after it."""
    text, to, lines = documents.text, 0, 0
    for number in range(documents.starts.size):
        at, end, row, start = documents.starts[number], documents.ends[number], number * _COUNTS, to
        while at < end:
            stop, after = line_end(traits, text, at, end)
            first, last = strip(traits, text, at, stop)
            fate, until = _judge_line(traits, rules, text, first, last, kept.text, to)
            if fate == _KEEP:
                kept.starts[lines], kept.ends[lines], kept.text[until] = to, until, NEWLINE
                lines, to = lines + 1, until + 1
                counts[row + _LINES] += 1
            elif fate != _REMOVE and (
                counts[row + fate] or not counts[row + _LOREM_IPSUM] + counts[row + _CURLY_BRACKET]
            ):
                counts[row + fate] += 1  # The first such line decides the reason.
            at = after
        counts[row + _START], counts[row + _END] = strip(traits, kept.text, start, to)


@inlined
def _judge_line(
    traits: View, rules: _LineRules, text: View, at: int, end: int, kept: View, to: int
) -> tuple[int, int]:
    """Return the line's fate, and where its copy ends."""
    if count_chunks(traits, text, at, end, rules.least_words) < rules.least_words:
        return _REMOVE, to
    if _has_longer_word(traits, text, at, end, rules.longest_word):
        return _REMOVE, to
    if rules.removes_citations:
        until = _copy_without_citations(traits, rules.citations, text, at, end, kept, to)
    else:
        until = copy(text, at, end, kept, to)
    if rules.needs_end_mark and (
        until == to or kept[until - 1] not in _LINE_ENDS or ends_with(kept, to, until, DOTS)
    ):
        return _REMOVE, to
    if _mentions(kept, to, until, rules.lorem_ipsum):
        return _LOREM_IPSUM, to
    if _mentions(kept, to, until, rules.javascript):
        return _REMOVE, to
    if rules.drops_curly and find(kept, to, until, _CURLY) < until:
        return _CURLY_BRACKET, to
    return (_REMOVE if _mentions(kept, to, until, rules.policies) else _KEEP), until


@inlined
def _has_longer_word(traits: View, text: View, at: int, end: int, longest: int) -> bool:
    while end - at > longest:
        stop = chunk_end(traits, text, at, end)
        if stop - at > longest and length(text, at, stop) > longest:
            return True
        at = skip_space(traits, text, stop, end)
    return False


@inlined
def _copy_without_citations(
    traits: View, citations: Slices, text: View, at: int, end: int, kept: View, to: int
) -> int:
    opening = find(text, at, end, _OPENING)
    while opening < end:
        closing = opening + 1
        while closing < end and traits[decode(text, closing)[0]] & DIGIT:
            closing = decode(text, closing)[1]
        is_citation = closing < end and text[closing] == _CLOSING
        if not is_citation:
            closing = find(text, opening, min(end, opening + _LONGEST_CITATION), _CLOSING)
            is_citation = closing < end and number_of(citations, text, opening, closing + 1) != ABSENT
        if is_citation:
            to, at = copy(text, at, opening, kept, to), closing + 1
        opening = find(text, opening + 1, end, _OPENING)
    return copy(text, at, end, kept, to)


@subroutine
def _mentions(text: View, at: int, end: int, phrases: Slices) -> bool:
    """Ignore case. A phrase is compared only where vectors have found its first and last letters."""
    for phrase in range(phrases.bounds.size - 1):
        first, size = phrases.bounds[phrase], phrases.bounds[phrase + 1] - phrases.bounds[phrase]
        for window in range(at, end - size + 1, WINDOW):
            places = _has_letter(text, window, phrases.text[first]) & lanes_before(end - size + 1, window)
            places &= _has_letter(text, window + size - 1, phrases.text[first + size - 1])
            while places:
                place, same = window + simd.lowest_bit(places), 1
                while same < size and _lower(text[place + same]) == phrases.text[first + same]:
                    same += 1
                if same == size:
                    return True
                places &= places - 1
    return False


@inlined
def _has_letter(text: View, window: int, letter: int) -> int:
    """ASCII's two cases differ in one bit."""
    places: int = simd.equal(simd.masked(simd.load_text(text, window), ~0x20), letter & ~0x20)
    return places


@inlined
def _lower(byte: int) -> int:
    return byte | 0x20 if 0x41 <= byte <= 0x5A else byte

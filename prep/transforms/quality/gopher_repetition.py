"""`gopher_repetition`: Gopher's rules against repeated paragraphs, lines and runs of words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.recipe import Fraction
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import NOT_SPACE
from prep.transforms.quality.chunks import size_of, stride_of
from prep.transforms.quality.rules import Bound, Examine, Measures, QualityFilter, new_counts, ratio, scratch
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.strings import KEY_BYTES, add, count_repeats, empty_set, hash_key, new_slots
from prep.transforms.quality.text import NEWLINE, SPACE, WINDOW, copy, find, length, strip

_FIRST_TOP, _FIRST_DUPLICATED, _LAST_DUPLICATED = 2, 5, 10
_TOP = {n: f"top_{n}_gram" for n in range(_FIRST_TOP, _FIRST_DUPLICATED)}
_DUPLICATED = {n: f"duplicated_{n}_n_grams" for n in range(_FIRST_DUPLICATED, _LAST_DUPLICATED + 1)}
_BYTES_FOR_A_WORD = 3
"""Nearly all n-grams have more than this for each word."""
_BUCKETS_FOR_A_CANDIDATE, _MOST_BUCKETS = 16, 1 << 23

# A document's counts. Paragraphs and lines have three each: all, the repeats, and the repeats' characters.
_LENGTH, _PARAGRAPHS, _LINES = 0, 1, 4
_N_GRAMS = 7 - _FIRST_TOP
"""Add n for the characters in n-grams."""
_COUNTS = _N_GRAMS + _LAST_DUPLICATED + 1


@dataclass(frozen=True, kw_only=True)
class GopherRepetition(QualityFilter):
    """Each option has the name of its reason. As in datatrove, 0 turns off a rule on paragraphs or lines."""

    dup_para_frac: Fraction | None = Fraction(0.3)
    dup_para_char_frac: Fraction | None = Fraction(0.2)
    dup_line_frac: Fraction | None = Fraction(0.3)
    dup_line_char_frac: Fraction | None = Fraction(0.2)
    top_2_gram: Fraction | None = Fraction(0.2)
    top_3_gram: Fraction | None = Fraction(0.18)
    top_4_gram: Fraction | None = Fraction(0.16)
    duplicated_5_n_grams: Fraction | None = Fraction(0.15)
    duplicated_6_n_grams: Fraction | None = Fraction(0.14)
    duplicated_7_n_grams: Fraction | None = Fraction(0.13)
    duplicated_8_n_grams: Fraction | None = Fraction(0.12)
    duplicated_9_n_grams: Fraction | None = Fraction(0.11)
    duplicated_10_n_grams: Fraction | None = Fraction(0.1)

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "empty": "It has no text",
            "dup_para_frac": "Too many of its paragraphs are repeats",
            "dup_para_char_frac": "Too much of its text is in repeated paragraphs",
            "dup_line_frac": "Too many of its lines are repeats",
            "dup_line_char_frac": "Too much of its text is in repeated lines",
            **{name: f"Too much of its text is one run of {n} words" for n, name in _TOP.items()},
            **{name: f"Too much of its text repeats runs of {n} words" for n, name in _DUPLICATED.items()},
        }

    def examiner(self) -> Examine:
        return self._examine

    def _examine(self, splitter: Splitter, documents: Passages) -> Measures:
        most = int(documents.sizes.max(initial=0)) + 2
        buffers = _NgramBuffers(
            joined=scratch(2 * most + WINDOW, np.uint8),
            bounds=scratch(2 * most, np.int64),
            candidates=scratch(most, np.uint32),
            groups=scratch(most, np.uint32),
            tallies=scratch(most, np.uint32),
            buckets=scratch(min(2 * _BUCKETS_FOR_A_CANDIDATE * most, _MOST_BUCKETS), np.uint8),
            slots=new_slots(most),
        )
        counts, columns = new_counts(documents, _COUNTS)
        _count(splitter.traits, documents, *splitter.split_once(documents), buffers, counts)
        return Measures(self._bounds(columns))

    def _bounds(self, columns: np.ndarray) -> Iterator[Bound]:
        characters = columns[_LENGTH]
        yield Bound("empty", "characters", characters, least=1)
        for name, pieces, first in (("dup_para", "paragraphs", _PARAGRAPHS), ("dup_line", "lines", _LINES)):
            count, repeats, repeated = columns[first : first + 3]
            for reason, what, values in (
                (f"{name}_frac", f"share of {pieces} that are repeats", ratio(repeats, count)),
                (f"{name}_char_frac", f"share of the text in repeated {pieces}", ratio(repeated, characters)),
            ):
                yield Bound(reason, what, values, most=getattr(self, reason) or None)
        for n, reason in (_TOP | _DUPLICATED).items():
            what = f"the commonest {n}-gram" if n in _TOP else f"repeated {n}-grams"
            values = ratio(columns[_N_GRAMS + n], characters)
            yield Bound(reason, f"share of the text in {what}", values, most=getattr(self, reason))


class _NgramBuffers(NamedTuple):
    joined: View
    """A document's words, end to end."""
    bounds: View
    """Of its words in `joined`, or of its lines."""
    candidates: View
    """The words, in order, at which an n-gram may start that occurs twice."""
    groups: View
    """For each candidate, the first word with the same n-gram, or its bucket."""
    tallies: View
    buckets: View
    slots: View


@compiled
def _count(
    traits: View,
    documents: Passages,
    tokens: View,
    firsts: View,
    stops: View,
    buffers: _NgramBuffers,
    counts: View,
) -> None:
    text = documents.text
    for number in range(documents.starts.size):
        start, end, row = documents.starts[number], documents.ends[number], number * _COUNTS
        counts[row + _LENGTH] = length(text, start, end)
        inner_start, inner_end = strip(traits, text, start, end)
        _count_pieces(text, inner_start, inner_end, 2, buffers, counts, row + _PARAGRAPHS)
        _count_pieces(text, start, end, 1, buffers, counts, row + _LINES)

        words = _join_words(text, start, tokens, firsts[number], stops[number], 1, buffers)
        candidates = _list_all(words, buffers)
        for n in range(_FIRST_TOP, _FIRST_DUPLICATED):
            counts[row + _N_GRAMS + n], candidates = _commonest(n, words, candidates, buffers)
        words = _join_words(text, start, tokens, firsts[number], stops[number], 0, buffers)
        candidates = _list_all(words, buffers)
        for n in range(_FIRST_DUPLICATED, _LAST_DUPLICATED + 1):
            candidates = _narrow(n, words, candidates, buffers)
            counts[row + _N_GRAMS + n] = _duplicated(n, candidates, buffers)


@subroutine
def _count_pieces(
    text: View, at: int, end: int, newlines: int, buffers: _NgramBuffers, counts: View, to: int
) -> None:
    """Cut the text at each run of at least so many newlines. Write the three counts of its pieces."""
    pieces, buffers.bounds[0] = 1, at
    while at < end:
        run = at = find(text, at, end, NEWLINE)
        while at < end and text[at] == NEWLINE:
            at += 1
        if at - run >= newlines:
            buffers.bounds[2 * pieces - 1], buffers.bounds[2 * pieces] = run, at
            pieces += 1
    buffers.bounds[2 * pieces - 1] = end
    counts[to] = pieces
    counts[to + 1], counts[to + 2] = count_repeats(text, buffers.bounds, pieces, buffers.slots)


@subroutine
def _join_words(
    text: View, at: int, tokens: View, first: int, stop: int, spaces: int, buffers: _NgramBuffers
) -> int:
    """Lay out the words with one space after each, or with none. Return how many there are."""
    words, to, buffers.bounds[0] = 0, 0, 0
    for index in range(first, stop):
        token = tokens[index]
        if token & NOT_SPACE:
            to = copy(text, at, at + size_of(token), buffers.joined, to)
            buffers.joined[to] = SPACE
            words, to = words + 1, to + spaces
            buffers.bounds[words] = to
        at += stride_of(token)
    return words


@inlined
def _length_of(n: int, first: int, buffers: _NgramBuffers) -> int:
    return length(buffers.joined, buffers.bounds[first], buffers.bounds[first + n])


@inlined
def _list_all(words: int, buffers: _NgramBuffers) -> int:
    for word in range(words):
        buffers.candidates[word] = word
    return words


@subroutine
def _commonest(n: int, words: int, candidates: int, buffers: _NgramBuffers) -> tuple[int, int]:
    """Return the characters in all copies of the commonest n-gram. Of equals, the first one counts.

    Also return how many candidates are left: a longer n-gram can repeat only where this one does.
    """
    if words < n:
        return 0, 0
    candidates -= candidates > 0 and buffers.candidates[candidates - 1] + n > words
    seen, best, most = empty_set(buffers.joined, buffers.bounds, n, buffers.slots, candidates), 0, 1
    for at in range(candidates):
        word = buffers.candidates[at]
        buffers.tallies[word] = 0
        first = buffers.groups[at] = add(seen, word)
        tally = buffers.tallies[first] = buffers.tallies[first] + 1
        if tally > most or (tally == most and first < best):
            best, most = first, tally
    left = 0
    for at in range(candidates):
        buffers.candidates[left] = buffers.candidates[at]
        left += buffers.tallies[buffers.groups[at]] > 1
    return (_length_of(n, best, buffers) - 1) * most, left


@subroutine
def _narrow(n: int, words: int, candidates: int, buffers: _NgramBuffers) -> int:
    """Remove candidates at which no n-gram or longer one can repeat, and return how many are left.

    With no spaces, `ab c` repeats `a bc`, so this looks at bytes and not at words: an n-gram that is long
    enough can repeat only if the 16 bytes at a fixed distance from its start do. A false hit costs only time.
    """
    while candidates and buffers.candidates[candidates - 1] + n > words:
        candidates -= 1
    reach = KEY_BYTES + _BYTES_FOR_A_WORD * (n - _FIRST_DUPLICATED)
    mask = min(2 << simd.highest_bit(_BUCKETS_FOR_A_CANDIDATE * candidates + 1), _MOST_BUCKETS) - 1
    for bucket in range(mask + 1):
        buffers.buckets[bucket] = 0
    for at in range(candidates):
        low, high = simd.load_integers(
            buffers.joined, buffers.bounds[buffers.candidates[at]] + reach - KEY_BYTES
        )
        bucket = buffers.groups[at] = hash_key(low, high) >> 20 & mask
        buffers.buckets[bucket] = min(buffers.buckets[bucket] + 1, 2)
    left = 0
    for at in range(candidates):
        word = buffers.candidates[left] = buffers.candidates[at]
        left += (buffers.buckets[buffers.groups[at]] > 1) | (
            buffers.bounds[word + n] - buffers.bounds[word] < reach
        )
    return left


@subroutine
def _duplicated(n: int, candidates: int, buffers: _NgramBuffers) -> int:
    """Return the characters in n-grams that were seen before. The walk jumps over each of those."""
    seen, next_word, characters = (
        empty_set(buffers.joined, buffers.bounds, n, buffers.slots, candidates),
        0,
        0,
    )
    for at in range(candidates):
        word = buffers.candidates[at]
        if word >= next_word and add(seen, word) != word:
            characters += _length_of(n, word, buffers)
            next_word = word + n
    return characters

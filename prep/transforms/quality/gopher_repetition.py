"""`gopher_repetition`: Gopher's rules against repeated paragraphs, lines and runs of words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.recipe import Fraction
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import NOT_SPACE
from prep.transforms.quality.chunks import size_of, stride_of
from prep.transforms.quality.rules import Bound, Examine, Findings, QualityFilter, new_counts, ratio, scratch
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.strings import add, count_repeats, empty_set, new_slots
from prep.transforms.quality.text import NEWLINE, SPACE, WINDOW, copy, find, length, strip

_FIRST_TOP, _FIRST_DUPLICATED, _LAST_DUPLICATED = 2, 5, 10
_TOP = {n: f"top_{n}_gram" for n in range(_FIRST_TOP, _FIRST_DUPLICATED)}
_DUPLICATED = {n: f"duplicated_{n}_n_grams" for n in range(_FIRST_DUPLICATED, _LAST_DUPLICATED + 1)}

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
            "dup_para_frac": "too many of its paragraphs are repeats",
            "dup_para_char_frac": "too much of its text is in repeated paragraphs",
            "dup_line_frac": "too many of its lines are repeats",
            "dup_line_char_frac": "too much of its text is in repeated lines",
            **{name: f"too much of its text is one run of {n} words" for n, name in _TOP.items()},
            **{name: f"too much of its text repeats runs of {n} words" for n, name in _DUPLICATED.items()},
        }

    def examiner(self, splitter: Splitter) -> Examine:
        return partial(self._examine, splitter)

    def _examine(self, splitter: Splitter, documents: Passages) -> Findings:
        most = int(documents.sizes.max(initial=0)) + 2
        room = _Room(
            joined=scratch(2 * most + WINDOW, np.uint8),
            bounds=scratch(2 * most, np.int64),
            tallies=scratch(most, np.uint32),
            slots=new_slots(most),
        )
        counts, columns = new_counts(documents, _COUNTS)
        _count(splitter.traits, documents, *splitter.split_once(documents), room, counts)
        return Findings(self._bounds(columns))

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


class _Room(NamedTuple):
    joined: View
    """A document's words, end to end."""
    bounds: View
    """Of its words in `joined`, or of its lines."""
    tallies: View
    slots: View


@compiled
def _count(
    traits: View, documents: Passages, tokens: View, firsts: View, stops: View, room: _Room, counts: View
) -> None:
    text = documents.text
    for number in range(documents.starts.size):
        start, end, row = documents.starts[number], documents.ends[number], number * _COUNTS
        counts[row + _LENGTH] = length(text, start, end)
        inner_start, inner_end = strip(traits, text, start, end)
        _count_pieces(text, inner_start, inner_end, 2, room, counts, row + _PARAGRAPHS)
        _count_pieces(text, start, end, 1, room, counts, row + _LINES)

        words = _join_words(text, start, tokens, firsts[number], stops[number], 1, room)
        for n in range(_FIRST_TOP, _FIRST_DUPLICATED):
            counts[row + _N_GRAMS + n] = _commonest(n, words, room)
        words = _join_words(text, start, tokens, firsts[number], stops[number], 0, room)
        for n in range(_FIRST_DUPLICATED, _LAST_DUPLICATED + 1):
            counts[row + _N_GRAMS + n] = _duplicated(n, words, room)


@subroutine
def _count_pieces(text: View, at: int, end: int, newlines: int, room: _Room, counts: View, to: int) -> None:
    """Cut the text at each run of at least so many newlines. Write the three counts of its pieces."""
    pieces, room.bounds[0] = 1, at
    while at < end:
        run = at = find(text, at, end, NEWLINE)
        while at < end and text[at] == NEWLINE:
            at += 1
        if at - run >= newlines:
            room.bounds[2 * pieces - 1], room.bounds[2 * pieces] = run, at
            pieces += 1
    room.bounds[2 * pieces - 1] = end
    counts[to] = pieces
    counts[to + 1], counts[to + 2] = count_repeats(text, room.bounds, pieces, room.slots)


@subroutine
def _join_words(text: View, at: int, tokens: View, first: int, stop: int, spaces: int, room: _Room) -> int:
    """Lay out the words with one space after each, or with none. Return how many there are."""
    words, to, room.bounds[0] = 0, 0, 0
    for index in range(first, stop):
        token = tokens[index]
        if token & NOT_SPACE:
            to = copy(text, at, at + size_of(token), room.joined, to)
            room.joined[to] = SPACE
            words, to = words + 1, to + spaces
            room.bounds[words] = to
        at += stride_of(token)
    return words


@inlined
def _length_of(n: int, first: int, room: _Room) -> int:
    return length(room.joined, room.bounds[first], room.bounds[first + n])


@subroutine
def _commonest(n: int, words: int, room: _Room) -> int:
    """Return the characters in all copies of the commonest n-gram. Of equals, the first one counts."""
    if words < n:
        return 0
    seen, best, most = empty_set(room.joined, room.bounds, n, room.slots, words), 0, 1
    for word in range(words - n + 1):
        room.tallies[word] = 0
        first = add(seen, word)
        tally = room.tallies[first] = room.tallies[first] + 1
        if tally > most or (tally == most and first < best):
            best, most = first, tally
    return (_length_of(n, best, room) - 1) * most


@subroutine
def _duplicated(n: int, words: int, room: _Room) -> int:
    """Return the characters in n-grams that were seen before. The walk jumps over each of those."""
    seen, word, characters = empty_set(room.joined, room.bounds, n, room.slots, words), 0, 0
    while word + n <= words:
        if add(seen, word) == word:
            word += 1
        else:
            characters += _length_of(n, word, room)
            word += n
    return characters

"""Write the words end to end, as the model is to read them.

The merging code knows only bytes and merges. So removed text is left out, and two features of a model become
*markers*, bytes that no text has by then (see `Bpe`): one for the end of a word, one for unknown characters.
"""

from typing import NamedTuple

import numpy as np

from prep.arrays import Int64s
from prep.compiled import Arrays, compiled
from prep.tokenizer.characters import CODE_POINTS
from prep.tokenizer.kernel.text import TEXT, SegmentedText, character
from prep.tokenizer.kernel.view import View
from prep.tokenizer.pipeline import Bpe

# The flags of `known`: where in a word a character has a token.
_WITHIN, _LAST = 1, 2


class _Markers(NamedTuple):
    known: View
    """By code point. It is empty if every byte has a token."""
    word_end: View
    """A byte, or none."""
    unknown: View
    """A byte, or none."""
    fuses: bool


def build_spelling(model: Bpe) -> Arrays:
    known = np.zeros(0 if model.unknown is None else CODE_POINTS, np.uint8)
    if model.unknown is not None:
        id_limit = model.vocabulary.get(model.word_end, np.inf)
        for token, id_ in model.vocabulary.items():
            bare = token.removeprefix(model.word_end)
            if id_ < id_limit and token != model.unknown and len(bare.decode()) == 1:
                place = _WITHIN if bare == token else _LAST
                known[ord(bare.decode())] |= place if model.word_end else _WITHIN | _LAST
    return {
        "spelling.known": known,
        "spelling.word_end": np.frombuffer(model.word_end, np.uint8),
        "spelling.unknown": np.frombuffer(model.unknown or b"", np.uint8),
        "spelling.fuses": np.array(model.fuses_unknown),
    }


class Speller:
    def __init__(self, tables: Arrays) -> None:
        views = (View(tables[f"spelling.{name}"]) for name in ("known", "word_end", "unknown"))
        self._markers = _Markers(next(views), next(views), next(views), bool(tables["spelling.fuses"]))

    def respell(self, segments: SegmentedText, words: Int64s) -> tuple[SegmentedText, Int64s]:
        """Return the new text, and its words. An added token may be listed as a word."""
        added = np.column_stack([segments.bounds[:-1], segments.bounds[1:]])[segments.ids != TEXT]
        covered = words[1::2].sum() - words[::2].sum() + np.diff(added).sum()
        if covered == len(segments.text) and not self._markers.known.size and not self._markers.word_end.size:
            return segments, words

        places = np.searchsorted(words[::2], added[:, 0])
        words = np.insert(words, np.repeat(2 * places, 2), added.ravel())
        is_added, altered = np.zeros((2, len(words) // 2 + 1), np.uint8)
        is_added[places + np.arange(len(places))] = 1
        text, starts = np.empty(covered + len(is_added), np.uint8), np.empty(len(is_added), np.int64)
        results = View(text), View(starts), View(altered)
        _spell(self._markers, View(segments.text), View(words), View(is_added), *results)
        old_starts, old_ends = np.append(words[::2], len(segments.text)), words[1::2].copy()

        def located(positions: Int64s) -> tuple[Int64s, Int64s]:
            """Return each position's word, and its offset in it. Removed text belongs to the next word."""
            word = np.searchsorted(old_ends, positions, "right")
            return word, np.maximum(positions - old_starts[word], 0)

        def moved(positions: Int64s) -> Int64s:
            word, offset = located(positions)
            return starts[word] + np.where(altered[word], 0, offset)

        word, offset = located(edges := segments.edges())
        segments = segments.undecided_at(edges[(altered[word] > 0) & (offset > 0)])
        return segments.rewritten(text[: starts[-1]], moved), np.repeat(starts, 2)[1:-1]


@compiled
def _spell(
    markers: _Markers, text: View, words: View, is_added: View, spelled: View, starts: View, altered: View
) -> None:
    """Write each word, and where it now starts. `altered` is set for a word with an unknown character."""
    size = 0
    for word in range(words.size // 2):
        at, end, starts[word] = words[2 * word], words[2 * word + 1], size
        was_known = True
        while at < end:
            after, is_known = at + 1, True
            if markers.known.size and not is_added[word]:
                code_point, width = character(text, at)
                after = min(at + width, end)
                is_known = markers.known[code_point] & (_LAST if after == end else _WITHIN) != 0
            if is_known:
                if after == end and markers.word_end.size:
                    spelled[size] = markers.word_end[0]
                    size += 1
                for position in range(at, after):
                    spelled[size] = text[position]
                    size += 1
            else:
                altered[word] = 1
                if markers.unknown.size and (was_known or not markers.fuses):
                    spelled[size] = markers.unknown[0]
                    size += 1
            at, was_known = after, is_known
    starts[words.size // 2] = size

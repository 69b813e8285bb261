"""From pre-tokenizers, as a tokenizer.json lists them, to the tables of a `RegexSplitter`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from prep.arrays import Flags
from prep.compiled import Arrays
from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.kernel.splitting import members as sets
from prep.tokenizer.kernel.splitting import syntax
from prep.tokenizer.kernel.splitting.automaton import build_automaton
from prep.tokenizer.kernel.splitting.syntax import Alternatives, CharacterSet, Literal, Node, Repeat, Series
from prep.tokenizer.pipeline import PATTERNS, Step, Unrecognised, require

GAP, MATCH = 0, 1
"""The two kinds of piece that an expression makes. A gap is the text between matches."""

_JOINED = {
    "MergedWithPrevious": [(GAP, MATCH)],
    "MergedWithNext": [(MATCH, GAP)],
    "Contiguous": [(GAP, GAP), (MATCH, MATCH)],
}
"""By behavior, the neighbours that stay one piece."""


class _Cut(NamedTuple):
    expression: Node
    behavior: str = "Isolated"
    invert: bool = False


class _Rewrite(NamedTuple):
    space: str
    """What each space becomes."""
    prefix: bool
    """Whether a piece that does not begin with that gets one."""


def build_steps(splitters: Sequence[Step], library: str) -> Arrays:
    tables: Arrays = {}
    count, by_byte = 0, False
    for splitter in splitters:
        for step in _steps_of(splitter, library):
            if isinstance(step, _Rewrite):
                require(not by_byte, f"It has a {splitter['type']} step after its ByteLevel step.")
                arrays = {"space": np.array(ord(step.space)), "prefix": np.array(step.prefix)}
            else:
                arrays = _cut_tables(step, library, by_byte)
            tables |= {f"split.{count}.{name}": array for name, array in arrays.items()}
            count += 1
        by_byte |= splitter["type"] == "ByteLevel"
    return tables | {"split.steps": np.array(count)}


def _steps_of(splitter: Step, library: str) -> Iterator[_Cut | _Rewrite]:
    match splitter:
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            yield _Cut(syntax.parse(pattern, library), splitter["behavior"], splitter["invert"])
        case {"type": "Split", "pattern": {"String": text}}:
            yield _Cut(Series(tuple(map(Literal, text))), splitter["behavior"], splitter["invert"])
        case {"type": "ByteLevel"}:
            if splitter["add_prefix_space"]:
                yield _Rewrite(" ", prefix=True)
            if splitter["use_regex"]:
                yield _Cut(syntax.parse(PATTERNS["gpt2"][0], library))
        case {"type": "Metaspace"}:
            # The scheme "first" is the pipeline's `prefix`, since it needs a document's original offsets.
            yield _Rewrite(splitter["replacement"], prefix=splitter["prepend_scheme"] == "always")
            if splitter["split"]:
                yield _Cut(Literal(splitter["replacement"]), "MergedWithNext")
        case {"type": "Digits"}:
            yield _Cut(sets.DIGITS, "Isolated" if splitter["individual_digits"] else "Contiguous")
        case {"type": "Punctuation"}:
            yield _Cut(sets.PUNCTUATION, splitter["behavior"])
        case {"type": "CharDelimiterSplit"}:
            yield _Cut(Literal(splitter["delimiter"]), "Removed")
        case {"type": "Whitespace"}:
            runs = tuple(Repeat(each, 1, None) for each in (sets.WORD, sets.NOT_WORD))
            yield _Cut(Alternatives(runs), "Removed", invert=True)
        case {"type": "WhitespaceSplit"}:
            yield _Cut(sets.WHITE_SPACE, "Removed")
        case {"type": "BertPreTokenizer"}:
            yield _Cut(sets.WHITE_SPACE, "Removed")
            yield _Cut(sets.PUNCTUATION)
        case _:
            raise Unrecognised(f"It splits text with {splitter['type']}.")


def _cut_tables(cut: _Cut, library: str, by_byte: bool) -> Arrays:
    is_plain = cut.behavior == "Isolated" or not syntax.can_be_empty(cut.expression)
    require(is_plain, "Its split pattern can match an empty text, and it joins or removes pieces.")
    joined = sum(
        1 << 2 * (left ^ cut.invert) + (right ^ cut.invert) for left, right in _JOINED.get(cut.behavior, [])
    )
    removed = 1 << (MATCH ^ cut.invert) if cut.behavior == "Removed" else 0
    members = partial(_byte_members if by_byte else sets.members, library=library)
    return build_automaton(cut.expression, members) | {"behavior": np.array([joined, removed])}


def _byte_members(characters: CharacterSet, library: str) -> Flags:
    """A step after ByteLevel sees the characters that stand for bytes. To Falcon's, 0xB2 is the digit `²`."""
    return sets.members(characters, library)[[ord(each) for each in CHARACTERS]]

"""Turns Python's regular expressions into programs for `matcher.py`.

`re` parses them, and `re` says which characters each set holds, so both mean what they mean to spaCy.
Characters that no expression tells apart form a class, and a set of classes is an `int` with a bit for each.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.transforms.quality import matcher
from prep.transforms.quality.characters import CODE_POINTS, every_character
from prep.transforms.quality.matcher import BACKWARD, FORWARD

_parser, _compiler = import_module("re._parser"), import_module("re._compiler")
Parsed = Any
"""A sequence of (operation, argument), with the expression's flags in `state`."""

_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "IN", "ANY")
_EDGE, _ANYTHING = 1 << matcher.EDGE, -1
_LOOP_BITS = 63
_WORD_BOUNDARY = _parser.parse(r"(?<=\w)(?!\w)|(?<!\w)(?=\w)")


class UnsupportedPatternError(Exception):
    """The matcher has no instruction for a part of the expression."""


def parse(pattern: str, flags: int) -> Parsed:
    return _parser.parse(pattern, flags)


def is_anchored(parsed: Parsed, way: int) -> bool:
    """Return whether every match begins at the text's start or, read backward, at its end."""
    if not len(parsed):
        return False
    operation, argument = parsed[0 if way == FORWARD else -1]
    if operation.name == "BRANCH":
        return all(is_anchored(each, way) for each in argument[1])
    return bool(operation.name == "AT" and argument.name == ("AT_BEGINNING" if way == FORWARD else "AT_END"))


def _sets_in(tree: Any, flags: int) -> Iterator[tuple[str, tuple[Any, int]]]:
    if isinstance(tree, tuple) and getattr(tree[0], "name", None) in _ONE_CHARACTER:
        yield f"{tree} {flags}", (tree, flags)
    elif isinstance(tree, tuple | list | _parser.SubPattern):
        for each in tree:
            yield from _sets_in(each, flags)


def _ranges_of(node: Any, flags: int, everything: str) -> list[tuple[int, int]]:
    if node[0].name == "LITERAL" and not flags & re.IGNORECASE:
        return [(node[1], node[1] + 1)]
    run = parse("x+", flags)
    run[0][1][2][0] = node  # In place of the x.
    return [found.span() for found in _compiler.compile(run, flags).finditer(everything)]


class Assembler:
    """Builds each program from its end to its start, so that an instruction knows the one that follows."""

    def __init__(self, expressions: Sequence[Parsed]) -> None:
        nodes = {
            name: node
            for each in expressions
            for name, node in _sets_in([each, _WORD_BOUNDARY], each.state.flags)
        }
        everything = every_character()
        ranges = [_ranges_of(*node, everything) for node in nodes.values()]
        edges = np.unique([0, CODE_POINTS, *(edge for each in ranges for span in each for edge in span)])
        holds = np.array([np.searchsorted(np.ravel(each), edges[:-1], "right") % 2 for each in ranges])
        by_class, classes = np.unique(holds, axis=1, return_inverse=True)
        self.classes: NDArray[np.uint16] = np.repeat(classes.ravel() + 1, np.diff(edges)).astype(np.uint16)
        """Of each code point."""
        self._class_count: int = by_class.shape[1] + 1
        self._sets = {
            name: sum(2 << each for each in np.flatnonzero(row).tolist())
            for name, row in zip(nodes, by_class, strict=True)
        }
        self.code = [matcher.FAIL, 0, 0, 0]
        self.rows: list[int] = []
        self._row_of: dict[int, int] = {}
        self._begins_with = {matcher.FAIL: 0}
        """For each address, the classes that the next character may have, if a match is to follow."""
        self._loops = self._flags = 0

    def program(self, parsed: Parsed, way: int) -> int:
        """Return the address of a program that reads the text this way."""
        self._loops, self._flags = 0, parsed.state.flags
        body = self._sequence(parsed, self._emit(_ANYTHING, matcher.MATCH), way, is_inner=False)
        return self._emit(_ANYTHING, matcher.TEST, self._row(self._begins_with[body]), body, way)

    def _emit(self, begins_with: int, operation: int, first: int = 0, second: int = 0, third: int = 0) -> int:
        self._begins_with[address := len(self.code)] = begins_with
        self.code += [operation, first, second, third]
        return address

    def _row(self, classes: int) -> int:
        if classes not in self._row_of:
            self._row_of[classes] = self._new_row(classes >> each & 1 for each in range(self._class_count))
        return self._row_of[classes]

    def _new_row(self, entries: Iterable[int]) -> int:
        self.rows += entries
        return len(self.rows) - self._class_count

    def _fork(self, first: int, second: int) -> int:
        return self._emit(self._begins_with[first] | self._begins_with[second], matcher.FORK, first, second)

    def _sequence(self, parsed: Parsed, then: int, way: int, is_inner: bool) -> int:
        """`is_inner` says that this is inside a lookahead or a lookbehind."""
        for node in list(parsed)[::-way]:
            name, argument = node[0].name, node[1]
            if name in _ONE_CHARACTER:
                classes = self._sets[f"{node} {self._flags}"]
                then = self._emit(classes, matcher.STEP, self._row(classes), then, way)
            elif name == "AT" and argument.name in ("AT_BEGINNING", "AT_END"):
                outward = FORWARD if argument.name == "AT_END" else BACKWARD
                then = self._emit(self._begins_with[then], matcher.TEST, self._row(_EDGE), then, outward)
            elif name == "AT" and argument.name == "AT_BOUNDARY":
                then = self._sequence(_WORD_BOUNDARY, then, way, is_inner)
            elif name == "SUBPATTERN" and not any(argument[1:3]):  # A group with no flags of its own.
                then = self._sequence(argument[3], then, way, is_inner)
            elif name == "BRANCH":
                then = self._switch([self._sequence(each, then, way, is_inner) for each in argument[1]], way)
            elif name == "MAX_REPEAT" and argument[2].getwidth()[0]:
                then = self._repeat(argument[2], argument[0], argument[1], then, way, is_inner)
            elif name in ("ASSERT", "ASSERT_NOT"):
                found, otherwise = (then, matcher.FAIL) if name == "ASSERT" else (matcher.FAIL, then)
                end = self._emit(_ANYTHING, matcher.FOUND, found)
                inner = self._sequence(argument[1], end, argument[0], is_inner=True)
                then = self._emit(self._begins_with[then], matcher.LOOK, inner, otherwise)
            else:
                raise UnsupportedPatternError(name)
        return then

    def _switch(self, alternatives: list[int], way: int) -> int:
        """spaCy lists hundreds of alternatives. Try only those that can begin with the next character."""
        chains: dict[tuple[int, ...], int] = {(): matcher.FAIL}
        targets, begins_with = [], 0
        for each in range(self._class_count):
            possible = tuple(one for one in alternatives if self._begins_with[one] >> each & 1)
            if possible not in chains:
                chains[possible] = possible[-1]
                for earlier in possible[-2::-1]:
                    chains[possible] = self._fork(earlier, chains[possible])
            targets.append(chains[possible])
            begins_with |= bool(possible) << each
        return self._emit(begins_with, matcher.SWITCH, self._new_row(targets), 0, way)

    def _repeat(self, body: Parsed, least: int, most: int, then: int, way: int, is_inner: bool) -> int:
        if most == _parser.MAXREPEAT:
            # To be entered twice proves failure only where success would have ended the whole match.
            bit = 0 if is_inner or self._loops >= _LOOP_BITS else 1 << self._loops
            self._loops += 1
            start = self._emit(_ANYTHING, matcher.FORK, 0, then, bit)
            self.code[start + 1] = again = self._sequence(body, start, way, is_inner)
            self._begins_with[start] = self._begins_with[again] | self._begins_with[then]
        else:
            start = then
            for _ in range(most - least):
                start = self._fork(self._sequence(body, start, way, is_inner), then)
        for _ in range(least):
            start = self._sequence(body, start, way, is_inner)
        return start

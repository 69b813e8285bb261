"""A regular expression as a table with a row for each state and a column for each class of characters.

The libraries backtrack: they try each way to match in order, and take the first that succeeds. A state here
is the list of all ways that are still open, in that order. When one succeeds, those after it are dropped, and
those before it go on. So the last success is the library's match, and each character is read once.

A state also knows which lookbehinds the last character satisfies, and the column decides any lookahead of one
character. A longer lookahead is a *question*, which the same table answers from a start state of its own.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from prep.arrays import Flags
from prep.compiled import Arrays, inlined, subroutine
from prep.tokenizer.kernel.splitting import syntax
from prep.tokenizer.kernel.splitting.syntax import CharacterSet, Node
from prep.tokenizer.kernel.text import FIRST_LEAD, character_before, multibyte_character
from prep.tokenizer.kernel.view import View
from prep.tokenizer.pipeline import require

NO_MATCH = -1

# An entry of the table is the offset of the next state's row, shifted left of these flags. 0 ends the search.
_MATCHED = 1
"""A match ends before this character."""
_ASK = 2
"""The offset is that of a question instead."""
_FLAG_BITS = 2

_EDGE = 0
"""The class of what lies beyond either end of the text."""
_MOST_CLASSES, _MOST_INSTRUCTIONS, _MOST_ENTRIES = 255, 1 << 13, 1 << 18
_TOO_LARGE = "Its split pattern is too large for the kernel's tables."


class Automaton(NamedTuple):
    classes: View
    """By code point. If it has 256 entries it is by byte, and each byte is read as a character."""
    table: View
    starts: View
    """The first state, by the class of the character before. It has one entry if that does not matter."""
    questions: View
    """For each: the state that begins its lookahead, the entry if that fails, and the entry if it matches."""


@inlined
def class_at(automaton: Automaton, text: View, at: int, end: int) -> tuple[int, int]:
    """Return a character's class, and where the next one begins."""
    if at >= end:
        return _EDGE, at
    if text[at] < FIRST_LEAD or automaton.classes.size == 256:
        return automaton.classes[text[at]], at + 1
    code_point, width = multibyte_character(text, at)
    return automaton.classes[code_point], min(at + width, end)


@inlined
def match_end(automaton: Automaton, text: View, start: int, at: int, end: int) -> int:
    """Return where the match at a position ends, or NO_MATCH. The text goes from `start` to `end`."""
    state, stop = automaton.starts[_EDGE], NO_MATCH
    if automaton.starts.size > 1 and at > start:
        before = at - 1 if automaton.classes.size == 256 else character_before(text, start, at)
        state = automaton.starts[class_at(automaton, text, before, end)[0]]
    while state:
        column, after = class_at(automaton, text, at, end)
        entry = automaton.table[state + column]
        while entry & _ASK:
            question = entry >> _FLAG_BITS
            answer = _matches(automaton, automaton.questions[question], text, at, end)
            entry = automaton.questions[question + 1 + answer]
        stop = at if entry & _MATCHED else stop
        state, at = entry >> _FLAG_BITS, after
    return stop


@subroutine
def _matches(automaton: Automaton, state: int, text: View, at: int, end: int) -> bool:
    while state:
        column, at = class_at(automaton, text, at, end)
        entry = automaton.table[state + column]
        if entry & _MATCHED:
            return True
        state = entry >> _FLAG_BITS
    return False


def build_automaton(expression: Node, members: Callable[[CharacterSet], Flags]) -> Arrays:
    """Return the fields of an `Automaton`. `members` gives a flag for each code point, or for each byte."""
    program = _Program()
    first = program.add(expression, _SUCCESS)
    classes, sets_of_class = _classes(list(program.sets), members)
    builder = _TableBuilder(program, sets_of_class)
    starts = [builder.state((first,), sets) for sets in sets_of_class]
    builder.fill()
    return {
        "classes": classes,
        "table": np.array(builder.table, np.uint32),
        "starts": np.array(starts if program.behind else starts[:1], np.uint32),
        "questions": np.array(builder.questions, np.uint32),
    }


_Sets = frozenset[CharacterSet]


def _classes(
    sets: Sequence[CharacterSet], members: Callable[[CharacterSet], Flags]
) -> tuple[Any, list[_Sets]]:
    """Group the characters that no set tells apart. Return each one's class, and the sets of each class."""
    require(sets, "Its split pattern is empty.")
    require(len(sets) <= _MOST_CLASSES, _TOO_LARGE)
    # A set's flags take a megabyte, so keep only the places where they change.
    changes = [np.flatnonzero(np.diff(members(each), prepend=False)) for each in sets]
    run_starts = np.union1d([0], np.concatenate(changes))
    holds = np.array([np.searchsorted(places, run_starts, "right") % 2 == 1 for places in changes])
    columns, of_run = np.unique(holds, axis=1, return_inverse=True)
    require(columns.shape[1] <= _MOST_CLASSES, _TOO_LARGE)
    run_lengths = np.diff(run_starts, append=len(members(sets[0])))
    classes = np.repeat(of_run.ravel() + 1, run_lengths).astype(np.uint8)
    return classes, [frozenset(), *(frozenset(compress(sets, column)) for column in columns.T)]


class _Instruction(NamedTuple):
    operation: str
    """"read" a character of a set; "fork"; test the character "behind" or "ahead"; or "ask" a question."""
    operand: Any
    """A set, or an address: the way that a fork tries first, or the start of a question's lookahead."""
    then: int
    negated: bool = False


_SUCCESS = 0


class _Program:
    """An expression as instructions. It is built from its end, so that each knows the one that follows."""

    def __init__(self) -> None:
        self.code = [_Instruction("succeed", None, _SUCCESS)]
        self.sets: dict[CharacterSet, None] = {}
        self.behind: set[CharacterSet] = set()

    def add(self, node: Node, then: int, in_question: bool = False) -> int:
        """Return the address at which to match the node, and go on to `then`."""
        match node:
            case syntax.Series(items):
                for item in reversed(items):
                    then = self.add(item, then, in_question)
                return then
            case syntax.Alternatives(options):
                *others, address = (self.add(option, then, in_question) for option in options)
                for other in reversed(others):
                    address = self._emit("fork", other, address)
                return address
            case syntax.Repeat():
                return self._repeat(node, then, in_question)
            case syntax.Lookaround(body, behind, negated) if isinstance(body, CharacterSet):
                self.sets[body] = None
                if behind:
                    self.behind.add(body)
                return self._emit("behind" if behind else "ahead", body, then, negated)
            case syntax.Lookaround(body, _, negated):
                require(not in_question, "Its split pattern has one long lookahead within another.")
                return self._emit("ask", self.add(body, _SUCCESS, in_question=True), then, negated)
        self.sets[node] = None
        return self._emit("read", node, then)

    def _repeat(self, node: syntax.Repeat, then: int, in_question: bool) -> int:
        def fork(again: int) -> _Instruction:
            return _Instruction("fork", then, again) if node.lazy else _Instruction("fork", again, then)

        start = then
        if node.most is None:
            start = self._emit("fork", None, then)
            self.code[start] = fork(self.add(node.body, start, in_question))
        else:
            for _ in range(node.most - node.least):
                start = self._emit(*fork(self.add(node.body, start, in_question)))
        for _ in range(node.least):
            start = self.add(node.body, start, in_question)
        return start

    def _emit(self, operation: str, operand: Any, then: int, negated: bool = False) -> int:
        require(len(self.code) < _MOST_INSTRUCTIONS, _TOO_LARGE)
        self.code.append(_Instruction(operation, operand, then, negated))
        return len(self.code) - 1


class _TableBuilder:
    def __init__(self, program: _Program, sets_of_class: list[_Sets]) -> None:
        self._program, self._sets_of_class = program, sets_of_class
        self._states: list[tuple[tuple[int, ...], _Sets]] = []
        self._offsets: dict[tuple[tuple[int, ...], _Sets], int] = {}
        self.table = [0] * len(sets_of_class)
        self.questions: list[int] = []

    def state(self, ways: tuple[int, ...], before: _Sets) -> int:
        """Return the offset of a state's row. `before` is the sets that hold the last character."""
        if not ways:
            return 0
        key = ways, before.intersection(self._program.behind)
        if key not in self._offsets:
            self._states.append(key)
            self._offsets[key] = len(self._states) * len(self._sets_of_class)
            require(self._offsets[key] < _MOST_ENTRIES, _TOO_LARGE)
        return self._offsets[key]

    def fill(self) -> None:
        for ways, before in self._states:  # The list grows as new states are reached.
            self.table += [self._entry(ways, before, ahead, {}) for ahead in self._sets_of_class]

    def _entry(self, ways: tuple[int, ...], before: _Sets, ahead: _Sets, answers: dict[int, bool]) -> int:
        """Follow each way, in order, until it reads the next character or fails."""
        pending, seen, surviving = list(reversed(ways)), set(), dict[int, bool]()
        while pending:
            address = pending.pop()
            if address == _SUCCESS:
                return self.state(tuple(surviving), ahead) << _FLAG_BITS | _MATCHED
            if address in seen:
                continue
            seen.add(address)
            operation, operand, then, negated = self._program.code[address]
            if operation == "read":
                if operand in ahead:
                    surviving[then] = True
            elif operation == "fork":
                pending += [then, operand]
            elif operation == "ask":
                if operand not in answers:
                    entries = [
                        self._entry(ways, before, ahead, answers | {operand: a}) for a in (False, True)
                    ]
                    return self._question(self.state((operand,), before), entries)
                if answers[operand] != negated:
                    pending.append(then)
            elif (operand in (before if operation == "behind" else ahead)) != negated:
                pending.append(then)
        return self.state(tuple(surviving), ahead) << _FLAG_BITS

    def _question(self, lookahead: int, entries: list[int]) -> int:
        require(len(self.questions) < _MOST_ENTRIES, _TOO_LARGE)
        self.questions += [lookahead, *entries]
        return len(self.questions) - 3 << _FLAG_BITS | _ASK

"""Runs the programs that `patterns.py` makes from regular expressions. It backtracks, as `re` does.

Unlike `re`, it enters a loop only once at each position, so a failing match takes linear time.
"""

from typing import NamedTuple

from prep.compiled import inlined, subroutine
from prep.tokenizer.kernel.view import View

# An instruction is four numbers: one of these operations, and the operands that are listed with it.
FAIL = 0
MATCH = 1
STEP = 2  # row, next, way: read a character, which the row must allow
TEST = 3  # row, next, way: the same, but stay in place
SWITCH = 4  # row, -, way: go where the row says for the next character
FORK = 5  # first, second, bit: try one and then the other. A loop has a bit of its own
LOOK = 6  # inner, otherwise: begin a lookahead or a lookbehind
FOUND = 7  # next: end it, and go back to where it began
FORWARD, BACKWARD = 1, -1

EDGE = 0
"""The class of what lies beyond either end of the text."""
NO_MATCH = -1
FIRST, NOT_EMPTY, LONGEST = range(3)
"""Which match is wanted. The first is the one that `re` finds."""


class Machine(NamedTuple):
    code: View
    """It begins with a `FAIL`, so an address of 0 fails."""
    rows: View
    """Each row has an entry for each class of characters."""
    classes: View
    """The text: the class of each of its characters."""
    stack: View
    """What is left to try: an address, a position, and a bit that marks the start of a `LOOK`."""
    entered: View
    """For each position, the bits of the loops that were entered there."""


@inlined
def _class_at(machine: Machine, at: int, way: int, start: int, end: int) -> int:
    at -= way == BACKWARD
    return machine.classes[at] if start <= at < end else EDGE


@inlined
def match(machine: Machine, program: int, at: int, start: int, end: int, wanted: int) -> int:
    """Return where a match from `at` ends, or `NO_MATCH`. The text goes from `start` to `end`.

    Most attempts fail at the `TEST` that begins each program, which is done here to save the call.
    """
    code = machine.code
    if not machine.rows[code[program + 1] + _class_at(machine, at, code[program + 3], start, end)]:
        return NO_MATCH
    return _run(machine, code[program + 2], at, start, end, wanted)


@subroutine
def _run(machine: Machine, address: int, origin: int, start: int, end: int, wanted: int) -> int:
    code, rows, _, stack, entered = machine
    at, depth, best, lowest, highest = origin, 0, NO_MATCH, origin, origin
    while depth < stack.size:
        operation, first, second, third = (
            code[address],
            code[address + 1],
            code[address + 2],
            code[address + 3],
        )
        address = FAIL
        if operation == STEP or operation == TEST:  # noqa: SIM109 (numba would make a loop of `in`)
            if rows[first + _class_at(machine, at, third, start, end)]:
                address, at = second, at + (third if operation == STEP else 0)
        elif operation == SWITCH:
            address = rows[first + _class_at(machine, at, third, start, end)]
        elif operation == FORK:
            if not entered[at] & third:
                entered[at] |= third
                lowest, highest = min(lowest, at), max(highest, at)
                stack[depth], depth, address = second << 32 | at << 1, depth + 1, first
        elif operation == LOOK:
            stack[depth], depth, address = second << 32 | at << 1 | 1, depth + 1, first
        elif operation == FOUND:
            depth -= 1
            while not stack[depth] & 1:
                depth -= 1
            address, at = first, (stack[depth] & 0xFFFFFFFF) >> 1
        elif operation == MATCH:
            if wanted == LONGEST:
                best = at if best == NO_MATCH or abs(at - origin) > abs(best - origin) else best
            elif wanted == FIRST or at != origin:
                best = at
                break
        elif depth:
            depth -= 1
            address, at = stack[depth] >> 32, (stack[depth] & 0xFFFFFFFF) >> 1
        else:
            break
    for position in range(lowest, highest + 1):
        entered[position] = 0
    return best

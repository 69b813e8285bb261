"""The syntax of CSV: where rows end, and what their cells hold.

Arrow's and Python's parsers tell no offsets, which blocks need. They also let a stray quote swallow the
rows after it, or drop it from the text, in silence.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, as_binary
from prep.recipe import CsvQuotes
from prep.sources.cutting.scanned import FindEnds, Grammar

START, PLAIN, QUOTED, BACKSLASH, OPENING, CLOSING, ESCAPED, STRAY, DELIMITER, CR, LF, LF_AFTER_CR = range(12)
"""A CLOSING quote is the first of a doubled pair if another follows, and a byte after it may be STRAY."""


@dataclass(frozen=True)
class Cells:
    """The cells of consecutive rows."""

    values: pa.LargeBinaryArray
    """Those of all rows, end to end, without their quotes."""
    is_bare: NDArray[np.bool_]
    """Which cells are empty and have no quotes."""
    firsts: Int64s
    """Each row's first cell, and then the number of cells."""
    starts: Int64s
    """Each row's offset in the text, and then its size."""
    stray: Int64s
    """The rows in which text follows a closing quote."""
    is_unclosed: bool
    """Whether the last row ends within quotes."""

    def row(self, number: int) -> list[bytes]:
        return self.values[self.firsts[number] : self.firsts[number + 1]].to_pylist()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes
    """Empty for a file of one column."""
    quotes: CsvQuotes

    def end_finder(self) -> FindEnds:
        grammar, state = _grammar(self), START

        def find_ends(chunk: bytes) -> Int64s:
            nonlocal state
            # Whether a CR ends its row shows only in the byte after it, which may be the next chunk's.
            ended = [0] if state == CR and not chunk.startswith(b"\n") else []
            offsets, marks, state = grammar.scan(chunk, state)
            ends = offsets[_ends_row(marks) & ((marks != CR) | (offsets < len(chunk) - 1))] + 1
            return np.concatenate([np.array(ended, np.int64), ends])

        return find_ends

    def cells(self, text: bytes) -> Cells:
        """Cut whole rows into cells. The last row need have no line end."""
        offsets, marks, state = _grammar(self).scan(text)
        if text and state not in (CR, LF, LF_AFTER_CR):
            offsets, marks = np.append(offsets, len(text)), np.append(marks, np.uint8(LF))
        ends_cell = (marks == DELIMITER) | (marks == CR) | (marks == LF)
        dropped = (offsets - (marks == ESCAPED))[marks != STRAY]
        data = np.delete(np.frombuffer(text, np.uint8), dropped[dropped < len(text)])
        stops = offsets[ends_cell]
        bounds = np.r_[0, stops - np.searchsorted(dropped, stops)]
        openings = np.diff(np.r_[0, np.cumsum(marks == OPENING)[ends_cell]])
        starts = np.r_[0, np.minimum(offsets[_ends_row(marks)] + 1, len(text))]
        return Cells(
            as_binary(data, bounds),
            is_bare=(np.diff(bounds) == 0) & (openings == 0),
            firsts=np.r_[0, np.flatnonzero(marks[ends_cell] != DELIMITER) + 1],
            starts=starts,
            stray=np.unique(np.searchsorted(starts, offsets[marks == STRAY], "right") - 1),
            is_unclosed=state in (QUOTED, BACKSLASH, OPENING, ESCAPED),
        )


def _ends_row(marks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    is_followed_by_lf = np.append(marks[1:] == LF_AFTER_CR, False)[: len(marks)]
    ends: NDArray[np.bool_] = (marks >= CR) & ~is_followed_by_lf
    return ends


@cache
def _grammar(dialect: Dialect) -> Grammar:
    quote, backslash = b'"\\'
    table = np.full((LF_AFTER_CR + 1, 256), PLAIN, np.uint8)
    table[CLOSING] = STRAY
    table[:, list(dialect.delimiter)], table[:, ord("\r")], table[:, ord("\n")] = DELIMITER, CR, LF
    table[CR, ord("\n")] = LF_AFTER_CR
    if dialect.quotes != "none":
        table[[START, DELIMITER, CR, LF, LF_AFTER_CR], quote] = OPENING
        table[[QUOTED, BACKSLASH, OPENING, ESCAPED]] = QUOTED
        table[[QUOTED, OPENING, ESCAPED], quote] = CLOSING
    if dialect.quotes == "doubled":
        table[CLOSING, quote] = QUOTED
    if dialect.quotes == "backslash":
        table[[QUOTED, OPENING, ESCAPED], backslash] = BACKSLASH
        table[BACKSLASH, [quote, backslash]] = ESCAPED
    return Grammar(table, first_mark=OPENING)

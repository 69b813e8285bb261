"""Where the header, the rows and the cells of a CSV file are.

The syntax is parsed here, because Arrow's and Python's parsers do not report offsets, which blocks need.
They also let a stray quote swallow the rows after it, or drop the quote from the text, without an error.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, as_binary
from prep.errors import UserError
from prep.recipe import CsvQuotes
from prep.sources.content import HEAD_BYTES, head_of
from prep.sources.cutting import (
    FindEnds,
    Grammar,
    RecordStart,
)
from prep.sources.files import SourceFile
from prep.sources.records import Request

START, PLAIN, QUOTED, BACKSLASH, OPENING, CLOSING, ESCAPED, STRAY = range(8)
PADDING, DELIMITER, CR, LF, LF_AFTER_CR = range(8, 13)
"""The scanner's states. After a CLOSING quote, another quote makes a doubled pair, and text is STRAY."""
DELIMITERS = (b",", b"\t", b";", b"|")
ROWS_SEARCHED = 20
_NUMBER = re.compile(rb"\s*[+-]?\d+([.,]\d+)?\s*")
_ADD_A_HEADER = "add a first line that names its columns."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CsvCells:
    """The cells of consecutive rows."""

    values: pa.LargeBinaryArray
    """The cells of all rows, in order, without their quotes."""
    is_quoted: NDArray[np.bool_]
    is_bare: NDArray[np.bool_]
    """Which cells are empty and have no quotes."""
    firsts: Int64s
    """The index of each row's first cell, followed by the number of cells."""
    starts: Int64s
    """Each row's offset in the text, followed by the size of the text."""
    stray: Int64s
    """The rows in which text follows a closing quote."""
    is_unclosed: bool
    """Whether the last row ends inside quotes."""

    def row(self, number: int) -> list[bytes]:
        return self.values[self.firsts[number] : self.firsts[number + 1]].to_pylist()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CsvDialect:
    delimiter: bytes
    """Empty for a file of one column."""
    quotes: CsvQuotes
    padding: Literal["none", "one", "any"] = "none"
    """How many spaces after a delimiter are no part of the cell."""

    def padded_as(self, header: bytes) -> "CsvDialect":
        """Return this dialect with the padding that a header shows after each of its delimiters."""
        if not self.delimiter:
            return self
        gaps = set(map(len, re.findall(re.escape(self.delimiter) + b"( *)", header.rstrip(b",\t;| \r\n"))))
        return replace(self, padding="one" if gaps == {1} else "any") if gaps and 0 not in gaps else self

    def end_finder(self) -> FindEnds:
        grammar, state = _grammar(self), START

        def find_ends(chunk: bytes) -> Int64s:
            nonlocal state
            # Whether a CR ends its row depends on the next byte, which may be in the next chunk.
            ended = [0] if state == CR and not chunk.startswith(b"\n") else []
            offsets, marks, state = grammar.scan(chunk, state)
            ends = offsets[_ends_row(marks) & ((marks != CR) | (offsets < len(chunk) - 1))] + 1
            return np.concatenate([np.array(ended, np.int64), ends])

        return find_ends

    def cells(self, text: bytes) -> CsvCells:
        """Cut whole rows into cells. The last row may lack a line end."""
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
        return CsvCells(
            as_binary(data, bounds),
            is_quoted=openings > 0,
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
def _grammar(dialect: CsvDialect) -> Grammar:
    quote, backslash = b'"\\'
    table = np.full((LF_AFTER_CR + 1, 256), PLAIN, np.uint8)
    table[CLOSING] = STRAY
    table[:, list(dialect.delimiter)], table[:, ord("\r")], table[:, ord("\n")] = DELIMITER, CR, LF
    table[CR, ord("\n")] = LF_AFTER_CR
    if dialect.padding != "none":
        table[[DELIMITER, PADDING] if dialect.padding == "any" else DELIMITER, ord(" ")] = PADDING
    if dialect.quotes != "none":
        table[[START, PADDING, DELIMITER, CR, LF, LF_AFTER_CR], quote] = OPENING
        table[[QUOTED, BACKSLASH, OPENING, ESCAPED]] = QUOTED
        table[[QUOTED, OPENING, ESCAPED], quote] = CLOSING
    if dialect.quotes == "doubled":
        table[CLOSING, quote] = QUOTED
    if dialect.quotes == "backslash":
        table[[QUOTED, OPENING, ESCAPED], backslash] = BACKSLASH
        table[BACKSLASH, [quote, backslash]] = ESCAPED
    return Grammar(table, first_mark=OPENING)


@dataclass(frozen=True)
class CsvHeader:
    dialect: CsvDialect
    names: tuple[str, ...]
    first_record: RecordStart
    agreeing: float
    """The share of the following rows that have the same number of cells."""
    row: int
    is_quoted: bool
    may_follow_documents: bool = False
    """Whether the rows above it might be documents instead of a title."""

    @property
    def filled(self) -> int:
        return sum(1 for name in self.names if name.strip())

    def end_finder(self) -> FindEnds:
        return self.dialect.end_finder()


@lru_cache(maxsize=16)
def find_header(file: SourceFile, request: Request) -> CsvHeader | None:
    """Find the row that names the wanted columns, and with it the delimiter. None if all cells are empty."""
    head = head_of(file)
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in head.text]
    candidates = [
        header
        for delimiter in [*delimiters, b""]
        for header in _candidates(file, CsvDialect(delimiter, request.source.csv_quotes))
        if len(header.names) > 1 or not delimiter
    ]
    if fitting := [header for header in candidates if request.is_met_by(header.names)]:
        # A title may equal a column's name, and so may a cell in a file of one column.
        first = min(fitting, key=lambda header: (header.first_record, -header.agreeing))
        wider = (header for header in fitting if header.filled > 1 and header.agreeing == 1)
        if first.filled > 1:
            return first
        chosen = next(wider, first)
        return replace(chosen, may_follow_documents=chosen.row > 0)
    if head.is_whole and not head.text.strip(b"".join(DELIMITERS) + b' \r\n"'):
        return None
    if not candidates:
        raise UserError(
            f"{file.shown} has no whole header within {ROWS_SEARCHED} rows and {HEAD_BYTES:,} bytes. "
            "Begin it with a row of column names, or set source.format."
        )
    likeliest = max(candidates, key=lambda header: (header.filled > 1 and header.agreeing, header.filled))
    request.find_columns(file, likeliest.names, f" If it has no header, {_ADD_A_HEADER}")
    return likeliest


def _candidates(file: SourceFile, dialect: CsvDialect) -> Iterator[CsvHeader]:
    """Yield each row that could be the header: the rows above it have fewer filled cells, or only one."""
    head = head_of(file)
    cells = dialect.cells(head.text)
    widths = np.diff(cells.firsts)[: None if head.is_whole else -1]
    is_blank = (widths == 1) & cells.is_bare[cells.firsts[: len(widths)]]
    most_filled = 0
    whole_rows = len(widths) - 1 if cells.is_unclosed and head.is_whole else len(widths)
    for number in range(min(ROWS_SEARCHED, whole_rows)):
        end = int(cells.starts[number + 1])
        following = widths[number + 1 :][~is_blank[number + 1 :]]
        padded = dialect.padded_as(row := head.text[cells.starts[number] : end])
        names = cells.row(number) if padded == dialect else padded.cells(row).row(0)
        header = CsvHeader(
            padded,
            tuple(name.decode(errors="replace") for name in names),
            RecordStart(head.start, 1).after(head.text[:end], 0),
            float(np.mean(following[:ROWS_SEARCHED] == widths[number])) if len(following) else 0,
            number,
            is_quoted=b'"' in row,
        )
        if header.filled > most_filled or (header.filled == 1 and most_filled == 1):
            most_filled = header.filled
            yield header


def warn_if_doubtful(file: SourceFile, header: CsvHeader) -> None:
    """Only a cell's likeness to a column's name marks the header, so a record can pass for it."""
    if header.may_follow_documents:
        log.warning(
            "%s: row %d is read as the header, and the rows above it as a title. If those rows are "
            "documents, begin the file with its header, and put cells that hold a delimiter in quotes.",
            *(file.shown, header.row + 1),
        )
    elif header.filled > 1 and (name := _name_like_its_values(file, header)):
        log.warning(
            "%s: row %d is read as the header, but its cell %r looks like those below it. "
            "If the file has no header, %s",
            *(file.shown, header.row + 1, name, _ADD_A_HEADER),
        )


def _name_like_its_values(file: SourceFile, header: CsvHeader) -> str | None:
    """Find a name that recurs in its column, or that is a number above other numbers."""
    head = head_of(file)
    cells = header.dialect.cells(head.text[header.first_record.offset - head.start :])
    names = [name.encode() for name in header.names]
    if [name for name in names if name] == [b"%d" % at for at in range(header.filled)]:
        return None  # pandas numbers the columns that have no names.
    rows = map(cells.row, range(min(ROWS_SEARCHED, len(cells.firsts) - 1)))
    below = [row for row in rows if len(row) == len(names) and row != names]
    for name, values in zip(names, zip(*below, strict=True), strict=False):
        if name.strip() and (name in values or all(map(_NUMBER.fullmatch, (name, *values)))):
            return name.decode()
    return None

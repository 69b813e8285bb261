"""CSV and TSV with a header. Every cell is text, unless a setting asks for a number.

The syntax is parsed here, because Arrow's and Python's parsers do not report offsets, which blocks need.
They also let a stray quote swallow the rows after it, or drop the quote from the text, without an error.
"""

import codecs
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, as_binary, from_binary, offsets_of, string_buffers
from prep.errors import UserError
from prep.recipe import CsvQuotes
from prep.records import BROKEN_FILE, NOTE_PREFIX, Column, Fault, too_large
from prep.sources import other_columns
from prep.sources.content import HEAD_BYTES, head_of
from prep.sources.cutting import (
    WHITE_SPACE,
    FindEnds,
    Grammar,
    RecordRun,
    RecordStart,
    count_lines,
    has_more_than,
    scanned,
)
from prep.sources.files import Slice, SourceFile
from prep.sources.records import Batch, Reader, Request, record_table
from prep.sources.values import from_arrow, nulls

START, PLAIN, QUOTED, BACKSLASH, OPENING, CLOSING, ESCAPED, STRAY = range(8)
PADDING, DELIMITER, CR, LF, LF_AFTER_CR = range(8, 13)
"""The scanner's states. After a CLOSING quote, another quote makes a doubled pair, and text is STRAY."""
DELIMITERS = (b",", b"\t", b";", b"|")
OFTEN_UNQUOTED = (b"\t", b"|")
"""Text seldom holds these delimiters, so many files that use them quote nothing."""
ROWS_SEARCHED = 20
_DECIMAL_COMMA = r"^(\s*[+-]?\d*),(\d+(?:[eE][+-]?\d+)?\s*)$"
_OTHER_QUOTES = r"source.csv_quotes=none takes quotes as text, and backslash takes \" as Spark writes it"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CsvCells:
    """The cells of consecutive rows."""

    values: pa.LargeBinaryArray
    """The cells of all rows, in order, without their quotes."""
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
    is_doubtful: bool = False
    """Whether the rows above it might be documents instead of a title."""

    @property
    def filled(self) -> int:
        return sum(1 for name in self.names if name.strip())

    def end_finder(self) -> FindEnds:
        return self.dialect.end_finder()


@lru_cache(maxsize=16)
def _find_header(file: SourceFile, request: Request) -> CsvHeader | None:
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
        return replace(chosen, is_doubtful=chosen.row > 0)
    if head.is_whole and not head.text.strip(b"".join(DELIMITERS) + b' \r\n"'):
        return None
    if not candidates:
        raise UserError(
            f"{file.shown} has no whole header within {ROWS_SEARCHED} rows and {HEAD_BYTES:,} bytes. "
            "Begin it with a row of column names, or set source.format."
        )
    likeliest = max(candidates, key=lambda header: (header.filled > 1 and header.agreeing, header.filled))
    request.find_columns(file, likeliest.names)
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
        )
        if header.filled > most_filled or (header.filled == 1 and most_filled == 1):
            most_filled = header.filled
            yield header


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, most = piece.file, request.source.max_document_bytes
    if not (header := _find_header(file, request)):
        return
    for run, place in scanned(piece, header, most):
        if run.is_too_large:
            values = {column: nulls(column, 1) for column in request.columns}
            fault = too_large(most).at_line(place.line)
            records = record_table(file, np.array([place.row]), values, {0: fault})
        elif run.size:
            records = _records(file, header, request, run, place)
        else:
            continue
        yield Batch(records, place.row + len(run), run.stored_bytes)


def check(file: SourceFile, request: Request) -> None:
    if (header := _find_header(file, request)) and header.is_doubtful:
        log.warning(
            "%s: row %d is read as the header, and the rows above it as a title. If those rows are "
            "documents, begin the file with its header, and put cells that hold a delimiter in quotes.",
            file.shown,
            header.row + 1,
        )


def _records(
    file: SourceFile, header: CsvHeader, request: Request, run: RecordRun, place: RecordStart
) -> pa.Table:
    # Cutting cells costs far more for each row than for each byte, so blank rows are left out first.
    rows_in_run = np.flatnonzero(~_is_blank(run, header.dialect.delimiter))
    if len(rows_in_run) == len(run):
        text = run.data[: run.size]
    else:
        text = from_binary(run.array(rows_in_run), np.dtype(np.uint8)).tobytes()
    cells = header.dialect.cells(text)
    filled = offsets_of((~cells.is_bare).astype(np.int64))
    rows = np.flatnonzero(~_is_quoted_space(cells, header))
    firsts, stops = cells.firsts[rows], cells.firsts[rows + 1]
    needed = max(at for at, name in enumerate(header.names) if name.strip()) + 1
    has_extra_cells = filled[stops] > filled[np.minimum(firsts + len(header.names), stops)]
    is_bad = (stops - firsts < needed) | has_extra_cells
    faults = {at: _wrong_width(stops[at] - firsts[at], header) for at in np.flatnonzero(is_bad).tolist()}
    for row, fault in (*_repeated_headers(cells, header), *_quote_faults(cells, text)):
        faults[int(np.searchsorted(rows, row))] = fault
    is_joined = _may_join_rows(file, header, cells, text)[rows]
    for at in np.flatnonzero(is_bad & is_joined).tolist():
        faults[at] = Fault(BROKEN_FILE, f"a quotation seems to join several rows ({_OTHER_QUOTES})")
    is_bad[list(faults)] = True

    def read_column(column: Column, name: str) -> pa.Array:
        places = np.minimum(firsts + header.names.index(name), stops - 1)
        array = cells.values.take(pa.array(places, mask=is_bad | cells.is_bare[places]))
        if column.kind == "number" and header.dialect.delimiter == b";":
            array = pc.replace_substring_regex(array, _DECIMAL_COMMA, r"\1.\2")
        return from_arrow(array, column, faults, head_of(file).encoding)

    values = {}
    for column, name in request.find_columns(file, header.names).items():
        if column.kind == "record":
            arrays = {each: read_column(Column(each, "text"), each) for each in header.names if each.strip()}
            values[column] = other_columns.from_arrays(arrays, len(rows), column, faults)
        else:
            values[column] = nulls(column, len(rows)) if name is None else read_column(column, name)
    line, counted = place.line, 0
    for at in sorted(faults):
        start = int(run.starts[rows_in_run[rows[at]]])
        line, counted = line + count_lines(run.data[counted:start]), start
        faults[at] = faults[at].at_line(line)
    records = record_table(file, place.row + rows_in_run[rows], values, faults)
    if is_joined.any():
        records = records.append_column(f"{NOTE_PREFIX}joined_rows", pa.array(is_joined.astype(np.int64)))
    return records


def _may_join_rows(file: SourceFile, header: CsvHeader, cells: CsvCells, text: bytes) -> Flags:
    """Find the rows of several lines, each of which would be a whole row if quotes were text."""
    delimiter = header.dialect.delimiter or (b"\t" if ".tsv" in file.name.lower() else b"")
    if delimiter not in OFTEN_UNQUOTED or not text:
        return np.zeros(len(cells.starts) - 1, np.bool_)
    data = np.frombuffer(text, np.uint8)
    lines = np.union1d(cells.starts, np.flatnonzero(data == ord("\n")) + 1)
    widths = np.diff(np.searchsorted(np.flatnonzero(data == delimiter[0]), lines)) + 1
    is_filled = has_more_than(b"\r\n", text, lines[:-1], lines[1:])
    firsts = np.searchsorted(lines, cells.starts)
    filled, whole = (
        np.diff(offsets_of(each.astype(np.int64))[firsts])
        for each in (is_filled, is_filled & (widths == len(header.names)))
    )
    is_joined: Flags = (filled > 1) & (whole == filled)
    return is_joined


def _wrong_width(count: int, header: CsvHeader) -> Fault:
    cells = f"{count} cells" if count > 1 else f"{count} cell"
    return Fault("invalid_csv", f"it has {cells}, and the header {len(header.names)}")


def _is_blank(run: RecordRun, delimiter: bytes) -> Flags:
    """Spreadsheets write an empty row as its delimiters alone. With one column, a space is a document."""
    is_filled = has_more_than(delimiter + b"\r\n", run.data, run.starts, run.stops)
    if delimiter:
        is_filled &= has_more_than(WHITE_SPACE.replace(delimiter, b""), run.data, run.starts, run.stops)
    return ~is_filled


def _is_quoted_space(cells: CsvCells, header: CsvHeader) -> Flags:
    """Find the rows whose only cell is white space, in a file of several columns."""
    offsets, data = string_buffers(cells.values)
    starts, stops = offsets[cells.firsts[:-1]], offsets[cells.firsts[1:]]
    found: Flags = (np.diff(cells.firsts) == 1) & (starts < stops) & bool(header.dialect.delimiter)
    found &= ~has_more_than(WHITE_SPACE, data, starts, stops)
    found[cells.stray] = False
    if cells.is_unclosed:
        found[-1] = False
    return found


def _repeated_headers(cells: CsvCells, header: CsvHeader) -> Iterator[tuple[int, Fault]]:
    """Find headers left by joining files with `cat`. With only one column, such a row may be a document."""
    if header.filled < 2:
        return
    names = [name.encode() for name in header.names]
    alike = np.flatnonzero(pc.equal(cells.values, next(filter(None, reversed(names)))))
    for row in (np.searchsorted(cells.firsts, alike, "right") - 1).tolist():
        first, *others = cells.row(row)
        if [first.removeprefix(codecs.BOM_UTF8), *others] == names:
            yield row, Fault("invalid_csv", "it repeats the header")


def _quote_faults(cells: CsvCells, text: bytes) -> Iterator[tuple[int, Fault]]:
    for row in cells.stray.tolist():
        # If the row spans several lines, the quote may have swallowed any number of rows.
        lines = text[cells.starts[row] : cells.starts[row + 1]].splitlines()
        reason = BROKEN_FILE if len(lines) > 1 else "invalid_csv"
        yield row, Fault(reason, f"text follows a closing quote ({_OTHER_QUOTES})")
    if cells.is_unclosed:
        yield len(cells.firsts) - 2, Fault(BROKEN_FILE, f"a quote opens and never closes ({_OTHER_QUOTES})")


READER = Reader((".csv", ".tsv"), read, check, "by_scanning")

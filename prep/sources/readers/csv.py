"""CSV and TSV with a header. Every cell is text, unless a setting asks for a number."""

import codecs
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, from_binary, offsets_of, string_buffers
from prep.records import BROKEN_FILE, NOTE_PREFIX, Column, Fault, too_large
from prep.sources import other_columns
from prep.sources.content import head_of
from prep.sources.cutting import (
    WHITE_SPACE,
    RecordRun,
    RecordStart,
    count_lines,
    has_more_than,
    scanned,
)
from prep.sources.files import Slice, SourceFile
from prep.sources.readers.csv_layout import CsvCells, CsvHeader, find_header, warn_if_doubtful
from prep.sources.records import Batch, Reader, Request, record_table
from prep.sources.values import from_arrow, nulls

OFTEN_UNQUOTED = (b"\t", b"|")
"""Text seldom holds these delimiters, so many files that use them quote nothing."""
_DECIMAL_COMMA = r"^(\s*[+-]?\d*),(\d+(?:[eE][+-]?\d+)?\s*)$"
_OTHER_QUOTES = r"source.csv_quotes=none takes quotes as text, and backslash takes \" as Spark writes it"


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, most = piece.file, request.source.max_document_bytes
    if not (header := find_header(file, request)):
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
    if header := find_header(file, request):
        warn_if_doubtful(file, header)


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
    notes = {name: flags[rows] for name, flags in _signs_of_no_quoting(file, header, cells, text).items()}
    for at in np.flatnonzero(is_bad & notes.get("joined_rows", False)).tolist():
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
    for name, flags in notes.items():
        if flags.any():
            records = records.append_column(NOTE_PREFIX + name, pa.array(flags.astype(np.int64)))
    return records


def _signs_of_no_quoting(
    file: SourceFile, header: CsvHeader, cells: CsvCells, text: bytes
) -> dict[str, Flags]:
    """Find the rows whose quotation marks may be part of the text, by the note that counts them."""
    delimiter = header.dialect.delimiter or (b"\t" if ".tsv" in file.name.lower() else b"")
    if delimiter not in OFTEN_UNQUOTED or not text:
        return {}
    signs = {"joined_rows": _may_join_rows(header, delimiter, cells, text)}
    if header.dialect.quotes == "doubled" and not header.is_quoted:
        signs["needless_quotes"] = _has_needless_quotes(delimiter, cells)
    return signs


def _has_needless_quotes(delimiter: bytes, cells: CsvCells) -> Flags:
    """A writer that leaves the header unquoted quotes only the cells that it must, and empty strings."""
    quoted, (offsets, data) = np.flatnonzero(cells.is_quoted), string_buffers(cells.values)
    starts, stops = offsets[quoted], offsets[quoted + 1]
    ordinary = bytes(range(256)).translate(None, delimiter + b'"\r\n')
    needless = quoted[(starts < stops) & ~has_more_than(ordinary, data, starts, stops)]
    found: Flags = np.diff(np.searchsorted(needless, cells.firsts)) > 0
    return found


def _may_join_rows(header: CsvHeader, delimiter: bytes, cells: CsvCells, text: bytes) -> Flags:
    """Find the rows of several lines, each of which would be a whole row if quotes were text."""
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

"""Finding a CSV file's header, and with it the delimiter: the row that names the wanted columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from prep.errors import UserError
from prep.sources.content import HEAD_BYTES, head_of
from prep.sources.cutting.scanned import FindEnds, Place
from prep.sources.files import SourceFile
from prep.sources.readers.csv_cells import Dialect
from prep.sources.records import Request

DELIMITERS = (b",", b"\t", b";", b"|")
ROWS_SEARCHED = 20


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    names: tuple[str, ...]
    first_record: Place
    agreeing: float
    """The share of the next rows that have as many cells."""
    row: int
    is_doubtful: bool = False
    """Whether the rows above it could as well be documents."""

    @property
    def filled(self) -> int:
        return sum(1 for name in self.names if name.strip())

    def end_finder(self) -> FindEnds:
        return self.dialect.end_finder()


@lru_cache(maxsize=16)
def find_header(file: SourceFile, request: Request) -> Header | None:
    """Return None for a file with no cell that holds anything."""
    head = head_of(file)
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in head.text]
    candidates = [
        header
        for delimiter in [*delimiters, b""]
        for header in _candidates(file, Dialect(delimiter, request.source.csv_quotes))
        if len(header.names) > 1 or not delimiter
    ]
    if fitting := [header for header in candidates if request.is_met_by(header.names)]:
        # A title may spell a column's name, and so may a cell in a file of one column.
        first = min(fitting, key=lambda header: header.first_record)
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


def _candidates(file: SourceFile, dialect: Dialect) -> Iterator[Header]:
    """Yield the rows above which could lie only a title: rows of fewer cells, or of one."""
    head = head_of(file)
    cells = dialect.cells(head.text)
    widths = np.diff(cells.firsts)[: None if head.is_whole else -1]
    is_blank = (widths == 1) & cells.is_bare[cells.firsts[: len(widths)]]
    most_filled = 0
    for number in range(min(ROWS_SEARCHED, len(widths) - (cells.is_unclosed and head.is_whole))):
        end = int(cells.starts[number + 1])
        following = widths[number + 1 :][~is_blank[number + 1 :]]
        header = Header(
            dialect,
            tuple(name.decode(errors="replace") for name in cells.row(number)),
            Place(head.start, 1).after(head.text[:end], 0),
            float(np.mean(following[:ROWS_SEARCHED] == widths[number])) if len(following) else 0,
            number,
        )
        if header.filled > most_filled or header.filled == most_filled == 1:
            most_filled = header.filled
            yield header

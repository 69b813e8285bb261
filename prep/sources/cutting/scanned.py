"""Records whose ends depend on all that came before, as where quotes may hold line breaks.

No look at the bytes round an offset tells for certain whether it lies within quotes. So a worker scans up
to its slice, many times faster than it encodes, from the last record start that it has seen before.
"""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.sources.content import Content, open_text
from prep.sources.cutting.runs import Run, runs
from prep.sources.files import Slice, SourceFile

SCAN_BYTES = 1 << 20


@dataclass(frozen=True)
class Grammar:
    table: NDArray[np.uint8]
    """The next state, by state and byte. Records begin in state 0."""
    first_mark: int

    def scan(self, data: bytes, state: int = 0) -> tuple[Int64s, NDArray[np.uint8], int]:
        """Return the offsets of the bytes that lead to a mark, those marks, and the last state."""
        from prep.sources.cutting.automaton import run_table  # numba is slow to import.

        offsets, marks = np.empty(len(data), np.int64), np.empty(len(data), np.uint8)
        count, state = run_table(
            self.table, self.first_mark, state, np.frombuffer(data, np.uint8), offsets, marks
        )
        return offsets[:count], marks[:count], state


FindEnds = Callable[[bytes], Int64s]
"""Takes chunks in turn, from a record's start, and returns the offsets in each at which records end."""


class Place(NamedTuple):
    """Where a record begins."""

    offset: int
    line: int
    """From 1."""
    row: int = 0

    def after(self, data: bytes, rows: int) -> "Place":
        return Place(self.offset + len(data), self.line + count_lines(data), self.row + rows)


class Syntax(Hashable, Protocol):
    @property
    def first_record(self) -> Place: ...

    def end_finder(self) -> FindEnds: ...


def scanned(
    piece: Slice, syntax: Syntax, most_bytes: int, in_full: bool = True
) -> Generator[tuple[Run, Place]]:
    """Yield the slice's records with their endings, and the place at which each run begins."""
    with open_text(piece, in_full) as content:
        if content.start >= content.stop or not (place := _first_record(content, syntax)):
            return
        for run in runs(content, place.offset, _Cutter(syntax.end_finder()), most_bytes):
            yield run, place
            place = place.after(b"".join(run.records), len(run.records))


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


class _Cutter:
    def __init__(self, find_ends: FindEnds) -> None:
        self._find_ends = find_ends
        self._held: list[bytes] = []

    def __call__(self, chunk: bytes) -> tuple[list[bytes], list[int]]:
        ends = self._find_ends(chunk).tolist()
        records = [chunk[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
        if records:
            records[0], self._held = b"".join([*self._held, records[0]]), []
        self._held.append(chunk[ends[-1] if ends else 0 :])
        return records, ends

    def rest(self) -> bytes:
        return b"".join(self._held)


@lru_cache(maxsize=128)
def _known_places(file: SourceFile, syntax: Syntax) -> set[Place]:
    """Those that this process has seen, about one for each slice."""
    return {syntax.first_record}


def _first_record(content: Content, syntax: Syntax) -> Place | None:
    """Find the first record that begins at or after the slice's start, unless that is past its stop."""
    if content.start <= syntax.first_record.offset:
        return syntax.first_record
    known = _known_places(content.piece.file, syntax)
    # A copy, since other threads add to it.
    reached = max(place for place in known.copy() if place.offset < content.start)
    find_ends, noted = syntax.end_finder(), reached.offset
    content.seek(reached.offset)
    while chunk := content.read(min(SCAN_BYTES, content.stop - reached.offset)):
        ends = find_ends(chunk)
        if count := min(int(np.searchsorted(ends, content.start - reached.offset)) + 1, len(ends)):
            place = reached.after(chunk[: ends[count - 1]], count)
            if place.offset >= content.start:
                known.add(place)
                return place
            if place.offset - noted >= content.piece.stop - content.piece.start:
                noted = place.offset
                known.add(place)
        reached = reached.after(chunk, len(ends))
    return None

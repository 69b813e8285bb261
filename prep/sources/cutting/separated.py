"""Records that end at a separator. A look at the bytes round an offset finds the next one."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from prep.sources.content import Content, head_of, open_text
from prep.sources.cutting.runs import SMALLEST_READ, Run, runs
from prep.sources.files import Slice


@dataclass(frozen=True)
class Separator:
    text: bytes
    takes_crlf: bool = False
    """Whether each LF in it also stands for a CRLF."""

    @property
    def longest(self) -> int:
        return len(self.text) + self.takes_crlf * self.text.count(b"\n")

    def find_all(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of each occurrence, as a search from the left finds them."""
        if self.takes_crlf and b"\r" in data:
            pattern = b"\r?\n".join(map(re.escape, self.text.split(b"\n")))
            yield from (match.span() for match in re.finditer(pattern, data))
            return
        text, stop = self.text, 0
        while (start := data.find(text, stop)) >= 0:
            yield start, (stop := start + len(text))


def separated(piece: Slice, separator: Separator, most_bytes: int, in_full: bool = True) -> Generator[Run]:
    """Yield the slice's records, without their separators. Nothing after the last separator is no record."""
    first = head_of(piece.file).start
    with open_text(piece, in_full) as content:
        if content.start >= content.stop:
            return
        offset = _first_record(content, separator) if content.start > first else first
        for run in runs(content, offset, _Cutter(separator), most_bytes):
            if run.records[0] or not run.ends_file:
                yield run


class _Cutter:
    def __init__(self, separator: Separator) -> None:
        self._separator = separator
        self._held: list[bytes] = []
        self._edge = b""
        """The last bytes that came, in which a separator may have begun."""

    def __call__(self, chunk: bytes) -> tuple[list[bytes], list[int]]:
        data, shift = self._edge + chunk, len(self._edge)
        records, starts, start = [], [], 0
        for stop, following in self._separator.find_all(data):
            records.append(data[start:stop])
            starts.append((start := following) - shift)
        if records:
            records[0], self._held = b"".join([*self._held, records[0]]), []
        edge = max(start, len(data) - self._separator.longest + 1)
        self._held.append(data[start:edge])
        self._edge = data[edge:]
        return records, starts

    def rest(self) -> bytes:
        return b"".join([*self._held, self._edge])


def _first_record(content: Content, separator: Separator) -> int:
    """Return the offset of the first record that begins in the slice; at least its stop if none does."""
    position = _outside_separators(content, separator, max(0, content.start - separator.longest))
    content.seek(position)
    cut = _Cutter(separator)
    while position < content.stop and (chunk := content.read(SMALLEST_READ)):
        for start in cut(chunk)[1]:
            if position + start >= content.start:
                return position + start
        position += len(chunk)
    return content.stop


def _outside_separators(content: Content, separator: Separator, position: int) -> int:
    r"""Move back to an offset from which a search finds what a search from the file's start would.

    It matters for a separator that can overlap itself: where `\n\n` cuts a run of newlines depends on where
    the run began.
    """
    text = separator.text
    can_overlap = any(text.endswith(text[:size]) for size in range(1, len(text)))
    while position and can_overlap:
        first = max(0, position - SMALLEST_READ)
        content.seek(first)
        if before := content.read(position - first).rstrip(text + b"\r"):
            return first + len(before)
        position = first
    return position

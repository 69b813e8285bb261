"""Reading a slice's records in runs of a few MB, whatever ends a record."""

import codecs
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from prep.sources.content import Content
from prep.sources.records import BATCH_BYTES

SMALLEST_READ = 16 << 10
LONGEST_ENDING = 1 << 10
"""What an unfinished record may have over the limit, since part of its ending may have come."""


class Run(NamedTuple):
    records: list[bytes]
    stored_bytes: int
    ends_file: bool = False
    """Whether the one record is what follows the file's last ending. It may be empty."""
    is_too_large: bool = False
    """Whether the one record, left empty, stands for one over the limit. Reading stops there."""


class Cutter(Protocol):
    def __call__(self, chunk: bytes) -> tuple[list[bytes], list[int]]:
        """Return the records that the next chunk completes, and where in it the record after each begins."""
        ...

    def rest(self) -> bytes:
        """Return what has come since the last ending."""
        ...


def runs(content: Content, offset: int, cut: Cutter, most_bytes: int) -> Iterator[Run]:
    """Yield the records from one that begins at `offset`, to the last that begins in the slice."""
    if offset >= content.stop:
        return
    content.seek(offset)
    position, size = offset, SMALLEST_READ
    while offset < content.stop:
        # Reads start small, for a caller who wants only the first records, and again past the slice's end.
        chunk = content.read(min(size, max(abs(content.stop - position), SMALLEST_READ)))
        size = min(16 * size, BATCH_BYTES)
        if chunk:
            records, starts = cut(chunk)
            del records[bisect_left(starts, content.stop - position) + 1 :]
            offset = position + starts[-1] if starts else offset
            position += len(chunk)
        else:
            rest = cut.rest()
            records = [without_cut_character(rest) if position == content.piece.file.limit else rest]
        count = len(records)
        if max(map(len, records), default=0) > most_bytes:
            del records[next(at for at, record in enumerate(records) if len(record) > most_bytes) :]
        if records:
            yield Run(records, content.progress(), ends_file=not chunk)
        if len(records) < count or (
            offset < content.stop and position - offset > most_bytes + LONGEST_ENDING
        ):
            yield Run([b""], content.progress(), is_too_large=True)
            return
        if not chunk:
            return


def without_cut_character(text: bytes) -> bytes:
    """Drop the first bytes of a character whose others a limit has cut off."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text[-3:])
    return text[: len(text) - len(decoder.getstate()[0])]

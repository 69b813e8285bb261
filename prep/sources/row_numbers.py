"""Row numbers from the start of the file, for slices whose reader counts from the start of the slice."""

from collections.abc import Iterable

from prep.recipe import Source
from prep.sources.blocks import Block
from prep.sources.files import Slice
from prep.sources.readers import name_row, reader_of


def starts_unnumbered(piece: Slice) -> bool:
    """Whether the slice's reader cannot know how many rows came before."""
    return piece.start > 0 and reader_of(piece.file).count_rows is not None


def count_rows(source: Source, piece: Slice) -> tuple[Slice, int]:
    count = reader_of(piece.file).count_rows
    assert count
    with piece.file.explain_read_errors():
        return piece, count(piece, source)


class RowNumbers:
    """Adds up the rows of a file's slices, as reported by receipts.

    Only a shuffle with a budget leaves earlier slices unread. `uncounted` lists them, to be counted.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rows: dict[Slice, int] = {}
        self._first_rows: dict[Slice, int] = {}

    def learn(self, piece: Slice, rows: int) -> None:
        if piece.stop < piece.file.stored_size and reader_of(piece.file).count_rows:
            self._rows[piece] = rows

    def uncounted(self, pieces: Iterable[Slice]) -> list[Slice]:
        """Return the earlier slices of the same files whose row counts are not known."""
        last = {piece.file: piece for piece in sorted(pieces, key=lambda piece: piece.start)}
        size = self._source.block_bytes
        earlier = (Slice(file, at, at + size) for file in last for at in range(0, last[file].start, size))
        return [piece for piece in earlier if piece not in self._rows]

    def first_row(self, piece: Slice) -> int:
        """Return what to add to the row numbers that the slice's reader gave."""
        waiting = []
        while piece not in self._first_rows and starts_unnumbered(piece):
            waiting.append(piece)
            piece = Slice(piece.file, piece.start - self._source.block_bytes, piece.start)
        row = self._first_rows.get(piece, 0)
        for following in reversed(waiting):
            row += self._rows[piece] if piece in self._rows else count_rows(self._source, piece)[1]
            self._first_rows[piece := following] = row
        return row


def describe_block(block: Block, source: Source) -> str:
    """Name a block's files, or its file and rows, without decoding any record."""
    piece = block.slices[0]
    if len(block.slices) > 1:
        return f"the {len(block.slices)} files from {piece.file.shown} to {block.slices[-1].file.shown}"
    reader = reader_of(piece.file)
    if piece.file.estimated_size:
        return piece.file.shown
    if reader.find_rows:
        rows = reader.find_rows(piece)
    elif reader.count_rows:
        first = RowNumbers(source).first_row(piece)
        rows = range(first, first + count_rows(source, piece)[1])
    else:
        return piece.file.shown
    last = max(rows.start, rows.stop - 1)
    return f"{piece.file.shown}, {name_row(piece.file, rows.start)} to {name_row(piece.file, last)}"

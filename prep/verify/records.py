"""Fetching a few records of an input file by their row numbers, reading no more than the format needs."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from prep.recipe import Shuffle, Source
from prep.sources import readers
from prep.sources.blocks import cut_blocks
from prep.sources.files import Slice, SourceFile
from prep.sources.records import Request
from prep.sources.row_numbers import count_rows


def read_rows(file: SourceFile, rows: Sequence[int], request: Request) -> Iterator[tuple[int, pa.Table]]:
    """Yield each of these rows that the file has, with a table of that one record."""
    for piece, first_row, wanted in _slices_with(file, sorted(set(rows)), request.source):
        with closing(readers.read(piece, request)) as batches:  # type: ignore[type-var]
            for batch in batches:
                numbers = pc.add(batch.records["row"], first_row)
                for at in pc.indices_nonzero(pc.is_in(numbers, pa.array(wanted))).to_pylist():
                    yield numbers[at].as_py(), batch.records.take([at])
                if first_row + batch.next_row > wanted[-1]:
                    break


def _slices_with(file: SourceFile, rows: list[int], source: Source) -> Iterator[tuple[Slice, int, list[int]]]:
    """Yield slices, with what to add to their reader's row numbers, and the rows that they hold."""
    reader = readers.READERS[file.format]
    pieces = [block.slices[0] for block in cut_blocks([file], source.block_bytes, Shuffle("none", 0))]
    if len(pieces) > 1 and (find_rows := reader.find_rows):
        # The byte at which each row's group begins: a slice of that byte alone holds just the group.
        starts: dict[int, list[int]] = {}
        with file.explaining_damage():
            for row in rows:
                start = bisect_right(
                    range(file.stored_size), row, key=lambda at: find_rows(Slice(file, 0, at + 1)).stop
                )
                starts.setdefault(start, []).append(row)
        yield from ((Slice(file, start, start + 1), 0, wanted) for start, wanted in starts.items())
    elif len(pieces) > 1 and reader.count_rows and reader.entry == "anywhere":
        first_row = 0
        for piece in pieces:
            if first_row > rows[-1]:
                return
            next_row = first_row + count_rows(source, piece)[1]
            if wanted := [row for row in rows if first_row <= row < next_row]:
                yield piece, first_row, wanted
            first_row = next_row
    else:
        yield Slice.whole(file), 0, rows

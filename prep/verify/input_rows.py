"""Reading single records of an input file again, by the places that the index gives for them."""

import codecs
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.errors import JobError, UserError
from prep.loader.originals import InputFile
from prep.recipe import Shuffle, Source
from prep.sources import readers
from prep.sources.blocks import cut_blocks
from prep.sources.files import Slice, SourceFile
from prep.sources.records import Request
from prep.sources.row_numbers import count_rows
from prep.sources.selection import source_file
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pipeline import TransformPipeline

LONGEST_TEXT_BYTES = 2 << 20
"""The reference tokenizer needs a hundred times a document's size in memory, or more."""
UNREACHABLE = (UserError, JobError, OSError)
Place = tuple[str, int]
"""A record's file, which may be a member of an archive, and its row."""


@dataclass
class FetchedRows:
    records: dict[Place, pa.Table | None] = field(default_factory=dict)
    """By place, after the transforms. None for a document that is too long."""
    is_modified: bool = False
    obstacle: str | None = None


def fetch_rows(
    shared: tuple[TransformPipeline, Scorer | None], wanted: tuple[InputFile, set[Place]]
) -> FetchedRows:
    """Read and transform some rows of an input file."""
    (pipeline, scorer), (recorded, places) = shared, wanted
    try:
        file, transform = find_again(recorded, pipeline.source), pipeline.load(scorer=scorer)
        fetched = FetchedRows(is_modified=file.entry.version != recorded.version)
        read = _read_members if file.format == "archive" else _read_rows
        for place, record in read(file, places, pipeline.request):
            record = transform(record)
            fetched.records[place] = record if record["text"].nbytes <= LONGEST_TEXT_BYTES else None
    except UNREACHABLE as error:
        return FetchedRows(obstacle=f"The source cannot be reached: {error}")
    return fetched


def find_again(recorded: InputFile, source: Source) -> SourceFile:
    """Return an input file as it is now. Raise if it is gone or has another size."""
    file = None
    if recorded.format == "datasets":
        from prep.sources.hub import dataset_files  # The Hub's client is slow to import.

        file = next((file for file in dataset_files(source)[0] if file.name == recorded.name), None)
    elif entry := storage.stat(recorded.uri):
        if not recorded.size:  # The job did not ask for the size of this file of a crawl's list.
            recorded, entry = replace(recorded, size=entry.size), replace(entry, version=recorded.version)
        file = replace(
            source_file(entry, recorded.name, recorded.format), limit=recorded.limit, exclude=recorded.exclude
        )
    if not file:
        raise UserError(f"{recorded.uri} is not there.")
    if file.entry.size != recorded.size:
        raise UserError(f"{recorded.uri} had {recorded.size:,} bytes, and has {file.entry.size:,}.")
    return replace(file, encoding=codecs.lookup(source.encoding).name, records_key=source.field)


def _read_members(file: SourceFile, places: set[Place], request: Request) -> Iterator[tuple[Place, pa.Table]]:
    """Like `_read_rows`, for an archive. It can only be read from its start."""
    missing = set(places)
    for batch in readers.read(Slice.whole(file), request):
        names = batch.records["file"][:1].to_pylist()
        for place in [place for place in missing if place[0] in names]:
            if len(record := batch.records.filter(pc.field("row") == place[1])):
                missing.remove(place)
                yield place, record
        if not missing:
            return


def _read_rows(file: SourceFile, places: set[Place], request: Request) -> Iterator[tuple[Place, pa.Table]]:
    """Yield each of these rows that the file has, with a table of that one record."""
    rows = sorted(row for _, row in places)
    for piece, first_row, wanted in _slices_with(file, rows, request.source):
        with closing(readers.read(piece, request)) as batches:  # type: ignore[type-var]
            for batch in batches:
                numbers = pc.add(batch.records["row"], first_row)
                for at in pc.indices_nonzero(pc.is_in(numbers, pa.array(wanted))).to_pylist():
                    yield (file.name, numbers[at].as_py()), batch.records.take([at])
                if first_row + batch.next_row > wanted[-1]:
                    break


def _slices_with(file: SourceFile, rows: list[int], source: Source) -> Iterator[tuple[Slice, int, list[int]]]:
    """Yield the smallest slices that hold the rows: each with an offset for its row numbers, and its rows."""
    reader = readers.READERS[file.format]
    pieces = [block.slices[0] for block in cut_blocks([file], source.block_bytes, Shuffle("none", 0))]
    if len(pieces) > 1 and (find_rows := reader.find_rows):
        # Find the first byte of each row's group. A slice of that one byte reads just the group.
        every_byte, starts = range(file.stored_size), defaultdict(list)
        with file.explain_read_errors():
            for row in rows:
                start = bisect_right(every_byte, row, key=lambda at: find_rows(Slice(file, 0, at + 1)).stop)
                starts[start].append(row)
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

"""One reader for each input format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from prep.records import Fault
from prep.sources import kinds
from prep.sources.content import head_of, open_stored
from prep.sources.files import Slice, SourceFile, find_listed
from prep.sources.partitions import Partitions
from prep.sources.readers import archive, arrow, csv, dataset, html, json, parquet, text, warc
from prep.sources.records import Batch, Reader, Request

READERS: dict[str, Reader] = {
    "parquet": parquet.READER,
    "arrow": arrow.READER,
    "jsonl": json.LINES_READER,
    "json": json.READER,
    "csv": csv.READER,
    "text": text.READER,
    "warc": warc.READER,
    "html": html.READER,
    "archive": archive.READER,
    "datasets": dataset.READER,
}


def _not_text(file: SourceFile | Slice, request: Request) -> NoReturn:
    raise TypeError(f"{file} holds tokens, which prep.loader reads")


_TOKEN_SHARDS = Reader((), _not_text, _not_text, "anywhere")


def reader_of(file: SourceFile) -> Reader:
    """Also takes a token shard, which is cut into slices and has rows like any other input."""
    return READERS.get(file.format, _TOKEN_SHARDS)


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    if piece.file.estimated_size:
        piece = Slice.whole(replace(piece.file, entry=find_listed(piece.file.entry.uri), estimated_size=None))
    with piece.file.explain_read_errors():
        if not _is_empty(piece.file):
            partitions = Partitions.of(piece.file, request)
            for batch in READERS[piece.file.format].read(piece, partitions.request):
                yield replace(batch, records=partitions.fill(batch.records))


def check(file: SourceFile, request: Request) -> None:
    with file.explain_read_errors():
        if not _is_empty(file):
            READERS[file.format].check(file, Partitions.of(file, request).request)


def _is_empty(file: SourceFile) -> bool:
    """A file of zero bytes has no records, whatever its format."""
    if file.entry.size or file.dataset:
        return False
    open_stored(file.entry).close()  # Raises for a broken link, which is also listed with size 0.
    return True


def name_row(file: SourceFile, row: int) -> str:
    word = reader_of(file).row_word(file)
    return f"row {row}" if word == "row" else f"{word} {row + 1}"


def name_record(file: SourceFile, row: int) -> str:
    return f"{file.shown}, {name_row(file, row)}"


def explain_fault(file: SourceFile, row: int, fault: Fault, can_skip: bool) -> str:
    """Return the message for a bad record. In a binary file, no setting and no fix of the record helps."""
    if file.format in ("text", "jsonl", "json", "csv") and row == 0:
        head = head_of(file)
        if head.encoding == "utf-8" and kinds.is_binary(head.text):
            return kinds.explain_binary(file, head.text)
    return f"{name_record(file, row)}: {fault.explain(can_skip)}"

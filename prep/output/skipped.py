"""`skipped.jsonl`: each record that `source.on_error=skip` passed over, in stream order."""

from collections.abc import Iterator, Sequence
from functools import cache

import orjson

from prep import storage
from prep.layout.skips import Skips
from prep.output.files import OutputFiles
from prep.parts.part import Part
from prep.scratch import Scratch
from prep.sources.readers import READERS
from prep.threads import map_ahead

SKIPPED = "skipped.jsonl"
PARTS_AT_ONCE = 4


@storage.redone_if_broken
def write_skipped(files: OutputFiles, all_skips: Sequence[Skips], scratch: Scratch) -> None:
    with files.create(SKIPPED) as sink:
        for line in _lines(all_skips, scratch):
            sink.write(line)


def _lines(all_skips: Sequence[Skips], scratch: Scratch) -> Iterator[bytes]:
    """Only a few parts' tables are held at a time, however many records were skipped."""
    has_lines = cache(lambda file: READERS[file.format].row_word(file) == "line")
    tables = map_ahead(lambda skips: Part.open(scratch.part(skips.part)).records, all_skips, PARTS_AT_ONCE)
    for skips, records in zip(all_skips, tables, strict=True):
        for file, row, fault in skips.among(records):
            entry = {"file": file.name, "row": row, "line": row + 1 if has_lines(file) else fault.line}
            entry |= {"reason": fault.reason, "detail": fault.detail}
            yield orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)

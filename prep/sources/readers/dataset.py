"""A shard of a Hub data set in a form that only the `datasets` library reads."""

import pickle
from collections.abc import Iterator

from prep.sources.faults import Fault
from prep.sources.files import Slice, SourceFile
from prep.sources.readers.reader import Reader
from prep.sources.records import Batch, Request
from prep.sources.values import checked_records, from_python, nulls

ROWS_IN_A_BATCH = 1000


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    assert piece.file.dataset
    row = 0
    # As Python values: `datasets` cannot give Arrow where a loader's keys come in another order.
    for batch in pickle.loads(piece.file.dataset).decode(False).iter(ROWS_IN_A_BATCH):
        count = len(next(iter(batch.values())))
        faults: dict[int, Fault] = {}
        values = {
            column: from_python(batch[name], column, faults) if name else nulls(column, count)
            for column, name in request.find_columns(piece.file, list(batch)).items()
        }
        yield Batch(checked_records(piece.file, row, count, values, faults, request), row + count, 0)
        row += count


def check(file: SourceFile, request: Request) -> None:
    next(read(Slice.whole(file), request), None)


READER = Reader((), read, check, "at_start")

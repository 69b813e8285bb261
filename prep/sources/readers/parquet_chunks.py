"""pyarrow aborts the process when it is asked about a column chunk that the footer describes wrongly."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

ANY_SIZE = 1 << 60


def check_chunks(metadata: pq.FileMetaData) -> None:
    """Raise `OSError` where `metadata.row_group(...).column(...)` would abort.

    To plan its reads, pyarrow decodes every chunk's description, and there it does raise. The plan is
    made for a closed file, so that the first read ends it, with `ArrowInvalid`.
    """
    groups = [number for number in range(metadata.num_row_groups) if metadata.row_group(number).num_rows]
    with pa.BufferReader(pa.foreign_buffer(0, ANY_SIZE)) as nothing:
        parquet = pq.ParquetFile(nothing, metadata=metadata, pre_buffer=True)
    with suppress(pa.ArrowInvalid):
        next(parquet.iter_batches(1, groups, use_threads=False), None)

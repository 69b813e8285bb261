"""Helpers that write input files in every form without the product, and run the readers without a job."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.records import NEVER_SKIPPED
from prep.sources import cutting, readers
from prep.sources.blocks import cut_blocks
from prep.sources.pin import check_files, pin_input
from prep.sources.row_numbers import RowNumbers
from prep.transforms.crawl.extract import with_extraction
from prep.transforms.pipeline import TransformPipeline
from tests.support import warcs
from tests.support.quick_config import settings_of

COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
_NUMBERS = itertools.count()


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def table_of(texts):
    return pa.table({"number": range(len(texts)), "text": pa.array(texts, pa.string())})


def as_parquet(table, rows=3, **options):
    pq.write_table(table, file := io.BytesIO(), row_group_size=rows, **options)
    return file.getvalue()


def as_arrow(table, new=pa.ipc.new_stream, rows=3, **options):
    with new(file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return file.getvalue()


def as_jsonl(table, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in table.to_pylist()).encode()


def as_json(table, **options):
    return json.dumps(table.to_pylist(), **options).encode()


def as_csv(table, **options):
    rows = [table.column_names, *(row.values() for row in table.to_pylist())]
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue().encode()


def as_text(table):
    return "".join(f"{text or ''}<|endoftext|>" for text in table["text"].to_pylist()).encode()


def as_wet(table):
    return b"".join(
        warcs.record("conversion", text or "", "text/plain") for text in table["text"].to_pylist()
    )


FORMS = {
    "a.parquet": as_parquet,
    "stream.arrow": as_arrow,
    "file.arrow": lambda table: as_arrow(table, pa.ipc.new_file, compression="lz4"),
    "a.jsonl": lambda table: as_jsonl(table, ensure_ascii=False),
    "array.json": lambda table: as_json(table, ensure_ascii=False),
    "indented.json": lambda table: as_jsonl(table, indent=2),
    "a.csv": as_csv,
    "a.tsv": lambda table: as_csv(table, delimiter="\t"),
    "a.txt": as_text,
    "a.wet": as_wet,
}
"""For each form of input: a file name, and a function that turns a table into the file's bytes."""
TEXT_FORMS = [name for name in FORMS if not name.endswith((".parquet", ".arrow", ".wet"))]
TABLE_FORMS = [name for name in FORMS if name not in ("a.txt", "a.wet")]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_anew(folder, name, data):
    """Write to a new path each time, because a file rewritten within a clock tick would look unchanged."""
    return write(folder / str(next(_NUMBERS)) / name, data)


@contextmanager
def small_reads(size):
    """Make the readers of text take `size` bytes at a time, so that even a small file needs many reads."""
    with patch.multiple(cutting, SMALLEST_READ=size, BATCH_BYTES=size, SCAN_BYTES=size):
        yield


def with_calls_counted(function):
    """Return the result, and how often Python called a function or resumed a generator for it."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    function()  # Imports and compiles.
    sys.setprofile(count)
    try:
        return function(), calls
    finally:
        sys.setprofile(None)


@cache
def _recipe(*overrides):
    return settings_of("source.path=unused", *overrides).recipe


def read_records(path, *overrides, order=list, **settings):
    """Return each record as (row, text), or (row, reason, detail), up to one that would end any job.

    `settings` are keys of `source`, and `order` arranges the blocks for reading.
    """
    recipe = _recipe(*overrides)
    source = replace(recipe.source, path=(str(path),), **settings)
    files = pin_input(source, lambda _: set()).files
    formats = check_files(files, TransformPipeline.of(source).request)
    steps = TransformPipeline.of(with_extraction(source, formats))
    blocks = cut_blocks(files, source.block_bytes, recipe.shuffle)
    read = {
        piece: list(readers.read(piece, steps.request)) for block in order(blocks) for piece in block.slices
    }
    records, numbers = [], RowNumbers(source)
    for piece in (piece for block in blocks for piece in block.slices):
        numbers.learn(piece, read[piece][-1].next_row if read[piece] else 0)
        for record in (record for batch in read[piece] for record in batch.records.to_pylist()):
            row, reason = numbers.first_row(piece) + record["row"], record["reason"]
            text = record[f"text:{source.text_column}"]
            records.append((row, reason, record["detail"]) if reason else (row, text))
            if reason in NEVER_SKIPPED:
                return records
    return records


def read_texts(path, *overrides, **settings):
    """Return each record's text, or the reason why it has none."""
    return [record[1] for record in read_records(path, *overrides, **settings)]

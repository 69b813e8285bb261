"""Running a built-in transform on a few records, as a worker does, but without a job around it."""

import pickle

import pyarrow as pa

from prep.recipe import TransformSettings
from prep.sources.other_columns import unpack
from prep.transforms.built_in import BuiltInEntry
from prep.transforms.user_calls import ADDED


def pinned(kind, **options):
    return pickle.loads(pickle.dumps(BuiltInEntry.find(TransformSettings(kind, kind, options))))


def table_of(texts, **columns):
    """`columns` are further columns of text."""
    nulls = pa.nulls(len(texts), pa.string())
    fixed = {
        "file": ["a"] * len(texts),
        "row": range(len(texts)),
        "id": nulls,
        "reason": nulls,
        "detail": nulls,
    }
    wanted = {"text": texts} | {f"text:{name}": values for name, values in columns.items()}
    return pa.table(fixed | {name: pa.array(values, pa.large_string()) for name, values in wanted.items()})


def transformed(entry, texts, **columns):
    """Return a dict for each record, with the columns that were added."""
    records = entry.load()(table_of(texts, **columns))
    added = unpack(records[ADDED]) if ADDED in records.column_names else [{}] * len(records)
    return [record | more for record, more in zip(records.to_pylist(), added, strict=True)]

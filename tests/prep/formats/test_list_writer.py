"""The writer of list columns, against two parquet readers that share no code."""

import io

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.formats import list_writer
from prep.formats.list_writer import ListColumn, ListWriter

SCHEMA = pa.schema({"ids": pa.list_(pa.int32()), "mask": pa.list_(pa.int8()), "wide": pa.list_(pa.int64())})


def check(groups):
    writer = ListWriter(sink := io.BytesIO(), SCHEMA)
    for columns in groups:
        writer.write_row_group(columns)
    writer.finish()
    expected = {
        name: [
            row.tolist()
            for columns in groups
            for row in np.split(columns[at].values, np.cumsum(columns[at].lengths)[:-1])
        ]
        for at, name in enumerate(SCHEMA.names)
    }
    file = pq.ParquetFile(io.BytesIO(sink.getvalue()))
    assert (file.schema_arrow, file.num_row_groups) == (SCHEMA, len(groups))
    assert file.read().to_pydict() == expected
    assert polars.read_parquet(sink.getvalue()).to_dict(as_series=False) == expected


def random_group(random, rows, longest, low, high):
    lengths = random.integers(1, longest + 1, rows)
    ids = random.integers(low, high + 1, lengths.sum(), np.int32)
    mask = (random.random(len(ids)) < random.choice([0, 0.5, 1])).view(np.int8)
    wide = ids if random.random() < 0.5 else np.where(mask, ids, -100)
    return [ListColumn(lengths, values) for values in (ids, mask, wide)]


@pytest.mark.parametrize("low", [-100, 0, 7])
@pytest.mark.parametrize("spread", [0, 1, 2, 255, 256, 50_000, 1 << 30])
def test_values_of_any_range_are_read_back(low, spread):
    random = np.random.default_rng(spread)
    check([random_group(random, rows, 40, low, low + spread) for rows in (1, 3, 150)])


@pytest.mark.parametrize("distinct", [1 << 16, (1 << 16) + 1])
def test_indices_widen_with_the_dictionary(distinct):
    ids, lengths = np.random.default_rng(0).permutation(distinct), np.array([5, distinct - 5])
    check([[ListColumn(lengths, values) for values in (ids, ids % 3 - 1, ids << 32)]])


@pytest.mark.parametrize("groups", [0, 14, 15, 16, 200])
def test_any_number_of_row_groups(groups):
    random = np.random.default_rng(groups)
    check([random_group(random, 2, 9, 0, 300) for _ in range(groups)])


def test_a_long_row_goes_on_in_the_next_page(monkeypatch):
    monkeypatch.setattr(list_writer, "MOST_VALUES_IN_A_PAGE", 16)
    random = np.random.default_rng(0)
    check([random_group(random, 30, longest, 0, 300) for longest in (1, 16, 100)])


def test_few_ids_of_a_large_vocabulary_get_a_small_dictionary():
    ids = np.random.default_rng(0).choice([0, 7, 50_000], 1 << 20)
    assert list_writer._dictionary_encode(ids)[0].tolist() == [0, 7, 50_000]


def test_equal_values_in_other_rows_are_not_taken_for_a_repeated_column():
    values = np.arange(4)
    check([[ListColumn(np.array(lengths), values) for lengths in ([1, 3], [2, 2], [3, 1])]])


@pytest.mark.parametrize("distinct", [1, 2, 255, 256, 257, 1 << 16])
@pytest.mark.parametrize("low", [-100, 40_000])
def test_padded_labels_share_the_pages_of_the_ids(monkeypatch, low, distinct):
    monkeypatch.setattr(list_writer, "SAMPLE_STEP", 1)
    ids = np.tile(low + np.random.default_rng(0).permutation(distinct).astype(np.int32), 2)
    ids = np.r_[ids, ids[:1], ids[:1]]  # The pad id is in the text too.
    is_text = np.arange(len(ids)) < len(ids) - 2
    lengths = np.array([1, len(ids) - 1])
    columns = [
        ListColumn(lengths, each) for each in (ids, np.arange(len(ids)) % 5, np.where(is_text, ids, -1))
    ]
    check([columns])
    of_ids, _, of_labels = list_writer._encode_columns(columns)
    assert of_ids.pages is of_labels.pages

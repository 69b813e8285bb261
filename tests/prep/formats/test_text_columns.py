"""The other columns of a text output: their names, their types, and the values that a format lacks."""

import json
import math
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.formats import column_types
from prep.formats.column_types import ColumnType
from prep.formats.json_values import from_typed_json, plain_json, typed_json
from tests.support.jobs import prepare, prose, refusal, write_jsonl, write_parquet
from tests.support.text import TEXT_FORMATS, rows

JSONL, PARQUET = "output.format=text_jsonl", "output.format=text_parquet"
NAMES = st.sampled_from("abc")
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.sampled_from([1 << 53, (1 << 53) + 1, 1 << 63, -(1 << 63), 1 << 64]),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda each: each.replace(fold=0)),
    st.timedeltas(timedelta(-9999), timedelta(9999)),
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=6
)


@given(st.dictionaries(NAMES, VALUES))
def test_typed_json_restores_any_values(columns):
    assert from_typed_json(typed_json(columns, notes := Counter())) == columns
    assert not notes
    assert json.loads(plain_json(columns, notes), parse_constant=pytest.fail).keys() == columns.keys()


@given(st.lists(VALUES, max_size=6), st.integers(0, 6))
def test_a_columns_type_holds_its_values_however_they_are_batched(values, cut):
    whole, joined = ColumnType.of(values), ColumnType.of(values[:cut])
    joined.add(ColumnType.of(values[cut:]))
    assert joined.arrow_type == whole.arrow_type
    pq.write_table(pa.table({"x": joined.array(values)}), file := pa.BufferOutputStream())
    stored = pq.read_table(file.getvalue())["x"].to_pylist()
    assert all(map(holds, stored, values))


def holds(stored, value):
    """A struct has null for a field that an object lacks. A conflict is stored as JSON."""
    if isinstance(stored, str) and stored != value:
        return json.loads(stored) is not None
    if isinstance(value, dict):
        return value.keys() <= stored.keys() and all(holds(stored[name], value.get(name)) for name in stored)
    if isinstance(value, list):
        return len(stored) == len(value) and all(map(holds, stored, value))
    return stored == value and isinstance(stored, bool) == isinstance(value, bool)


TYPED = {
    "bytes": [b"\xff\0", None],
    "day": [date(2020, 2, 29), None],
    "when": pa.array([datetime(2020, 1, 2, 3, 4, 5, 6, UTC), None]),
    "finely": pa.array([1, None], pa.timestamp("ns")),
    "clock": [time(1, 2, 3), None],
    "took": [timedelta(1, 1, 500_000), None],
    "score": [math.inf, math.nan],
    "hash": pa.array([(1 << 64) - 1, 0], pa.uint64()),
    "meta": [{"tags": ["a"], "n": 1}, None],
}


@pytest.fixture
def typed(tmp_path):
    return write_parquet(
        tmp_path / "a.parquet", {"text": ["One.", "Two."], **TYPED, "price": [Decimal("1.50")] * 2}
    )


def test_parquet_keeps_the_types_that_json_lacks(typed, tmp_path):
    output = prepare(typed, tmp_path / "out", PARQUET)
    written = pq.read_table(output.folder / "train_000.parquet")
    assert written.select(list(TYPED)).drop_columns("score") == pq.read_table(
        typed, columns=list(TYPED)
    ).drop_columns("score")
    assert list(map(str, written["score"].to_pylist())) == ["inf", "nan"]
    assert written["price"].to_pylist() == ["1.50", "1.50"]
    assert output.manifest["notes"] == {"values_as_strings": 2}


def test_json_lines_counts_the_values_that_it_changes(typed, tmp_path):
    output = prepare(typed, tmp_path / "out", JSONL)
    assert rows(output)[0] == {
        "text": "One.",
        "id": "a.parquet/0",
        "token_count": 5,
        "bytes": "/wA=",
        "day": "2020-02-29",
        "when": "2020-01-02T03:04:05.000006+00:00",
        "finely": "1970-01-01T00:00:00.000000001",
        "clock": "01:02:03",
        "took": "86401.500000",
        "score": None,
        "hash": (1 << 64) - 1,
        "meta": {"tags": ["a"], "n": 1},
        "price": "1.50",
    }
    assert output.manifest["notes"] == {"non_finite_numbers": 2, "values_as_strings": 8}
    assert "2 numbers of the other columns are NaN or infinite" in output.result.err


CHANGING = [
    {"text": "One.", "year": 1999, "score": 1, "meta": {"a": 1}, "wide": 1 << 70},
    {"text": "Two.", "year": "1999", "score": 0.5, "meta": {"a": [2], "b": True}},
    {"text": "Three.", "late": ["x"], "never": None},
    {"text": "Over the budget.", "score": "high", "unread": 1},
]


@pytest.mark.parametrize("blocks", ["30", "1M"])
def test_all_shards_have_the_schema_that_the_written_documents_need(tmp_path, blocks):
    settings = PARQUET, "output.shard_tokens=5", "budget.tokens=12", f"source.block_bytes={blocks}"
    output = prepare(write_jsonl(tmp_path / "a.jsonl", CHANGING), tmp_path / "out", *settings)
    first, *others = (pq.read_schema(output.folder / name) for name in output.names("train"))
    assert others == [first, first]
    assert pa.Table.from_pylist(rows(output)).drop_columns(["text", "id", "token_count"]).to_pydict() == {
        "year": ["1999", '"1999"', None],
        "score": [1.0, 0.5, None],
        "meta": [{"a": "1", "b": None}, {"a": "[2]", "b": True}, None],
        "wide": [str(1 << 70), None, None],
        "late": [None, None, ["x"]],
        "never": [None] * 3,
    }
    assert "'year', 'meta.a', 'wide'" in output.result.err
    assert output.manifest["notes"] == {"json_columns": 3}


def test_json_lines_keeps_each_records_own_values(tmp_path):
    output = prepare(write_jsonl(tmp_path / "a.jsonl", CHANGING), tmp_path / "out", JSONL)
    assert [
        {key: row[key] for key in row if key not in ("id", "token_count")} for row in rows(output)
    ] == CHANGING


def test_an_object_of_too_many_names_is_json_and_too_many_columns_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(column_types, "MOST_FIELDS", 2)
    maps = write_jsonl(tmp_path / "a.jsonl", [{"text": word, "counts": {word: 1}} for word in "abc"])
    output = prepare(maps, tmp_path / "out", PARQUET, "output.shard_tokens=2")
    assert [row["counts"] for row in rows(output)] == ['{"a":1}', '{"b":1}', '{"c":1}']
    wide = write_jsonl(tmp_path / "b.jsonl", [{"text": word, word: 1} for word in "abc"])
    assert "Set output.format=text_jsonl" in refusal(wide, tmp_path / "other", PARQUET)


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"Text": "Hi", "ID": 7}, [], {"id": "7"}),
        ({"text": "Hi", "id": "x", "ID": 1, "TEXT": 2}, [], {"id": "x", "source_ID": 1, "source_TEXT": 2}),
        ({"text": "Hi", "id": None, "token_count": 1}, [], {"id": "a.jsonl/0", "source_token_count": 1}),
        (
            {"body": "Hi", "text": "raw", "source_text": "taken", "id": 1, "url": "u"},
            ["source.text_column=body", "source.id_column=url"],
            {"id": "u", "source_source_text": "raw", "source_text": "taken", "source_id": 1, "url": "u"},
        ),
        ({"text": "i", "id": "x"}, ["source.template.default='H{text}'"], {"id": "x", "source_text": "i"}),
        ({"a": {"b": "Hi", "c": 1}, "id": "x"}, ["source.text_column=a.b"], {"id": "x", "a": {"c": 1}}),
        ({"a": {"b": "Hi"}, "id": "x"}, ["source.text_column=a.b"], {"id": "x"}),
        (
            {"a": [{"b": "Hi"}, {"b": 2}], "id": "x"},
            ["source.text_column=a.0.b"],
            {"id": "x", "a": [None, {"b": 2}]},
        ),
    ],
)
def test_columns_with_our_names_are_renamed(tmp_path, record, settings, expected):
    output = prepare(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out", JSONL, *settings)
    assert rows(output) == [{"text": "Hi", "token_count": 3, **expected}]


def annotate(record):
    if record["text"] == "Odd.":
        return {"model": object()}
    added = {"score": np.float32(0.5), "vector": np.arange(2), "tags": {"b", "a"}, "half": "\ud800"}
    return record | added | {"text": record["text"].upper(), "url": None}


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_columns_come_from_the_file_its_folders_and_the_transforms(tmp_path, name):
    (source := tmp_path / "in/language=en/a.csv").parent.mkdir(parents=True)
    source.write_text("id,text,url,year\n1,One.,u,1999\n2,Odd.,v,2000\n")
    settings = f"output.format={name}", "source.transforms=[tests.prep.formats.test_text_columns:annotate]"
    assert "the type object in the column 'model'" in refusal(tmp_path / "in", tmp_path / "out", *settings)
    output = prepare(tmp_path / "in", tmp_path / "out", *settings, "source.on_error=skip")
    assert rows(output) == [
        {"text": "ONE.", "id": "1", "token_count": 5, "url": None, "year": "1999", "language": "en"}
        | {"score": 0.5, "vector": [0, 1], "tags": ["a", "b"], "half": "\ufffd"}
    ]
    assert output.manifest["notes"] == {"lone_surrogates": 1}


@pytest.mark.parametrize(
    ("name", "scores", "notes"),
    [
        ("text_parquet", [math.inf, -math.inf, 1e308, None], {}),
        ("text_jsonl", [None, None, 1e308, None], {"non_finite_numbers": 2}),
    ],
)
def test_what_is_not_quite_json_is_kept_or_counted(tmp_path, name, scores, notes):
    records = [{"text": "NaN", "score": each, "url": "u"} for each in (math.inf, -math.inf, 1e308, math.nan)]
    records[1]["url"], records[2]["url"] = math.nan, "\ud800"
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    output = prepare(source, tmp_path / "out", f"output.format={name}")
    assert [row["score"] for row in rows(output)] == scores
    assert [row["url"] for row in rows(output)] == ["u", None, "\ufffd", "u"]
    assert output.manifest["notes"] == {"nans_in_json": 2, "lone_surrogates": 1, **notes}
    assert "2 values in the JSON are NaN" in output.result.err
    assert not prepare(source, tmp_path / "tokens").manifest["notes"]


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_mixture_is_tokenized_as_in_one_step_by_the_names_of_its_sources(tmp_path, name):
    clean = tmp_path / "clean"
    first = ["mixture.b.max_passes=9", "split.mode=every_nth", "split.every=5"]
    both, second = ["mixture.a.weight=3", "mixture.b.weight=2", "budget.train_tokens=4001"], []
    for source, count in (("a", 60), ("b", 12)):
        records = [{"text": each, "mixture_source": "old"} for each in prose(count, seed=count, words=12)]
        first.append(f"mixture.{source}.path={write_jsonl(tmp_path / f'{source}.jsonl', records)}")
        second += (
            f"mixture.{source}.path={clean}",
            f"+mixture.{source}.filter.one_of.mixture_source=[{source}]",
        )
    text = prepare("null", clean, *both, *first, f"output.format={name}")
    assert {(row["mixture_source"], row["id"][0], row["source_mixture_source"]) for row in rows(text)} == {
        ("a", "a", "old"),
        ("b", "b", "old"),
    }
    one, two = prepare("null", tmp_path / "1", *both, *first), prepare("null", tmp_path / "2", *both, *second)
    assert (two.tokens(), two.tokens("val")) == (one.tokens(), one.tokens("val"))


def test_it_warns_that_pii_leaves_the_fields_of_a_template(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "To ann@mail.org"}])
    settings = JSONL, "source.transforms=[pii]"
    assert "pii cleans" not in prepare(source, tmp_path / "plain", *settings).result.err
    output = prepare(source, tmp_path / "out", *settings, "source.template.default='Q: {text}'")
    assert rows(output)[0]["source_text"] == "To ann@mail.org"
    assert "pii cleans only the text" in output.result.err


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["One."], [1], [2]], ["text", "a", "a"]), source := tmp_path / "a.parquet")
    assert "a.parquet has two columns or fields of the same name" in refusal(source, tmp_path / "out", JSONL)

"""`source={"data": ...}`. Data sets of `datasets` and of Ray are in tests/system."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from prep.errors import JobError
from prep.job import steps
from tests.support.api import job_keys, prepare_data
from tests.support.jobs import Output, byte_tokens, prose

TEXTS = prose(50)


def test_the_same_rows_give_the_same_bytes_in_any_form(tmp_path):
    texts = [f"{number}\0é" for number in range(9000)]  # Enough for several batches and blocks.
    table = pa.table({"text": texts}).replace_schema_metadata({"made by": "a test"})
    forms = [
        texts,
        [{"text": text} for text in texts],
        pd.DataFrame({"text": texts}, index=range(9000, 0, -1)),
        pd.DataFrame({"text": texts}, dtype="category"),
        pd.Series(texts, name="body"),
        np.array(texts),
        table["text"],
        table,
        pa.concat_tables([table.slice(0, 5001), table.slice(5001, 0), table.slice(5001)]),
    ]
    keys = {"source": {"block_bytes": "40k"}, "shuffle": {"mode": "block"}}
    first, *others = (prepare_data(form, tmp_path / str(at), **keys) for at, form in enumerate(forms))
    assert first.documents() == [texts[entry["row"]] for entry in first.index()]
    assert first.documents() != texts
    assert sorted(first.documents()) == sorted(texts)
    assert [other.hashes() for other in others] == [first.hashes()] * len(others)
    assert not list(tmp_path.rglob(".scratch"))


def test_columns_reach_filters_even_if_the_first_dict_lacks_them(tmp_path):
    rows = [{"body": "a"}, {"body": "b", "key": 7, "meta": {"score": 3}}, {"body": "c", "meta": {"score": 1}}]
    source = {"text_column": "body", "id_column": "key", "filter": {"min": {"meta.score": 2}}}
    output = prepare_data(rows, tmp_path, source)
    assert output.documents() == ["b"]
    assert [(entry["row"], entry["id"]) for entry in output.index()] == [(1, "7")]


@pytest.mark.parametrize("data", [[np.nan, "a"], [{"text": np.nan}, {"text": "a"}]])
def test_nan_in_a_list_is_a_missing_text_as_in_its_frame(tmp_path, data):
    assert prepare_data(data, tmp_path).manifest["documents"]["dropped"] == {"null_text": 1}


def test_the_same_rows_are_the_same_job_and_others_are_not(tmp_path):
    finished_at = prepare_data(["ab", "cd"], tmp_path).folder.joinpath("manifest.json").stat().st_mtime_ns
    assert shardmill.plan(**job_keys(tmp_path, source={"data": ["ab", "cd"]}))["finished"]
    prepare_data(["ab", "cd"], tmp_path)
    assert (tmp_path / "manifest.json").stat().st_mtime_ns == finished_at
    assert shardmill.verify(tmp_path)["coverage"]["source"].startswith("not compared")
    with pytest.raises(shardmill.UserError, match="holds the output of another job"):
        prepare_data(["ab", "ce"], tmp_path)
    assert not (tmp_path / ".scratch").exists()
    assert prepare_data(["ab", "ce"], tmp_path, output={"overwrite": True}).documents() == ["ab", "ce"]


def test_a_stopped_job_resumes(tmp_path, monkeypatch):
    def fail(*_):
        raise JobError("Stopped.")

    scratch = {"uri": tmp_path / "scratch"}
    with monkeypatch.context() as patch:
        patch.setattr(steps, "write", fail)
        with pytest.raises(JobError):
            prepare_data(TEXTS, tmp_path / "out", scratch=scratch)
    output = prepare_data(TEXTS, tmp_path / "out", scratch=scratch)
    assert (output.run["parts_reused"], output.run["parts_encoded"]) == (1, 0)
    assert output.documents() == TEXTS
    assert not list(scratch["uri"].iterdir())


def test_a_kept_copy_lets_verify_compare_the_source(tmp_path):
    prepare_data(TEXTS, tmp_path, scratch={"keep": True})
    assert "read and encoded again" in shardmill.verify(tmp_path)["coverage"]["source"]


def test_each_source_of_a_mixture_can_be_data(tmp_path):
    mixture = {
        "a": {"weight": 3, "data": ["aaa"] * 50},
        "b": {"weight": 1, "data": pa.table({"text": ["bbb"] * 50})},
    }
    shardmill.prepare(**job_keys(tmp_path, mixture=mixture, budget={"tokens": 160}))
    assert sorted(Output(tmp_path).documents()) == ["aaa"] * 30 + ["bbb"] * 10


def test_data_replaces_the_recipes_input_and_plan_leaves_no_copy(tmp_path):
    planned = shardmill.plan("gemma", **job_keys(tmp_path / "out", source={"data": TEXTS}))
    assert planned["available_tokens"] == pytest.approx(len(byte_tokens(TEXTS)), rel=0.02)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "has no rows"),
        ("corpus/", "not str. For files, set source.path"),
        (iter(TEXTS), "not list_iterator"),
        (["a", {"text": "b"}], "cannot be made into an Arrow table"),
        (["a", "\ud800", "b"], r"row 1: it holds '\\ud800', a lone surrogate"),
        ([{"text": "a", "id": each} for each in (1, 2, "x", 3)], "row 2, column id: "),
        (pd.DataFrame({"text": ["a", "b"], "extra": [1, "x"]}), "row 1, column extra: "),
        (pd.DataFrame({"text": ["a"], "extra": pd.arrays.SparseArray([1])}), "data, column extra: "),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns of one name"),
        (pa.table([["a"], ["b"]], names=["text", "text"]), "a name of its own"),
        ([{"body": "a"}], "^source.data has no column .*source.text_column"),
    ],
)
def test_wrong_data_is_refused_and_leaves_no_copy(tmp_path, data, words):
    with pytest.raises(shardmill.UserError, match=words):
        prepare_data(data, tmp_path)
    assert not list(tmp_path.rglob("*.arrow"))
    assert not (tmp_path / "manifest.json").exists()

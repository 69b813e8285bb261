"""Transforms that are plain functions, or objects given from Python."""

import datetime
import importlib
import io
import json
import sys
import tarfile
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from prep.arrays import with_columns
from prep.errors import UserError
from prep.job.steps import run
from prep.progress import Progress
from prep.records import Column
from prep.schema import build
from prep.transforms import Drop, Transform
from ray_jobs.config.compose import compose
from ray_jobs.runners import start_runner
from tests.support import inputs
from tests.support.jobs import (
    Output,
    byte_tokenizer,
    job_arguments,
    prepare,
    refusal,
    shardmill,
    write_jsonl,
    write_parquet,
)

HERE = "tests.prep.transforms.test_functions"
SCORE = Column("score", "number", required=False)


def show(record):
    return repr(sorted(record.items()))


def no_spam(record, word="casino"):
    return Drop("spam") if word in record["url"] else record["text"].strip()


def fails_on_seven(record):
    assert record["text"] != "document 70", "not this one"


@dataclass(frozen=True)
class FailsOnSeven(Transform):
    def load(self):
        def apply(records):
            for record in records.to_pylist():
                fails_on_seven(record)
            return records

        return apply


@dataclass(frozen=True)
class Scales(Transform):
    factor: float = 2

    reads = (SCORE,)

    def load(self):
        return lambda table: with_columns(table, {"score": pc.multiply(table[SCORE.field], self.factor)})


@dataclass(frozen=True)
class OnGpu(Scales):
    gpus: float = 1
    cpus: int = 1


@pytest.fixture
def job(tmp_path):
    def job(path, transforms, output=(), mixture=None, **source):
        config = {
            "source": {"path": None if mixture else str(path), "transforms": transforms, **source},
            "mixture": mixture,
            "budget": {"tokens": 4 if mixture else None},
            "tokenizer": {"name": str(byte_tokenizer())},
            "output": {"uri": str(tmp_path / "out"), "overwrite": True, **dict(output)},
            "execution": {"mode": "inline"},
            "scratch": {"keep": True},
        }
        run(*build(config), start_runner, Progress())
        return Output(tmp_path / "out")

    return job


@pytest.fixture
def pages(tmp_path):
    rows = [{"text": f" {url} ", "url": url} for url in ("casino.com", "a.org", "poker.com")]
    return write_jsonl(tmp_path / "pages.jsonl", rows)


def test_a_function_drops_under_its_own_reason_and_changes_the_text(job, pages):
    output = job(pages, {"mine": no_spam})
    assert output.documents() == ["a.org", "poker.com"]
    assert output.manifest["documents"]["dropped"] == {"spam": 1}
    assert "Dropped by your transform" in (output.folder / "report.html").read_text()
    verified = shardmill("verify", output.folder, "--run-function")
    assert (verified.code, "no_spam, which was given as a Python" in " ".join(verified.out.split())) == (
        0,
        True,
    )


def test_a_list_takes_names_and_later_overrides_set_their_options(pages, tmp_path):
    listed = f"source.transforms=[{HERE}:no_spam,{HERE}:show]"
    output = prepare(pages, tmp_path / "out", listed, "source.transforms.no_spam.word=.com")
    assert output.documents() == [show({"text": "a.org", "url": "a.org"})]
    assert "1 of 1 sampled documents" in shardmill("verify", output.folder, "--run-function").out
    assert "there is no transform nope" in refusal(pages, tmp_path / "2", "source.transforms=[nope]")
    assert "lists b twice" in refusal(pages, tmp_path / "2", "source.transforms=[a:b,c:b]")
    assert "unexpected keyword argument 'wrd'" in refusal(
        pages, tmp_path / "2", listed, "source.transforms.no_spam.wrd=x"
    )


def test_a_recipe_may_list_them_and_a_list_replaces_the_recipes(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\nsource: {transforms: [a, 'm:b']}")

    def kinds(*overrides):
        (settings,) = compose(["--config-dir", str(tmp_path), "recipe=mine", *overrides])
        return [(each.name, each.kind) for each in settings.recipe.source.transforms]

    assert kinds() == [("a", "a"), ("b", "m:b")]
    assert kinds("source.transforms=[c]", "source.transforms.d={}") == [("c", "c"), ("d", "d")]
    assert kinds("source.transforms.a=null", "source.transforms.b.word=x") == [("b", "m:b")]
    assert kinds("source.transforms={c:{}}") == [("a", "a"), ("b", "m:b"), ("c", "c")]


@pytest.mark.parametrize("name", inputs.TABLE_FORMS)
def test_the_record_has_all_other_columns_in_every_format(job, tmp_path, name):
    table = pa.table({"url": ["a", None], "Body": ["one", "two"], "n": [1, 2]})
    path = inputs.write(tmp_path / "lang=en" / name, inputs.FORMS[name](table))
    number = str if ".csv" in name or ".tsv" in name else int
    rows = [("one", "a", 1), ("two", None, 2)]
    expected = [show({"text": text, "url": url, "n": number(n), "lang": "en"}) for text, url, n in rows]
    assert job(path, [show], text_column="body").documents() == expected


def test_files_with_different_columns_keep_their_own_values(job, tmp_path):
    day = datetime.date(2024, 1, 5)
    lines = [{"text": "a", "x": 1}, {"text": "b", "x": [1.5, {"y": None}], "wide": 2**70 + 1}, {"text": "c"}]
    write_jsonl(tmp_path / "in/1.jsonl", lines)
    write_jsonl(tmp_path / "in/2.jsonl", lines[::2])
    write_parquet(tmp_path / "in/2.parquet", {"text": ["d"], "x": [{"y": [1]}]})
    write_parquet(tmp_path / "in/3.parquet", {"text": ["e"], "x": [2.5]})
    pairs = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    write_parquet(tmp_path / "in/4.parquet", {"text": ["f"], "day": [day], "map": pairs})
    write_parquet(tmp_path / "in/5.parquet", ["g"])
    (tmp_path / "in/6.txt").write_text("h")
    others = [
        {"text": "d", "x": {"y": [1]}},
        {"text": "e", "x": 2.5},
        {"text": "f", "day": day, "map": {"k": 1}},
    ]
    expected = [*lines, *lines[::2], *others, {"text": "g"}, {"text": "h"}]
    assert job(tmp_path / "in", [show]).documents() == list(map(show, expected))


def test_another_column_that_is_not_utf8_makes_a_bad_record(job, tmp_path):
    urls = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    path = write_parquet(tmp_path / "a.parquet", {"text": list("abc"), "url": urls})
    output = job(path, [lambda record: record["url"]], on_error="skip")
    assert (output.documents(), output.manifest["documents"]["dropped"]) == (["a", "c"], {"invalid_utf8": 1})


def test_it_gets_the_templates_text_and_no_record_that_is_dropped(job, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": n} for n in (1, 2)])
    output = job(path, [show], template={"default": "{n}{text}"}, filter={"min": {"n": 2}})
    assert output.documents() == [show({"text": "2a", "n": 2})]


def test_added_columns_reach_later_functions_and_classes(job, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": 1}, {"text": "b", "score": 1}, "c"])
    transforms = {
        "first": lambda record: {"score": 5, "tag": (1, "x")} if record["text"] == "b" else None,
        "a_class": Scales,
        "an_instance": Scales(3),
        "changed_instance": {"kind": Scales(3), "factor": 10},
        "show": show,
    }
    expected = [{"score": 60.0}, {"score": 300.0, "tag": (1, "x")}, {"score": None}]
    assert job(path, transforms).documents() == [
        show(columns | {"text": text}) for text, columns in zip("abc", expected, strict=True)
    ]


def test_a_function_may_change_its_record_in_place_and_return_it(job, tmp_path):
    def edit(record):
        record["meta"]["seen"] = True
        record.update(flag=True, new=None, text="b")
        return record

    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "flag": 1, "meta": {}, "same": 2}])
    expected = {"text": "b", "flag": True, "meta": {"seen": True}, "new": None, "same": 2}
    assert job(source, [edit, lambda record: record, show]).documents() == [show(expected)]


def test_the_sources_of_a_mixture_share_a_function(job, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "b"])
    mixture = {name: {"weight": 1, "path": str(path)} for name in "xy"}
    output = job(path, [lambda record: record["text"].upper()], mixture=mixture)
    assert output.documents() == ["A", "A"]


@pytest.mark.parametrize("kind", ["fails_on_seven", "FailsOnSeven"])
def test_an_exception_names_the_transform_the_file_and_the_true_row(tmp_path, kind):
    path = write_jsonl(tmp_path / "a.jsonl", [f"document {number}" for number in range(100)])
    settings = [f"source.transforms.mine={HERE}:{kind}", "source.block_bytes=500"]
    line = fails_on_seven.__code__.co_firstlineno + 1
    said = f"a.jsonl, line 71: source.transforms.mine failed at line {line} of {HERE} with AssertionError"
    assert said in refusal(path, tmp_path / "out", *settings)
    assert said in refusal(path, tmp_path / "out", *settings, "tokenizer.name=null")
    assert said in shardmill("plan", *job_arguments(path, tmp_path / "out", settings[0])[1:]).err


def test_an_exception_names_the_member_of_an_archive_and_keeps_its_cause(job, tmp_path):
    data = "\n".join(json.dumps({"text": f"document {n}"}) for n in (69, 70)).encode()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        member = tarfile.TarInfo("inner/b.jsonl")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    with pytest.raises(UserError, match=r"a\.tar/inner/b\.jsonl, row 1: ") as raised:
        job(tmp_path / "a.tar", [fails_on_seven])
    assert isinstance(raised.value.__cause__, AssertionError)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda record: True, 'it returned True, and not the new text, a dict, Drop("reason") or None'),
        (lambda record: record.update(text="new"), "changed the record's text, but returned None"),
        (lambda record: {"text": 5}, "set the text to 5"),
        (lambda record: record.clear() or record, "it removed the column text"),
        (lambda record: {1: 5}, "keys are not all names of columns"),
        (lambda record: {"x": (n for n in ())}, "line 1: source.transforms.f failed with TypeError"),
        (lambda record: "\ud800", "line 1: source.transforms.f failed with UnicodeEncodeError"),
        (lambda record: Drop("duplicate"), "itself uses the reason duplicate"),
        (lambda record: Drop(None), "a reason must be a short name"),
        (lambda record: Drop(record["text"]), "line 1001: source.transforms.f failed with ValueError"),
        (lambda record: sys.exit(0), "with SystemExit"),
        (lambda: None, "must be a function of one record"),
        (5, "it takes module:name, a function or a Transform"),
    ],
)
def test_a_mistake_is_named(job, tmp_path, function, said):
    with pytest.raises(UserError) as raised:
        job(write_jsonl(tmp_path / "a.jsonl", list(map(str, range(1001)))), {"f": function})
    assert said in str(raised.value)


@pytest.mark.parametrize("transform", [lambda record: {"score": "new"}, Scales])
def test_setting_the_text_under_its_name_in_the_input_is_refused(job, tmp_path, transform):
    with pytest.raises(UserError, match='column score, which would not change the document: set "text"'):
        job(write_jsonl(tmp_path / "a.jsonl", [{"score": "1"}]), [transform], text_column="score")


def test_a_class_that_needs_a_gpu_runs_inline_only_where_there_is_one(pages, tmp_path, monkeypatch):
    monkeypatch.setattr("prep.machine.GPU_DEVICES", [str(tmp_path / "nvidia[0-9]*")])
    setting, out = f"source.transforms.t.kind={HERE}:OnGpu", tmp_path / "out"
    said = "source.transforms.t needs 1 CPU and 1 GPU for each worker, but this machine has no GPU"
    assert said in refusal(pages, out, setting)
    assert said in refusal(pages, out, setting, "tokenizer.name=null")
    assert said in shardmill("plan", *job_arguments(pages, out, setting)[1:]).err
    assert "or a share of one GPU" in refusal(pages, out, setting, "source.transforms.t.gpus=1.5")
    assert "whole number above 0" in refusal(pages, out, setting, "source.transforms.t.cpus=0")
    (tmp_path / "nvidia0").touch()
    assert len(prepare(pages, out, setting).documents()) == 3


def test_a_named_function_runs_as_its_file_is_now_even_if_it_was_imported_before(job, pages, monkeypatch):
    monkeypatch.syspath_prepend(pages.parent)
    monkeypatch.setitem(sys.modules, "edited", None)  # So that it is removed afterwards.
    del sys.modules["edited"]
    (file := pages.parent / "edited.py").write_text("def mark(record): return 'old'")
    assert importlib.import_module("edited").mark({}) == "old"
    file.write_text("def mark(record): return 'newer'")
    assert job(pages, ["edited:mark"]).documents() == ["newer"] * 3


def test_another_closed_over_value_makes_another_job_and_other_parts(job, pages):
    def ending(word):
        calls = []
        return lambda record: calls.append(1) or record["url"] + word

    first = ending("!")
    job(pages, [first])
    assert job(pages, [first], {"overwrite": False}).documents()[1] == "a.org!"
    with pytest.raises(UserError, match="holds the output of another job"):
        job(pages, [ending("?")], {"overwrite": False})
    assert job(pages, [ending("?")]).documents()[1] == "a.org?"

"""`--json` and `--version`."""

import json

import pytest

from prep.version import VERSION
from ray_jobs.config import recipes
from tests.support.jobs import job_arguments, prepare, shardmill, shardmill_process, write_jsonl


def printed(*arguments, code=0):
    result = shardmill(*arguments, "--json")
    assert result.code == code, result.err
    return json.loads(result.out)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ["one", " ", "three"])


def test_prepare_and_inspect_describe_the_output(source, tmp_path):
    result = printed(*job_arguments(source, folder := tmp_path / "out"))
    files = [path for path in folder.rglob("*.*") if path.stem not in ("manifest", "run", "report")]
    assert result == {
        "bytes_per_token": 1,
        "sources": [],
        "uri": str(folder),
        "format": "raw",
        "dtype": "uint16",
        "tokens": {"val": 0, "train": 10},
        "shards": {"val": 0, "train": 1},
        "documents": {"read": 3, "kept": 2, "dropped": {"blank": 1}},
        "output_bytes": sum(path.stat().st_size for path in files),
    }
    assert printed("inspect", folder) == result
    token = printed("inspect", folder, "--at", 5, "--context", 1)
    assert (token["token"], token["text"], token["location"]["row"]) == (ord("h"), "thr", 2)


def test_what_a_child_process_prints_stays_out_of_the_object(source, tmp_path):
    (tmp_path / "loud.py").write_text("import os\ndef talk(record): os.system('echo hello')")
    job = job_arguments(source, tmp_path / "out", "source.transforms=[loud:talk]", "--json")
    result = shardmill_process(*job, cwd=tmp_path)
    assert json.loads(result.out)["tokens"]["train"] == 10
    assert "hello" in result.err


def test_a_multirun_is_still_one_object(source, tmp_path):
    job = job_arguments(source, f"{tmp_path}/${{hydra:job.num}}", "budget.tokens=4,6", "--multirun")
    assert [each["tokens"]["train"] for each in printed(*job)["jobs"]] == [4, 6]


def test_verify_lists_the_bad_files(source, tmp_path):
    folder = prepare(source, tmp_path / "out").folder
    assert printed("verify", folder)["faults"] == {}
    (folder / "train_000.bin").unlink()
    assert printed("verify", folder, code=1)["faults"] == {"train_000.bin": "it is missing"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "budget.tokns=1"], "is not a key"),
        (["verify"], "not valid"),
        (["prepare", "--no"], "not valid"),
    ],
)
def test_an_error_is_an_object_too(arguments, words):
    assert words in printed(*arguments, code=2)["error"]


def test_an_unexpected_exception_is_an_object_too(monkeypatch):
    monkeypatch.setattr("ray_jobs.commands.version", lambda: 1 / 0)
    assert printed("--version", code=1) == {"error": "ZeroDivisionError: division by zero"}


def test_recipes_and_the_version():
    assert printed("recipes") == {"recipes": recipes()}
    assert printed("--version") == {"version": VERSION}
    assert shardmill("--version").out == f"shardmill {VERSION}\n"

"""What the first release (commit 45694e4) wrote, every later version must write, and open."""

import json
import shutil

import pyarrow as pa
import pytest

import prep
from tests.first_release.jobs import HERE, INPUT_PLACEHOLDER, JOBS, STORED, arguments, copy_input, hash_output
from tests.support.jobs import Output, shardmill

RECORDED = json.loads((HERE / "hashes.json").read_bytes())


@pytest.fixture(scope="module")
def input_copy(tmp_path_factory):
    return copy_input(tmp_path_factory.mktemp("first_release") / "input")


@pytest.fixture(autouse=True)
def _in_the_input(input_copy, monkeypatch):
    monkeypatch.chdir(input_copy)


@pytest.fixture(params=STORED)
def stored(request, input_copy, tmp_path):
    """A stored output, as if it had been made from the copy of the input."""
    folder = shutil.copytree(HERE / "outputs" / request.param, tmp_path / request.param)
    run = folder / "run.json"
    run.write_text(run.read_text().replace(INPUT_PLACEHOLDER, str(input_copy)))
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_each_job_gives_the_recorded_bytes(job, tmp_path):
    result = shardmill(*arguments(job, tmp_path))
    assert result.code == 0, result.err
    found, recorded = hash_output(tmp_path), RECORDED["jobs"][job]
    # pyarrow wrote the first release's parquet shards, so those can match only in their rows.
    if pa.__version__ == RECORDED["pyarrow"] and not any(tmp_path.glob("*.parquet")):
        assert found["files"] == recorded["files"]
    assert found["content"] == recorded["content"]


def test_a_stored_output_verifies_against_its_source(stored):
    result = shardmill("verify", stored, "--run-function", "--samples", 4)
    assert result.code == 0, result.err
    assert "4 of 4 sampled documents" in result.out


def test_a_stored_output_loads_and_traces(stored):
    assert prep.open(stored).tokens()[:].tolist() == Output(stored).tokens()
    assert "read from" in shardmill("inspect", stored, "--at", 5).out


def test_the_command_of_a_stored_output_finds_it_done(stored):
    result = shardmill(*arguments(stored.name, stored))
    assert result.code == 0, result.err
    assert "already done" in result.err

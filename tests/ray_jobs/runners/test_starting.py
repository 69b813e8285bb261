"""What a user is told when RAY_ADDRESS is wrong, or when Ray ends the process."""

import contextlib
import socket
import subprocess
import sys
import traceback
from unittest.mock import Mock

import pytest
import ray

from prep.errors import JobError
from prep.recipe import Execution
from ray_jobs.runners import joining, ray_internals, start_runner
from tests.support.jobs import job_arguments, refusal, shardmill, write_jsonl

NOT_AN_ADDRESS = "is not an address of a Ray cluster"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", Mock(side_effect=AssertionError("Ray was asked.")))
    return write_jsonl(tmp_path / "a.jsonl", ["text"])


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("http://127.0.0.1:8265", "ray job submit --address http://127.0.0.1:8265 -- python -m ray_jobs"),
        ("https://me:secret@localhost", "RAY_ADDRESS=https://localhost is"),
        ("https://localhost/ray", "is a dashboard's address"),
        ("ray://127.0.0.1:10001", "is for Ray Client"),
        ("grpc://127.0.0.1:6379", NOT_AN_ADDRESS),
        *((garbage, NOT_AN_ADDRESS) for garbage in ("localhost", "localhost:port", "localhost:99999")),
        *((garbage, NOT_AN_ADDRESS) for garbage in (":6379", "[::1", "a..b:6379", " ", "localhost:6379/")),
    ],
)
def test_an_address_that_cannot_be_joined_is_refused(source, tmp_path, monkeypatch, address, words):
    monkeypatch.setenv("RAY_ADDRESS", address)
    said = refusal(source, tmp_path / "out", "execution.mode=ray")
    assert words in said
    assert "unset RAY_ADDRESS" in said


def test_a_port_where_nothing_listens(source, tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "SECONDS_TO_CONNECT", 0.01)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        result = shardmill(*job_arguments(source, tmp_path / "out", "execution.mode=ray"))
    assert result.code == 1
    assert "cannot be reached at 127.0.0.1:" in result.err


def test_a_traceback_inside_rays_error_is_left_out(monkeypatch):
    try:
        raise TimeoutError("No GCS.")
    except TimeoutError:
        error = RuntimeError(f"Last connection error: {traceback.format_exc()}")
    monkeypatch.setattr(ray, "init", Mock(side_effect=error))
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "1")
    with pytest.raises(JobError, match=r"at auto: Last connection error: TimeoutError: No GCS\. Check"):
        joining.join_cluster("auto")


def test_an_empty_address_means_a_ray_of_the_jobs_own(source, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "")
    monkeypatch.setattr(ray_internals, "set_switches", Mock(side_effect=JobError("its own")))
    with pytest.raises(JobError, match="its own"), start_runner(Execution(mode="ray")):
        pass


@pytest.mark.parametrize(("end", "said"), [("os._exit(1)", "100% -n $HOME\n"), ("sys.exit(1)", "")])
def test_last_words_are_printed_only_after_a_sudden_end(end, said):
    program = f"import os, sys, ray_jobs.runners as r\nwith r._last_words('100% -n $HOME'): {end}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, said)


def test_last_words_outlast_rays_shutdown(monkeypatch):
    events = Mock()

    @contextlib.contextmanager
    def last_words(text):
        yield
        events.goodbye()

    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", events.shutdown)
    monkeypatch.setattr("ray_jobs.runners.join_cluster", Mock())
    monkeypatch.setattr("ray_jobs.runners.notices.showing_notices", contextlib.nullcontext)
    monkeypatch.setattr("ray_jobs.runners._last_words", last_words)
    with start_runner(Mock(mode="ray")):
        pass
    assert [name for name, *_ in events.mock_calls] == ["shutdown", "goodbye"]


def test_a_jobs_folder_may_be_away_while_the_cluster_is_joined(tmp_path, monkeypatch):
    """Each node unpacks the folder of `ray job submit`. Nodes on one machine do so in the same place."""

    def join(address):
        (tmp_path / "job").rename(tmp_path / "away")
        raise JobError("That is far enough.")

    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr("ray_jobs.runners.join_cluster", join)
    with pytest.raises(JobError, match="far enough"), start_runner(Execution(mode="ray")):
        pass
    assert (tmp_path / "away").samefile(".")

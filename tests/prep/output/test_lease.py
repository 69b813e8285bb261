"""Runs that meet on one output."""

import platform
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from prep.output import lease as leases
from prep.output.lease import LEASE
from tests.support import gate as gates
from tests.support.jobs import Output, job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.processes import start, wait_until

pytestmark = pytest.mark.slow

DOCUMENTS = prose(50)


@pytest.fixture
def waiting_run(tmp_path):
    """Start a run that stays in its encode step until the gate opens."""
    gate = gates.Gate(tmp_path / "gate")
    source = write_jsonl(tmp_path / "slow.jsonl", [gate.document])
    with start(*job_arguments(source, tmp_path / "out", gates.SETTING)) as process:
        wait_until(gate.visitors, process)
        yield process, gate
        gate.open()


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)


def test_the_second_run_is_refused_and_the_first_finishes(waiting_run, source, tmp_path):
    first, gate = waiting_run
    second = shardmill(*job_arguments(source, tmp_path / "out", "output.overwrite=true"))
    assert second.code == 1
    assert f"Another run (process {first.pid} on {platform.node()}) is writing" in second.err
    gate.open()
    assert first.wait() == 0
    assert Output(tmp_path / "out").documents() == [gate.document]
    assert not list((tmp_path / "out").glob(".*"))


def test_a_run_that_was_taken_for_dead_writes_nothing_more(waiting_run, source, tmp_path, monkeypatch):
    first, gate = waiting_run
    monkeypatch.setattr(leases, "MISSED_BEATS_BEFORE_TAKEOVER", 0)
    before = prepare(source, tmp_path / "out").hashes()
    gate.open()
    assert (first.wait(), "Another run has taken over" in first.stderr.read()) == (1, True)
    assert before.items() <= Output(tmp_path / "out").hashes().items()


def ended_process():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


@pytest.mark.parametrize(
    ("holder", "waits"), [("1 a-host-that-is-gone", True), ("{ended} {here}", False), ("", True)]
)
def test_a_dead_run_never_blocks_the_next(source, tmp_path, monkeypatch, holder, waits):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.02)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / LEASE).write_text(
        "word " + holder.format(ended=ended_process(), here=platform.node())
    )
    output = prepare(source, tmp_path / "out")
    assert output.documents() == DOCUMENTS
    assert ("checking whether it still is" in output.result.err) == waits
    assert not (tmp_path / "out" / LEASE).exists()


@pytest.mark.parametrize(
    "moment", ["prep.encode.blocks.BlockEncoder.__init__", "prep.write.step.ShardWriter"]
)
def test_a_run_that_wakes_after_another_has_finished_says_so(source, tmp_path, monkeypatch, moment):
    original = resolve_name(moment)

    def suspended(*arguments, **options):
        monkeypatch.undo()
        monkeypatch.setattr(leases, "MISSED_BEATS_BEFORE_TAKEOVER", 0)
        prepare(source, tmp_path / "out")
        return original(*arguments, **options)

    monkeypatch.setattr(moment, suspended)
    result = shardmill(*job_arguments(source, tmp_path / "out", "execution.workers=1"))
    assert (result.code, "Another run has taken over" in result.err) == (1, True), result.err
    assert shardmill("verify", tmp_path / "out").code == 0

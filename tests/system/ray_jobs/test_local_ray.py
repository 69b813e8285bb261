"""The command as a process, with a Ray of its own."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import gate as gates
from tests.support.cluster import QUICK_HEALTH_CHECKS
from tests.support.jobs import COMMAND, Output, job_arguments, prepare, prose, shardmill_process, write_jsonl
from tests.support.processes import descendants, start, still_running, wait_until

DOCUMENTS = prose(600)
SETTINGS = ["source.block_bytes=4000", "output.shard_tokens=50k", "split.mode=every_nth", gates.SETTING]


@pytest.fixture
def gate(tmp_path):
    return gates.Gate(tmp_path / "gate")


@pytest.fixture
def source(tmp_path, gate):
    return write_jsonl(tmp_path / "a.jsonl", [*DOCUMENTS[:200], gate.document, *DOCUMENTS[200:]])


@pytest.fixture
def job(source, tmp_path):
    return job_arguments(source, tmp_path / "out", *SETTINGS, "execution.mode=ray", "execution.workers=2")


def parts(tmp_path):
    return {path: path.stat().st_ino for path in (tmp_path / "out").rglob("*.part")}


def held(process, gate, tmp_path):
    """Wait until a worker is at the gate and others' blocks are done; return the job's processes."""
    wait_until(lambda: gate.visitors() and len(parts(tmp_path)) >= 15, process)
    return descendants(process)


def test_after_kill_9_the_same_command_gives_the_same_bytes_and_encodes_nothing_twice(
    job, source, gate, tmp_path
):
    process = start(*job)
    family = held(process, gate, tmp_path)
    process.kill()
    assert "Error: The job ended suddenly" in process.communicate()[1]
    wait_until(lambda: not still_running(family))
    finished = parts(tmp_path)
    assert not (tmp_path / "out/manifest.json").exists()
    gate.open()
    assert shardmill_process(*job, "scratch.keep=true").code == 0
    assert finished.items() < parts(tmp_path).items()
    assert Output(tmp_path / "out").run["parts_reused"] == len(finished)
    assert "already done" in shardmill_process(*job).err
    shutil.rmtree(tmp_path / "out/.scratch")
    assert Output(tmp_path / "out").hashes() == prepare(source, tmp_path / "inline", *SETTINGS).hashes()


@pytest.mark.parametrize(
    ("sign", "send"),
    [(signal.SIGINT, os.killpg), pytest.param(signal.SIGTERM, os.kill, marks=pytest.mark.exhaustive)],
)
def test_an_interrupt_keeps_finished_work_and_leaves_no_process(job, gate, tmp_path, sign, send):
    process = start(*job)
    family = held(process, gate, tmp_path)
    send(process.pid, sign)
    _, said = process.communicate(timeout=120)
    assert process.returncode == 130
    assert [line for line in said.splitlines() if not re.match("Starting|Encoding|Checking", line)] == [
        "Interrupted. Finished work is kept: run the same command to go on."
    ]
    wait_until(lambda: not still_running(family))
    assert len(parts(tmp_path)) >= 15


def test_it_keeps_to_this_machine_makes_no_noise_and_outlives_a_worker(job, source, gate, tmp_path):
    for hazard in ("prep.py", "tokenize.py"):
        (tmp_path / hazard).write_text("raise SystemExit('imported')")
    process = start(*job, cwd=tmp_path)
    family = held(process, gate, tmp_path)
    sockets = [socket for member in still_running(family) for socket in member.net_connections()]
    assert sockets
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in " ".join(member.cmdline()) for member in still_running(family))
    psutil.Process(gate.visitors()[0]).kill()
    gate.open()
    shown, said = process.communicate()
    assert (process.returncode, shown.split()[0]) == (0, "Finished"), said
    assert all(
        re.match("Checking|Starting|Encoding|Planning|Writing|Publishing|Warning: A worker was lost", line)
        for line in said.splitlines()
    ), said
    assert Output(tmp_path / "out").hashes() == prepare(source, tmp_path / "inline", *SETTINGS).hashes()


@pytest.mark.parametrize("name", ["raylet", pytest.param("gcs_server", marks=pytest.mark.exhaustive)])
def test_a_waiting_workers_warning_is_shown_and_rays_death_is_explained(job, gate, name):
    gate.make_loud()
    process = start(*job, env=QUICK_HEALTH_CHECKS | {"RAY_gcs_rpc_server_reconnect_timeout_s": "15"})
    assert "Warning: Waiting at gate.\n" in process.stderr
    family = descendants(process)
    next(member for member in still_running(family) if member.name() == name).kill()
    said = process.stderr.read()
    assert process.wait() == 1
    assert re.search(r"^Error: .*Ray's logs are in /.*/logs.\n.*run the same command again.\n\Z", said, re.M)
    assert "Traceback" not in said
    assert ("Ray's head does not answer" in said) == (name == "gcs_server")
    wait_until(lambda: not still_running(family))


def test_a_slow_block_does_not_let_the_pool_run_past_a_budget(job, gate, tmp_path):
    process = start(*job, "budget.tokens=200k")
    held(process, gate, tmp_path)
    assert any(re.match(r"Encoding: \d+%, [\d.]+K tokens, \d+ documents", line) for line in process.stderr)
    time.sleep(3)  # Time enough for the free worker to encode all the rest.
    blocks_before_the_gate = sum(len(text) + 13 for text in DOCUMENTS[:200]) * 1.4 // 4000
    assert 15 <= len(parts(tmp_path)) <= blocks_before_the_gate + 6
    gate.open()
    process.communicate()
    assert sum(len(Output(tmp_path / "out").tokens(split)) for split in ("train", "val")) == 200_000


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.exhaustive
def test_one_cpu_is_enough_and_a_terminal_gets_a_live_bar(source, gate, tmp_path):
    ours, theirs = pty.openpty()
    job = job_arguments(source, tmp_path / "out", *SETTINGS, "execution.mode=ray")
    one_cpu = {min(os.sched_getaffinity(0))}
    process = start(
        *job,
        stderr=theirs,
        env={"TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: os.sched_setaffinity(0, one_cpu),
    )
    os.close(theirs)
    screen = ""
    while not re.search(r"Encoding.* tokens, .* documents, .* tokens/s, \d:\d\d:\d\d left", screen):
        screen += os.read(ours, 1 << 16).decode(errors="ignore")
    assert sum("MapWorker" in " ".join(member.cmdline()) for member in descendants(process)) == 1
    gate.open()
    with subprocess.Popen(["cat"], stdin=ours, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        assert "Finished" in process.communicate()[0]
    os.close(ours)


def test_the_module_form_says_when_a_users_file_hides_prep(tmp_path):
    module = [sys.executable, "-m", "ray_jobs.prepare"]
    assert (
        shardmill_process("--help", command=module, cwd=tmp_path).out
        == shardmill_process("prepare", "-h").out
    )
    (tmp_path / "prep.py").touch()
    result = shardmill_process("recipe=demo", command=module, cwd=tmp_path)
    assert (result.code, f"{tmp_path}/prep.py hides" in result.err) == (2, True)
    assert "shardmill prepare recipe=demo" in shardmill_process("--help", command=COMMAND, cwd=tmp_path).out


WITHOUT_THE_NAMES_THAT_SAVE_TIME = """
from ray_jobs.cli import run
from ray_jobs.runners import ray_internals as internals

needed = (internals.LISTENS_ON_NETWORK, internals.START_API_SERVER, internals.START_PROCESS)
internals._exists = needed.__contains__
run()
"""


@pytest.mark.exhaustive
def test_a_ray_without_the_private_names_that_save_time_gives_the_same_bytes(job, source, gate, tmp_path):
    gate.open()
    command = [sys.executable, "-c", WITHOUT_THE_NAMES_THAT_SAVE_TIME]
    result = shardmill_process(*job, "budget.tokens=90k", "execution.workers=null", command=command)
    assert (result.code, result.err.count("so the job may take longer")) == (0, 6), result.err
    inline = prepare(source, tmp_path / "inline", *SETTINGS, "budget.tokens=90k")
    assert Output(tmp_path / "out").hashes() == inline.hashes()

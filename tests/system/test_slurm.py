"""deploy/slurm.sbatch, with stand-ins for Slurm's commands and under a real Slurm."""

import os
import signal

import psutil
import pytest

from tests.support import gate as gates
from tests.support import slurm as slurms
from tests.support.jobs import Output, job_arguments, prepare, prose, write_jsonl
from tests.support.material import ROOT
from tests.support.processes import descendants, path_with, start, still_running, wait_until

SBATCH = ROOT / "deploy/slurm.sbatch"
SLURM_SETTINGS = ["source.block_bytes=1000", gates.SETTING]


@pytest.fixture
def gate(tmp_path):
    return gates.Gate(tmp_path / "gate")


@pytest.fixture
def slurm_keys(gate, tmp_path):
    """After some free blocks, each worker is held at the gate."""
    documents = [*prose(20, 1), *(text for each in prose(40) for text in (each, gate.document))]
    source = write_jsonl(tmp_path / "my corpus.jsonl", documents)
    return job_arguments(source, tmp_path / "out", *SLURM_SETTINGS, "execution.mode=ray")[1:]


def assert_gave_the_inline_bytes(tmp_path):
    inline = prepare(tmp_path / "my corpus.jsonl", tmp_path / "inline", *SLURM_SETTINGS)
    assert Output(tmp_path / "out").hashes() == inline.hashes()


def start_with_stand_ins(tmp_path, keys, restarts=0, **programs):
    programs = {"ray": slurms.RAY, "srun": slurms.SRUN, "scontrol": slurms.SCONTROL} | programs
    job = {"JOB_ID": "7", "JOB_NUM_NODES": "2", "CPUS_PER_TASK": "1", "RESTART_COUNT": str(restarts)}
    env = {f"SLURM_{name}": value for name, value in job.items()}
    env |= {"SLURMD_NODENAME": "n1", "PATH": path_with(tmp_path / "bin", **programs)}
    return start(*keys, command=["bash", SBATCH], env=env, cwd=tmp_path)


@pytest.mark.exhaustive
def test_the_slurm_script_uses_two_nodes_with_a_token_of_its_own_and_leaves_nothing(
    slurm_keys, gate, tmp_path
):
    process = start_with_stand_ins(tmp_path, slurm_keys)
    try:
        wait_until(lambda: len(gate.visitors()) == 2, process)
        family, workers = descendants(process), list(map(psutil.Process, gate.visitors()))
        assert len({worker.ppid() for worker in workers}) == 2
        (token,) = {worker.environ()["RAY_AUTH_TOKEN"] for worker in workers}
        assert (len(token), token == os.environ["RAY_AUTH_TOKEN"]) == (64, False)
        assert not any(token in str(member.cmdline()) for member in still_running(family))
    finally:
        gate.open()
        said = process.communicate()[1]
    assert process.returncode == 0, said
    wait_until(lambda: not still_running(family))
    assert_gave_the_inline_bytes(tmp_path)


IDLE_RAY = """
import signal, sys
options = dict(argument.partition("=")[::2] for argument in sys.argv)
if "--head" in options:
    print("127.0.0.1:1", file=open(options["--temp-dir"] + "/ray_current_cluster", "w"), flush=True)
signal.pause()
"""
IDLE_JOB = "import signal; print('running', flush=True); signal.pause()"


@pytest.mark.parametrize(("restarts", "requeues"), [(0, True), (20, False)])
def test_out_of_time_the_slurm_script_requeues_but_not_for_ever(tmp_path, restarts, requeues):
    process = start_with_stand_ins(tmp_path, [], restarts, ray=IDLE_RAY, shardmill=IDLE_JOB)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGUSR1)
    assert process.communicate()[0] == ("scontrol requeue 7\n" if requeues else "")
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("programs", "code", "words"),
    [
        ({"ray": IDLE_RAY, "shardmill": "raise SystemExit(2)"}, 2, ""),
        ({"ray": "raise SystemExit(1)"}, 1, "Error: Ray did not start on n1. See "),
    ],
)
def test_the_slurm_script_fails_when_the_job_or_ray_does(tmp_path, programs, code, words):
    process = start_with_stand_ins(tmp_path, [], **programs)
    assert process.communicate()[1].startswith(words)
    assert process.returncode == code


@pytest.mark.exhaustive
@slurms.needs_slurm
def test_on_a_real_slurm_the_job_outlives_its_time_limit_and_a_node(slurm_keys, gate, tmp_path):
    with slurms.running_slurm(tmp_path / "slurm") as slurm:
        job = slurm.run("sbatch", "--parsable", "--nodes=3", "--cpus-per-task=1", SBATCH, *slurm_keys)
        log = slurm.folder / f"slurm-{job}.out"

        def workers_at_the_gate(before=()):
            def arrived():
                assert slurm.run("squeue", "-h"), log.read_text()
                return set(gate.visitors()) - set(before)

            wait_until(lambda: len(arrived()) == 3)
            workers = map(psutil.Process, arrived())
            return {worker.environ()["SLURMD_NODENAME"]: worker for worker in workers}

        first = workers_at_the_gate()
        assert first.keys() == {"n1", "n2", "n3"}
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm now sends its warning.
        wait_until(lambda: "Out of time" in log.read_text())
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        raylets = [worker.parent() for worker in workers_at_the_gate(before=gate.visitors()).values()]
        assert not still_running(first.values())
        slurm.run("scontrol", "update", "NodeName=n3", "State=DOWN", "Reason=test")
        wait_until(lambda: "A worker was lost with its node" in log.read_text())
        gate.open()
        wait_until(lambda: not slurm.run("squeue", "-h"))
        assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job), log.read_text()
        assert not still_running(raylets)
    assert Output(tmp_path / "out").run["parts_reused"] > 0
    assert_gave_the_inline_bytes(tmp_path)

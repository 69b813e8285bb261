"""A head and a worker node, with the Jobs API and an S3 server; and what can go wrong there."""

import random
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import dying
from tests.support import gate as gates
from tests.support.cluster import NODE, QUICK_HEALTH_CHECKS, running_cluster
from tests.support.jobs import Output, job_arguments, prepare, prose, shardmill, write_jsonl, write_parquet
from tests.support.material import ROOT, needs_torch
from tests.support.processes import start, wait_until
from tests.support.proxy import running_proxy
from tests.support.s3 import free_ports

DOCUMENTS = prose(400)
SETTINGS = [
    "source.block_bytes=8000",
    "output.shard_tokens=40k",
    "split.mode=every_nth",
    "mask.enabled=true",
    gates.SETTING,
]
WORKER = {"num_cpus": 1, "num_gpus": 1, **NODE}


@pytest.fixture(scope="module")
def proxy(s3_server):
    with running_proxy(s3_server.port) as running:
        yield running


@pytest.fixture(scope="module")
def nodes(proxy):
    """Every node reaches S3 through the proxy, which is harmless until a test says otherwise."""
    ports = ("dashboard_port", "dashboard_agent_listen_port")
    head = {"num_cpus": 1, "include_dashboard": True, **dict(zip(ports, free_ports(2), strict=True))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        for name, value in QUICK_HEALTH_CHECKS.items():
            patch.setenv(name, value)
        with running_cluster(**head) as cluster:
            cluster.add_node(**WORKER)
            yield cluster


@dataclass
class Job:
    """From S3 to S3. Two of its documents, far apart, hold their workers until the gate opens."""

    s3: object
    cluster: object
    tmp_path: Path

    def __post_init__(self):
        self.gate = gates.Gate(self.tmp_path / "gate")
        self.folder = self.s3.new_folder()
        documents = [*DOCUMENTS[:60], self.gate.document, *DOCUMENTS[60:200]]
        for path in (
            write_jsonl(self.tmp_path / "in/a.jsonl", documents),
            write_parquet(
                self.tmp_path / "in/b.parquet", [self.gate.document, *DOCUMENTS[200:]], row_group_size=20
            ),
        ):
            self.s3.upload(path, f"{self.folder}/in/{path.name}")
        self.arguments = job_arguments(
            f"{self.folder}/in", f"{self.folder}/out", *SETTINGS, "execution.mode=ray"
        )

    def start(self):
        return start(*self.arguments, env=self.cluster.environment)

    def assert_gave_the_inline_bytes(self):
        self.gate.open()
        output = Output(self.s3.download(f"{self.folder}/out", self.tmp_path / "copy"))
        assert output.hashes() == prepare(self.tmp_path / "in", self.tmp_path / "inline", *SETTINGS).hashes()
        return output

    def finish(self, process):
        self.gate.open()
        said = process.communicate()[1]
        assert process.returncode == 0, said
        self.assert_gave_the_inline_bytes()
        return said


@pytest.fixture
def job(s3_server, nodes, tmp_path):
    return Job(s3_server, nodes, tmp_path)


def submit(cluster, folder, *arguments):
    """Submit from a copy of the project, as a user does from a clone."""
    for name in ("prep", "ray_jobs", "conf", "tests/support"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    address = f"http://{cluster.nodes.head_node.webui_url}"
    command = [str(Path(sys.executable).with_name("ray")), "job", "submit", "--working-dir", ".", "--"]
    entry_point = [sys.executable, "-m", "ray_jobs.prepare"]
    return cluster.shardmill(
        *arguments, command=command + entry_point, env={"RAY_ADDRESS": address}, cwd=folder
    )


@needs_torch
def test_a_job_submitted_to_two_nodes_with_a_logical_gpu_gives_the_inline_bytes(job, nodes, tmp_path):
    with ThreadPoolExecutor() as threads:
        submitted = threads.submit(submit, nodes, tmp_path / "clone", *job.arguments[1:], "mask.device=gpu")
        wait_until(lambda: len(job.gate.visitors()) == 2 or submitted.done())
        raylets = {psutil.Process(visitor).ppid() for visitor in job.gate.visitors()}
        job.gate.open()
    result = submitted.result()
    assert result.code == 0, result.out
    assert len(raylets) == 2
    assert "so torch builds it on the CPU" in result.out
    assert f"Finished {job.folder}/out" in result.out
    assert "\x1b[2K" not in result.out
    assert "MapBatches" not in result.out
    job.assert_gave_the_inline_bytes()


def test_a_submitted_job_fails_when_its_run_does(nodes, tmp_path):
    result = submit(nodes, tmp_path / "clone", "source.path=s3://bucket/in", "output.uri=out")
    assert result.code == 1
    assert "out would be in a Ray job's own folder" in result.out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("key", ["output.uri", pytest.param("scratch.uri", marks=pytest.mark.exhaustive)])
def test_a_folder_that_the_nodes_do_not_share_is_refused_at_the_start(nodes, tmp_path, key):
    source = write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)
    # This path means another folder in each process.
    arguments = job_arguments(source, tmp_path / "out", "execution.mode=ray", f"{key}=/proc/self/cwd/private")
    result = nodes.shardmill(*arguments, cwd=tmp_path)
    assert (result.code, f"{key} is not shared" in result.err) == (2, True), result.err
    assert not list(tmp_path.rglob("*.part"))


def test_a_wrong_token_is_refused_with_the_remedy(job, nodes):
    result = nodes.shardmill(*job.arguments, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert (result.code, "Traceback" in result.err) == (2, False), result.err
    assert re.search("Error: .* did not let the job in.*ray get-auth-token", result.err)


@pytest.mark.exhaustive
def test_the_dashboards_port_is_not_taken_for_the_heads(job, nodes):
    result = nodes.shardmill(*job.arguments, env={"RAY_ADDRESS": nodes.nodes.head_node.webui_url})
    assert (result.code, "Traceback" in result.err) == (1, False), result.err
    assert re.search("Error: .* cannot be reached.*usually port 6379", result.err)


def test_the_worker_node_is_killed(job, nodes):
    process = job.start()
    wait_until(lambda: len(job.gate.visitors()) == 2, process)
    nodes.nodes.remove_node(next(iter(nodes.nodes.worker_nodes)), allow_graceful=False)
    try:
        assert "A worker was lost with its node" in job.finish(process)
    finally:
        nodes.add_node(**WORKER)


def test_the_driver_is_killed_in_each_step_and_run_again(job, nodes):
    job.gate.open()
    for moment in ("resolve", "encode", "plan", "write", "publish", "clear up"):
        result = nodes.shardmill(moment, *job.arguments, command=dying.COMMAND)
        assert result.code == -signal.SIGKILL, result.err
        assert ("manifest.json" in job.s3.names(f"{job.folder}/out")) == (moment == "clear up")
    assert "already done" in nodes.shardmill(*job.arguments).err
    assert job.assert_gave_the_inline_bytes().run["parts_encoded"] == 0


@pytest.mark.exhaustive
def test_an_overwrite_is_killed_while_it_writes_and_while_it_swaps(job, nodes, tmp_path):
    def visible(name):
        hashes = Output(job.s3.download(f"{job.folder}/out", tmp_path / name)).hashes()
        return {name: digest for name, digest in hashes.items() if not name.startswith(".")}

    job.gate.open()
    older = ["execution.mode=inline", "output.shard_tokens=9k", "output.name='{split}/{number}'"]
    assert shardmill(*job.arguments, *older).code == 0
    old, overwrite = visible("old"), [*job.arguments, "output.overwrite=true"]
    assert nodes.shardmill("write", *overwrite, command=dying.COMMAND).code == -signal.SIGKILL
    assert visible("while writing") == old
    assert nodes.shardmill("swap", *overwrite, command=dying.COMMAND).code == -signal.SIGKILL
    assert visible("while swapping") == {}
    assert "already done" in shardmill(*overwrite).err
    job.assert_gave_the_inline_bytes()


@pytest.mark.exhaustive
def test_the_s3_server_is_stopped_and_started(job):
    process = job.start()
    wait_until(job.gate.visitors, process)
    job.s3.stop()
    job.gate.open()
    job.s3.start()
    job.finish(process)


def test_a_proxy_answers_503_and_cuts_connections(job, proxy):
    proxy.share, before = 0.1, proxy.seen.copy()
    try:
        job.finish(job.start())
    finally:
        proxy.share = 0
    assert len(proxy.seen - before) == 5


def test_a_block_that_kills_each_worker_fails_the_job_by_file_and_rows(job, nodes):
    job.gate.make_deadly()
    result = nodes.shardmill(*job.arguments, f"source.path={job.folder}/in/b.parquet")
    assert result.code == 1
    assert f"Each worker that took {job.folder}/in/b.parquet, row 0 to row " in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_seeded_faults_at_random_times(job, nodes, proxy, seed):
    chance = random.Random(seed)
    job.gate.open()

    def kill_an_actor():
        raylets = [node.all_processes["raylet"][0].process.pid for node in nodes.nodes.list_all_nodes()]
        workers = [worker for raylet in raylets for worker in psutil.Process(raylet).children()]
        for actor in [worker for worker in workers if "MapWorker" in worker.name() + str(worker.cmdline())][
            :1
        ]:
            actor.kill()

    def replace_the_node():
        nodes.nodes.remove_node(next(iter(nodes.nodes.worker_nodes)), allow_graceful=False)
        nodes.add_node(**WORKER)

    def restart_s3():
        job.s3.stop()
        job.s3.start()

    def restart_the_driver():
        nonlocal process
        process.kill()
        process.communicate()
        process = job.start()

    proxy.share, process = chance.choice([0, 0.05, 0.15]), job.start()
    try:
        for fault in chance.choices([kill_an_actor, replace_the_node, restart_s3, restart_the_driver], k=4):
            time.sleep(chance.uniform(1, 8))
            fault()
        job.finish(process)
    finally:
        proxy.share = 0

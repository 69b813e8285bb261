"""A real Ray cluster on this machine, whose nodes the tests start and end themselves."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest

from ray_jobs.runners import ray_internals
from tests.support.jobs import shardmill_process

NODE = {"object_store_memory": 128 << 20}
QUICK_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "300"}
"""With these, Ray finds a killed node dead in 2 s, and not in 15."""
TRIES_TO_START = 3


@dataclass
class RunningCluster:
    nodes: object
    starting: object
    """The context in which a node is started."""

    @property
    def environment(self):
        return {"RAY_ADDRESS": self.nodes.address}

    def add_node(self, **options):
        with self.starting():
            return _start_node(self.nodes.add_node, **options)

    def kill_node(self, node):
        """As when a machine is lost, its workers end with it."""
        workers = _descendants(node)
        self.nodes.remove_node(node, allow_graceful=False)
        _kill(workers)

    def shardmill(self, *arguments, env=(), **options):
        return shardmill_process(*arguments, env={**self.environment, **dict(env)}, **options)


def _start_node(start, **options):
    """A raylet waits only 15 s for its agent, which a busy machine does not always start in time."""
    tries = 0
    while True:
        before = set(psutil.Process().children())
        try:
            return start(**options)
        except Exception as error:  # Ray raises this very class, and leaves what it has started running.
            for started in set(psutil.Process().children()) - before:
                _kill(_family(started.pid))
            if (tries := tries + 1) == TRIES_TO_START or "timed out during startup" not in str(error):
                raise


def _family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    return []


def _descendants(node):
    """Ray ends only the processes that it has started itself. A busy worker may never notice that."""
    started = (info.process.pid for infos in node.all_processes.values() for info in infos)
    return [process for pid in started for process in _family(pid)[1:]]


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def _without_agents():
    """Start nodes as a job starts its own Ray, with none of the Python processes that only watch or serve."""
    start_process = resolve_name(ray_internals.START_PROCESS)

    def start(command, kind, *arguments, **options):
        flags = ray_internals._NO_AGENTS if kind == "raylet" else []
        return start_process(command + flags, kind, *arguments, **options)

    stand_ins = {ray_internals.START_PROCESS: start, ray_internals.START_API_SERVER: lambda *_, **__: None}
    with (
        ray_internals._replaced(stand_ins | ray_internals.UNUSED_PROCESSES),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_enable_metrics_collection", "0")
        yield


@contextlib.contextmanager
def running_cluster(*, agents=True, **head):
    """With `agents=False` it starts far sooner, but takes no submitted jobs and no runtime environments."""
    from ray._common.utils import get_default_ray_temp_dir
    from ray.cluster_utils import Cluster

    # Whatever its `temp_dir`, the cluster writes its address to this folder, and does not create it.
    Path(get_default_ray_temp_dir()).mkdir(exist_ok=True)
    # A submitted job finds its cluster by a file in this folder. A shared one could name another test's.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        options = {"num_cpus": 2, "include_dashboard": False, "temp_dir": folder, **NODE, **head}
        starting = contextlib.nullcontext if agents else _without_agents
        with starting():
            nodes = _start_node(Cluster, initialize_head=True, head_node_args=options)
        try:
            Path(folder, "ray_current_cluster").write_text(nodes.address)
            yield RunningCluster(nodes, starting)
        finally:
            workers = [process for node in nodes.list_all_nodes() for process in _descendants(node)]
            nodes.shutdown()
            _kill(workers)

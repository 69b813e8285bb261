"""A real Ray cluster on this machine, whose nodes the tests start and end themselves."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import pytest

from ray_jobs.runners import ray_internals
from tests.support.jobs import shardmill_process

NODE = {"object_store_memory": 128 << 20}
QUICK_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "300"}
"""With these, Ray finds a killed node dead in 2 s, and not in 15."""


@dataclass
class RunningCluster:
    nodes: object
    starting: object
    """The context in which a node is started."""

    @property
    def environment(self):
        return {"RAY_ADDRESS": self.nodes.address}

    def add_node(self, **options):
        """A raylet waits only 15 s for its agent, which a busy machine does not always start in time."""
        with self.starting():
            for _ in range(2):
                try:
                    return self.nodes.add_node(**options)
                except Exception as error:  # Ray raises this very class.
                    if "timed out during startup" not in str(error):
                        raise
            return self.nodes.add_node(**options)

    def shardmill(self, *arguments, env=(), **options):
        return shardmill_process(*arguments, env={**self.environment, **dict(env)}, **options)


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
            nodes = Cluster(initialize_head=True, head_node_args=options)
        try:
            Path(folder, "ray_current_cluster").write_text(nodes.address)
            yield RunningCluster(nodes, starting)
        finally:
            nodes.shutdown()

"""A Ray of the job's own: it keeps to this machine, and starts no process that the job has no use for.

Ray starts several Python processes for its dashboard, its logs and its autoscaler, each of which costs a
second or two. Few of them have a switch, so they are patched out; that is why Ray's minor version is
pinned. A cluster that RAY_ADDRESS names keeps all its processes.
"""

import logging
import os
import secrets
import shlex
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Workers use the driver's Python, also under `uv run`.
    "RAY_preload_python_modules": "pandas,pyarrow.parquet",  # While the driver imports Ray Data.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
OBJECT_STORE_BYTES = 256 << 20
"""Tokens never enter the object store, so it need not take its usual third of the memory."""


class _Absent:
    """Stands in for an actor whose answers nobody waits for."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **options: object) -> "_Absent":
        return self


_LEFT_OUT_OF_RAY = {
    # With no dashboard, all that the API server does is ask cloud metadata addresses for usage reports.
    "ray._private.node.Node.start_api_server": _Absent(),
    "ray._private.node.Node.start_monitor": _Absent(),
    "ray._private.node.Node.start_log_monitor": _Absent(),
    "ray._private.worker.listen_error_messages": _Absent(),  # It prints them; the job words its own.
    "ray._private.utils.get_dashboard_dependency_error": ImportError,  # Asking imports the dashboard.
}
_IDLE_AGENT = shlex.join(["sh", "-c", 'trap "" INT; exec cat'])
"""The raylet insists on two agents, and holds a pipe to each. This one ends with it; real ones linger."""
_AGENTS_PORTS = (
    "metrics-agent-port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
_NO_AGENTS = [
    *(f"--{agent}_agent_command={_IDLE_AGENT}" for agent in ("dashboard", "runtime_env")),
    *(f"--{port}=-1" for port in _AGENTS_PORTS),
]
_POOL = "ray.data._internal.execution.operators.actor_pool_map_operator"
_LEFT_OUT_OF_RAY_DATA = {
    "ray.data._internal.stats.get_or_create_stats_actor": _Absent(),
    "ray.data._internal.stats._StatsManager.gen_dataset_id_from_stats_actor": secrets.token_hex,
    f"{_POOL}.get_or_create_actor_location_tracker": _Absent(),
    f"{_POOL}.get_actor_locations": lambda actors: {},
}


def set_switches() -> None:
    """Ray reads them when it is imported."""
    os.environ.update(SWITCHES)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Else Ray saves one in the home folder.


def start(workers: int | None) -> None:
    import ray
    from ray._private import services

    start_process = services.start_ray_process

    def without_agents(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        return start_process(command + _NO_AGENTS * (kind == "raylet"), kind, *arguments, **options)

    with _patched(_LEFT_OUT_OF_RAY), patch.object(services, "start_ray_process", without_agents):
        ray.init(
            address="local",
            num_cpus=workers or _usable_cpus(),
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def stop() -> None:
    """Nothing of a job is kept in Ray. A graceful end takes a second, and can leave a hung worker behind."""
    import psutil
    import ray
    from ray._private.node import Node

    end_its_own = Node.kill_all_processes

    def end_at_once(node: Any, **options: object) -> None:
        for started in node.all_processes.get("raylet", ()):
            with suppress(psutil.NoSuchProcess):
                raylet = psutil.Process(started.process.pid)
                raylet.suspend()  # So that it starts no more workers.
                for worker in raylet.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        worker.kill()
        end_its_own(node, check_alive=False, allow_graceful=False)

    with patch.object(Node, "kill_all_processes", end_at_once):
        ray.shutdown()


def lean_ray_data() -> ExitStack:
    return _patched(_LEFT_OUT_OF_RAY_DATA)


def _patched(replacements: dict[str, Any]) -> ExitStack:
    patches = ExitStack()
    for target, replacement in replacements.items():
        patches.enter_context(patch(target, replacement))
    return patches


def _usable_cpus() -> int:
    """Ray heeds a container's quota, but not `taskset` or a batch scheduler's affinity."""
    from ray._private.utils import get_num_cpus

    return max(1, min(allowed_cpus(), int(get_num_cpus(override_docker_cpu_warning=True))))


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

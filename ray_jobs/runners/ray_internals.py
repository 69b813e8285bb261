"""Every private name of Ray that shardmill uses. They are why Ray's minor version is pinned.

Some keep a job's own Ray on this machine. If one of those is gone, the job stops. The others save time, or
bring messages to the user. If one of them is gone, the job warns and goes on in Ray's ordinary way.
"""

import inspect
import ipaddress
import logging
import os
import secrets
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from prep.errors import JobError
from prep.machine import allowed_cpus

SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes Ray listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Workers use the driver's Python, also under `uv run`.
    "RAY_preload_python_modules": "pandas,pyarrow.parquet",  # They load while the driver imports Ray Data.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
OBJECT_STORE_BYTES = 256 << 20
"""Tokens never enter the object store, so it need not take its usual third of the memory."""

LISTENS_ON_NETWORK = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
START_API_SERVER = "ray._private.node:Node.start_api_server"
"""Without a dashboard, all that this server does is ask cloud metadata addresses, for usage reports."""
START_PROCESS = "ray._private.services:start_ray_process"
KILL_PROCESSES = "ray._private.node:Node.kill_all_processes"
GCS_CLIENT = "ray.experimental.internal_kv:internal_kv_get_gcs_client"
THIS_WORKER = "ray._private.worker:global_worker"
_EXECUTION = "ray.data._internal.execution"
CREATE_AUTOSCALER = f"{_EXECUTION}.streaming_executor:create_cluster_autoscaler"
BACKPRESSURE = [
    f"{_EXECUTION}.backpressure_policy:{name}"
    for name in (
        "BackpressurePolicy",
        "ENABLED_BACKPRESSURE_POLICIES",
        "ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY",
    )
]

log = logging.getLogger(__name__)


class _Absent:
    """Stands in for a function or an actor whose answers nobody waits for."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **options: object) -> "_Absent":
        return self


UNUSED_PROCESSES = {
    "ray._private.node:Node.start_monitor": _Absent(),
    "ray._private.node:Node.start_log_monitor": _Absent(),
    "ray._private.worker:listen_error_messages": _Absent(),  # It prints errors, and the job prints its own.
    "ray._private.utils:get_dashboard_dependency_error": ImportError,  # Calling it imports the dashboard.
}
"""Each of these takes a second or two to start, and has no switch."""
UNUSED_ACTORS = {
    "ray.data._internal.stats:get_or_create_stats_actor": _Absent(),
    "ray.data._internal.stats:_StatsManager.gen_dataset_id_from_stats_actor": secrets.token_hex,
    f"{_EXECUTION}.operators.actor_pool_map_operator:get_or_create_actor_location_tracker": _Absent(),
    f"{_EXECUTION}.operators.actor_pool_map_operator:get_actor_locations": lambda actors: {},
}
_IDLE_AGENT = shlex.join(["sh", "-c", 'trap "" INT; exec cat'])
"""The raylet insists on two agents, and holds a pipe to each. This one opens no port, and ends with it."""
_AGENT_PORTS = "metrics-agent-port metrics_export_port dashboard_agent_listen_port runtime_env_agent_port"
_NO_AGENTS = [
    *(f"--{agent}_agent_command={_IDLE_AGENT}" for agent in ("dashboard", "runtime_env")),
    *(f"--{port}=-1" for port in _AGENT_PORTS.split()),
]


def set_switches() -> None:
    """Call this before Ray is imported."""
    os.environ.update(SWITCHES)
    os.environ.setdefault(
        "RAY_AUTH_TOKEN", secrets.token_hex()
    )  # Otherwise Ray saves one in the home folder.


def start_local(workers: int | None) -> None:
    """Start a Ray that keeps to this machine, with no process that the job has no use for."""
    import ray

    for name in (LISTENS_ON_NETWORK, START_API_SERVER, START_PROCESS):
        if not _exists(name):
            raise _not_private(f"it has no {name}")
    if resolve_name(LISTENS_ON_NETWORK):
        raise _not_private("it would listen on the network")
    start_process, not_yet_called = resolve_name(START_PROCESS), {START_API_SERVER, START_PROCESS}

    def without_agents(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        if kind == "raylet":
            not_yet_called.discard(START_PROCESS)
            command = command + _NO_AGENTS
        return start_process(command, kind, *arguments, **options)

    def no_api_server(*_: object, **__: object) -> None:
        not_yet_called.discard(START_API_SERVER)

    with (
        _replaced({START_API_SERVER: no_api_server, START_PROCESS: without_agents}),
        _replaced(UNUSED_PROCESSES),
    ):
        try:
            ray.init(
                address="local",
                num_cpus=workers or allowed_cpus(),  # Ray's own count ignores `taskset`.
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as error:  # Ray raises this very class if its raylet dies at the start.
            raise JobError(
                f"Ray did not start: {str(error).strip().rstrip('.')}. To run without Ray, set "
                "execution.mode=inline."
            ) from None
    if not_yet_called:
        raise _not_private(f"it no longer calls {min(not_yet_called)}")
    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(address).is_loopback:
        raise _not_private(f"it listens on {address}")


def _not_private(cause: str) -> JobError:
    return JobError(
        f"Ray {version('ray')} cannot be kept to this machine: {cause}. Install the version of Ray that "
        "shardmill asks for, name a cluster in RAY_ADDRESS, or set execution.mode=inline."
    )


def stop_local() -> None:
    """Kill Ray, which holds nothing of the job. A graceful end is slow, and can leave a hung worker."""
    import psutil
    import ray

    kill_processes = resolve_name(KILL_PROCESSES) if _exists(KILL_PROCESSES) else _Absent()

    def kill_at_once(node: Any, **options: object) -> None:
        for started in getattr(node, "all_processes", {}).get("raylet", ()):
            with suppress(psutil.NoSuchProcess):
                raylet = psutil.Process(started.process.pid)
                raylet.suspend()  # So that it starts no more workers.
                for worker in raylet.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        worker.kill()
        kill_processes(node, check_alive=False, allow_graceful=False)

    with _replaced({KILL_PROCESSES: kill_at_once}):
        ray.shutdown()


def logs_folder() -> str:
    try:
        return str(resolve_name(THIS_WORKER).node.get_logs_dir_path())
    except (ImportError, AttributeError):
        return "its temporary folder"


class JobStore:
    """This job's keys in the key-value store of Ray's head. With no answer, a call raises `RayError`."""

    SECONDS_TO_ANSWER = 10

    def __init__(self, client: Any, job: str, topic: str) -> None:
        self._client, self._options = client, (f"shardmill-{job}-{topic}".encode(), self.SECONDS_TO_ANSWER)

    @classmethod
    def find(cls, topic: str = "notices") -> "JobStore | None":
        import ray

        if not _exists(GCS_CLIENT):
            return None
        return cls(resolve_name(GCS_CLIENT)(), ray.get_runtime_context().get_job_id(), topic)

    def put(self, key: str, value: str) -> None:
        self.put_bytes(key, value.encode(errors="surrogatepass"))

    def get(self, key: str) -> str:
        return self.get_bytes(key).decode(errors="surrogatepass")

    def put_bytes(self, key: str, value: bytes) -> None:
        self._client.internal_kv_put(key.encode(), value, True, *self._options)

    def get_bytes(self, key: str) -> bytes:
        """A missing key has none."""
        return self._client.internal_kv_get(key.encode(), *self._options) or b""

    def keys_now(self) -> list[str]:
        return [key.decode() for key in self._client.internal_kv_keys(b"", *self._options)]

    def delete_all(self, prefix: str) -> None:
        self._client.internal_kv_del(prefix.encode(), True, *self._options)


def without_statistics_actors() -> AbstractContextManager[None]:
    """Ray Data starts these for the dashboard, and a job's own Ray has no dashboard."""
    return _replaced(UNUSED_ACTORS)


def with_resources(total: Callable[[], Mapping[str, float]]) -> AbstractContextManager[None]:
    """Have Ray Data plan with these resources, in place of asking its cluster autoscaler.

    That autoscaler reserves the cluster for three minutes at a time, so a killed job would stall the next.
    Without it, a pool asks for nodes only through its pending actors, and those end with the job.
    """
    from ray.data import ExecutionResources

    class NoAutoscaler(_Absent):
        def get_total_resources(self) -> Any:
            return ExecutionResources.from_resource_dict(dict(total()))

    return _replaced({CREATE_AUTOSCALER: lambda *_, **__: NoAutoscaler()})


def limit_tasks(context: Any, most_tasks: Callable[[], float]) -> None:
    """Let Ray Data begin a task only while it has begun fewer than `most_tasks()`."""
    if not _can_use(*BACKPRESSURE):
        return
    base, usual_policies, key = map(resolve_name, BACKPRESSURE)

    class TaskLimit(base):  # type: ignore[misc, valid-type]
        def can_add_input(self, op: Any) -> bool:
            return bool(op.metrics.num_tasks_submitted < most_tasks())

    context.set_config(key, [*usual_policies, TaskLimit])


@contextmanager
def _replaced(replacements: Mapping[str, object]) -> Iterator[None]:
    """Replace all of these names for a while. If one is gone, replace none, since they work together."""
    with ExitStack() as undo:
        for name, replacement in replacements.items() if _can_use(*replacements) else ():
            module, _, path = name.partition(":")
            owner_path, _, attribute = path.rpartition(".")
            owner = resolve_name(f"{module}:{owner_path}")
            undo.callback(setattr, owner, attribute, inspect.getattr_static(owner, attribute))
            setattr(owner, attribute, replacement)
        yield


@cache
def _can_use(*names: str) -> bool:
    if missing := [name for name in names if not _exists(name)]:
        log.warning("Ray %s has no %s, so the job may take longer.", version("ray"), missing[0])
    return not missing


def _exists(name: str) -> bool:
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True

"""Tells a lost node from a worker that died by itself. Only the second can be the fault of the data."""

from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prep.errors import JobError
from prep.runner import WorkerNeeds
from ray_jobs.runners.ray_internals import logs_folder

SECONDS_TO_ANSWER = 120
"""Ray's health checks find a silent node dead in about half this time."""
MOST_LOST_NODES = 20
"""With no limit, work that brings down whole nodes would have an autoscaler replace them for ever."""
NO_CPUS = "The cluster has no CPU for workers yet. The job waits until a node brings one."


def ray_failed(cause: str) -> JobError:
    return JobError(
        f"Ray failed: {cause.strip().rstrip('.')}. If memory ran out, lower execution.workers or "
        f"source.block_bytes. Ray's logs are in {logs_folder()}."
    )


def _nodes() -> list[dict[str, Any]]:
    """Dead nodes stay in this list."""
    return ray.nodes()  # type: ignore[no-untyped-call, no-any-return]


def nodes_with_cpus() -> set[str]:
    return {node["NodeID"] for node in _nodes() if node["Alive"] and node["Resources"].get("CPU")}


def count_on_nodes(resource: str) -> Counter[str]:
    """Return how many CPUs or GPUs each living node has, whether or not they are in use."""
    living = (node for node in _nodes() if node["Alive"])
    return Counter({node["NodeID"]: int(node["Resources"].get(resource, 0)) for node in living})


def is_node_lost(node: str) -> bool:
    """Call this when a worker is lost whose node is known."""
    if node not in _dead_nodes():
        _ping_nodes()
    return node in _dead_nodes()


def has_node_for(needs: WorkerNeeds) -> bool:
    living = (node["Resources"] for node in _nodes() if node["Alive"])
    return any(has.get("CPU", 0) >= needs.cpus and has.get("GPU", 0) >= needs.gpus for has in living)


def _dead_nodes() -> set[str]:
    return {node["NodeID"] for node in _nodes() if not node["Alive"]}


class Tries:
    """Counts how the tries at one piece of work have failed."""

    def __init__(self) -> None:
        self.deaths = 0
        """Of workers whose nodes lived."""
        self._lost_nodes = 0
        self._dead_before: set[str] = set()

    def begin(self) -> None:
        self._dead_before = _dead_nodes()

    def count_failure(self) -> bool:
        """Call this when a worker is lost. Return whether a node was lost too.

        Ray's error does not always say where the worker ran, so any node's loss excuses it. If that was
        another node, the cost is one more try.
        """
        if not _dead_nodes() - self._dead_before:
            _ping_nodes()
        if ray.get_runtime_context().get_node_id() in (dead := _dead_nodes()):
            raise ray_failed("its node on this machine has stopped")
        if not dead - self._dead_before:
            self.deaths += 1
            return False
        self._lost_nodes += 1
        if self._lost_nodes == MOST_LOST_NODES:
            raise JobError(
                f"A node was lost during each of {MOST_LOST_NODES} tries at the same work. If the cloud took "
                "them back, use other spot types or on-demand nodes. If they ran out of memory, lower "
                "execution.workers or source.block_bytes."
            )
        return True


def _ping_nodes() -> None:
    """Wait until each node has either run a task or been found dead. A worker's loss is known before that."""
    task: Any = ray.remote(num_cpus=0, max_retries=-1)(_answer)
    living = [node["NodeID"] for node in _nodes() if node["Alive"]]
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in living]
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    for unanswered in ray.wait(answers, num_returns=len(answers), timeout=SECONDS_TO_ANSWER)[1]:
        ray.cancel(unanswered)


def _answer() -> None:
    pass

"""How many CPUs the cluster has, and how many Ray Data may plan with."""

import time
from functools import lru_cache
from typing import Any

import ray

GROWTH = 2
"""A pool may ask for so many times the CPUs that there are, and again once they have come."""
SECONDS_BETWEEN_COUNTS = 2


def cpus() -> int:
    return max(1, int(_resources().get("CPU", 0)))


class Capacity:
    """Stands in for Ray Data's cluster autoscaler.

    That one reserves the cluster for three minutes at a time, so a killed job would stall the next. Here a
    pool asks for nodes by its pending actors alone, and they end with the job.
    """

    def get_total_resources(self) -> Any:
        from ray.data import ExecutionResources

        return ExecutionResources.from_resource_dict(_resources() | {"CPU": GROWTH * cpus()})

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass


def _resources() -> dict[str, float]:
    return _resources_at(int(time.monotonic() / SECONDS_BETWEEN_COUNTS))


@lru_cache(maxsize=1)
def _resources_at(moment: int) -> dict[str, float]:
    return ray.cluster_resources()

"""The runner behind `execution.mode=ray`: Ray tasks, and an actor pool on Ray Data."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Generic

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prep.errors import JobError, UserError
from prep.recipe import Device
from prep.runner import (
    ONE_CPU,
    Item,
    LocalClient,
    MakeWorker,
    Pending,
    Resources,
    Result,
    Service,
    Shared,
    WorkerNeeds,
)
from ray_jobs.runners import ray_internals
from ray_jobs.runners.losses import NO_CPUS, Tries, has_node_for, nodes_with_cpus
from ray_jobs.runners.notices import sending_notices
from ray_jobs.runners.service import serving

TASKS_QUEUED_FOR_A_CPU = 4
GROWTH = 2
"""A pool may ask for so many times the CPUs that there are, and again once those have come."""
SECONDS_BETWEEN_COUNTS = 2
BACKGROUND_ATTEMPTS = 3
"""Attempts that end with the loss of a node are not counted."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RayRunner:
    most_workers: int | None
    can_grow: bool
    """Whether the cluster may add nodes when it is asked for more than it has."""

    def map(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        submit = partial(ray.remote(_call).remote, ray.put(partial(function, shared)))
        waiting = iter(items)
        submitted: deque[tuple[Any, Item]] = deque()
        running: list[Any] = []
        try:
            # Tasks are submitted a few at a time, so that the driver's memory does not grow with the job.
            while True:
                for item in islice(waiting, max(0, TASKS_QUEUED_FOR_A_CPU * _cpus() - len(running))):
                    running.append(submit(item))
                    submitted.append((running[-1], item))
                if not running:
                    return
                _, running = ray.wait(running)
                while submitted and submitted[0][0] not in running[:1]:
                    reference, item = submitted.popleft()
                    yield _result_of(reference, partial(submit, item))
        finally:
            for reference in running:
                ray.cancel(reference)

    def pool(
        self,
        make_worker: MakeWorker[Item, Result],
        items: Sequence[Item],
        *,
        may_stop_early: bool,
        is_thread_safe: bool,
        needs: WorkerNeeds = ONE_CPU,
        service: Service | None = None,
    ) -> Generator[Result, int | None]:
        from ray_jobs.runners.pool import RestartingPool  # Ray Data takes a while to import.

        if needs != ONE_CPU and not self.can_grow and not has_node_for(needs):
            raise UserError(
                f"{needs}, and no node has that much. Run it on one that has, or lower its `cpus` or `gpus`. "
                "A job's own Ray has as many CPUs as execution.workers, if that is set."
            )

        def most_resources() -> dict[str, float]:
            return _resources() | {
                "CPU": GROWTH * _cpus(),
                "GPU": GROWTH * _resources().get("GPU", needs.gpus),
            }

        with ExitStack() as stack:
            if service and needs.gpus:  # The workers hold the GPUs, so the service would wait for ever.
                make_worker = partial(make_worker, LocalClient(service))
            elif service:
                client = stack.enter_context(serving(service, self.most_workers, self.can_grow))
                make_worker = partial(make_worker, client)
            if not self.can_grow:
                stack.enter_context(ray_internals.without_statistics_actors())
            stack.enter_context(ray_internals.with_resources(most_resources))
            size = partial(self._pool_size, needs)
            yield from RestartingPool(make_worker, items, size, may_stop_early, needs).results()

    def _pool_size(self, needs: WorkerNeeds) -> tuple[int, int | None]:
        room = _cpus() // needs.cpus
        if needs.gpus:
            room = min(room, int(_resources().get("GPU", 0) / needs.gpus))
        now = max(1, min(self.most_workers or room, room))
        return now, self.most_workers if self.can_grow else now

    def start(
        self, function: Callable[[Shared, Device], Result], shared: Shared, resources: Resources
    ) -> Pending[Result]:
        if resources.device == "gpu" and not self.can_grow and not ray.cluster_resources().get("GPU"):
            raise resources.no_gpu_error()
        return BackgroundTask(function, shared, resources)

    def on_other_nodes(self, function: Callable[[], None]) -> None:
        """Each node also unpacks a job's code now. On the driver's machine, that replaces its copy."""
        if not (nodes := nodes_with_cpus()):
            log.warning(NO_CPUS)
        others = nodes - {ray.get_runtime_context().get_node_id()}
        task: Any = ray.remote(num_cpus=0)(_call)
        places = (NodeAffinitySchedulingStrategy(node, soft=True) for node in others)
        for reference in [task.options(scheduling_strategy=place).remote(function) for place in places]:
            _result_of(reference, partial(task.remote, function))


class BackgroundTask(Generic[Result]):
    def __init__(
        self, function: Callable[[Shared, Device], Result], shared: Shared, resources: Resources
    ) -> None:
        self._call, self._resources, self._device = (function, shared), resources, resources.device
        self._tries = Tries()
        self._results: list[Result] = []
        self._submit()

    def _submit(self) -> None:
        has_free_gpu = ray.available_resources().get("GPU", 0) >= 1
        device = "cpu" if self._device == "auto" and not has_free_gpu else self._device
        # It asks for no CPU, or it would wait for the pool. Ray's own retries could wait for ever.
        task: Any = ray.remote(num_cpus=0, num_gpus=int(device != "cpu"), max_retries=0)(_report_and_call)
        self._tries.begin()
        self._reports = task.remote(*self._call, device)
        self._deadline = None if device == "cpu" else time.monotonic() + self._resources.gpu_wait_seconds

    def wait(self, seconds: float = 0) -> bool:
        while self._reports and ray.wait([self._reports], timeout=seconds)[0]:
            self._take_report()
        if self._reports and self._deadline and time.monotonic() > self._deadline:
            self.close()
            if self._device == "gpu":
                name = self._resources.name
                raise JobError(
                    f"No GPU came free for the {name} in {self._resources.gpu_wait_seconds} s. Give the "
                    f"cluster a GPU node, raise {name}.gpu_wait_seconds, or set {name}.device=cpu."
                )
            self._device = "cpu"  # Another job has taken the GPU that was free.
            self._submit()
        return not self._reports

    def _take_report(self) -> None:
        try:
            self._results += ray.get(next(self._reports))
            self._deadline = None
        except StopIteration:
            self._reports = None
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            self._tries.count_failure()
            if self._tries.deaths == BACKGROUND_ATTEMPTS:
                raise JobError(
                    f"The {self._resources.name}'s worker died {BACKGROUND_ATTEMPTS} times: {error} "
                    "If memory ran out, lower execution.workers."
                ) from None
            self._submit()

    def result(self) -> Result:
        return self._results[-1]

    def close(self) -> None:
        if self._reports:
            ray.cancel(self._reports)
            self._reports = None


def _call(function: Callable[..., Result], *arguments: object) -> Result:
    with sending_notices():
        return function(*arguments)


def _report_and_call(
    function: Callable[[Shared, Device], Result], shared: Shared, device: Device
) -> Iterator[list[Result]]:
    yield []  # This tells the driver that the task is no longer waiting for a GPU.
    yield [_call(function, shared, device)]


def _result_of(reference: Any, submit_again: Callable[[], Any]) -> Any:
    """Fetch a task's result, or raise what the task itself raised.

    Ray tries a task four times, and counts lost nodes among those. So the task fails only once all its tries
    have failed while no node was lost.
    """
    tries = Tries()  # The first has begun already, so any dead node excuses it.
    while True:
        try:
            return ray.get(reference)
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            if not tries.count_failure():
                raise JobError(
                    f"A task's worker died again and again: {error} "
                    "If memory ran out, lower execution.workers."
                ) from None
        tries.begin()
        reference = submit_again()


def _cpus() -> int:
    return max(1, int(_resources().get("CPU", 0)))


def _resources() -> dict[str, float]:
    return _resources_at(int(time.monotonic() / SECONDS_BETWEEN_COUNTS))


@lru_cache(maxsize=1)
def _resources_at(moment: int) -> dict[str, float]:
    return ray.cluster_resources()

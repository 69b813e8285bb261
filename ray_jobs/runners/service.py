"""A service's own pool of actors, which all the workers of another pool share.

Workers send their requests to one dispatcher, which passes each to the next free actor. It starts actors only
while requests wait, so a job that makes none takes no GPU. The driver owns the dispatcher, and that owns the
actors, so Ray ends them all however the job ends.

No actor here reserves a CPU, since the workers may hold them all. A worker is idle while it waits for an
answer, so a service without GPUs gets one actor for each CPU.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prep.errors import JobError
from prep.recipe import Device
from prep.runner import Service
from ray_jobs.runners.losses import MOST_LOST_NODES, count_on_nodes, is_node_lost
from ray_jobs.runners.notices import sending_notices

REQUESTS_AHEAD_FOR_A_WORKER = 32
REQUESTS_FOR_AN_ACTOR = {"cpu": 1, "gpu": 2}
"""A GPU's next request travels while it works."""
MOST_REQUESTS_AT_THE_DISPATCHER = 10_000
SECONDS_BETWEEN_COUNTS = 1
MOST_DEATHS = 3
"""Of the actors that take one request while their nodes live, and of the dispatcher."""

log = logging.getLogger(__name__)


@contextmanager
def serving(service: Service, most_actors: int | None, can_grow: bool) -> Iterator["RayClient"]:
    """The device is chosen once, so that a job's answers do not depend on which nodes come and go."""
    wanted, has_gpu = service.resources.device, count_on_nodes("GPU").total() > 0
    if wanted == "gpu" and not has_gpu and not can_grow:
        raise service.resources.no_gpu_error()
    device: Device = "gpu" if wanted == "gpu" or (wanted == "auto" and has_gpu) else "cpu"
    kind: Any = ray.remote(Dispatcher)
    dispatcher = kind.options(
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(_this_node(), soft=False),
        max_concurrency=MOST_REQUESTS_AT_THE_DISPATCHER,
        max_restarts=MOST_DEATHS,
        max_task_retries=-1,
    ).remote(service, device, most_actors, can_grow)
    try:
        yield RayClient(dispatcher, device, service.resources.name)
    finally:
        ray.kill(dispatcher)


@dataclass(frozen=True)
class RayClient:
    dispatcher: Any
    device: Device
    name: str

    def __call__(self, requests: Sequence[Any]) -> list[Any]:
        answers, sent = [], deque[Any]()
        try:
            for request in requests:
                # In a list, a reference is not resolved. So the request goes straight to its actor's node.
                sent.append(self.dispatcher.answer.remote([ray.put(request)]))
                if len(sent) == REQUESTS_AHEAD_FOR_A_WORKER:
                    answers.append(ray.get(sent.popleft()))
            return answers + ray.get(list(sent))
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise JobError(f"{self.name}: Ray failed: {_first_line(error)}") from None


class ServiceActor:
    def __init__(self, service: Service, device: Device) -> None:
        self._service, self._device = service, device

    def node(self) -> str:
        return _this_node()

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        return self._service.load(self._device)

    def answer(self, request: object) -> Any:
        with sending_notices():
            return self._function(request)


class Dispatcher:
    def __init__(self, service: Service, device: Device, most_actors: int | None, can_grow: bool) -> None:
        self._service, self._device = ray.put(service), device
        self._resources, self._most_actors, self._can_grow = service.resources, most_actors, can_grow
        self._starting: dict[Any, str | None] = {}
        self._ready: dict[Any, str] = {}
        """Both map an actor to its node. Ray chooses the node of one that has a GPU."""
        self._free: asyncio.Queue[Any] = asyncio.Queue()
        """Holds an actor once for each request that it has room for. Or the error that ends the service."""
        self._waiting = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def answer(self, request: list[Any]) -> Any:
        deaths, cause = 0, ""
        for tries in range(MOST_LOST_NODES):
            actor, node = await self._take_actor()
            is_to_blame = False
            try:
                if tries:  # Other actors may have died with the first, before they took anything.
                    await actor.node.remote()
                is_to_blame = True
                return await actor.answer.remote(request[0])
            except RayTaskError as error:
                raise error.cause from error
            except (RayActorError, OutOfMemoryError) as error:
                cause = _first_line(error)
                self._forget(actor, cause)
                deaths += is_to_blame and not await asyncio.to_thread(is_node_lost, node)
                if deaths == MOST_DEATHS:
                    break
            finally:
                self._free.put_nowait(actor)
        raise JobError(
            f"{self._resources.name}: each actor that took one batch was lost ({cause}). "
            "If memory ran out, lower execution.workers."
        )

    async def _take_actor(self) -> tuple[Any, str]:
        self._tasks = self._tasks or [asyncio.create_task(self._keep_growing())]
        self._waiting += 1
        try:
            while not isinstance(actor := await self._free.get(), Exception):
                if actor in self._ready:
                    return actor, self._ready[actor]
        finally:
            self._waiting -= 1
        self._free.put_nowait(actor)  # For the next request in the queue.
        raise actor

    def _forget(self, actor: Any, cause: str) -> None:
        if self._ready.pop(actor, None):
            ray.kill(actor)  # It may only be out of reach, and would keep its GPU.
            with sending_notices():
                log.warning("%s: an actor was lost; another takes over. %s", self._resources.name, cause)

    async def _keep_growing(self) -> None:
        served = time.monotonic()
        while self._ready or time.monotonic() - served <= self._resources.gpu_wait_seconds:
            if (wanted := self._waiting - len(self._starting)) > 0:
                with suppress(RayError):  # The head may answer the next time.
                    for node in self._room()[:wanted]:
                        self._start(node)
            await asyncio.sleep(SECONDS_BETWEEN_COUNTS)
            if self._ready or not self._waiting:
                served = time.monotonic()
        self._free.put_nowait(self._waited_in_vain())

    def _room(self) -> list[str | None]:
        """Return a node for each actor that may be added."""
        in_use = [*self._starting.values(), *self._ready.values()]
        room: list[str | None]
        if self._device == "gpu":  # An actor that finds no GPU makes the autoscaler bring a node.
            room = [None] * (count_on_nodes("GPU").total() + self._can_grow - len(in_use))
        else:
            room = [*(count_on_nodes("CPU") - Counter(filter(None, in_use))).elements()]
        return room[: self._most_actors - len(in_use)] if self._most_actors else room

    def _start(self, node: str | None) -> None:
        if not node and not count_on_nodes("GPU").total():
            name, minutes = self._resources.name, self._resources.gpu_wait_seconds // 60
            with sending_notices():
                log.warning("%s: no node has a GPU. The job waits for one, up to %d minutes.", name, minutes)
        place = NodeAffinitySchedulingStrategy(node, soft=False) if node else "DEFAULT"
        kind: Any = ray.remote(ServiceActor)
        kind = kind.options(num_cpus=0, num_gpus=0 if node else 1, scheduling_strategy=place)
        self._starting[actor := kind.remote(self._service, self._device)] = node
        self._tasks.append(asyncio.create_task(self._add_when_ready(actor)))

    async def _add_when_ready(self, actor: Any) -> None:
        try:
            self._ready[actor] = await actor.node.remote()
            for _ in range(REQUESTS_FOR_AN_ACTOR[self._device]):
                self._free.put_nowait(actor)
        except RayError as error:  # If only its node is gone, another actor is started.
            if isinstance(error, ActorDiedError) and error.actor_init_failed:
                self._free.put_nowait(JobError(f"{self._resources.name}: an actor could not start: {error}"))
        finally:
            del self._starting[actor]

    def _waited_in_vain(self) -> JobError:
        name, seconds = self._resources.name, self._resources.gpu_wait_seconds
        if self._device == "cpu":
            return JobError(
                f"{name}: no actor started in {seconds} s. See whether the nodes have memory free."
            )
        return JobError(
            f"No GPU came free for {name} in {seconds} s. Give the cluster a GPU node, "
            f"or set {name}.device=cpu."
        )


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _first_line(error: RayError) -> str:
    return str(error).strip().partition("\n")[0]

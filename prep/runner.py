"""Runners decide where a job's tasks run. They know nothing of tokens, and decide no bytes of the output.

This module has the interface, and the runner behind `execution.mode=inline`. Ray's is in `ray_jobs`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, Generic, Protocol, TypeVar

from prep.errors import JobError, UserError
from prep.extras import missing_library
from prep.machine import allowed_cpus, has_gpu
from prep.numerals import plural
from prep.recipe import Device
from prep.threads import chain_ahead, check_cancelled

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")
Outcome = TypeVar("Outcome", covariant=True)
MakeWorker = Callable[..., Callable[[Item], Iterable[Result]]]
"""It takes no argument, or a `Client` if the pool has a `Service`."""
_LOADING_A_SERVICE = Lock()


@dataclass(frozen=True)
class Resources:
    """What a background task or a service asks for."""

    name: str
    """The config group that holds these settings, for messages."""
    device: Device
    """`gpu` waits for one. With `auto`, a task takes one if it is free now, and a service if there is any."""
    gpu_wait_seconds: int

    def no_gpu_error(self) -> UserError:
        return UserError(f"{self.name}.device=gpu, but this machine has no GPU. Set {self.name}.device=cpu.")


@dataclass(frozen=True)
class WorkerNeeds:
    """What each worker of a pool reserves."""

    cpus: int = 1
    gpus: float = 0
    name: str = field(default="", compare=False)
    """The config key that asks for it, for messages."""

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU{'s' if self.gpus > 1 else ''}" if self.gpus else ""
        return f"{self.name} needs {plural(self.cpus, 'CPU')}{gpus} for each worker"

    def check_this_machine(self) -> None:
        """For work outside Ray."""
        if self.gpus and not has_gpu():
            raise UserError(
                f"{self}, but this machine has no GPU. Run it on one that has, or set `gpus` to 0."
            )


ONE_CPU = WorkerNeeds()


@dataclass(frozen=True)
class Service:
    """A function that a pool's workers call, and that has workers of its own: a model on a GPU, say."""

    load: Callable[[Device], Callable[[Any], Any]]
    """Gets `cpu` or `gpu`, and is not called before the first request. A request may be made again."""
    resources: Resources


class Client(Protocol):
    @property
    def device(self) -> Device:
        """Where the service runs: `cpu` or `gpu`."""

    def __call__(self, requests: Sequence[Any]) -> list[Any]:
        """Return the service's answers, in order."""


class LocalClient:
    """Runs a service in this process, on a GPU if it allows one and torch finds one. Threads may share it."""

    def __init__(self, service: Service, threads: int = 1) -> None:
        self._service, self._threads = service, threads

    @cached_property
    def device(self) -> Device:
        resources = self._service.resources
        return "gpu" if resources.device != "cpu" and has_cuda(resources.name) else "cpu"

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        return self._service.load(self.device)

    def __call__(self, requests: Sequence[Any]) -> list[Any]:
        def answer(request: object) -> list[Any]:
            check_cancelled()
            with _LOADING_A_SERVICE:
                function = self._function
            return [function(request)]

        return list(chain_ahead(answer, requests, self._threads if self.device == "cpu" else 1))


class Pending(Protocol[Outcome]):
    """A task that runs in the background."""

    def wait(self, seconds: float = 0) -> bool:
        """Wait for about so long at most. Return whether the task is done, or raise if it has failed."""

    def result(self) -> Outcome:
        """Call this once the task is done."""

    def close(self) -> None:
        """Cancel the task if it is still running."""


class WorkersDiedError(JobError):
    """Every worker of a pool that took one item died while its node lived, even when that item ran alone."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(position, cause)
        self.position, self.cause = position, cause


class Runner(Protocol):
    """Functions, shared values and items may be sent to other machines, so they must be picklable."""

    def map(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Call the function for each item, and yield the results in the order of the items."""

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
        """Give the items to workers that hold state, such as a loaded tokenizer. Yield all results in order.

        A worker's error is raised in its turn, after all earlier results. A worker may get an item again,
        and must then give as many results. Closing the generator stops the work; if the caller may do that
        early, the pool works only a little ahead of it. The service ends with the pool.

        Sending the generator the position of a later item skips to that item, with the same workers.
        """

    def start(
        self, function: Callable[[Shared, Device], Result], shared: Shared, resources: Resources
    ) -> Pending[Result]:
        """Start one task. It gets the device that was asked for, or `cpu` if it has no GPU."""

    def on_other_nodes(self, function: Callable[[], None]) -> None:
        """Call the function once on each other machine that has workers now."""


@dataclass(frozen=True)
class Done(Generic[Result]):
    value: Result

    def wait(self, seconds: float = 0) -> bool:
        return True

    def result(self) -> Result:
        return self.value

    def close(self) -> None:
        pass


class ThreadRunner:
    """Runs everything in this process. With one thread, everything runs on the caller's own."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or allowed_cpus()

    def map(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        return chain_ahead(lambda item: [function(shared, item)], items, self._threads)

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
        needs.check_this_machine()
        if service:
            if service.resources.device == "gpu" and not has_cuda(service.resources.name):
                raise service.resources.no_gpu_error()
            make_worker = partial(make_worker, LocalClient(service, self._threads))
        threads = self._threads if is_thread_safe else 1
        return _on_threads(make_worker, items, threads, spare=1 if may_stop_early else 4 * threads)

    def start(
        self, function: Callable[[Shared, Device], Result], shared: Shared, resources: Resources
    ) -> Pending[Result]:
        if resources.device != "gpu":
            return Done(function(shared, "cpu"))
        if not has_cuda(resources.name):
            raise resources.no_gpu_error()
        return Done(function(shared, "gpu"))

    def on_other_nodes(self, function: Callable[[], None]) -> None:
        """There are no others."""


def _on_threads(
    make_worker: MakeWorker[Item, Result], items: Sequence[Item], threads: int, spare: int
) -> Generator[Result, int | None]:
    idle: SimpleQueue[Callable[[Item], Iterable[Result]]] = SimpleQueue()

    def work_on(item: Item) -> Iterator[Result]:
        try:
            worker = idle.get_nowait()
        except Empty:
            worker = None
        worker = worker or make_worker()
        try:
            yield from worker(item)
        finally:
            idle.put(worker)

    first: int | None = 0
    while first is not None:
        with closing(chain_ahead(work_on, islice(items, first, None), threads, spare)) as results:
            first = None
            for result in results:
                if first := (yield result):
                    break


def has_cuda(name: str) -> bool:
    """`name` is the config group that asks for a GPU."""
    if not find_spec("torch"):
        raise UserError(missing_library("torch", f"{name}.device=gpu", f"{name}.device=cpu"))
    import torch

    return bool(torch.cuda.is_available())

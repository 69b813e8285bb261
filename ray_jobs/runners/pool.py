"""A pool of actors on Ray Data that gives its results in order, and survives the loss of a worker.

Ray Data would restart a lost actor for ever, and wait for ever if its node is gone. So here any loss ends
the pool. A new one, sized for the cluster as it is then, begins at the first item that is not finished.
"""

import logging
import math
import pickle
import secrets
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Generic, NamedTuple

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError, RayTaskError
from ray.util.annotations import RayDeprecationWarning

from prep.errors import JobError, UserError
from prep.runner import ONE_CPU, Item, MakeWorker, Result, WorkerNeeds, WorkersDiedError
from ray_jobs.runners import ray_internals
from ray_jobs.runners.losses import NO_CPUS, Tries, has_node_for, nodes_with_cpus
from ray_jobs.runners.notices import sending_notices
from ray_jobs.runners.skipping import SkipBoard

WORKERS_FOR_EACH_ITEM_IN_A_TASK = 8
"""A task costs the driver about 10 ms, so the more workers there are, the more items a task must hold."""
FEWEST_TASKS_FOR_A_WORKER = 4
"""So that the workers finish at about the same time."""
TASKS_AHEAD_FOR_A_WORKER = 2
TASKS_IN_A_POOL = 4096
"""Ray Data stores the items of all tasks before it starts, so a large job runs several pools in turn."""
TRIES_ALONE = 2
SECONDS_TO_WAIT_FOR_A_NODE = 900
"""Long enough for an autoscaler to start a GPU node."""
SECONDS_BETWEEN_REPORTS = 2
MOST_REPORTS_A_SECOND = 20
"""From the whole pool, since each costs the driver as much as a task does."""

log = logging.getLogger(__name__)


class Message(NamedTuple):
    """What a worker says about an item: one of its results, its error, or with neither, that it is done."""

    position: int
    number: int
    """Counts the messages about this item."""
    results: tuple[Any, ...] = ()
    error: Exception | None = None


def in_order(arrivals: Iterable[Message], first_wanted: Callable[[], int] = lambda: 0) -> Iterator[Message]:
    """Put messages in order, and raise an error when its turn comes. A repeated message is ignored."""
    early: dict[tuple[int, int], Message] = {}
    turn = (0, 0)
    for arrival in arrivals:
        if arrival[:2] >= turn:
            early[arrival[:2]] = arrival
        while message := early.pop(turn, None):
            if message.error:
                raise message.error
            yield message
            turn = (message.position, message.number + 1) if message.results else (message.position + 1, 0)
            turn = max(turn, (first_wanted(), 0))


class RestartingPool(Generic[Item, Result]):
    def __init__(
        self,
        make_worker: MakeWorker[Item, Result],
        items: Sequence[Item],
        pool_size: Callable[[], tuple[int, int | None]],
        may_stop_early: bool,
        needs: WorkerNeeds = ONE_CPU,
    ) -> None:
        """`pool_size` gives the workers that there is room for now, and the most to grow to, if any."""
        self._make_worker, self._items = make_worker, items
        self._pool_size, self._may_stop_early = pool_size, may_stop_early
        self._needs, self._finished = needs, 0
        self._skipped_to = 0

    def results(self) -> Generator[Result, int | None]:
        with _own_settings(), closing(self._arrivals()) as arrivals:
            for message in in_order(arrivals, lambda: self._finished):
                if not message.results:
                    self._finished += 1
                elif position := (yield message.results[0]):
                    self._finished = self._skipped_to = position
                if self._finished >= len(self._items):
                    return

    def _arrivals(self) -> Generator[Message]:
        make_worker = ray.put(self._make_worker)
        tries = Tries()  # At the first item that is not finished.
        while (first := self._finished) < len(self._items):
            tries.begin()
            try:
                # After a death the next item runs alone, to see whether it is the cause.
                yield from self._run_one_pool(make_worker, alone=tries.deaths > 0)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                if tries.count_failure():
                    log.warning("A worker was lost with its node; going on with a new pool.")
                    if not nodes_with_cpus():
                        log.warning(NO_CPUS)
                else:
                    cause = str(error).strip().splitlines()[0]
                    if tries.deaths > TRIES_ALONE and self._finished == first:
                        raise WorkersDiedError(first, cause) from None
                    log.warning("A worker was lost; going on with a new pool. %s", cause)
            if self._finished > first:
                tries = Tries()

    def _run_one_pool(self, make_worker: Any, alone: bool) -> Generator[Message]:
        if self._needs != ONE_CPU:
            _wait_for_room(self._needs)
        first = self._finished
        workers, most_workers = self._pool_size()
        size = items_in_a_task(len(self._items) - first, workers)
        count = 1 if alone else size * max(TASKS_IN_A_POOL, 2 * FEWEST_TASKS_FOR_A_WORKER * workers)
        items = list(enumerate(self._items[first : first + count], first))
        tasks = [items[at : at + size] for at in range(0, len(items), size)]
        board = SkipBoard.if_possible() if self._may_stop_early else None
        released, next_item, skipped_to = 0, first, self._skipped_to

        def release_tasks() -> None:
            nonlocal released, next_item
            # Results are too small to cause back-pressure, so behind one slow item the pool would run on.
            ahead = size * TASKS_AHEAD_FOR_A_WORKER * self._pool_size()[0]
            limit = min(self._finished + ahead, len(self._items)) if self._may_stop_early else math.inf
            next_item = max(next_item, self._skipped_to)
            while released < len(tasks) and next_item < limit:
                if board and next_item != first + released * size:
                    board.replace_task(
                        released, list(enumerate(self._items[next_item : next_item + size], next_item))
                    )
                released, next_item = released + 1, next_item + size

        release_tasks()
        ray_internals.limit_tasks(ray.data.DataContext.get_current(), lambda: released)
        sizes = min(workers, len(tasks)), min(most_workers or len(tasks), len(tasks))
        with ExitStack() as stack:
            if board:
                stack.callback(board.close)
            for arrival in stack.enter_context(
                closing(_run_actors(make_worker, tasks, board, self._needs, *sizes))
            ):
                yield arrival
                if skipped_to < self._skipped_to:
                    if not board:
                        return  # A new pool begins there.
                    board.skip_to(skipped_to := self._skipped_to)
                release_tasks()


def _wait_for_room(needs: WorkerNeeds) -> None:
    """Ray Data would wait for its first actor for ever. An empty task of that size also asks for a node."""
    if not has_node_for(needs):
        minutes = SECONDS_TO_WAIT_FOR_A_NODE // 60
        log.warning("%s, and no node has that much. The job waits for one, up to %d minutes.", needs, minutes)
    task: Any = ray.remote(num_cpus=needs.cpus, num_gpus=needs.gpus)(lambda: None)
    if waiting := ray.wait([task.remote()], timeout=SECONDS_TO_WAIT_FOR_A_NODE)[1]:
        ray.cancel(waiting[0])
        raise JobError(
            f"{needs}, and no node had that much free in {SECONDS_TO_WAIT_FOR_A_NODE} s. "
            "Give the cluster such a node, or lower its `cpus` or `gpus`."
        )


def items_in_a_task(items: int, workers: int) -> int:
    few_enough = items // (FEWEST_TASKS_FOR_A_WORKER * workers)
    return max(1, min(workers // WORKERS_FOR_EACH_ITEM_IN_A_TASK, few_enough))


class PoolActor:
    def __init__(self, make_worker: Any, workers: int, board: SkipBoard | None) -> None:
        self._board = board
        with sending_notices():
            self._worker = ray.get(make_worker)()
        self._silence = max(SECONDS_BETWEEN_REPORTS, workers / MOST_REPORTS_A_SECOND)

    def __call__(self, task: pa.Table) -> Iterator[pa.Table]:
        """Report at the end of a task, and now and then within a long one, so that the driver can stop it."""
        messages: list[Message] = []
        reported = time.monotonic()
        number, items = _unpack(task)
        if self._board:
            items = self._board.replacement(number) or items
        first_wanted = self._first_wanted()
        with sending_notices():
            for position, item in items:
                for message in self._messages(position, item) if position >= first_wanted else ():
                    messages.append(message)
                    if time.monotonic() - reported > self._silence:
                        yield _pack(messages)
                        messages, reported = [], time.monotonic()
                        if position < (first_wanted := self._first_wanted()):
                            break
        if messages:
            yield _pack(messages)

    def _first_wanted(self) -> int:
        return self._board.first_wanted() if self._board else 0

    def _messages(self, position: int, item: object) -> Iterator[Message]:
        number = 0
        try:
            for result in self._worker(item):
                yield Message(position, number, (result,))
                number += 1
        except (UserError, JobError, OSError) as error:  # It matters only if the driver gets that far.
            yield Message(position, number, error=error)
        else:
            yield Message(position, number)


def _run_actors(
    make_worker: Any,
    tasks: Sequence[object],
    board: SkipBoard | None,
    needs: WorkerNeeds,
    workers: int,
    most: int,
) -> Generator[Message]:
    """Yield messages as they come, and raise if an actor is lost. `make_worker` is in the object store."""
    descriptors = ray.data.from_items(
        list(map(pickle.dumps, enumerate(tasks))), override_num_blocks=len(tasks)
    )
    actors: list[str] = []

    def name_an_actor() -> dict[str, str]:
        actors.append(f"shardmill-worker-{secrets.token_hex(8)}")
        return {"name": actors[-1]}

    with warnings.catch_warnings(
        action="ignore", category=RayDeprecationWarning
    ):  # For the last two options.
        dataset = descriptors.map_batches(
            PoolActor,
            fn_constructor_args=(make_worker, workers, board),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=most),
            batch_size=1 if needs.gpus else None,  # A block has one row. With a GPU, Ray wants that said.
            batch_format="pyarrow",
            num_cpus=needs.cpus,
            num_gpus=needs.gpus or None,
            max_restarts=0,
            ray_remote_args_fn=name_an_actor,
        )
    batches: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    try:
        for batch in batches:
            yield from _unpack(batch)
    finally:
        batches.close()
        # Ray Data leaves its actors to the garbage collector, and until then they hold their CPUs.
        for name in actors:
            with suppress(ValueError):  # It is gone already.
                ray.kill(ray.get_actor(name))


@contextmanager
def _own_settings() -> Iterator[None]:
    """The caller may use Ray Data too, so its settings neither apply here nor change."""
    context = ray.data.DataContext()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.target_max_block_size = 1  # Send each report on at once.
    context.execution_no_progress_timeout_s = -1  # One huge document takes as long as it takes.
    # While every actor has a task waiting, double the pool.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 1.0
    context.autoscaling_config.actor_pool_max_upscaling_delta = None
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with ray.data.DataContext.current(context):
            yield
    finally:
        logger.setLevel(level)


def _pack(items: Sequence[object]) -> pa.Table:
    return pa.table({"item": [pickle.dumps(items)]})


def _unpack(table: pa.Table) -> list[Any]:
    return [item for cell in table["item"].to_pylist() for item in pickle.loads(cell)]

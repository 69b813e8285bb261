"""Work on threads, with results in order: for what waits on storage, or is compiled and free of the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """Map in order on threads. Unlike `Executor.map`, hold at most `ahead` results that nobody has taken."""
    pool = ThreadPoolExecutor(ahead)
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Cancellation(Event):
    """Tells work on another thread that nobody waits for it any more."""

    def check(self) -> None:
        if self.is_set():
            raise CancelledError


def chain_ahead(
    function: Callable[[Item], Iterable[Result]],
    items: Iterable[Item],
    threads: int,
    cancellation: Cancellation,
) -> Generator[Result]:
    """Chain the streams that a function gives for the items. Results are yielded while their stream runs.

    When this ends, in any way, it sets `cancellation`. Unless it was interrupted, it then waits for the
    threads, so that none writes behind the caller's back. One thread means the caller's own.
    """
    if threads == 1:
        for item in items:
            yield from function(item)
        return

    def start(item: Item) -> Iterator[Result]:
        results: SimpleQueue[tuple[Result] | None] = SimpleQueue()

        def produce() -> None:
            for result in function(item):
                results.put((result,))

        def consume() -> Iterator[Result]:
            while held := results.get():
                yield from held
            future.result()

        future = pool.submit(produce)
        future.add_done_callback(lambda _: results.put(None))
        return consume()

    pool, is_interrupted = ThreadPoolExecutor(threads), False
    running: deque[Iterator[Result]] = deque()
    try:
        for item in items:
            running.append(start(item))
            if len(running) > threads:
                yield from running.popleft()
        while running:
            yield from running.popleft()
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        cancellation.set()
        pool.shutdown(wait=not is_interrupted, cancel_futures=True)

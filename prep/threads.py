"""Threads whose results come in order. They suit work that waits for storage, or that releases the GIL."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_own = threading.local()
"""Holds `cancelled`, an event, in the threads of `chain_ahead` and in those that they start."""


class Cancelled(BaseException):
    """Nobody waits for this thread's work any more. Like an interrupt, it is not to be caught."""


def check_cancelled() -> None:
    """Long work calls this now and then."""
    if (cancelled := _cancellation()) and cancelled.is_set():
        raise Cancelled


def pause(seconds: float) -> None:
    """Sleep, unless the work is cancelled meanwhile."""
    if not (cancelled := _cancellation()):
        time.sleep(seconds)
    elif cancelled.wait(seconds):
        raise Cancelled


def _cancellation() -> threading.Event | None:
    return getattr(_own, "cancelled", None)


def _pool(threads: int, cancelled: threading.Event | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_own, "cancelled", cancelled))


def in_background(function: Callable[[], Result]) -> Future[Result]:
    pool = _pool(1, _cancellation())
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """Map in order on threads. Unlike `Executor.map`, hold at most `ahead` results that nobody has taken."""
    pool = _pool(max(1, ahead), _cancellation())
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


def read_ahead(items: Iterator[Item], weigh: Callable[[Item], int], most: int) -> Generator[Item]:
    """Take items on another thread, until those that wait for the caller weigh `most`.

    An error is raised in its turn. When this ends, in any way, it cancels the thread and waits for it.
    """
    waiting: SimpleQueue[tuple[Item, int] | None] = SimpleQueue()
    taken: SimpleQueue[int] = SimpleQueue()
    cancelled = threading.Event()

    def produce() -> None:
        held = 0
        for item in items:
            waiting.put((item, weight := weigh(item)))
            held += weight
            while held >= most and not cancelled.is_set():
                held -= taken.get()
            check_cancelled()

    with _pool(1, cancelled) as pool:
        future = pool.submit(produce)
        future.add_done_callback(lambda _: waiting.put(None))
        try:
            while weighed := _next_unless_cancelled(waiting):
                yield weighed[0]
                taken.put(weighed[1])
            future.result()
        finally:
            cancelled.set()
            taken.put(0)


def _next_unless_cancelled(queue: SimpleQueue[Item]) -> Item:
    while True:
        check_cancelled()
        with suppress(Empty):
            return queue.get(timeout=0.1)


def chain_ahead(
    function: Callable[[Item], Iterable[Result]],
    items: Iterable[Item],
    threads: int,
    spare: int = 1,
) -> Generator[Result]:
    """Chain the streams that a function gives for the items. A result is yielded as soon as it is next.

    While one item is slow, the other threads go on with up to `spare` more items than there are threads.

    When this ends, in any way, it cancels the threads. Unless it was interrupted, it then waits for
    them, so that none writes after the caller has gone on. With one thread, it runs on the caller's.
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

    cancelled = threading.Event()
    pool, is_interrupted = _pool(threads, cancelled), False
    running: deque[Iterator[Result]] = deque()
    try:
        for item in items:
            running.append(start(item))
            if len(running) >= threads + spare:
                yield from running.popleft()
        while running:
            yield from running.popleft()
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        cancelled.set()
        pool.shutdown(wait=not is_interrupted, cancel_futures=True)

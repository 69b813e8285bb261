"""Storage calls that also work in a forked process, such as a DataLoader's worker.

The object-storage client does not survive a fork: a child that calls it hangs, and can stall its parent too.
So a forked child starts a fresh helper process, which makes the requests for it.
"""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from prep import storage
from prep.errors import JobError
from prep.machine import python_command
from prep.storage.ranged import RangedFile

BUCKETS = ("s3", "gs", "az")
REQUESTS_AT_ONCE = 16
Result = TypeVar("Result")


def call(function: Callable[..., Result], uri: str, *arguments: object) -> Result:
    """Call a function that reads from `uri`: in the helper process if this one cannot do it."""
    helper = _helper_for(uri)
    return helper.call(function, uri, *arguments) if helper else function(uri, *arguments)


def open_file(entry: storage.Entry, expected: Sequence[tuple[int, int]] = ()) -> BinaryIO:
    if _helper_for(entry.uri):
        return RangedFile(partial(call, storage.read, entry.uri), entry.size, expected).buffered()
    return storage.open_file(entry, expected)


class _HelperProcess:
    """Starts on the first call, and ends when the process that started it does."""

    def __init__(self) -> None:
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        future: Future[Result] = Future()
        with self._lock:
            self._process = process = self._process or self._start()
            assert process.stdin
            self._waiting[number := next(self._numbers)] = future
            with suppress(BrokenPipeError):  # `_listen` reports that the helper has ended.
                process.stdin.write(pickle.dumps((number, function, arguments)))
                process.stdin.flush()
        return future.result()

    def _start(self) -> subprocess.Popen[bytes]:
        command = python_command(f"from {__name__} import serve; serve()")
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C does not print a second traceback.
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        threading.Thread(target=self._listen, args=[process.stdout], daemon=True).start()
        return process

    def _listen(self, answers: BinaryIO) -> None:
        try:
            while True:
                number, result, error = pickle.load(answers)
                future = self._waiting.pop(number)
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
        except Exception as cause:
            with self._lock:
                for future in self._waiting.values():
                    future.set_exception(JobError(f"The process that reads the bucket has ended: {cause}"))
                self._waiting, self._process = {}, None


def serve() -> None:
    """The helper's main loop: read calls from standard input, and write their results to standard output."""
    answers, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # Whatever a library prints must not be mixed with the answers.

    def answer(number: int, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        try:
            result = function(*arguments)
            data = pickle.dumps((number, bytes(result) if isinstance(result, memoryview) else result, None))
        except Exception as error:
            data = pickle.dumps((number, None, error))
        with lock:
            answers.write(data)
            answers.flush()

    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    with suppress(EOFError):
        while True:
            pool.submit(answer, *pickle.load(sys.stdin.buffer))
    os._exit(0)  # The parent is gone, so do not wait for running requests.


_helper: _HelperProcess | None = None


def _after_fork() -> None:
    global _helper
    _helper = _HelperProcess() if "obstore" in sys.modules else None


os.register_at_fork(after_in_child=_after_fork)


def _helper_for(uri: str) -> _HelperProcess | None:
    return _helper if storage.scheme_of(uri) in BUCKETS else None

"""Starts a runner for the Python API, which must leave its caller's process as it was.

Starting or joining Ray changes signal handlers, the environment and settings that Ray reads only once, and
Ray ends the process if its head dies. So unless the caller already has a Ray, a child process is Ray's
driver. The job's steps still run here, and each call to the runner is passed to the child.
"""

import logging
import os
import pickle
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from prep.errors import JobError, UserError
from prep.machine import has_ray, python_command
from prep.recipe import Execution
from prep.runner import Pending, Runner
from ray_jobs.runners import start_runner

SECONDS_TO_STOP = 30
_RUNNER = 0
"""The child numbers the objects that it holds. The runner is the first."""
_ONE_JOB_IN_THE_CALLERS_RAY = threading.Lock()
"""A job replaces some of Ray Data's global settings, and puts them back at its end."""


@contextmanager
def start_as_guest(execution: Execution) -> Iterator[Runner]:
    if execution.mode == "inline":
        with start_runner(execution) as runner:
            yield runner
    elif has_ray():
        with _ONE_JOB_IN_THE_CALLERS_RAY, start_runner(execution) as runner:
            yield runner
    else:
        with closing(ChildRunner()) as child:
            child.ask(execution)
            yield child


class ChildRunner:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._is_waiting = False
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:  # In a session of its own, Ctrl+C reaches only this process, which then stops the child.
            self._child = subprocess.Popen(
                python_command(code),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def map(self, *arguments: Any, **options: Any) -> Generator[Any]:
        return self._results("map", arguments, options)

    def pool(self, *arguments: Any, **options: Any) -> Generator[Any, Any]:
        return self._results("pool", arguments, options)

    def start(self, *arguments: Any, **options: Any) -> Pending[Any]:
        return _InChild(self, self.ask((_RUNNER, "start", arguments, options)))

    def on_other_nodes(self, function: Callable[[], None]) -> None:
        self.call(_RUNNER, "on_other_nodes", function)

    def _results(self, method: str, arguments: object, options: object) -> Generator[Any, Any]:
        results = self.ask((_RUNNER, method, arguments, options))
        try:
            with suppress(StopIteration):
                sent = None
                while True:
                    sent = yield self.call(results, "send", sent)
        finally:
            self.release(results)

    def call(self, number: int, method: str, *arguments: object) -> Any:
        return self.ask((number, method, arguments, {}))

    def release(self, number: int) -> None:
        """If the child is busy with an interrupted call, or has failed, it closes everything as it stops."""
        if not self._is_waiting and not self._connection.closed:
            with suppress(JobError):
                self.call(number, "close")

    def ask(self, request: object) -> Any:
        data = pickle.dumps(request)
        self._is_waiting = True
        try:
            self._connection.send_bytes(data)
            while isinstance(answer := self._connection.recv(), logging.LogRecord):
                _log(answer)
        except (EOFError, ConnectionError):
            raise JobError(
                "The process that ran Ray for this job ended suddenly. If memory ran out, lower "
                "execution.workers. Finished work is kept: once the cause is gone, run the same job again."
            ) from None
        self._is_waiting = False
        value, error = answer
        if error:
            raise error
        return value

    def close(self) -> None:
        with self._child, self._connection:
            self._child.terminate()
            with suppress(Exception):  # Workers' last warnings. An interrupt may have cut a message in two.
                while self._connection.poll(SECONDS_TO_STOP):
                    if isinstance(answer := self._connection.recv(), logging.LogRecord):
                        _log(answer)
            self._child.kill()


@dataclass(frozen=True)
class _InChild:
    runner: ChildRunner
    number: int

    def wait(self, seconds: float = 0) -> bool:
        return bool(self.runner.call(self.number, "wait", seconds))

    def result(self) -> Any:
        return self.runner.call(self.number, "result")

    def close(self) -> None:
        self.runner.release(self.number)


def _log(record: logging.LogRecord) -> None:
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


def serve(descriptor: int) -> None:
    """The child's main function. It answers until it gets SIGTERM, or its parent is gone."""
    connection, lock = Connection(descriptor), threading.Lock()

    def send(message: object) -> None:
        with lock, suppress(ConnectionError):
            connection.send(message)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    for logger in map(logging.getLogger, ("prep", "ray_jobs")):
        logger.handlers, logger.propagate = [QueueHandler(SimpleNamespace(put_nowait=send))], False
        logger.setLevel(logging.INFO)
    with suppress(KeyboardInterrupt, EOFError):
        signal.signal(signal.SIGTERM, stop)
        threading.Thread(target=stop_with_parent, daemon=True).start()
        try:
            with start_runner(connection.recv()) as runner, ExitStack() as open_objects:
                send((None, None))
                _answer(connection, send, runner, open_objects)
        except Exception as error:
            send((None, error))
    os._exit(0)  # Python would wait for each of Ray's threads.


def _answer(
    connection: Connection, send: Callable[[object], None], runner: Runner, open_objects: ExitStack
) -> None:
    from ray.exceptions import RayError

    objects: list[Any] = [runner]
    while True:
        number, method, arguments, options = connection.recv()
        try:
            value = getattr(objects[number], method)(*arguments, **options)
            if number == _RUNNER and value is not None:  # A generator or a background task stays here.
                objects.append(open_objects.enter_context(closing(value)))
                value = len(objects) - 1
            send((value, None))
        except RayError:
            raise  # `start_runner` explains it.
        except Exception as error:
            if not isinstance(error, StopIteration | UserError | JobError):
                error.add_note("".join(traceback.format_exception(error)))  # Pickling drops the traceback.
            send((None, error))

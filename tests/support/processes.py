"""Starting the command in the background, and watching it."""

import os
import subprocess
import time

import psutil

from tests.support.jobs import COMMAND

PATIENCE_SECONDS = 240

_started = []


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.02)
    return result


def start(*arguments, env=(), **options):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
        **options,
    }
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], env={**os.environ, **dict(env)}, **options)
    _started.append(process)
    return process


def end_started():
    """A test that fails leaves its command running. A local Ray ends with its driver."""
    while _started:
        with _started.pop() as process:
            process.kill()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def still_running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))

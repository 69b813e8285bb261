"""Starting the command in the background, and watching it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.jobs import COMMAND

PATIENCE_SECONDS = 240

_started = []


def wait_until(condition, process=None, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.02)
    return result


def start(*arguments, env=(), command=COMMAND, **options):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
        **options,
    }
    process = subprocess.Popen([*command, *map(str, arguments)], env={**os.environ, **dict(env)}, **options)
    _started.append(process)
    return process


def path_with(folder, **programs):
    """Write these Python programs into the folder. Return a PATH that finds them, and then shardmill."""
    folder.mkdir()
    for name, source in programs.items():
        (folder / name).write_text(f"#!{sys.executable}\n{source}")
        (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])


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

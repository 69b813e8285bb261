"""Starts the runner that `execution.mode` names: threads, a cluster's Ray, or a Ray of the job's own."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import prep
from prep.machine import has_ray
from prep.recipe import Execution
from prep.runner import Runner, ThreadRunner
from ray_jobs.runners import ray_internals
from ray_jobs.runners.joining import join_cluster

SUDDEN_END = (
    "Error: The job ended suddenly. Ray ends it when this machine's raylet or the cluster's head (its GCS) "
    "dies; otherwise the job itself was killed. If memory ran out, lower execution.workers or "
    "source.block_bytes. Ray's logs are in {logs}.\n"
    "Finished work is kept: once the cause is gone, run the same command again."
)
_RESET_TERMINAL = "\r\x1b[2K\x1b[?25h"
"""Erases the progress bar, and shows the cursor again."""


@contextmanager
def start_runner(execution: Execution) -> Iterator[Runner]:
    """On Ray, use this process's own, or the cluster that RAY_ADDRESS names. Otherwise start one."""
    if execution.mode == "inline":
        yield ThreadRunner(execution.workers)
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local" and not has_ray():
        ray_internals.set_switches()
    import ray  # Only now, since Ray reads those switches when it is imported.
    from ray.exceptions import RayError

    from ray_jobs.runners.losses import ray_failed
    from ray_jobs.runners.notices import showing_notices
    from ray_jobs.runners.ray_runner import RayRunner

    can_grow = address != "local" and not ray.is_initialized()
    with ExitStack() as after_ray, ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray_internals.stop_local if address == "local" else ray.shutdown)
            # Ray puts the working directory first on its workers' path, where a user's tokenize.py does harm.
            with _working_in(Path(prep.__file__).parents[1]), _keeping_signal_handlers():
                if address == "local":
                    ray_internals.start_local(execution.workers)
                else:
                    join_cluster(address)
        # Ray may also end the process while it shuts down, before the job's own error has been printed.
        after_ray.enter_context(_last_words(SUDDEN_END.format(logs=ray_internals.logs_folder())))
        with showing_notices():
            try:
                yield RayRunner(execution.workers, can_grow)
            except RayError as error:
                raise ray_failed(str(error)) from None


@contextmanager
def _last_words(text: str) -> Iterator[None]:
    """Print this if the process ends without unwinding, as it does when Ray's C++ code calls `_exit`.

    No code of this process runs then. So a shell waits on a pipe, and prints the text once that is closed.
    """
    text = _RESET_TERMINAL + text if sys.stderr.isatty() else text
    script = 'trap "" INT TERM; read -r goodbye || printf "%s\\n" "$1" >&2'
    shell = subprocess.Popen(["sh", "-c", script, "shardmill", text], stdin=subprocess.PIPE)
    try:
        yield
    finally:
        shell.communicate(b"\n")


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Return by a descriptor, since another node on this machine may be replacing a Ray job's folder."""
    before = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
    try:
        os.chdir(folder)
        yield
    finally:
        os.fchdir(before)
        os.close(before)


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)

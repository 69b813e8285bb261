"""Timing whole commands in turns, with the peak memory of their processes."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.isolation import isolate
from tests.support.material import CACHE, seed_tiktoken_cache

PEERS = Path(__file__).with_name("peers")
SAMPLE_SECONDS = 0.5

Command = Callable[[Path], Sequence[object]]
"""Gives the arguments, for a folder to write to."""


@dataclass(frozen=True)
class Run:
    seconds: float
    driver_mb: float
    worker_mb: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.1f} s, driver {self.driver_mb:4.0f} MB, largest worker {self.worker_mb:4.0f} MB"
        )


def keep_to_this_machine() -> None:
    isolate(CACHE / "home")
    seed_tiktoken_cache()


def shardmill(*settings: str) -> Callable[[Path | str], Sequence[object]]:
    command = Path(sys.executable).with_name("shardmill")
    return lambda output: [command, "prepare", *settings, f"output.uri={output}"]


def copies(files: Sequence[Path], count: int, folder: Path) -> Path:
    folder.mkdir()
    for number in range(count):
        for file in files:
            (folder / f"{number:02}_{file.name}").symlink_to(file.resolve())
    return folder


def race(
    commands: Mapping[str, Command], rounds: int, inspect: Callable[[str, Path], None] | None = None
) -> dict[str, Run]:
    """Return each command's median run. `inspect` sees each output before it is removed."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                runs[name].append(measure(command(output := Path(folder, "out"))))
                if inspect:
                    inspect(name, output)
                shutil.rmtree(output, ignore_errors=True)
    medians = {
        name: Run(*map(statistics.median, zip(*(vars(run).values() for run in each), strict=True)))
        for name, each in runs.items()
    }
    for name, run in medians.items():
        print(
            f"{name:<34} {run}  (all: {', '.join(f'{each.seconds:.1f}' for each in runs[name])})", flush=True
        )
    return medians


def measure(arguments: Sequence[object]) -> Run:
    peaks = {"driver": 0.0, "worker": 0.0}
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error, OSError, IndexError):
                driver = psutil.Process(process.pid)
                for each in [
                    driver,
                    *(c for c in driver.children(recursive=True) if c.name().startswith("ray::")),
                ]:
                    role = "driver" if each is driver else "worker"
                    peaks[role] = max(peaks[role], _peak_mb(each.pid))

    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, arguments)), stdout=log, stderr=log)
        threading.Thread(target=watch, daemon=True).start()
        code, seconds = process.wait(), time.perf_counter() - started
        ended.set()
        if code:
            log.seek(0)
            sys.exit(f"{arguments} failed:\n{log.read()}")
    return Run(seconds, peaks["driver"], peaks["worker"])


def _peak_mb(process: int) -> float:
    """Linux keeps each process's highest resident size."""
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

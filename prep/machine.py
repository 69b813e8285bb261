"""What this process may use: its Python, a cluster, a GPU, and the cores and memory that cgroups allow."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

import psutil

GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")
"""NVIDIA's, AMD's, and any under WSL."""
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def is_cluster_attached() -> bool:
    """`ray job submit` sets RAY_ADDRESS too. With the value `local`, a job would start a Ray of its own."""
    return has_ray() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def has_ray() -> bool:
    """Whether this process is already connected to a Ray. This does not import it."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def has_gpu() -> bool:
    """The user's code may reach a GPU without torch, so torch is not asked."""
    return any(map(glob, GPU_DEVICES))


def allowed_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cpus, *(math.ceil(quota / period) for quota, period in limits)])


def allowed_memory() -> int:
    """In bytes: what is free on the machine, or a cgroup's limit if that is less."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([int(psutil.virtual_memory().available), *(limit for (limit,) in limits)])


def python_command(code: str) -> list[str]:
    """Return the command that runs this code in a new Python, which imports what this process would."""
    path = [each for each in sys.path if isinstance(each, str)]  # Imports ignore a `Path` there too.
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}\n{code}"]


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's cgroup and each one above it that sets a limit.

    Version 1 of cgroups has a tree for each controller, and -1 for no limit. Version 2 has one, and `max`.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError):  # In a container, only the topmost folder may exist.
                    words = " ".join((CGROUPS / controller / group / name).read_text() for name in names)
                    if all(map(str.isdecimal, words.split())):
                        yield list(map(int, words.split()))

"""`execution.mode=auto`: whether a job runs on Ray or inline, and on how many threads. This decides no bytes.

Ray takes some seconds to start. Threads start at once, but only one of them can run Python code at a time.
So on one machine Ray is quicker if the job has enough Python code to run, and enough cores to run it on.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from prep.machine import allowed_cpus, allowed_memory, has_gpu, is_cluster_attached
from prep.numerals import plural
from prep.recipe import Count, Execution
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.train.sample import PILOT_BYTES, shares_of_sample

SECONDS_TO_START_RAY = 6
LONG_JOB_SECONDS = 50 * SECONDS_TO_START_RAY
"""In a job this long, the start hardly counts, and Ray's workers survive a crash that would end a thread."""
BYTES_FOR_A_THREAD, BYTES_FOR_EACH_IN_A_BLOCK = 250e6, 20
"""A thread's memory: a fixed amount, and a multiple of `source.block_bytes`."""
COMPRESSION_RATIO, BYTES_IN_A_TOKEN = 3, 4


class Pace(NamedTuple):
    """Roughly what a gigabyte of text costs, on one core."""

    seconds: float
    in_python: float
    """The share of that time in which no other thread can run Python code."""


PLAIN, WITH_TRANSFORMS, WITH_USER_CODE = Pace(10, 0.3), Pace(100, 0.8), Pace(1000, 1)
MINHASH, GLOBAL_SHUFFLE = Pace(5, 0.3), Pace(4, 0.3)
"""These are added to a source's own pace."""


@dataclass(frozen=True)
class Placement:
    mode: Literal["ray", "inline"]
    workers: Count | None
    reason: str | None
    """Why `auto` has chosen this mode."""

    def apply_to(self, execution: Execution) -> Execution:
        return replace(execution, mode=self.mode, workers=self.workers)

    def __str__(self) -> str:
        where = "on Ray" if self.mode == "ray" else f"inline, on {plural(self.workers or 1, 'thread')}"
        return f"{where}, since {self.reason}" if self.reason else where


def place(job: Job) -> Placement:
    mode, workers = job.execution.mode, job.execution.workers
    threads = workers or _threads_that_fit(job)
    if mode != "auto":
        return Placement(mode, threads if mode == "inline" else workers, None)
    if is_cluster_attached():
        return Placement("ray", workers, "a cluster is attached")
    if _wants_a_gpu(job):
        return Placement("ray", workers, "the job wants a GPU")
    if _repays_rays_start(job, threads):
        return Placement("ray", workers, "the job is large enough to repay its start")
    return Placement("inline", threads, "Ray would not be quicker for this job")


def _threads_that_fit(job: Job) -> Count:
    block_bytes = max((source.settings.block_bytes for source in job.inputs), default=0)
    each = BYTES_FOR_A_THREAD + BYTES_FOR_EACH_IN_A_BLOCK * block_bytes
    return Count(max(1, min(allowed_cpus(), int(allowed_memory() / each))))


def _wants_a_gpu(job: Job) -> bool:
    services = (source.pipeline.service for source in job.inputs)
    devices = {service.resources.device for service in services if service}
    if job.mask_size:
        devices.add(job.execution.mask_device)
    is_required = "gpu" in devices or any(source.pipeline.needs.gpus for source in job.inputs)
    return is_required or ("auto" in devices and has_gpu())


def _repays_rays_start(job: Job, threads: int) -> bool:
    on_ray = on_threads = 0.0
    for source, pace, text_bytes in _work(job):
        cores, seconds = max(1, min(threads, len(source.blocks))), pace.seconds * text_bytes / 1e9
        on_ray += seconds / cores
        on_threads += seconds * max(1 / cores, pace.in_python)
    return on_ray > LONG_JOB_SECONDS or on_threads > on_ray + SECONDS_TO_START_RAY


def _work(job: Job) -> Iterator[tuple[ResolvedSource, Pace, float]]:
    """Yield each pass over a source, with the bytes of text that it takes."""
    later = [MINHASH] if job.recipe.dedup.mode == "minhash" else []
    if job.recipe.shuffle.mode == "global":
        later.append(GLOBAL_SHUFFLE)
    for source in job.sources:
        budget = source.budget.tokens or source.budget.train_tokens
        most = BYTES_IN_A_TOKEN * budget if budget and source.may_stop_early else math.inf
        text_bytes = min(_text_bytes(source), most)
        for pace in (_pace_of(source), *later):
            yield source, pace, text_bytes
    if training := job.training:
        shares = shares_of_sample(training, list(map(_text_bytes, training.sources)))
        for source, share in zip(training.sources, shares, strict=True):
            yield source, _pace_of(source), min(_text_bytes(source), PILOT_BYTES + share)


def _pace_of(source: ResolvedSource) -> Pace:
    """The user's code may take any time, and inline it gets one thread. So even a small job goes to Ray."""
    if source.settings.user_code:
        return WITH_USER_CODE
    return WITH_TRANSFORMS if source.settings.transforms else PLAIN


def _text_bytes(source: ResolvedSource) -> float:
    """Guess from the files' sizes how much text the source has."""
    stored = 0.0
    for file in source.input.files:
        is_compressed = file.compression or file.format in ("parquet", "archive")
        stored += math.inf if file.dataset else file.stored_size * (COMPRESSION_RATIO if is_compressed else 1)
    return stored

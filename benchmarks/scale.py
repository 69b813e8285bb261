"""The driver's cost, the requests and the files of jobs far larger than this machine could run.

python -m benchmarks.scale CORPUS [--jobs NAME ...] [--files N]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.commands import keep_to_this_machine
from benchmarks.encode_step import new_worker, resolved, workspace
from benchmarks.simulated import TOKENS_IN_A_BLOCK, SimulatedCluster, receipt_of
from prep.encode import step as encode_step
from prep.plan.step import Plan
from prep.plan.step import plan as plan_step
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.runner import Runner
from prep.sources.blocks import cut_blocks
from ray_jobs.runners import start_runner
from ray_jobs.runners.ray_internals import set_switches

FILES, BLOCKS_IN_A_FILE = 25_000, 40
CORES = 2000
JOBS = {
    "plain": [],
    "exact": ["dedup.mode=exact"],
    "minhash": ["dedup.mode=minhash"],
    "shuffle": ["shuffle.mode=global"],
    "shuffle+minhash": ["shuffle.mode=global", "dedup.mode=minhash"],
    "budget": ["dedup.mode=minhash", "budget.tokens={half}"],
    "best_fit": ["pack.mode=best_fit", "pack.length=2048", "output.format=parquet"],
    "mixture": [
        *("dedup.mode=minhash", "budget.tokens={half}", "source.path=null"),
        *(f"mixture.{name}.{key}" for name in "abcde" for key in ("path={web}", "weight=1")),
    ],
}


def web_job(corpus: Path, folder: str, *settings: str) -> Job:
    return resolved(f"source.path={corpus}/web", f"output.uri={folder}", "split.mode=every_nth", *settings)


def enlarged(job: Job, files: int) -> Job:
    def larger(source: ResolvedSource) -> ResolvedSource:
        model, block_bytes = source.input.files[0], source.settings.block_bytes
        entries = (
            replace(
                model.entry, uri=f"s3://bucket/data/{number:05}.parquet", size=BLOCKS_IN_A_FILE * block_bytes
            )
            for number in range(files // len(job.sources))
        )
        many = [replace(model, entry=entry, name=entry.uri[-13:]) for entry in entries]
        return replace(source, blocks=cut_blocks(many, block_bytes, job.recipe.shuffle))

    return replace(job, sources=list(map(larger, job.sources)))


def planned(job: Job, runner: Runner) -> Plan:
    """Plan with workers that give each block's receipt at once."""
    work = workspace(job, runner)
    with patch.object(encode_step, "BlockEncoder", lambda *_: lambda block: [receipt_of(block)]):
        return plan_step(job, work, encode_step.Encoder(job, work, on_receipt=lambda: None), used=None)


def simulate(corpus: Path, folder: str, name: str, files: int) -> tuple[int, int]:
    """Print what a job costs, and return its requests and its files."""
    tokens = files * BLOCKS_IN_A_FILE * TOKENS_IN_A_BLOCK
    job = web_job(corpus, folder, *(each.format(half=tokens // 2, web=corpus / "web") for each in JOBS[name]))
    started = time.process_time()
    with SimulatedCluster.standing_in(signs=bool(job.sources[0].signatures)) as cluster:
        shards = planned(enlarged(job, files), cluster).shards
        cluster.write_and_clean_up(shards)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{name}, {tokens:.2e} tokens, {len(shards):,} shards: {cluster.requests:,} requests, "
        f"{cluster.files_made:,} scratch files ({cluster.most_files:,} at once); "
        f"driver {seconds:.1f} s, {peak * 1024 / 1e6:,.0f} MB",
        flush=True,
    )
    return cluster.requests, cluster.files_made


def block_seconds(job: Job) -> float:
    """Return what a full block costs a warm worker that reads from a local disk: as little as it can."""
    (source,) = job.sources
    encoder = new_worker(job)
    for _ in range(2):
        started = time.process_time()
        stored = sum(receipt.reading.stored_bytes for block in source.blocks for receipt in encoder(block))
        seconds = time.process_time() - started
        job.scratch.end(job.identity.fingerprint, keep=False)
    return seconds * source.settings.block_bytes / stored


def task_seconds(job: Job, size: int) -> float:
    """Return the driver's CPU time for a further task of so many blocks, on real Ray Data."""
    from ray_jobs.runners import pool

    seconds = {}
    with start_runner(job.execution) as runner, patch.object(pool, "items_in_a_task", lambda *_: size):
        for tasks in (20, 40, 440):
            large, started = enlarged(job, tasks * size // BLOCKS_IN_A_FILE), time.process_time()
            planned(large, runner)
            seconds[tasks] = time.process_time() - started
    return (seconds[440] - seconds[40]) / 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["plain", "shuffle+minhash"])
    parser.add_argument("--files", type=int, default=FILES, help="of the larger input; 25,000 are 15T tokens")
    arguments = parser.parse_args()
    corpus = arguments.corpus
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.jobs:
            sizes = [(corpus, folder, name, files) for files in (arguments.files // 10, arguments.files)]
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
                small, large = processes.starmap(simulate, sizes, chunksize=1)
            print(f"{name}: requests grow {large[0] / small[0]:.1f} times, files {large[1] / small[1]:.1f}")
        if "plain" not in arguments.jobs:
            return
        set_switches()
        from ray_jobs.runners.pool import items_in_a_task

        job, size = web_job(corpus, folder), items_in_a_task(FILES * BLOCKS_IN_A_FILE, CORES)
        block, task = block_seconds(job), task_seconds(job, size)
        print(f"a block takes a worker {block:.3f} s; a task of {size} takes the driver {task * 1e3:.1f} ms")
        print(f"one driver keeps {size * block / task:,.0f} cores busy")


if __name__ == "__main__":
    main()

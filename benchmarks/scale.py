"""What the driver costs on a job far larger than this machine could run. The workers are simulated.

python -m benchmarks.scale CORPUS
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.commands import keep_to_this_machine
from prep.job import Job, resolve
from prep.landmarks import Landmarks
from prep.parts.encoder import BlockEncoder
from prep.parts.part import Reading
from prep.parts.receipt import BlockReceipt, Counts
from prep.sources.blocks import Block, cut_blocks
from ray_jobs.config.compose import compose
from ray_jobs.progress import Progress
from ray_jobs.runners import start_runner
from ray_jobs.runners.inline import InlineRunner
from ray_jobs.runners.local import set_switches
from ray_jobs.steps import Attempt

FILES, BLOCKS_IN_A_FILE, TOKENS_IN_A_BLOCK = 25_000, 40, 15_000_000
CORES = 2000


def resolved(corpus: Path, folder: str) -> Job:
    (settings,) = compose([f"source.path={corpus}/web", f"output.uri={folder}", "split.mode=every_nth"])
    return resolve(settings.recipe, settings.execution)


def enlarged(job: Job, files: int) -> Job:
    (feed,) = job.feeds
    model, block_bytes = feed.input.files[0], feed.source.block_bytes
    entries = (
        replace(model.entry, uri=f"s3://bucket/data/{number:05}.parquet", size=BLOCKS_IN_A_FILE * block_bytes)
        for number in range(files)
    )
    many = [replace(model, entry=entry, name=entry.uri[-13:]) for entry in entries]
    return replace(job, feeds=[replace(feed, blocks=cut_blocks(many, block_bytes, job.recipe.shuffle))])


def receipt_of(block: Block) -> BlockReceipt:
    counts = Counts(10_000, TOKENS_IN_A_BLOCK, 4 * TOKENS_IN_A_BLOCK)
    sums, reading = np.full(100, TOKENS_IN_A_BLOCK // 100), Reading(True, 10_000, block.stored_bytes, 0)
    return BlockReceipt(f"{block.index:032x}-0", counts, sums, "train", block.index, 0, reading, reused=False)


class InstantRunner(InlineRunner):
    def encode(self, encoding: object, blocks: Sequence[Block], *_: object) -> Iterator[BlockReceipt]:
        yield from map(receipt_of, blocks)


def plan(corpus: Path, folder: str, files: int) -> None:
    job = resolved(corpus, folder)
    started = time.process_time()
    job = enlarged(job, files)
    shards = Attempt(job, InstantRunner(job.execution), Progress(), trusts_stored=True).plan().shards
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"planner: {sum(shard.tokens for shard in shards):.2e} tokens, {len(job.feeds[0].blocks):,} blocks, "
        f"{len(shards):,} shards: {seconds:.1f} s, {peak * 1024 / 1e6:,.0f} MB"
    )


def block_seconds(job: Job) -> float:
    """Return what a full block costs a warm worker that reads from a local disk: as little as it can."""
    (feed,) = job.feeds
    encoder = BlockEncoder(replace(job.encoding(feed), landmarks=Landmarks()))
    for _ in range(2):
        started = time.process_time()
        stored = sum(receipt.reading.stored_bytes for block in feed.blocks for receipt in encoder(block))
        seconds = time.process_time() - started
        job.scratch.remove(set)
    return seconds * feed.source.block_bytes / stored


def task_seconds(job: Job, size: int) -> float:
    """Return the driver's CPU time for a further task of so many blocks, on real Ray Data."""
    from ray_jobs.runners import pool, rounds

    class InstantActor(pool.EncodeActor):
        def __init__(self, *_: Any) -> None:
            self._encoder, self._silence = lambda block: [receipt_of(block)], float("inf")

    seconds = {}
    with start_runner(job.execution) as runner, ExitStack() as patches:
        patches.enter_context(patch.object(pool, "EncodeActor", InstantActor))
        patches.enter_context(patch.object(rounds, "blocks_in_a_task", lambda *_: size))
        for tasks in (20, 40, 440):
            large, started = enlarged(job, tasks * size // BLOCKS_IN_A_FILE), time.process_time()
            Attempt(large, runner, Progress(), trusts_stored=True).plan()
            seconds[tasks] = time.process_time() - started
    return (seconds[440] - seconds[40]) / 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    corpus = parser.parse_args().corpus
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        for files in (FILES // 10, FILES):
            process = multiprocessing.get_context("spawn").Process(target=plan, args=(corpus, folder, files))
            process.start()
            process.join()
        set_switches()
        from ray_jobs.runners.rounds import blocks_in_a_task

        job, size = resolved(corpus, folder), blocks_in_a_task(FILES * BLOCKS_IN_A_FILE, CORES)
        block, task = block_seconds(job), task_seconds(job, size)
        print(f"a block takes a worker {block:.3f} s; a task of {size} takes the driver {task * 1e3:.1f} ms")
        print(f"one driver keeps {size * block / task:,.0f} cores busy")


if __name__ == "__main__":
    main()

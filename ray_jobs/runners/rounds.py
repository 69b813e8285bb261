"""Feeding blocks to pools, round after round, until the stream is whole.

A round ends when its blocks are done or a worker is lost. The next one begins at the first block that the
stream still lacks, with a pool that fits the cluster as it is then; what was stored meanwhile is found again.
"""

import logging
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import ray
from ray.exceptions import RayError, RayTaskError

from prep.errors import JobError
from prep.layout.ledger import in_stream_order
from prep.parts.encoder import Encoding
from prep.parts.receipt import BlockReceipt, Failure
from prep.sources.blocks import Block
from prep.sources.row_numbers import describe_block
from ray_jobs.runners.pool import Horizon, run_pool

WORKERS_FOR_EACH_BLOCK_IN_A_TASK = 8
"""A task costs the driver about 10 ms, so the more workers it serves, the more blocks a task must hold."""
FEWEST_TASKS_FOR_A_WORKER = 4
"""So that the workers finish together."""
TASKS_AHEAD_FOR_A_WORKER = 2
TASKS_IN_A_ROUND = 4096
"""Ray Data stores all descriptors before it starts."""
TRIES_ALONE = 2

log = logging.getLogger(__name__)


class Rounds:
    def __init__(
        self,
        encoding: Encoding,
        blocks: Sequence[Block],
        first: int,
        pool_size: Callable[[], tuple[int, int | None]],
        may_stop_early: bool,
    ) -> None:
        """`pool_size` gives the workers that there is room for now, and the most to grow to, if any."""
        self._encoding, self._blocks, self._pool_size = encoding, blocks, pool_size
        self._may_stop_early = may_stop_early
        self._needed = first

    def receipts(self) -> Generator[BlockReceipt]:
        with closing(self._arrivals()) as arrivals:
            for receipt in in_stream_order(arrivals, self._needed):
                self._needed = receipt.block + receipt.reading.is_last
                yield receipt

    def _arrivals(self) -> Generator[BlockReceipt | Failure]:
        shared = ray.put(self._encoding)
        fruitless = 0
        while (first := self._needed) < len(self._blocks):
            try:
                # After a round that gained nothing, the needed block runs alone, to see if it is the cause.
                yield from self._round(shared, alone=fruitless > 0)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                cause = str(error).strip().splitlines()[0]
                if fruitless == TRIES_ALONE and self._needed == first:
                    where = describe_block(self._blocks[first], self._encoding.steps.source)
                    raise JobError(
                        f"Each worker that took {where} died ({cause}). If memory ran out, lower "
                        "source.block_bytes or execution.workers; else look at those records."
                    ) from None
                log.warning("A worker was lost; going on with a new pool. %s", cause)
            fruitless = fruitless + 1 if self._needed == first else 0

    def _round(self, shared: object, alone: bool) -> Generator[BlockReceipt | Failure]:
        first = self._needed
        workers, most_workers = self._pool_size()
        size = blocks_in_a_task(len(self._blocks) - first, workers)
        count = 1 if alone else size * max(TASKS_IN_A_ROUND, 2 * FEWEST_TASKS_FOR_A_WORKER * workers)
        blocks = self._blocks[first : first + count]
        tasks = [blocks[at : at + size] for at in range(0, len(blocks), size)]

        def horizon() -> float:
            if not self._may_stop_early:
                return math.inf
            return (self._needed - first) // size + TASKS_AHEAD_FOR_A_WORKER * self._pool_size()[0]

        sizes = min(workers, len(tasks)), min(most_workers or len(tasks), len(tasks))
        limit = Horizon(horizon())
        with closing(run_pool(shared, tasks, *sizes, limit)) as arrivals:
            for arrival in arrivals:
                yield arrival
                limit.tasks = horizon()


def blocks_in_a_task(blocks: int, workers: int) -> int:
    return max(
        1, min(workers // WORKERS_FOR_EACH_BLOCK_IN_A_TASK, blocks // (FEWEST_TASKS_FOR_A_WORKER * workers))
    )

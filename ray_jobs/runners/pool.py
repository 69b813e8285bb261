"""The encode step on Ray Data: descriptors of blocks go to a pool of actors, and receipts come back."""

import logging
import pickle
import secrets
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import ray
import ray.data
from ray.data._internal.execution import backpressure_policy as backpressure
from ray.data._internal.execution import streaming_executor
from ray.util.annotations import RayDeprecationWarning

from prep.parts.encoder import BlockEncoder
from prep.parts.receipt import BlockReceipt, Failure
from prep.sources.blocks import Block
from ray_jobs.runners.capacity import Capacity

SECONDS_BETWEEN_REPORTS = 2
MOST_REPORTS_A_SECOND = 20
"""From the whole pool, since each costs the driver as much as a task."""


class EncodeActor:
    def __init__(self, encoding: Any, workers: int) -> None:
        self._encoder = BlockEncoder(ray.get(encoding))
        self._silence = max(SECONDS_BETWEEN_REPORTS, workers / MOST_REPORTS_A_SECOND)

    def __call__(self, task: pa.Table) -> Iterator[pa.Table]:
        """Report at the task's end, and now and then within a long one, so that a budget can stop it."""
        receipts: list[BlockReceipt | Failure] = []
        reported = time.monotonic()
        for block in _unpack(task):
            for receipt in self._encoder(block):
                receipts.append(receipt)
                if time.monotonic() - reported > self._silence:
                    yield _pack(receipts)
                    receipts, reported = [], time.monotonic()
        if receipts:
            yield _pack(receipts)


@dataclass
class Horizon:
    """How many tasks the pool may have begun. The driver moves it while the pool runs.

    Receipts are too small to cause back-pressure, so one slow block would let the pool run far past a budget.
    """

    tasks: float

    def policy(self) -> type[backpressure.BackpressurePolicy]:
        horizon = self

        class WithinHorizon(backpressure.BackpressurePolicy):
            def can_add_input(self, op: Any) -> bool:
                return bool(op.metrics.num_tasks_submitted < horizon.tasks)

        return WithinHorizon


def run_pool(
    encoding: Any, tasks: Sequence[Sequence[Block]], workers: int, most_workers: int, horizon: Horizon
) -> Generator[BlockReceipt | Failure]:
    """Yield receipts as they come. `encoding` is a reference into the object store. A lost actor raises."""
    _configure(ray.data.DataContext.get_current(), horizon)
    descriptors = ray.data.from_items([pickle.dumps(task) for task in tasks], override_num_blocks=len(tasks))
    actors: list[str] = []

    def name_an_actor() -> dict[str, str]:
        actors.append(f"shardmill-encoder-{secrets.token_hex(8)}")
        return {"name": actors[-1]}

    with warnings.catch_warnings(action="ignore", category=RayDeprecationWarning):  # About the last two.
        dataset = descriptors.map_batches(
            EncodeActor,
            fn_constructor_args=(encoding, workers),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=most_workers),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=1,
            # Ray would restart an actor for ever, and wait for ever if its node is gone.
            max_restarts=0,
            ray_remote_args_fn=name_an_actor,
        )
    batches: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    try:
        with patch.object(streaming_executor, "create_cluster_autoscaler", lambda *_, **__: Capacity()):
            for batch in batches:
                yield from _unpack(batch)
    finally:
        batches.close()
        _end(actors)


def _end(actors: Sequence[str]) -> None:
    """Ray Data leaves its actors to the garbage collector, and until that comes they hold their CPUs."""
    for name in actors:
        with suppress(ValueError):  # It is gone already.
            ray.kill(ray.get_actor(name))


def _configure(context: ray.data.DataContext, horizon: Horizon) -> None:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.target_max_block_size = 1  # Send each report on at once.
    context.execution_no_progress_timeout_s = -1  # One huge document takes as long as it takes.
    # While every actor has a task waiting, double the pool.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 1.0
    context.autoscaling_config.actor_pool_max_upscaling_delta = None
    policies = [*backpressure.ENABLED_BACKPRESSURE_POLICIES, horizon.policy()]
    context.set_config(backpressure.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)


def _pack(items: Sequence[object]) -> pa.Table:
    return pa.table({"item": [pickle.dumps(items)]})


def _unpack(table: pa.Table) -> list[Any]:
    return [item for cell in table["item"].to_pylist() for item in pickle.loads(cell)]

"""What the funnel and `output.dropped` cost an inline job on one thread, in CPU time.

python -m benchmarks.dropped CORPUS
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from prep.encode.texts import TextKeeping
from prep.job.steps import run
from prep.parts.funnel import Funnel
from prep.progress import Progress
from prep.publish import details
from prep.transforms.tracing import Tracer
from ray_jobs.config.compose import compose
from ray_jobs.runners import start_runner
from tests.support.material import GPT2

ROUNDS = 3
FILTER = "source.filter.min_characters=2500"
JOBS = {"plain": [], "a filter": [FILTER], "a filter and de-duplication": [FILTER, "dedup.mode=exact"]}
MODES = ("none", "sample", "all")
FUNNEL_CODE = [(Tracer, "follow"), (TextKeeping, "as_stored"), (Funnel, "of"), (details, "find_examples")]


class FunnelClock:
    """Times the funnel's own code, since the noise between two whole jobs is larger than that."""

    def __init__(self, patches: ExitStack) -> None:
        self.seconds, trace = 0.0, self._timed(Tracer.run)

        def without_the_steps(tracer: Tracer, steps: list[tuple[str, Any]], records: object) -> Any:
            return trace(tracer, [(name, self._timed(step, sign=-1)) for name, step in steps], records)

        patches.enter_context(patch.object(Tracer, "run", without_the_steps))
        for owner, name in FUNNEL_CODE:
            patches.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))

    def _timed(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def timed(*arguments: object) -> Any:
            began = time.process_time()
            result = function(*arguments)
            self.seconds += sign * (time.process_time() - began)
            return result

        return timed


def measure(settings: list[str]) -> tuple[float, float]:
    """Return the job's CPU seconds, and the funnel's share of them."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        (job,) = compose([*settings, f"output.uri={folder}"])
        clock, began = FunnelClock(patches), time.process_time()
        run(job.recipe, job.execution, start_runner, Progress())
        seconds = time.process_time() - began
        return seconds, clock.seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    common = [f"source.path={parser.parse_args().corpus / 'web'}", f"tokenizer.name={GPT2}"]
    common += ["execution.mode=inline", "execution.workers=1"]
    measure(common)  # The first job also imports and loads the compiled code.
    for name, settings in JOBS.items():
        rounds = [
            [measure([*common, *settings, f"output.dropped={mode}"]) for mode in MODES] for _ in range(ROUNDS)
        ]
        seconds, shares = np.median(rounds, axis=0).T
        times = ", ".join(f"{mode} {each:.2f} s" for mode, each in zip(MODES, seconds, strict=True))
        print(f"{name}: the funnel is {shares[0]:.1%} of the job; output.dropped: {times}", flush=True)


if __name__ == "__main__":
    main()

"""What each command does. Each imports what it needs when it runs, so that `--help` is instant."""

import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prep.version import VERSION
from ray_jobs.terminal.text import say, say_table

if TYPE_CHECKING:
    from prep.recipe import SplitName

Result = Mapping[str, object]
"""Each command prints its text for people, and returns what `--json` prints."""


def prepare(arguments: Sequence[str]) -> Result:
    from ray_jobs.config.compose import compose

    started = time.monotonic()
    jobs = compose(arguments)

    from prep import storage
    from prep.job.steps import run
    from prep.progress import Progress
    from ray_jobs.results import output_result
    from ray_jobs.runners import start_runner
    from ray_jobs.terminal.live import showing
    from ray_jobs.terminal.summary import show_output

    results = []
    for settings in jobs:
        with showing(progress := Progress()):
            manifest = run(settings.recipe, settings.execution, start_runner, progress)
        uri = storage.absolute(settings.execution.output_uri)
        show_output(uri, manifest, time.monotonic() - started)
        results.append(output_result(uri, manifest))
        started = time.monotonic()
    return _as_one(results, arguments)


def plan(arguments: Sequence[str]) -> Result:
    from ray_jobs.config.compose import compose

    jobs = compose(arguments)

    from prep.job.estimate import estimate_job
    from ray_jobs.results import plan_result
    from ray_jobs.terminal.estimate import show_estimate

    results = []
    for settings in jobs:
        estimate = estimate_job(settings.recipe, settings.execution)
        show_estimate(estimate)
        results.append(plan_result(estimate))
    return _as_one(results, arguments)


def compare(arguments: Sequence[str], sample_bytes: int) -> Result:
    from ray_jobs.comparison import compare_tokenizers

    return compare_tokenizers(arguments, sample_bytes)


def _as_one(results: Sequence[Result], arguments: Sequence[str]) -> Result:
    from ray_jobs.config.overrides import SWEEP_FLAGS

    return results[0] if len(results) == 1 and not SWEEP_FLAGS & {*arguments} else {"jobs": results}


def recipes(config_dirs: Sequence[Path]) -> Result:
    from ray_jobs import config

    say_table(list((described := config.recipes(*config_dirs)).items()))
    return {"recipes": described}


def inspect(uri: str, split: "SplitName", at: int | None, context: int) -> Result:
    from ray_jobs import inspection

    return inspection.inspect(uri, split, at, context)


def inspect_id(uri: str, id_: str) -> Result:
    from ray_jobs import inspection

    return inspection.inspect_id(uri, id_)


def inspect_step(flags: Namespace) -> Result:
    from ray_jobs import step_inspection

    return step_inspection.inspect_step(flags)


def verify(uri: str, samples: int, on_ray: bool, run_function: bool) -> Result:
    from ray_jobs.runners import start_runner
    from ray_jobs.verification import show_verification, verify_output

    result = verify_output(uri, samples, start_runner if on_ray else None, run_function)
    show_verification(uri, result)
    return result


def version() -> Result:
    say(f"shardmill {VERSION}")
    return {"version": VERSION}

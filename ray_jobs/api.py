"""`shardmill.prepare`, `plan` and `verify`: the commands as functions, for a process that is not ours."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prep import storage
from prep.errors import UserError
from prep.job.data import copies_of, naming_data, with_data
from prep.job.estimate import estimate_job
from prep.job.steps import run
from prep.loader.output import Output
from prep.numerals import plural
from prep.progress import Progress
from ray_jobs.config.keywords import compose_keywords
from ray_jobs.results import PlanResult, VerifyResult, plan_result
from ray_jobs.runners.guest import start_as_guest
from ray_jobs.terminal.live import showing
from ray_jobs.terminal.summary import warn_about
from ray_jobs.verification import remedy_for, verify_output

MOST_BAD_FILES_NAMED = 20
PARALLELISM = "TOKENIZERS_PARALLELISM"

log = logging.getLogger(__name__)


@contextmanager
def _keeping_parallelism() -> Iterator[None]:
    """A job switches off the threads of `tokenizers`, but the caller may want them afterwards."""
    was_set = PARALLELISM in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(PARALLELISM, None)


@_keeping_parallelism()
def prepare(
    recipe: str | os.PathLike[str] = "text", **keys: Mapping[str, Any] | Sequence[str | os.PathLike[str]]
) -> Output:
    """Run a job, and open its output. After a stop, the same call goes on from there.

    `recipe` is a recipe's name, or a YAML file. Each keyword is a group of the config, with its keys as a
    dict: `source={"path": "corpus/"}`. `source={"data": x}` takes data that is already in Python.
    `after` takes a list of earlier outputs.
    """
    settings, data = compose_keywords(recipe, keys)
    execution = settings.execution
    uri = storage.absolute(execution.output_uri)
    with showing(progress := Progress()), copies_of(data, execution) as folder:
        manifest = run(with_data(settings.recipe, data, folder), execution, start_as_guest, progress)
    warn_about(uri, manifest)
    return Output(uri, manifest)


@_keeping_parallelism()
def plan(
    recipe: str | os.PathLike[str] = "text", **keys: Mapping[str, Any] | Sequence[str | os.PathLike[str]]
) -> PlanResult:
    """Check a job, and estimate its output from a sample. This takes the arguments of `prepare`."""
    settings, data = compose_keywords(recipe, keys)
    with tempfile.TemporaryDirectory() as folder, naming_data(folder):
        estimate = estimate_job(with_data(settings.recipe, data, folder), settings.execution)
    for warning in estimate.warnings:
        log.warning(warning)
    return plan_result(estimate)


@_keeping_parallelism()
def verify(
    output: str | os.PathLike[str], *, samples: int = 32, ray: bool = False, run_function: bool = False
) -> VerifyResult:
    """Check a finished output. A bad file raises `UserError`, so that no caller can overlook it."""
    if not isinstance(samples, int) or samples < 0:
        raise UserError(f"samples={samples!r} is not valid: it takes a whole number, 0 or more.")
    result = verify_output(os.fspath(output), samples, start_as_guest if ray else None, run_function)
    for warning in result["warnings"]:
        log.warning(warning)
    if faults := result["faults"]:
        named = [f"  {name}: {faults[name]}" for name in faults][:MOST_BAD_FILES_NAMED]
        title = f"{result['uri']} has {plural(len(faults), 'bad file')}. {remedy_for(faults)}"
        raise UserError("\n".join([title, *named]))
    return result

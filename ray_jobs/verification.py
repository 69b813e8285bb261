"""`shardmill verify`: where its checks run, and what it prints. `prep.verify` has the checks."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from prep import storage
from prep.filenames import MANIFEST
from prep.numerals import plural
from prep.output.manifest import DamagedManifestError, Manifest
from prep.parts.workspace import SharedStorageCheck
from prep.recipe import Execution
from prep.runner import Runner, ThreadRunner
from ray_jobs.results import VerifyResult
from ray_jobs.terminal.text import (
    say,
    say_table,
    tell,
)

if TYPE_CHECKING:
    from prep.job.setup import StartRunner

FILES_AT_ONCE = 4


def verify_output(
    uri: str, samples: int, start_ray: "StartRunner | None", run_function: bool
) -> VerifyResult:
    from prep.verify import (  # It loads the compiler, which `prepare` and `plan` may not need.
        Findings,
        verify,
    )

    output_uri = storage.absolute(uri)
    try:
        manifest = Manifest.load(output_uri)
        with _runner(output_uri, start_ray) as runner:
            findings = verify(output_uri, manifest, samples, runner, run_function)
    except DamagedManifestError as error:
        findings = Findings({MANIFEST: error.fault})
    return {
        "uri": storage.shown(output_uri),
        "faults": dict(sorted(findings.faults.items())),
        "warnings": findings.warnings,
        "coverage": findings.coverage,
    }


def show_verification(uri: str, result: VerifyResult) -> None:
    for warning in result["warnings"]:
        tell(f"Warning: {warning}")
    if faults := result["faults"]:
        for name in faults:
            tell(f"{name}: {faults[name]}")
        tell(f"{plural(len(faults), 'bad file')}. {remedy_for(faults)}")
        return
    manifest = Manifest.load(storage.absolute(uri))
    holds = plural(manifest.tokens(), "token")
    if manifest.recipe.train_tokenizer.only:
        holds = f"a tokenizer of {plural(manifest.tokenizer['id_limit'], 'id')}"
    say(f"{uri} is whole: {plural(len(manifest.files), 'file')}, {holds}.")
    if result["coverage"]:
        say_table(list(result["coverage"].items()))


def remedy_for(faults: Collection[str]) -> str:
    if MANIFEST in faults:  # Without it, the job would not know the other files for its own.
        return "Run the job again, into an empty folder."
    return f"Remove {'them' if len(faults) > 1 else 'it'}, and run the job again."


@contextmanager
def _runner(output_uri: str, start_ray: "StartRunner | None") -> Iterator[Runner]:
    if not start_ray:
        yield ThreadRunner(FILES_AT_ONCE)
        return
    with start_ray(Execution(mode="ray")) as runner:
        runner.on_other_nodes(SharedStorageCheck({"The output": storage.join(output_uri, MANIFEST)}))
        yield runner

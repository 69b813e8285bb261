"""What a job sets up before its steps, and what it removes after them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from prep import storage
from prep.encode.step import encoding_of
from prep.filenames import MANIFEST
from prep.job.placement import place
from prep.parts.part import narrowest_dtype
from prep.parts.workspace import SharedStorageCheck, Workspace
from prep.progress import Progress
from prep.recipe import Execution
from prep.resolve.step import Job
from prep.runner import Runner
from prep.threads import in_background
from prep.transforms.classifier.store import write_marker
from prep.write.step import mask_task

StartRunner = Callable[[Execution], AbstractContextManager[Runner]]
MOST_BLOCKS_FOR_THE_DRIVER = 2000
"""A larger job's scratch is emptied by its workers, before they go. `clean_up` then finds little."""


@contextmanager
def open_workspace(job: Job, start_runner: StartRunner, progress: Progress) -> Iterator[Workspace]:
    """Start the runner, and confirm that its nodes see the input, the output and scratch."""
    fingerprint, marker = job.identity.fingerprint, begin_scratch(job)
    inputs = {f"{each.key}.path": file.entry.uri for each in job.inputs for file in each.input.files[-1:]}
    inputs |= {f"after[{at}]": storage.join(each.uri, MANIFEST) for at, each in enumerate(job.earlier)}
    models = [model for each in job.inputs for model in each.pipeline.served_models.values()]
    markers = [write_marker(job.scores_uri, model) for model in models]
    scores = {"scores.uri": markers[0]} if markers else {}
    check = SharedStorageCheck({"output.uri": job.lease.uri, "scratch.uri": marker, **scores, **inputs})
    progress.begin("start")
    progress.placement = str(placement := place(job))
    # Testing the tokenizer may have to compile the kernel. Ray starts meanwhile.
    engine = in_background(lambda: job.engine if job.tokenizes else None)
    with start_runner(placement.apply_to(job.execution)) as runner:
        engine.result()
        runner.on_other_nodes(check)
        dtype = narrowest_dtype(job.tokenizer.id_limit).name
        yield Workspace(fingerprint, job.scratch, check, dtype, runner, progress)
        if sum(len(source.blocks) for source in job.sources) > MOST_BLOCKS_FOR_THE_DRIVER:
            job.lease.check()
            job.scratch.sweep(fingerprint, job.execution.keep_scratch, runner)


def begin_scratch(job: Job) -> str:
    """List the stored work that the job may use, or discard it if it is forced. Return a marker file."""
    fingerprint = job.identity.fingerprint
    marker = job.scratch.file(fingerprint, "marker")
    with storage.explain_write_errors(job.scratch.uri, "scratch.uri"):
        if job.execution.force:
            # The claim comes second: it makes an unforced run continue, with whatever parts there are.
            discard_work(job)
            job.output.claim(job.lease, fingerprint, names=[])
        job.scratch.begin(fingerprint, partial(_reusable_work, job), job.execution.keep_scratch)
        storage.write(marker, b"", durable=False)
    return marker


def _reusable_work(job: Job) -> Iterator[str]:
    """Yield the fingerprints of the blocks and the mask. Another job may need the same ones."""
    if job.training and not job.trained_on:  # Those depend on the tokenizer. Its counts of words come first.
        yield job.training.key
        return
    for source in job.sources:
        yield from map(encoding_of(job, source).key, source.blocks)
    if task := mask_task(job):
        yield task.key


def discard_work(job: Job) -> None:
    """Remove the job's parts, and all that was made from them, so that a rerun encodes everything again."""
    job.scratch.discard({job.identity.fingerprint, *_reusable_work(job)})


def clean_up(job: Job) -> None:
    job.lease.check()  # If another run has taken over, the staged files and the scratch are its own.
    job.scratch.end(job.identity.fingerprint, job.execution.keep_scratch)
    job.output.tidy()

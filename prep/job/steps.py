"""A job in five steps: resolve, encode, plan, write, publish. Each has a package of its name.

A job that trains a BPE does so between the first two, in the package `train`.
"""

import logging
from contextlib import closing
from dataclasses import replace

from prep.encode.step import Encoder
from prep.errors import KernelFaultError
from prep.job.kernel_faults import record_kernel_fault, refuse_a_wrong_kernel
from prep.job.setup import StartRunner, begin_scratch, clean_up, open_workspace
from prep.loader.index import length_reader
from prep.output.lease import holding
from prep.output.manifest import Manifest
from prep.output.trainers import unsuitable_shards
from prep.parts.payload import DamagedPartError
from prep.parts.workspace import NotSharedError, Workspace
from prep.plan.step import plan
from prep.progress import Progress
from prep.publish.step import publish
from prep.recipe import Execution, Recipe
from prep.resolve.step import Job, resolve
from prep.resolve.validation import moving_validation
from prep.write.step import start_mask, write

log = logging.getLogger(__name__)


def run(recipe: Recipe, execution: Execution, start_runner: StartRunner, progress: Progress) -> Manifest:
    progress.begin("resolve")
    if execution.push_dataset:
        from prep.publish.hub import check_dropped, check_push, prepare_push, push  # It is slow to import.

        check_dropped(recipe, execution.push_private)
        check_push(execution.push_dataset, execution.push_private)  # Resolving may train a tokenizer.
    job = resolve(recipe, execution)
    for warning in moving_validation(recipe, job.sources):
        log.warning(warning)
    if job.output.has_unfinished_swap():
        with holding(job.lease):
            log.info("An earlier run was stopped while it replaced this output. Finishing that first.")
            job.output.finish_swap(job.lease)
    manifest = job.finished()
    if execution.push_dataset:
        prepare_push(execution.push_dataset, execution.push_private)
    if manifest:
        log.info("This job is already done; nothing was written.")
    if not manifest or not job.output.is_tidy():
        with holding(job.lease):
            # Another run may have finished the job while this one waited for the lease.
            manifest = job.finished() or _make(job, start_runner, progress)
            clean_up(job)
    for warning in unsuitable_shards(execution.trainers, manifest, length_reader(job.output.uri, manifest)):
        log.warning(warning)
    if execution.push_dataset:
        progress.begin("push")
        push(job.output.uri, manifest, execution.push_dataset)
    return manifest


def _run_steps(job: Job, work: Workspace) -> Manifest:
    with closing(start_mask(job, work)) as mask:
        used = job.read_earlier_outputs(work)
        signing = job.with_signatures(used.signatures) if used else job
        encoder = Encoder(signing, work, on_receipt=mask.wait)  # So that a failed mask ends the job early.
        planned = plan(signing, work, encoder, used)
        encoder.check_stored_tokens()
        destination, written = write(job, work, planned, mask)
    return publish(job, work, planned, destination, written)


def _make(job: Job, start_runner: StartRunner, progress: Progress) -> Manifest:
    refuse_a_wrong_kernel(job)
    try:
        with open_workspace(job, start_runner, progress) as work:
            if job.training:
                from prep.train.step import train  # It loads the compiler.

                job = train(job, job.training, work)
                begin_scratch(job)
            try:
                return _run_steps(job, work)
            except DamagedPartError as error:
                job.lease.check()
                log.warning("%s All stored work is now checked, and what is bad is made again.", error)
                return _run_steps(job, replace(work, trusts_stored=False))
    except KernelFaultError as error:
        raise record_kernel_fault(job, error) from None
    except (NotSharedError, FileNotFoundError):
        job.lease.check()  # A run that took over while this one was suspended has removed its files.
        raise

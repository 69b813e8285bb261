"""The write step as the driver sees it. It also runs the canonical mask's task, beside the other steps.

The mask is built into scratch, since the output's files are claimed only once the plan is known.
"""

import logging
from dataclasses import replace

from prep import storage
from prep.formats import format_of
from prep.formats.format import sidecars_of
from prep.formats.text import TextFormat
from prep.output.files import Destination, OutputFiles
from prep.parts.workspace import Workspace
from prep.plan.step import Plan
from prep.resolve.step import Job
from prep.runner import Done, Pending, Resources
from prep.shape.packing import row_fill
from prep.write.dropped import plan_dropped, write_dropped
from prep.write.mask import MaskTask
from prep.write.shard import ShardWriter, Written
from prep.write.text import find_types, json_columns

log = logging.getLogger(__name__)


def mask_task(job: Job) -> MaskTask | None:
    return MaskTask(replace(job.tokenizer, files={}), job.mask_size) if job.mask_size else None


def start_mask(job: Job, work: Workspace) -> Pending[str | None]:
    """The task's result is a warning, if it has one."""
    task = mask_task(job)
    if not task or (work.trusts_stored and storage.stat(task.hash_uri(work))):
        return Done(None)
    resources = Resources("mask", job.execution.mask_device, job.execution.gpu_wait_seconds)
    return work.runner.start(task.build, work, resources)


def write(job: Job, work: Workspace, plan: Plan, mask: Pending[str | None]) -> tuple[Destination, Written]:
    work.progress.begin("write")
    shard_format = format_of(job.recipe.output)
    has_types = isinstance(shard_format, TextFormat) and shard_format.has_types
    types = find_types(work, plan.shards, bool(job.recipe.mixture)) if has_types else {}
    names = [
        name
        for shard in plan.shards
        for name in (shard.name, shard.index_name, *sidecars_of(shard_format, shard.name))
    ]
    if job.has_loss_masks:
        names += filter(None, (shard_format.loss_mask_file(shard.name) for shard in plan.shards))
    if listing := shard_format.listing:
        names += sorted({listing.name_beside(shard.name) for shard in plan.shards})
    dropped = plan_dropped(job.recipe.output.dropped, plan.sources)
    names += [file.name for file in dropped]
    destination = job.output.claim(job.lease, work.job, [*job.other_files, *names])
    writer = ShardWriter(
        destination,
        shard_format,
        job.dtype,
        job.row_length,
        row_fill(job.recipe),
        count_ids_below=job.tokenizer.id_limit if job.recipe.unigram_counts.enabled else None,
        tokenizer_name=job.tokenizer.name,
        column_types=types,
        has_loss_masks=job.has_loss_masks,
    )

    written, total = Written(), sum(shard.tokens for shard in plan.shards)
    written.notes["json_columns"] = len(json_columns(types))
    for shard in work.map("write", writer, plan.shards):
        written.add(shard)
        tokens = work.progress.step.tokens + sum(file.tokens or 0 for file in shard.files)
        work.progress.step.advance(tokens / total, tokens)
    if listing:
        files, shards = OutputFiles(destination), [file for file in written.files if file.split]
        for name, data in listing.files(job.dtype, shards).items():
            files.write(name, data)
        written.files += files.records
    for listed in write_dropped(work, destination, job.recipe.output.dropped, dropped):
        written.add(listed)

    if task := mask_task(job):
        work.progress.begin("mask")
        while not mask.wait(seconds=1):
            pass
        if warning := mask.result():
            log.warning(warning)
        written.add(*work.map("mask", task.copy_into_output, [destination]))
    return destination, written

"""The train step as the driver sees it: plan the sample, add up the workers' counts, and merge."""

import logging
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from prep.cache import with_cache
from prep.errors import JobError, UserError
from prep.numerals import plural, size
from prep.output.manifest import Json
from prep.parts.receipt import Counts
from prep.parts.workspace import Workspace
from prep.records import UNREADABLE
from prep.resolve.bpe_training import Training
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.runner import WorkersDiedError
from prep.sources.row_numbers import describe_block
from prep.tokenizer.bpe.counting import WordCounter
from prep.tokenizer.bpe.merging import MOST_DISTINCT_BYTES
from prep.tokenizer.bpe.vocabulary import trained
from prep.train.blocks import CountTask, Tally, TextToCount, WordWorker
from prep.train.checkpoint import Checkpoint
from prep.train.sample import (
    FEWEST_PILOT_DOCUMENTS,
    PILOT_BINS,
    EvenSample,
    Measurement,
    no_text,
    pilot_of,
    shares_of_sample,
    shortfall,
)

FEWEST_TASKS = 512
MOST_BLOCKS_IN_A_TASK = 16
"""A task adds up its blocks' counts. That saves the driver much, since most words are in all of them."""
SECONDS_BETWEEN_CHECKPOINTS = 120

log = logging.getLogger(__name__)


def train(job: Job, training: Training, work: Workspace) -> Job:
    """Return the job with its trained tokenizer. Sums do not depend on their order, so nor does that."""
    counted = _count_words(training, work)
    for source, counts in zip(training.sources, counted.counts, strict=True):
        _check_sample(source, counts)
    work.progress.begin("merge")
    tokenizer = trained(counted.words, training.settings, job.recipe.tokenizer)
    return replace(job.with_trained(tokenizer), trained_on=_describe(training, counted))


def _count_words(training: Training, work: Workspace) -> Checkpoint:
    """Go on from the checkpoint of an earlier run, if there is one."""
    uri, counter = work.scratch.file(training.key, "words"), WordCounter()
    state = Checkpoint.load(uri) or Checkpoint.at_start(_plan_samples(training, work))
    tasks = _tasks(training, dict(enumerate(state.samples)), is_pilot=False)
    if state.tasks_done == len(tasks):
        return state
    counter.merge(state.words)
    work.progress.begin("count")
    saved, counts = time.monotonic(), state.counts
    with closing(_tallies(training, work, tasks[state.tasks_done :])) as tallies:
        for done, (task, tally) in enumerate(tallies, start=state.tasks_done + 1):
            counter.merge(tally.words)
            counts[task.source].add(tally.counts)
            if counter.distinct_bytes > MOST_DISTINCT_BYTES:
                raise _too_many_words(sum(each.text_bytes for each in counts))
            work.progress.step.advance(done / len(tasks), 0, sum(each.documents for each in counts))
            if done == len(tasks) or time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                (state := replace(state, tasks_done=done, words=counter.counts())).save(uri)
                saved = time.monotonic()
    return state


def _plan_samples(training: Training, work: Workspace) -> list[EvenSample]:
    sources = training.sources
    if len(sources) == 1 and not training.settings.sample_bytes:
        return [EvenSample(len(sources[0].blocks), 1)]
    measured = _measure(training, work)
    available = [each.available for each in measured]
    for warning in shortfall(training, available):
        log.warning(warning)
    return list(map(Measurement.sample_of, measured, shares_of_sample(training, available)))


def _measure(training: Training, work: Workspace) -> list[Measurement]:
    work.progress.begin("measure")
    sources, measured, attempt = training.sources, dict[int, Measurement](), 0
    while pilots := {at: pilot_of(each, attempt) for at, each in enumerate(sources) if at not in measured}:
        tasks, counts = _tasks(training, pilots, is_pilot=True), [Counts() for _ in sources]
        text_bytes = np.zeros((len(sources), PILOT_BINS), np.int64)
        with closing(_tallies(training, work, tasks)) as tallies:
            for done, (task, tally) in enumerate(tallies, start=1):
                text_bytes[task.source] += tally.bytes_by_rank
                counts[task.source].add(tally.counts)
                work.progress.step.share = done / len(tasks)
        for at, pilot in pilots.items():
            if pilot.rate == 1 or counts[at].documents >= FEWEST_PILOT_DOCUMENTS:
                if not counts[at].text_bytes:
                    raise no_text(sources[at], counts[at])
                measured[at] = Measurement(sources[at], pilot, text_bytes[at])
        attempt += 1
    return [measured[at] for at in range(len(sources))]


def _tasks(training: Training, samples: Mapping[int, EvenSample], is_pilot: bool) -> list[CountTask]:
    """`samples` are by their sources' numbers."""
    blocks = {number: sample.blocks_of(training.sources[number]) for number, sample in samples.items()}
    step = min(max(1, sum(map(len, blocks.values())) // FEWEST_TASKS), MOST_BLOCKS_IN_A_TASK)
    return [
        CountTask(number, blocks[number][at : at + step], sample.rate, is_pilot)
        for number, sample in samples.items()
        for at in range(0, len(blocks[number]), step)
    ]


def _tallies(
    training: Training, work: Workspace, tasks: Sequence[CountTask]
) -> Generator[tuple[CountTask, Tally]]:
    """Sources whose transforms need the same kind of worker share a pool."""
    sources = training.sources
    texts = [TextToCount.of(source, training) for source in sources]
    for _, run in groupby(tasks, lambda task: sources[task.source].kind_of_pool):
        own = list(run)
        source = sources[own[0].source]
        pool = work.runner.pool(
            with_cache(partial(WordWorker, texts, training.settings.split, work.check_shared_storage)),
            own,
            may_stop_early=True,  # The pool then works only a little ahead, so few counts wait in the driver.
            is_thread_safe=not source.settings.user_code,
            needs=source.pipeline.needs,
            service=source.pipeline.service,
        )
        try:
            with closing(pool):
                yield from zip(own, pool, strict=True)
        except WorkersDiedError as error:
            task = own[error.position]
            blocks = describe_block(task.blocks[0], sources[task.source].settings)
            if len(task.blocks) > 1:
                blocks += f" and {plural(len(task.blocks) - 1, 'later block')}"
            raise JobError(
                f"Each worker that took {blocks} died ({error.cause}). If memory ran out, lower "
                "source.block_bytes or execution.workers. Otherwise look at those records."
            ) from None


def _too_many_words(counted_bytes: int) -> UserError:
    return UserError(
        f"After {size(counted_bytes)} of text, the distinct words take over {size(MOST_DISTINCT_BYTES)}, "
        "which is the most that can be merged. Set train_tokenizer.sample_bytes to less than that much text."
    )


def _check_sample(source: ResolvedSource, counts: Counts) -> None:
    if counts.unreadable:
        share, most = counts.unreadable / counts.records, source.settings.max_skipped_share
        see = f"To see the first, set {source.key}.on_error=fail."
        if share > most:
            raise UserError(
                f"{share:.2%} of the records cannot be read (documents: {counts}), and "
                f"{source.key}.max_skipped_share is {most:g}. Raise it, or fix them. {see}"
            )
        reasons = ", ".join(reason for reason in UNREADABLE if counts.dropped[reason])
        skipped = plural(counts.unreadable, "record")
        log.warning(
            "Training skipped %s of %s that cannot be read (%s). %s", skipped, source.key, reasons, see
        )
    if not counts.text_bytes:
        raise no_text(source, counts)


def _describe(training: Training, counted: Checkpoint) -> Json:
    """The manifest's `tokenizer.trained_on`."""
    return {
        "words": int(counted.words.counts.sum()),
        "distinct_words": len(counted.words.counts),
        "sources": [
            {
                "name": source.name,
                "text_bytes": counts.text_bytes,
                "documents": {
                    "read": counts.records,
                    "kept": counts.documents,
                    "dropped": dict(sorted(counts.dropped.items())),
                },
            }
            for source, counts in zip(training.sources, counted.counts, strict=True)
        ],
    }

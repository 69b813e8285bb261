"""What training a BPE would count, estimated from the sample of `shardmill plan`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import concat
from prep.job.sample import SampledBatch, Sampler, scaled_to_blocks
from prep.numerals import plural
from prep.parts.funnel import FunnelRow
from prep.parts.receipt import Counts
from prep.records import is_kept
from prep.resolve.bpe_training import Training
from prep.resolve.sources import naming_source
from prep.resolve.step import Job
from prep.tokenizer.bpe.counting import WordCounter
from prep.tokenizer.bpe.vocabulary import merges_of, with_merges
from prep.tokenizer.bpe.words import WordSplitter
from prep.tokenizer.load import load_engine
from prep.train.sample import shares_of_sample, shortfall


@dataclass(frozen=True)
class TrainingSource:
    """A figure is infinite if it cannot be estimated."""

    name: str | None
    available_bytes: float
    text_bytes: float
    """How much of that would be counted."""
    sample: Counts
    funnel: list[FunnelRow]


def estimate_training(job: Job, training: Training) -> tuple[Job, list[TrainingSource], list[str]]:
    """Also return warnings, and the job with a tokenizer from the sample, to count its tokens with."""
    counter, split, load_once = WordCounter(), WordSplitter(training.settings.split), cache(load_engine)
    sources, warnings = [], []
    for source in training.sources:
        with naming_source(source.name):
            sample = list((sampler := Sampler(job, source, load_once)).sample("train"))
        for texts in (chunk for batch in sample for chunk in _texts(batch).chunks):
            for text, bounds in split(texts):
                counter.add(text, bounds)
        counts = Counts.of(concat([each.encoded.records for each in sample])) if sample else Counts()
        funnel = counts.funnel.rows(source.pipeline.step_names[:-1], sampler.tracer.take_seconds())
        available = sum(scaled_to_blocks(source, sample, _text_bytes))
        sources.append(TrainingSource(source.name, available, 0, counts, funnel))
        if counts.unreadable and source.settings.on_error == "fail":
            warnings.append(
                f"The sample holds {plural(counts.unreadable, 'record')} that cannot be read, which fails "
                f"the training. Fix the input, or set {source.key}.on_error=skip."
            )
        if not available:
            warnings.append(f"No text of the sample is kept. Check the input and {source.key}.filter.")
    if job.sources:
        merges = merges_of(counter.counts(), training.settings)
        job = job.with_trained(with_merges(merges, training.settings, job.recipe.tokenizer))
        warnings.append(
            "The tokens are counted with a tokenizer that was trained on this small sample alone."
        )
    return job, _with_shares(training, sources), [*warnings, *_shortfall(training, sources)]


def _texts(batch: SampledBatch) -> pa.ChunkedArray:
    return batch.transformed["text"].filter(is_kept(batch.transformed))


def _text_bytes(batch: SampledBatch) -> int:
    return int(pc.sum(pc.binary_length(_texts(batch))).as_py() or 0)


def _with_shares(training: Training, sources: Sequence[TrainingSource]) -> list[TrainingSource]:
    shares = shares_of_sample(training, [each.available_bytes for each in sources])
    return [replace(each, text_bytes=share) for each, share in zip(sources, shares, strict=True)]


def _shortfall(training: Training, sources: Sequence[TrainingSource]) -> list[str]:
    available = [each.available_bytes for each in sources]
    return list(shortfall(training, available)) if math.isfinite(min(available)) else []

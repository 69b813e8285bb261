"""What a job would write, estimated from a sample of its input."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from prep.arrays import concat, from_binary, one_array
from prep.encode.documents import EncodedRecords
from prep.encode.step import text_keeping
from prep.formats import format_of
from prep.formats.format import Chunk, ShardShape
from prep.formats.text import TextFormat
from prep.job.placement import Placement, place
from prep.job.sample import Sampler, available_tokens, block_weights
from prep.job.scratch import ScratchEstimate
from prep.job.used import used_tokens
from prep.layout.shards import shard_size
from prep.numerals import count, plural
from prep.output.manifest import Manifest
from prep.output.names import ShardNames
from prep.parts.funnel import ENTERED, STEP, FunnelRow
from prep.parts.part import NO_RECORDS
from prep.parts.receipt import Counts
from prep.recipe import SPLITS, Execution, Recipe, SplitName
from prep.records import LOSS_MASK, Records
from prep.resolve.sources import ResolvedSource, naming_source
from prep.resolve.step import Job, resolve
from prep.resolve.validation import moving_validation, remedy_for_no_validation, wants_validation
from prep.shape.packing import PACKERS
from prep.tokenizer.load import load_engine
from prep.transforms.tracing import Tracer
from prep.write.dropped import estimate_dropped
from prep.write.text import write_sample

if TYPE_CHECKING:
    from prep.job.training import TrainingSource


@dataclass(frozen=True)
class SourceEstimate:
    """A figure is None if it cannot be estimated."""

    name: str | None
    tokens: int | None
    val_tokens: int | None
    """How many of those go to validation."""
    used_before: int
    """The tokens that the outputs of `after` seem to have used."""
    share: float | None
    passes: float | None
    """How often train goes through the tokens that validation leaves."""
    bytes_per_token: float | None
    funnel: list[FunnelRow]
    """Of the sample, as far as the tokenizer."""
    excerpts: dict[tuple[str, str], list[tuple[str | None, str]]]
    """By step and reason, the detail and the text of a few records. Empty without `output.dropped`."""


@dataclass(frozen=True)
class Estimate:
    job: Job
    is_finished: bool
    placement: Placement
    sample: Counts
    bytes_per_token: float | None
    input_tokens: float
    """Infinite where the input's size is not known."""
    tokens: dict[SplitName, float]
    shards: dict[SplitName, float]
    shard_bytes: float
    dropped_bytes: float
    """Of `dropped/`, without the duplicates, which a sample cannot show."""
    mask_bytes: int
    scratch_bytes: float
    """At its peak. Infinite if the job would read all of an input whose size is not known."""
    old_output_bytes: int
    """The size of the output that is in the folder now."""
    warnings: list[str]
    """What seems likely to fail the job, to leave it short of its budget, or to spoil its validation."""
    sources: list[SourceEstimate]
    training: Sequence["TrainingSource"] = ()
    """What a BPE would be trained on."""


def estimate_job(recipe: Recipe, execution: Execution) -> Estimate:
    """Make the checks that a run would begin with, and then estimate from a sample."""
    job = resolve(recipe, execution)
    if execution.push_dataset:
        from prep.publish.hub import check_dropped, check_name  # The Hub's client is slow to import.

        check_name(execution.push_dataset)
        check_dropped(recipe, execution.push_private)
    is_finished = job.finished() is not None
    if not job.training:
        return _estimate_shards(job, is_finished)
    from prep.job.training import estimate_training  # It loads the compiler.

    job, training, warnings = estimate_training(job, job.training)
    planned = _estimate_shards(job, is_finished)
    sample = planned.sample if job.sources else Counts.sum(each.sample for each in training)
    return replace(planned, sample=sample, training=training, warnings=warnings + planned.warnings)


def _estimate_shards(job: Job, is_finished: bool) -> Estimate:
    load_once, placement = cache(load_engine), place(job)
    everything: list[EncodedRecords] = []
    warnings = list(moving_validation(job.recipe, job.sources))
    sources: list[SourceEstimate] = []
    dropped_bytes = 0.0
    least_train = None if PACKERS[job.recipe.pack.mode].leaves_room else job.row_length
    input_tokens, tokens, scratch = 0.0, dict.fromkeys(SPLITS, 0.0), ScratchEstimate(job, placement)
    for source in job.sources:
        with naming_source(source.name):
            sampler = Sampler(job, source, load_once)
            sample = [batch for split in SPLITS for batch in sampler.sample(split)]
        encoded = [batch.encoded for batch in sample]
        everything += encoded
        available = available_tokens(source, sample)
        input_tokens += sum(available.values())
        used = min(available["train"], used_tokens(job, source, _counts(encoded)))
        available["train"] -= used
        routed, read = _route(source, available)
        for split in SPLITS:
            tokens[split] += routed[split]
        counts = _counts(encoded)
        if source.trains:
            warnings += _warnings(source, counts, routed, least_train)
        if (
            source.name
            and wants_validation(job.recipe, source)
            and routed["val"] < _least_val(source, counts)
        ):
            warnings.append(f"{source.key} seems to get no validation. {remedy_for_no_validation(source)}")
        records = NO_RECORDS
        if weight := sum(batch.weight for batch in sample):
            traced, weights = concat([each.records for each in encoded]), block_weights(source, sample)
            records = text_keeping(job, source).as_stored(traced, block_start=0)
            scratch.add_source(source, records, weight, weights, used + read, routed)
            dropped_bytes += _dropped_bytes(job, source, traced, sum(weights) / weight, read)
        sources.append(
            _source_estimate(job, source, records, sampler.tracer, sum(available.values()), routed, used)
        )
    total, mask_bytes = sum(tokens.values()), (job.mask_size or 0) ** 2 // 8
    shards = {
        split: _count_shards(tokens[split], shard_size(split, job.recipe, job.row_length)) for split in SPLITS
    }
    if ShardNames.of(job.recipe).val_files:
        shards["val"] = sum(each.val_tokens != 0 for each in sources)
    old = Manifest.find(job.output.uri)
    return Estimate(
        job,
        is_finished,
        placement,
        _counts(everything),
        _text_bytes_per_token(job, _counts(everything)),
        input_tokens,
        tokens,
        shards,
        shard_bytes=total * _stored_bytes_per_token(job, everything),
        dropped_bytes=dropped_bytes,
        mask_bytes=mask_bytes,
        scratch_bytes=scratch.total(sum(shards.values())) + mask_bytes,
        old_output_bytes=sum(file.bytes for file in old.files) if old else 0,
        warnings=warnings,
        sources=_with_shares(sources),
    )


def _least_val(source: ResolvedSource, sample: Counts) -> float:
    """Validation gets a whole document or nothing, unless it is cut at the exact token."""
    if source.rule.cuts_a_document and not source.has_fixed_validation:
        return 1
    return max(1, sample.tokens / max(1, sample.documents))


def _with_shares(sources: list[SourceEstimate]) -> list[SourceEstimate]:
    tokens = [math.inf if each.tokens is None else each.tokens for each in sources]
    return [replace(each, share=_ratio(tokens[at], sum(tokens))) for at, each in enumerate(sources)]


def _source_estimate(
    job: Job,
    source: ResolvedSource,
    sample: Records,
    tracer: Tracer,
    available: float,
    routed: dict[SplitName, float],
    used: float,
) -> SourceEstimate:
    counts, tokens, excerpts = Counts.of(sample), sum(routed.values()), defaultdict(list)
    if job.lists_dropped and STEP in sample.column_names:
        for row in sample.select([STEP, "reason", "detail", ENTERED]).to_pylist():
            if row[ENTERED] is not None:
                excerpts[row[STEP], row["reason"]].append(
                    (row["detail"], row[ENTERED].decode(errors="ignore"))
                )
    return SourceEstimate(
        source.name,
        round(tokens) if math.isfinite(tokens) else None,
        round(routed["val"]) if math.isfinite(routed["val"]) else None,
        round(used),
        None,
        _ratio(routed["train"], available - routed["val"]),
        _text_bytes_per_token(job, counts),
        counts.funnel.rows(source.pipeline.step_names, tracer.take_seconds()),
        dict(excerpts),
    )


def _text_bytes_per_token(job: Job, sample: Counts) -> float | None:
    """Without the frames, as in the manifest."""
    frame = len(job.tokenizer.before) + len(job.tokenizer.after)
    return _ratio(sample.text_bytes, sample.tokens - frame * (sample.documents - sample.conversations))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if math.isfinite(part) and 0 < whole < math.inf else None


def _counts(sample: list[EncodedRecords]) -> Counts:
    return Counts.sum(Counts.of(each.records) for each in sample)


def _stored_bytes_per_token(job: Job, sample: list[EncodedRecords]) -> float:
    """A format that compresses is measured, by writing the sample in it."""
    shard_format, tokens = format_of(job.recipe.output), _counts(sample).tokens
    if shard_format.stores_plain_tokens or not tokens:
        return np.dtype(job.dtype).itemsize + job.has_loss_masks
    sink = io.BytesIO()
    if isinstance(shard_format, TextFormat):
        write_sample(shard_format, sink, concat([each.records for each in sample]))
    else:
        shard_format.write(sink, ShardShape(job.dtype, tokens), map(_as_one_row, sample))
    return sink.tell() / tokens


def _as_one_row(batch: EncodedRecords) -> Chunk:
    loss_mask = None
    if LOSS_MASK in batch.records.column_names:
        loss_mask = from_binary(one_array(batch.records[LOSS_MASK]), np.dtype(np.bool_))
    return Chunk(batch.tokens, np.array([len(batch.tokens)]), loss_mask=loss_mask)


def _dropped_bytes(job: Job, source: ResolvedSource, sample: Records, samples: float, wanted: float) -> float:
    """The source is `samples` times as large as its sample, and `wanted` tokens would meet its budget."""
    tokens = Counts.of(sample).tokens
    used = min(samples, wanted / tokens) if tokens else samples
    read = used if source.may_stop_early else samples
    over_budget = read - used if job.recipe.shuffle.mode == "global" and read > used else 0
    return estimate_dropped(job.recipe.output.dropped, sample, read, over_budget)


def _warnings(
    source: ResolvedSource, sample: Counts, tokens: dict[SplitName, float], row_length: int | None
) -> Iterator[str]:
    if sample.unreadable and source.settings.on_error == "fail":
        yield (
            f"The sample holds {plural(sample.unreadable, 'record')} that cannot be read, and the job fails "
            f"if it reaches one. Fix the input, or set {source.key}.on_error=skip."
        )
    if not sample.documents:
        yield f"No document of the sample is kept. Check the input and {source.key}.filter."
    elif not tokens["train"]:
        yield "No tokens seem to be left for train, which fails the job. Give validation less, or add input."
    elif row_length and not source.name and tokens["train"] < row_length:
        yield f"Train seems not to fill a row of {row_length:,}, which fails the job. Lower pack.length."
    else:
        yield from _shortfall(source, tokens)


def _shortfall(source: ResolvedSource, tokens: dict[SplitName, float]) -> Iterator[str]:
    got = {"tokens": sum(tokens.values()), "train_tokens": tokens["train"]}
    budgets = {key: budget for key in got if (budget := getattr(source.budget, key))}
    if budgets and all(got[key] < budgets[key] - 1 for key in budgets):
        key = max(budgets)
        fails = source.name or source.budget.on_short == "fail"
        yield (
            f"{source.key} seems to give only {count(got[key])} of the {count(budgets[key])} tokens that "
            f"budget.{key} asks of it{', which fails the job' if fails else ''}."
        )


def _route(source: ResolvedSource, available: dict[SplitName, float]) -> tuple[dict[SplitName, float], float]:
    """Estimate what each split gets of the available tokens, and how many must be read for the budget."""
    most, most_train = source.budget.tokens or math.inf, source.budget.train_tokens or math.inf
    total = min(sum(available.values()), most)
    needed = source.rule.tokens_needed(most_train)
    val = min(total, available["val"]) + source.rule.val_tokens(min(total, needed))
    routed: dict[SplitName, float] = {
        "val": val,
        "train": min((total - val) * source.max_passes, most_train, most - val),
    }
    return routed, min(most, available["val"] + needed)


def _count_shards(tokens: float, size: int | None) -> float:
    return float(np.ceil(tokens / size)) if size else float(tokens > 0)

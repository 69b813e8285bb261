"""The plan step, and the `Plan` that it gives: every shard as a list of spans, and the manifest's counts."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from prep.encode.documents import REASONS as ENCODE_REASONS
from prep.encode.step import Encoder
from prep.errors import UserError
from prep.formats import FORMATS
from prep.layout.allocator import SplitAllocator
from prep.layout.shards import Shard, ShardGroup, Splits, lay_out
from prep.layout.splits import split_rule
from prep.output.names import ShardNames
from prep.parts.funnel import AFTER, BUDGET, DEDUP
from prep.parts.receipt import Counts
from prep.parts.spans import count_tokens
from prep.parts.workspace import Workspace
from prep.plan.drop_log import DropLog
from prep.plan.origins import Skips
from prep.plan.sources import SourcePlanner, SourceResult
from prep.recipe import SPLITS, Budget, Recipe, SplitName
from prep.records import PARTIAL_ROW, USED_BEFORE
from prep.resolve.file_limits import check_shard_fits
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.resolve.validation import remedy_for_no_validation, wants_validation
from prep.shape.after import UsedDocuments
from prep.shape.mixture import SourceStream, interleaved
from prep.shape.packed_rows import RowSettings
from prep.shape.packing import PACKERS, Leftover, row_fill

MOST_REASONS_SHOWN = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceStatistics:
    """What one source gives to the output."""

    counts: Counts
    tokens: Mapping[str, int]
    """By split. Where rows are divided after the mixing, there is only the sum, under `all`."""
    repeated_tokens: int
    skips: Sequence[Skips]
    drop_log: DropLog
    framed_documents: int
    """How many frames are among `counts.tokens`, which are those of one pass, before packing."""


@dataclass(frozen=True)
class Plan:
    shards: Sequence[Shard] = ()
    sources: Mapping[str | None, SourceStatistics] = field(default_factory=dict)
    partial_row_tokens: int = 0
    padding_tokens: int = 0
    ragged_rows: int | None = None

    @property
    def counts(self) -> Counts:
        return Counts.sum(source.counts for source in self.sources.values())


def plan(job: Job, work: Workspace, encoder: Encoder, used: UsedDocuments | None) -> Plan:
    """Encode blocks until the token budget is met, then assign the tokens to shards."""
    if not job.sources:
        return Plan()
    results = SourcePlanner(job.recipe, work, used).take_all(job.sources, encoder.receipts)
    for source, result in zip(job.sources, results, strict=True):
        if source.settings.is_chat:
            _check_conversations_are_left(source, result.drop_log, work)
    work.progress.begin("plan")
    planned = plan_shards(job.recipe, job.row_length, job.tokenizer.pad, work, results)
    largest = max(planned.shards, key=lambda shard: shard.tokens)
    check_shard_fits(largest.name, largest.tokens, job.recipe, job.dtype, job.output.uri)
    for warning in _missing_splits(job, planned):
        log.warning(warning)
    return planned


def plan_shards(
    recipe: Recipe, row_length: int | None, pad_id: int, work: Workspace, sources: Sequence[SourceResult]
) -> Plan:
    """Mix the sources, pack the splits, and cut them into shards."""
    splits = _streams(recipe, work, sources)
    is_ragged = row_fill(recipe) == "ragged"
    rows = RowSettings(
        row_length or 1, None if is_ragged else pad_id, recipe.shuffle.seed, recipe.output.shard_tokens
    )
    packed, leftovers, ragged_rows = PACKERS[recipe.pack.mode].pack(work, splits, rows)
    shards = lay_out(packed, recipe, None if is_ragged else row_length, work.records)
    if not any(shard.split == "train" for shard in shards):
        raise UserError(_why_no_train(recipe, row_length, sources))
    _check_shard_sizes(shards, recipe.output.format)
    if not recipe.mixture:
        _check_budget(recipe.budget, sources[0].allocator)
    added_tokens = _count(packed) - _count(splits)
    return Plan(
        shards,
        {
            each.name: _statistics(recipe, work, each, leftovers.get(each.name, Leftover()))
            for each in sources
        },
        partial_row_tokens=max(0, -added_tokens),
        padding_tokens=max(0, added_tokens),
        ragged_rows=ragged_rows,
    )


def _streams(recipe: Recipe, work: Workspace, sources: Sequence[SourceResult]) -> Splits:
    if not recipe.mixture:
        return {ShardGroup(split): spans for split, spans in sources[0].allocator.spans.items()}
    val, train = ([_stream(each, split) for each in sources] for split in SPLITS)
    groups = {ShardGroup("val"): val}
    if ShardNames.of(recipe).val_files:
        groups = {ShardGroup("val", each.name): [each] for each in val}
    groups[ShardGroup("train")] = train
    return {group: interleaved(work, streams) for group, streams in groups.items()}


def _stream(source: SourceResult, split: SplitName) -> SourceStream:
    counts, repeats = source.allocator.counts, source.repeats if split == "train" else ()
    mean_length = counts.tokens / max(1, counts.documents)
    return SourceStream(str(source.name), source.allocator.spans[split], repeats, mean_length)


def _missing_splits(job: Job, planned: Plan) -> Iterator[str]:
    for source in job.sources:
        tokens = planned.sources[source.name].tokens
        if wants_validation(job.recipe, source) and tokens.get("val") == 0:
            yield f"{source.key} has no validation. {remedy_for_no_validation(source)}"
        if source.trains and job.recipe.budget.tokens and tokens.get("val") and tokens.get("train") == 0:
            yield (
                f"{source.key} gives nothing to train. Its validation fills its share of budget.tokens, and "
                "so changes with the weights. Set budget.train_tokens instead, which leaves validation whole."
            )


def _count(splits: Splits) -> int:
    return sum(map(count_tokens, splits.values()))


def _statistics(
    recipe: Recipe, work: Workspace, source: SourceResult, leftover: Leftover
) -> SourceStatistics:
    repeated = count_tokens(source.repeats)
    tokens = {str(split): source.allocator.tokens[split] - leftover.tokens[split] for split in sorted(SPLITS)}
    tokens["train"] += repeated
    if split_rule(recipe.split).divides_rows:
        tokens = {"all": sum(tokens.values())}
    source.drop_log.note_partial_row(leftover.documents, work.records)
    unwritten = Counts(-len(leftover.documents), dropped=Counter({PARTIAL_ROW: len(leftover.documents)}))
    counts = Counts.sum([source.allocator.counts, unwritten])
    framed = source.allocator.counts.documents - counts.conversations
    repeated -= leftover.repeated_tokens
    return SourceStatistics(counts, tokens, repeated, source.skips, source.drop_log, framed)


def _check_conversations_are_left(source: ResolvedSource, drop_log: DropLog, work: Workspace) -> None:
    """Refuse a source whose conversations were all dropped. A mixture would otherwise go on without it."""
    dropped = drop_log.funnel.dropped
    if drop_log.funnel.documents or not dropped or any(step in (AFTER, DEDUP, BUDGET) for step, _ in dropped):
        return
    lines = []
    for (step, reason), count in dropped.most_common(MOST_REASONS_SHOWN):
        words = source.pipeline.reasons.get((step, reason)) or ENCODE_REASONS.get(reason)
        lines.append(f"{count:,} {reason}{': ' + words.rstrip('.') if words else ''}.")
        for part in drop_log.example_parts(step, reason)[:1]:
            rows = part.dropped(work.records(part.name)).filter(pc.field("reason") == reason)
            lines[-1] += "".join(f" In the first: {each}" for each in rows["detail"][:1].to_pylist() if each)
    raise UserError(
        f"Every conversation of {source.key} was dropped:\n  " + "\n  ".join(lines) + "\n"
        "Fix the records, or change the template or the setting that drops them."
    )


def _why_no_train(recipe: Recipe, row_length: int | None, sources: Sequence[SourceResult]) -> str:
    counts = Counts.sum(each.allocator.counts for each in sources)
    train = sum(each.allocator.tokens["train"] for each in sources)
    if not counts.records:
        why = "The input holds no documents: check source.path"
    elif counts.dropped[USED_BEFORE] and not train:
        why = "The outputs of `after` already hold every document that validation leaves: add new input"
    elif not counts.documents:
        why = "Check the source's columns and source.filter, and any source.transforms"
    elif row_length and 0 < train < row_length:
        why = f"{train:,} tokens do not fill a row of {row_length:,}: lower pack.length"
    else:
        remedy = split_rule(recipe.split).remedy_for_empty_train
        why = f"All {counts.tokens:,} tokens went to validation: {remedy}"
    return f"There are no train tokens (documents: {counts}). {why}."


def _check_shard_sizes(shards: Sequence[Shard], format_name: str) -> None:
    most = FORMATS[format_name].most_tokens
    if large := next((shard for shard in shards if shard.tokens > most), None):
        raise UserError(
            f"{large.name} would hold {large.tokens:,} tokens; {format_name} allows {most:,}. "
            "Set output.shard_tokens."
        )


def _check_budget(budget: Budget, allocator: SplitAllocator) -> None:
    if allocator.is_full or not (wanted := budget.train_tokens or budget.tokens):
        return
    key = "train_tokens" if budget.train_tokens else "tokens"
    got = allocator.tokens["train"] if budget.train_tokens else allocator.counts.tokens
    message = f"The input ended after {got:,} of the {wanted:,} tokens of budget.{key}."
    if budget.on_short == "fail":
        raise UserError(f"{message} Add input, lower the budget, or set budget.on_short=warn.")
    log.warning(message)

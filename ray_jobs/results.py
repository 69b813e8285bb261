"""What `--json` prints, and what `shardmill.plan` and `verify` return. These keys are public."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from prep import storage
from prep.output.manifest import Manifest
from prep.recipe import SPLITS

if TYPE_CHECKING:
    from prep.job.compare import TokenizerComparison
    from prep.job.estimate import Estimate, SourceEstimate
    from prep.job.training import TrainingSource
    from prep.parts.funnel import FunnelRow
    from prep.parts.receipt import Counts


class DocumentCounts(TypedDict):
    read: int
    kept: int
    dropped: dict[str, int]


class StepResult(TypedDict):
    """It has no time, so that two plans can be compared."""

    step: str
    documents_in: int
    documents_out: int
    bytes_in: int
    bytes_out: int
    dropped: dict[str, int]


class PlannedSource(TypedDict):
    name: str | None
    tokens: int | None
    val_tokens: int | None
    used_before: int
    share: float | None
    passes: float | None
    bytes_per_token: float | None
    funnel: list[StepResult]


class PlannedTraining(TypedDict):
    name: str | None
    available_bytes: int | None
    text_bytes: int | None
    funnel: list[StepResult]


class PlanResult(TypedDict):
    """A figure is None if it cannot be estimated, because a data set does not state its size."""

    uri: str
    finished: bool
    sample: DocumentCounts
    available_tokens: int | None
    tokens: dict[str, int | None]
    shards: dict[str, int | None]
    output_bytes: int | None
    scratch_bytes: int | None
    sources: list[PlannedSource]
    training: NotRequired[list[PlannedTraining]]
    warnings: list[str]


class VerifyResult(TypedDict):
    uri: str
    faults: dict[str, str]
    warnings: list[str]
    coverage: dict[str, str]


def output_result(output_uri: str, manifest: Manifest) -> dict[str, Any]:
    trained = manifest.trained_tokens
    return {
        "uri": storage.shown(output_uri),
        "format": manifest.format,
        "dtype": manifest.dtype,
        "tokens": {split: manifest.tokens(split) for split in SPLITS},
        **({"trained_tokens": {split: trained.get(split, 0) for split in SPLITS}} if trained else {}),
        "shards": {split: len(manifest.shards(split)) for split in SPLITS},
        "documents": manifest.documents,
        "bytes_per_token": manifest.bytes_per_token(),
        "sources": [
            {"name": name, "bytes_per_token": manifest.bytes_per_token(name)} for name in manifest.sources
        ],
        "output_bytes": sum(file.bytes for file in manifest.files),
        **({"tokenizer": manifest.tokenizer} if manifest.recipe.train_tokenizer.kind == "bpe" else {}),
    }


def plan_result(estimate: "Estimate") -> PlanResult:
    result: PlanResult = {
        "uri": storage.shown(estimate.job.output.uri),
        "finished": estimate.is_finished,
        "sample": _document_counts(estimate.sample),
        "available_tokens": _whole(estimate.input_tokens),
        "tokens": {split: _whole(estimate.tokens[split]) for split in SPLITS},
        "shards": {split: _whole(estimate.shards[split]) for split in SPLITS},
        "output_bytes": _whole(estimate.shard_bytes + estimate.dropped_bytes + estimate.mask_bytes),
        "scratch_bytes": _whole(estimate.scratch_bytes),
        "sources": list(map(_planned_source, estimate.sources)),
        "warnings": estimate.warnings,
    }
    if estimate.training:
        result["training"] = list(map(_planned_training, estimate.training))
    return result


def comparison_result(comparison: "TokenizerComparison") -> dict[str, Any]:
    return {
        "sources": [
            {
                "name": each.name,
                "share": each.share,
                "text_bytes": each.counts.text_bytes,
                "sample": _document_counts(each.counts),
            }
            for each in comparison.sources
        ],
        "tokenizers": [
            {
                "name": each.name,
                "vocabulary_size": each.vocabulary_size,
                **asdict(each.overall),
                "sources": [
                    {"name": source.name, **asdict(score)}
                    for source, score in zip(comparison.sources, each.by_source, strict=True)
                ],
            }
            for each in comparison.tokenizers
        ],
    }


def _document_counts(counts: "Counts") -> DocumentCounts:
    return {"read": counts.records, "kept": counts.documents, "dropped": dict(counts.dropped)}


def _planned_training(source: "TrainingSource") -> PlannedTraining:
    return {
        "name": source.name,
        "available_bytes": _whole(source.available_bytes),
        "text_bytes": _whole(source.text_bytes),
        "funnel": list(map(_step_result, source.funnel)),
    }


def _planned_source(source: "SourceEstimate") -> PlannedSource:
    return {
        "name": source.name,
        "tokens": source.tokens,
        "val_tokens": source.val_tokens,
        "used_before": source.used_before,
        "share": source.share,
        "passes": source.passes,
        "bytes_per_token": source.bytes_per_token,
        "funnel": list(map(_step_result, source.funnel)),
    }


def _step_result(row: "FunnelRow") -> StepResult:
    return cast(StepResult, {key: getattr(row, key) for key in StepResult.__annotations__})


def _whole(number: float) -> int | None:
    return round(number) if math.isfinite(number) else None

"""`shardmill compare`: its arguments, and what it prints with `--json`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from prep.errors import UserError
from ray_jobs.config.compose import compose
from ray_jobs.config.overrides import SWEEP_FLAGS, split_off_names

if TYPE_CHECKING:
    from prep.job.compare import TokenizerComparison

EXAMPLE = "shardmill compare gpt2 HuggingFaceTB/SmolLM2-135M source.path=corpus/"


def compare_tokenizers(arguments: Sequence[str], sample_bytes: int) -> dict[str, Any]:
    names, others = split_off_names(arguments)
    if not names:
        raise UserError(f"Name the tokenizers by themselves, without tokenizer.name=, as in: {EXAMPLE}")
    if not sample_bytes:
        raise UserError("--sample-bytes is 0. Raise it.")
    if SWEEP_FLAGS & {*others}:
        raise UserError("compare takes no --multirun. List several tokenizers, or the sources of a mixture.")
    if not (jobs := compose(others)):  # With --cfg, Hydra has printed the config.
        return {"sources": [], "tokenizers": []}

    from prep.job.compare import compare
    from ray_jobs.terminal.comparison import show_comparison

    comparison = compare(list(dict.fromkeys(names)), jobs[0].recipe, jobs[0].execution, sample_bytes)
    show_comparison(comparison)
    return _result(comparison)


def _result(comparison: "TokenizerComparison") -> dict[str, Any]:
    """These keys are public."""
    return {
        "sources": [
            {
                "name": each.name,
                "share": each.share,
                "text_bytes": each.counts.text_bytes,
                "sample": {
                    "read": each.counts.records,
                    "kept": each.counts.documents,
                    "dropped": dict(each.counts.dropped),
                },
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

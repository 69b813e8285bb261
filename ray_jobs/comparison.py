"""`shardmill compare`: checks its arguments, and runs it."""

from collections.abc import Sequence
from typing import Any

from prep.errors import UserError
from ray_jobs.config.compose import compose
from ray_jobs.config.overrides import SWEEP_FLAGS, split_off_names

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
    from ray_jobs.results import comparison_result
    from ray_jobs.terminal.comparison import show_comparison

    comparison = compare(list(dict.fromkeys(names)), jobs[0].recipe, jobs[0].execution, sample_bytes)
    show_comparison(comparison)
    return comparison_result(comparison)

"""The tables of `shardmill compare`."""

from collections.abc import Callable

from prep.job.compare import Score, TokenizerComparison
from prep.numerals import share, size
from ray_jobs.terminal.text import say, say_grid, say_table

LONE_SOURCE, MIXTURE = "source", "as weighted"


def show_comparison(comparison: TokenizerComparison) -> None:
    scores = [score for each in comparison.tokenizers for score in each.by_source]
    say("Bytes per token; more means fewer tokens for the same text")
    _show_grid(
        comparison,
        lambda score: f"{score.bytes_per_token:.2f}" if score.bytes_per_token else "none",
        with_sizes=True,
    )
    if any(score.unknown_share for score in scores):
        say("Unknown tokens, as a share of all tokens. Their text is lost")
        _show_grid(comparison, lambda score: _loss(score.unknown_share))
    if any(score.dropped_share for score in scores):
        say("Bytes that have no token, as a share of the text. They are lost")
        _show_grid(comparison, lambda score: _loss(score.dropped_share))
    say("Sample")
    say_table(
        [
            (
                each.name or LONE_SOURCE,
                f"{size(each.counts.text_bytes)} of text, from these records: {each.counts}",
            )
            for each in comparison.sources
        ]
    )


def _show_grid(
    comparison: TokenizerComparison, shown: Callable[[Score], str], with_sizes: bool = False
) -> None:
    sources, tokenizers = comparison.sources, comparison.tokenizers
    rows = [
        [f"{source.name} ({share(source.share, 1)})" if source.name else LONE_SOURCE]
        + [shown(each.by_source[at]) for each in tokenizers]
        for at, source in enumerate(sources)
    ]
    if len(sources) > 1:
        rows.append([MIXTURE, *(shown(each.overall) for each in tokenizers)])
    if with_sizes:
        rows.append(["vocabulary", *(f"{each.vocabulary_size:,}" for each in tokenizers)])
    say_grid(["", *(each.name for each in tokenizers)], rows)


def _loss(fraction: float) -> str:
    return share(fraction, 1) if fraction else "none"

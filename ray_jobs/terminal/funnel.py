"""The tables of `shardmill plan`: what each source would give, and the funnel of its sample."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from prep.numerals import count, elapsed, share, size
from prep.parts.funnel import FunnelRow
from ray_jobs.terminal.text import on_one_line, say, say_grid, say_quoted

if TYPE_CHECKING:
    from prep.job.estimate import SourceEstimate

CHARACTERS_IN_AN_EXAMPLE = 100


def show_sources(sources: Sequence["SourceEstimate"]) -> None:
    rows = [
        [
            each.name or "source",
            "unknown" if each.tokens is None else count(each.tokens),
            "unknown" if each.val_tokens is None else count(each.val_tokens),
            "unknown" if each.share is None else share(each.share, 1),
            "unknown" if each.passes is None else f"{each.passes:.3g}",
            "unknown" if each.bytes_per_token is None else f"{each.bytes_per_token:.2f}",
        ]
        for each in sources
    ]
    say("By source")
    say_grid(["name", "tokens", "in val", "share", "passes", "bytes per token"], rows)
    for source in sources:
        show_funnel(source.name, source.funnel)
        _show_excerpts(source)


def show_funnel(name: str | None, funnel: Sequence[FunnelRow]) -> None:
    say(f"Funnel of the sample of {name}" if name else "Funnel of the sample")
    rows = []
    for row in funnel:
        dropped = share(row.documents_in - row.documents_out, row.documents_in) if row.dropped else ""
        numbers = f"{row.documents_in:,}", f"{row.documents_out:,}", dropped
        rows.append([row.step, *numbers, size(row.bytes_in), size(row.bytes_out), elapsed(row.seconds or 0)])
        for reason, times in row.dropped.items():
            rows.append([f"  {reason}", "", f"-{times:,}", share(times, row.documents_in), "", "", ""])
    say_grid(["step", "documents in", "out", "dropped", "text in", "out", "time"], rows)


def _show_excerpts(source: "SourceEstimate") -> None:
    for row in source.funnel:
        for reason in row.dropped:
            if excerpts := source.excerpts.get((row.step, reason)):
                say(f"Dropped by {on_one_line(row.step)} as {reason}")
                for detail, excerpt in excerpts:
                    if detail:
                        say(f"  {on_one_line(detail[:CHARACTERS_IN_AN_EXAMPLE])}")
                    say_quoted(on_one_line(excerpt[:CHARACTERS_IN_AN_EXAMPLE]))

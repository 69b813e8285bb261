"""The report's funnel: what enters and leaves each step of a source, and examples of what it drops."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.numerals import elapsed, plural, share, size
from prep.output.manifest import Json
from prep.parts.funnel import EXCERPT_BYTES, FunnelRow
from prep.report.markup import Content, Markup, meter, section, table, tag

MOST_CHARACTERS_IN_A_LABEL = 300
WITHHELD = "Not shown, because pii had not run yet. Set output.dropped=sample to see such texts."


@dataclass(frozen=True)
class Example:
    file: str
    row: int
    id: str | None
    detail: str | None
    excerpt: str | None
    is_cut: bool

    @classmethod
    def of(cls, record: Mapping[str, Any], excerpt: bytes | None) -> "Example":
        """An excerpt may end within a character."""
        text = None if excerpt is None else excerpt.decode(errors="ignore")
        origin = (record[name] for name in ("file", "row", "id", "detail"))
        return cls(*origin, text, len(excerpt or b"") >= EXCERPT_BYTES)  # type: ignore[call-arg]


@dataclass(frozen=True)
class SourceFunnel:
    name: str | None
    rows: Sequence[FunnelRow]
    explanations: Mapping[tuple[str, str], str]
    examples: Mapping[tuple[str, str], Sequence[Example]]
    """These two are by step and reason."""
    withheld_steps: Collection[str]
    """The steps whose texts the page may not show."""


def funnels(sources: Sequence[SourceFunnel], run: Json) -> Markup:
    lead = "A step may also shorten or lengthen the text that it keeps. Times are summed over the workers"
    if run["parts_reused"]:
        lead += ", and leave out the parts that an earlier run had encoded"
    return section("The funnel", f"{lead}.", map(_funnel, sources))


def _funnel(source: SourceFunnel) -> Iterator[Markup]:
    read = source.rows[0].documents_in
    rows = [
        (
            row.step,
            meter(row.documents_out, read),
            f"{row.documents_in:,}",
            f"{row.documents_out:,}",
            share(row.documents_in - row.documents_out, row.documents_in) if row.dropped else "",
            size(row.bytes_in),
            size(row.bytes_out),
            elapsed(row.seconds) if row.seconds else "",
        )
        for row in source.rows
    ]
    if source.name:
        yield tag("h3", source.name)
    head = ["Step", "", "Documents in", "Out", "Dropped", "Text in", "Out", "Time"]
    yield tag("div.funnel", table(head, rows))
    for row in source.rows:
        for reason, times in row.dropped.items():
            key, is_withheld = (row.step, reason), row.step in source.withheld_steps
            why = tag("span", f" {source.explanations[key]}")
            title = tag("summary", tag("b", f"{row.step} · {reason}"), f" {plural(times, 'document')}.", why)
            cards = (_card(each, is_withheld) for each in source.examples.get(key, ()))
            yield tag("details.examples", title, tag("div.pair", cards))


def place_of(example: Example) -> str:
    return f"row {example.row:,}" + (f" · id {_shortened(example.id)}" if example.id is not None else "")


def _card(example: Example, is_withheld: bool) -> Markup:
    content: list[Content] = []
    if is_withheld:
        content.append(tag("p.detail", WITHHELD))
    else:
        if example.detail:
            content.append(tag("p.detail", _shortened(example.detail)))
        if example.excerpt and example.excerpt.strip():
            content.append(tag("p.tokens", example.excerpt, tag("em", " …") if example.is_cut else None))
        elif example.excerpt is not None:
            content.append(tag("p.tokens", repr(example.excerpt)))  # Otherwise there would be nothing to see.
    return tag(
        "article", tag("header", tag("span", example.file), tag("span.quiet", place_of(example))), content
    )


def _shortened(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS_IN_A_LABEL else f"{text[:MOST_CHARACTERS_IN_A_LABEL]} …"

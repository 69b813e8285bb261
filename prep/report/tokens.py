"""The report's sections about the tokens themselves: lengths, frequencies and sample documents."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from prep.arrays import Int64s
from prep.formats import text_format
from prep.loader.decoding import Decoder
from prep.numerals import count, plural, share
from prep.output.manifest import Manifest
from prep.report.markup import Axis, Markup, Plot, meter, section, tag
from prep.write.statistics import BINS_IN_AN_OCTAVE, TOKENS_IN_AN_EXCERPT, Excerpt, Run, Statistics

BINS_IN_A_BAR = 4
POINTS_IN_A_CURVE = 150
COMMONEST_SHOWN = 12
_WHITE_SPACE = str.maketrans({" ": "·", "\n": "↵", "\t": "⇥"})
EXCERPTS_SHOWN = 4
"""Or one for each source, if they are more."""


def distributions(manifest: Manifest, statistics: Statistics, decoder: Decoder) -> Markup:
    if text_format(manifest.recipe.output):
        lead = "A text output stores no tokens, so their frequencies are not known."
        return section("Lengths", lead, tag("div.pair", _lengths(manifest, statistics)))
    ids = np.flatnonzero(statistics.frequencies)
    ids = ids[np.argsort(-statistics.frequencies[ids], kind="stable")]
    figures = [
        _lengths(manifest, statistics),
        _frequencies(manifest, statistics, statistics.frequencies[ids]),
    ]
    return section(
        "Lengths and frequencies",
        "",
        tag("div.pair", figures),
        tag("h3", f"The commonest tokens{' in the sample' if _is_sampled(manifest, statistics) else ''}"),
        tag(
            "ol.commonest",
            [_common(at, statistics.frequencies, decoder) for at in ids[:COMMONEST_SHOWN].tolist()],
        ),
    )


def _lengths(manifest: Manifest, statistics: Statistics) -> Markup:
    # Below zero only where packing dropped the middle of a document.
    bins = np.maximum(statistics.lengths, 0)
    bars = np.add.reduceat(bins, np.arange(0, len(bins), BINS_IN_A_BAR))
    edges = (2 ** (np.arange(len(bars) + 1) * BINS_IN_A_BAR / BINS_IN_AN_OCTAVE)).tolist()
    filled = np.flatnonzero(bars).tolist()
    across = Axis("tokens in a document", max(1, edges[filled[0]] / 1.6), edges[filled[-1] + 1] * 1.6)
    plot = Plot(across, Axis("documents", 0, bars.max() * 1.05, is_log=False))

    def bar(at: int) -> Markup:
        between = f"{math.ceil(edges[at]):,} to {math.ceil(edges[at + 1]) - 1:,} tokens"
        return plot.bar(edges[at], edges[at + 1], bars[at], f"{between}: {plural(bars[at], 'document')}")

    def percentile(fraction: float) -> str:
        at = int(np.searchsorted(np.cumsum(bins), fraction * bins.sum()))
        return count(min(statistics.longest, float(f"{round(2 ** ((at + 0.5) / BINS_IN_AN_OCTAVE)):.2g}")))

    caption = (
        f"Every document{', repeats included' if manifest.repeated_tokens else ''}. "
        f"The median is about {percentile(0.5)} tokens, "
        f"the 99th percentile about {percentile(0.99)}, and the longest has {statistics.longest:,}."
    )
    return _figure("Documents by length", plot.draw(map(bar, filled)), caption)


def _frequencies(manifest: Manifest, statistics: Statistics, ranked: Int64s) -> Markup:
    ranks = sorted(
        {round(len(ranked) ** (step / POINTS_IN_A_CURVE)) for step in range(POINTS_IN_A_CURVE + 1)}
    )
    across = Axis("rank of the id", 1, max(10, len(ranked)))
    plot = Plot(across, Axis("occurrences", max(1, ranked[-1] / 2), ranked[0] * 2))
    used = f"{len(ranked):,} of the tokenizer's {manifest.tokenizer['id_limit']:,} ids"
    caption = f"Every token. {used} occur."
    if _is_sampled(manifest, statistics):
        caption = f"Estimated from an even sample of {count(statistics.sampled)} tokens, which holds {used}."
    caption += f" The commonest 100 make up {share(ranked[:100].sum(), ranked.sum())} of the text."
    return _figure(
        "Tokens by frequency", plot.draw(plot.curve([(at, ranked[at - 1]) for at in ranks])), caption
    )


def _is_sampled(manifest: Manifest, statistics: Statistics) -> bool:
    return statistics.sampled < manifest.tokens() - manifest.padding_tokens


def _figure(title: str, plot: Markup, caption: str) -> Markup:
    return tag("figure", tag("h3", title), plot, tag("figcaption", caption))


def _common(id_: int, frequencies: Int64s, decoder: Decoder) -> Markup:
    return tag(
        "li",
        tag("span", tag("code.token", decoder.token_text(id_).translate(_WHITE_SPACE))),
        tag("span.quiet", f"id {id_}"),
        meter(frequencies[id_], frequencies.max()),
        tag("span", share(frequencies[id_], frequencies.sum())),
    )


def excerpts(manifest: Manifest, statistics: Statistics, decoder: Decoder) -> Markup:
    decoded = (
        f"Chosen at random, and decoded from what was written: up to {TOKENS_IN_AN_EXCERPT} tokens of each. "
        "Point at a token for its id."
    )
    if manifest.has_loss_masks:
        decoded = (
            "Chosen at random, and decoded from what was written. Trained tokens are green, and the others "
            "grey. Point at a token for its id."
        )
    return section(
        "Sample documents",
        "Chosen at random: the beginning of each." if text_format(manifest.recipe.output) else decoded,
        tag(
            "div.pair",
            (_card(each, manifest, decoder) for each in _chosen(statistics, len(manifest.sources))),
        ),
    )


def _chosen(statistics: Statistics, sources: int) -> list[Excerpt]:
    """Take turns between the sources, and then between the splits."""
    taken: Counter[tuple[str, str | None]] = Counter()
    turns = []
    for excerpt in sorted(statistics.excerpts):
        turns.append((taken[excerpt.split, excerpt.source], excerpt.split, excerpt))
        taken[excerpt.split, excerpt.source] += 1
    return [excerpt for *_, excerpt in sorted(turns)[: max(EXCERPTS_SHOWN, sources)]]


def _card(excerpt: Excerpt, manifest: Manifest, decoder: Decoder) -> Markup:
    shards = [shard for shard in manifest.shards() if shard.split == excerpt.split]
    before = shards[: [shard.name for shard in shards].index(excerpt.shard)]
    position = sum(shard.tokens or 0 for shard in before) + excerpt.offset
    origin = tag("span", tag("b", excerpt.source + " · ") if excerpt.source else None, excerpt.file)
    place = tag("span.quiet", f"row {excerpt.row:,} · {excerpt.split}, token {position:,}")
    text = tag("p.tokens", _tokens(excerpt, decoder), tag("em", " …") if excerpt.is_cut else None)
    return tag("article", tag("header", origin, place), text)


def _tokens(excerpt: Excerpt, decoder: Decoder) -> Iterator[Markup]:
    if excerpt.text is not None:
        yield tag("span", excerpt.text.replace("\n", "↵\n"))
    yield from _spans(excerpt.ids, decoder, "span")
    for run in excerpt.runs:
        yield from _run(run, decoder)


def _run(run: Run, decoder: Decoder) -> Iterator[Markup]:
    element = "span.trained" if run.is_trained else "span.untrained"
    yield from _spans(run.head, decoder, element)
    if run.omitted:
        yield tag("em.quiet", f" … {run.omitted:,} more … ")
    yield from _spans(run.tail, decoder, element)


def _spans(ids: list[int], decoder: Decoder, plain: str) -> Iterator[Markup]:
    for piece in decoder.pieces(ids):
        element = f"{plain}.special" if decoder.special_ids.intersection(piece.ids) else plain
        yield tag(element, piece.text.replace("\n", "↵\n"), title=" ".join(map(str, piece.ids)))

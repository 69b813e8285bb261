"""The report as a whole. It names no host and no path, unless a setting that it shows holds one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prep.filenames import CANONICAL_MASK
from prep.formats import FORMATS
from prep.loader.decoding import Decoder
from prep.numerals import count, plural, share, size
from prep.output.contamination import Contamination
from prep.output.manifest import Json, Manifest
from prep.report import tables
from prep.report.contamination import benchmarks
from prep.report.copies import Copies, duplicates
from prep.report.funnel import SourceFunnel, funnels
from prep.report.markup import Markup, tag
from prep.report.tokens import distributions, excerpts
from prep.write.statistics import Statistics

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    # A second guard: even markup that got past the escaping could run nothing and fetch nothing.
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


@dataclass(frozen=True)
class JobDetails:
    """What the report needs and the manifest does not hold."""

    statistics: Statistics
    decoder: Decoder
    reasons: Mapping[str, str]
    """The explanation of each reason for dropping a document."""
    funnels: Sequence[SourceFunnel]
    copies: Copies | None
    contamination: Sequence[Contamination]


def draw(name: str, manifest: Manifest, run: Json, details: JobDetails) -> bytes:
    sections = []
    if manifest.shards():
        decoder = details.decoder
        sections = [
            tables.documents(manifest, details.reasons),
            funnels(details.funnels, run),
            *([duplicates(details.copies)] if details.copies else []),
            *([benchmarks(details.contamination)] if details.contamination else []),
            tables.tokens(manifest),
            distributions(manifest, details.statistics, decoder),
            excerpts(manifest, details.statistics, decoder),
        ]
    sections += [tables.times(manifest, run), tables.settings(manifest)]
    style = Markup(Path(__file__).with_name("style.css").read_text("utf-8"))
    head = tag("head", HEAD, tag("title", f"{name} · shardmill report"), tag("style", style))
    versions = " · ".join(f"{each} {version}" for each, version in run["versions"].items() if version)
    body = tag("body", tag("main", _header(name, manifest, run), sections, tag("footer", versions)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _header(name: str, manifest: Manifest, run: Json) -> Markup:
    width = f" of {manifest.dtype}" if FORMATS[manifest.format].stores_plain_tokens else ""
    made = f"{manifest.format} shards{width}" if manifest.shards() else "No shards"
    finished = run["finished_at"][:16].replace("T", " ")
    return tag(
        "header.top",
        tag("p.eyebrow", "shardmill report"),
        tag("h1", name),
        tag("p.lead", f"{made} · {manifest.tokenizer['name'] or 'a local tokenizer'} · {finished} UTC"),
        tag(
            "div.figures",
            (
                tag("div", tag("span", label), tag("b", figure), tag("span.quiet", detail))
                for label, figure, detail in _headlines(manifest)
            ),
        ),
    )


def _headlines(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    if not (shards := manifest.shards()):
        yield "Vocabulary", count(ids := manifest.tokenizer["id_limit"]), plural(ids, "id")
        for file in manifest.files:
            if file.name == CANONICAL_MASK:
                yield "Canonical mask", size(file.bytes), file.name
        return
    read, kept = manifest.documents["read"], manifest.documents["kept"]
    yield "Tokens", count(manifest.tokens()), f"{manifest.tokens():,}"
    if manifest.trained_tokens is not None:
        trained = sum(manifest.trained_tokens.values())
        yield "Trained", count(trained), f"{share(trained, manifest.tokens())} of the tokens"
    if joined := manifest.documents.get("joined"):
        yield "Documents", count(kept), f"of {plural(kept + joined, 'file')}"
    else:
        yield "Documents", count(kept), f"{share(kept, read)} of those read"
    if per_token := manifest.bytes_per_token():
        yield "Bytes per token", f"{per_token:.2f}", f"from {size(manifest.text_bytes)} of text"
    yield "Size", size(sum(shard.bytes for shard in shards)), f"in {plural(len(shards), 'shard')}"

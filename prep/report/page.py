"""The report as a whole. It names no host and no location, so it can be passed on."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from prep.filenames import CANONICAL_MASK
from prep.loader.decoding import Decoder
from prep.numerals import count, plural, share, size
from prep.output.manifest import Json, Manifest
from prep.report import accounts, making
from prep.report.distributions import distributions
from prep.report.excerpts import excerpts
from prep.report.markup import Markup, tag
from prep.report.survey import Survey

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    # A second guard: even markup that got past the escaping could run nothing and fetch nothing.
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def draw(
    name: str,
    manifest: Manifest,
    run: Json,
    survey: Survey,
    tokenizer_json: bytes,
    bytes_per_token: Mapping[str, float],
) -> bytes:
    """`bytes_per_token` is that of each source of a mixture."""
    sections = []
    if manifest.shards():
        decoder = Decoder(tokenizer_json)
        sections = [
            accounts.documents(manifest),
            accounts.tokens(manifest, bytes_per_token),
            distributions(manifest, survey, decoder),
            excerpts(manifest, survey, decoder),
        ]
    sections += [making.times(manifest, run), making.settings(manifest)]
    style = Markup(Path(__file__).with_name("style.css").read_text("utf-8"))
    head = tag("head", HEAD, tag("title", f"{name} · shardmill report"), tag("style", style))
    versions = " · ".join(f"{each} {version}" for each, version in run["versions"].items() if version)
    body = tag("body", tag("main", _header(name, manifest, run), sections, tag("footer", versions)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _header(name: str, manifest: Manifest, run: Json) -> Markup:
    width = f" of {manifest.dtype}" * (manifest.format != "parquet")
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
    yield "Documents", count(kept), f"{share(kept, read)} of those read"
    per_token = manifest.text_bytes / manifest.text_tokens()
    yield "Bytes per token", f"{per_token:.2f}", f"from {size(manifest.text_bytes)} of text"
    yield "Size", size(sum(shard.bytes for shard in shards)), f"in {plural(len(shards), 'shard')}"

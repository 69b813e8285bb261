"""`shardmill inspect`: an output's summary, or the text around one of its tokens."""

from collections.abc import Iterator

from prep import storage
from prep.loader.decoding import Decoder
from prep.loader.index import Index, Location
from prep.loader.output import check_position, check_split
from prep.loader.places import Place, Places
from prep.loader.tokens import TokenArray
from prep.numerals import plural
from prep.output.manifest import Manifest
from prep.recipe import SplitName
from ray_jobs.terminal.summary import show_summary
from ray_jobs.terminal.text import say, say_table

MARKS = "⟦⟧"
MARGIN = "  │ "
"""Before each line of a document, which then cannot pass for a line of ours."""


def inspect(uri: str, split: SplitName, at: int | None, context: int) -> None:
    output_uri = storage.absolute(uri)
    manifest = Manifest.load(output_uri)
    if at is None:
        show_summary(output_uri, manifest)
        return
    check_split(output_uri, manifest, split)
    tokens, index = TokenArray(output_uri, manifest, split), Index(output_uri, manifest, split)
    check_position(at, len(tokens), split)
    start, stop = max(0, at - context), min(len(tokens), at + context + 1)
    ids, stretches = tokens[start:stop].tolist(), index.between(start, stop)
    decoder = Decoder.of(output_uri, manifest)

    shard = int(index.starts.searchsorted(at, "right")) - 1
    home = next((each for each in stretches if each.start <= at < each.stop), None)
    origin = (
        _origin(home, at, Places(output_uri, manifest).of(home.source, home.file, split))
        if home
        else [("file", "none: padding")]
    )
    say(f"Token {at:,} of {split} is the id {ids[at - start]}, {decoder.spelling(ids[at - start])!r}")
    say_table([("shard", f"{index.shards[shard].name}, token {at - index.starts[shard]:,}"), *origin])
    for first, end, stretch in _runs(stretches, start, stop):
        say()
        if not stretch:
            say(f"  {plural(end - first, 'token')} of padding")
            continue
        say(f"  {_name(stretch)}, tokens {first:,} to {end - 1:,}")
        text = "".join(_marked(decoder, ids[first - start : end - start], at - first))
        for line in text.split("\n"):
            say(MARGIN + line.replace("\t", "    "))


def _origin(home: Location, at: int, place: Place | None) -> list[tuple[str, str]]:
    rows = {
        "source": home.source,
        "file": home.file,
        "read from": place.uri if place else None,
        "row": f"{home.row}, counting from 0",
        "id": home.id,
        "document": f"{home.document:,}, its token {home.document_offset + at - home.start:,}",
    }
    return [(label, _on_one_line(value)) for label, value in rows.items() if value is not None]


def _runs(stretches: list[Location], start: int, stop: int) -> list[tuple[int, int, Location | None]]:
    """Cut a range into documents and padding. A document that runs on into another shard stays one."""
    runs: list[tuple[int, int, Location | None]] = []
    for stretch in stretches:
        first, end = max(start, stretch.start), min(stop, stretch.stop)
        if start < first:
            runs.append((start, first, None))
        elif runs and (before := runs[-1][2]) and before.goes_on_in(stretch):
            first = runs.pop()[0]
        runs.append((first, end, stretch))
        start = end
    return runs + [(start, stop, None)] * (start < stop)


def _name(stretch: Location) -> str:
    return _on_one_line(f"{stretch.source + ': ' if stretch.source else ''}{stretch.file}, row {stretch.row}")


def _marked(decoder: Decoder, ids: list[int], at: int) -> Iterator[str]:
    for piece in decoder.pieces(ids):
        yield piece.text.join(MARKS) if 0 <= at < len(piece.ids) else piece.text
        at -= len(piece.ids)


def _on_one_line(text: str) -> str:
    return text.replace("\n", r"\n")

"""`shardmill inspect`: an output's summary, or where one token or document came from."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby

from prep import storage
from prep.errors import UserError
from prep.formats.text import TextFormat
from prep.loader.decoding import Decoder
from prep.loader.files import ListedFiles
from prep.loader.index import Location, SplitIndex, is_continued
from prep.loader.lookup import look_up
from prep.loader.originals import InputFile, InputFiles
from prep.loader.output import LossMask, TokenArray, check_position, check_split
from prep.loader.text import text_at
from prep.numerals import plural, share
from prep.output.manifest import Json, Manifest
from prep.recipe import SplitName
from ray_jobs.results import output_result
from ray_jobs.terminal.lookup import show_lookup
from ray_jobs.terminal.summary import show_summary
from ray_jobs.terminal.text import (
    BRACKETS,
    has_colour,
    on_one_line,
    say,
    say_highlighted,
    say_quoted,
    say_table,
)

MARKS = "⟦⟧"


def inspect(uri: str, split: SplitName, at: int | None, context: int) -> Json:
    output_uri = storage.absolute(uri)
    manifest = Manifest.load(output_uri)
    if at is None:
        show_summary(output_uri, manifest)
        return output_result(output_uri, manifest)
    if isinstance(format_ := ListedFiles(output_uri, manifest).format(), TextFormat):
        return _inspect_text(output_uri, manifest, format_, split, at)
    tokens, index = TokenArray(output_uri, manifest, split), SplitIndex(output_uri, manifest, split)
    check_position(at, len(tokens), split)
    start, stop = max(0, at - context), min(len(tokens), at + context + 1)
    ids, fragments = tokens[start:stop].tolist(), index.between(start, stop)
    decoder = Decoder.of(output_uri, manifest)
    loss_mask = (
        LossMask(output_uri, manifest, split)[start:stop].tolist() if manifest.has_loss_masks else None
    )

    shard = int(index.starts.searchsorted(at, "right")) - 1
    found = next((each for each in fragments if each.start <= at < each.stop), None)
    origin = [("file", "none: padding")]
    if found:
        origin = _origin(found, at, InputFiles(output_uri, manifest).find(found.source, found.file, split))
    if loss_mask:
        marked = "green" if has_colour() else f"between {BRACKETS[0]} and {BRACKETS[1]}"
        origin.append(("trained", f"{'yes' if loss_mask[at - start] else 'no'}; trained tokens are {marked}"))
    say(f"Token {at:,} of {split} is the id {ids[at - start]}, {decoder.token_text(ids[at - start])!r}")
    say_table([("shard", f"{index.shards[shard].name}, token {at - index.starts[shard]:,}"), *origin])
    for first, end, fragment in _sections(fragments, start, stop):
        say()
        if not fragment:
            say(f"  {plural(end - first, 'token')} of padding")
            continue
        own = slice(first - start, end - start)
        title = f"  {_name(fragment)}, tokens {first:,} to {end - 1:,}"
        pieces = list(_marked(decoder, ids[own], at - first))
        if loss_mask:
            say(f"{title}, {share(sum(loss_mask[own]), end - first)} of them trained")
            say_highlighted(_runs(pieces, loss_mask[own]))
        else:
            say(title)
            say_quoted("".join(text for text, _ in pieces))
    location = asdict(found) if found else None
    return {
        "split": split,
        "at": at,
        "token": ids[at - start],
        "location": location,
        "text": decoder.decode(ids),
        **({"start": start, "ids": ids, "loss_mask": loss_mask} if loss_mask else {}),
    }


def _inspect_text(
    output_uri: str, manifest: Manifest, format_: TextFormat, split: SplitName, at: int
) -> Json:
    """The output only counts its tokens, so show all of the document that has this one."""
    check_split(output_uri, manifest, split)
    check_position(at, manifest.tokens(split), split)
    index = SplitIndex(output_uri, manifest, split)
    (found,) = index.between(at, at + 1)
    offset = at - int(index.starts[index.starts.searchsorted(at, "right") - 1])
    text = text_at(format_, ListedFiles(output_uri, manifest)[found.shard], offset)
    file = InputFiles(output_uri, manifest).find(found.source, found.file, split)
    say(f"Token {at:,} of {split} is in this document. A text output stores no ids.")
    say_table([("shard", found.shard), *_origin(found, at, file)])
    say()
    say_quoted(text)
    return {"split": split, "at": at, "token": None, "location": asdict(found), "text": text}


def _origin(found: Location, at: int, file: InputFile | None) -> list[tuple[str, str]]:
    rows = {
        "source": found.source,
        "file": found.file,
        "read from": file.uri if file else None,
        "row": f"{found.row}, counting from 0",
        "id": found.id,
        "document": f"{found.document:,}, its token {found.document_offset + at - found.start:,}",
    }
    return [(label, on_one_line(value)) for label, value in rows.items() if value is not None]


def _sections(fragments: list[Location], start: int, stop: int) -> list[tuple[int, int, Location | None]]:
    """Cut a range into documents and padding. A document that continues in another shard is one section."""
    sections: list[tuple[int, int, Location | None]] = []
    for fragment in fragments:
        first, end = max(start, fragment.start), min(stop, fragment.stop)
        if start < first:
            sections.append((start, first, None))
        elif sections and (before := sections[-1][2]) and is_continued(before, fragment):
            first = sections.pop()[0]
        sections.append((first, end, fragment))
        start = end
    if start < stop:
        sections.append((start, stop, None))
    return sections


def _name(fragment: Location) -> str:
    source = f"{fragment.source}: " if fragment.source else ""
    return on_one_line(f"{source}{fragment.file}, row {fragment.row}")


def _marked(decoder: Decoder, ids: list[int], at: int) -> Iterator[tuple[str, int]]:
    """Yield each piece of the text, and the position of its first token."""
    first = 0
    for piece in decoder.pieces(ids):
        yield piece.text.join(MARKS) if first <= at < first + len(piece.ids) else piece.text, first
        first += len(piece.ids)


def _runs(pieces: list[tuple[str, int]], loss_mask: list[bool]) -> Iterator[tuple[str, bool]]:
    for is_trained, run in groupby(pieces, lambda piece: loss_mask[piece[1]]):
        yield "".join(text for text, _ in run), is_trained


def inspect_id(uri: str, id_: str) -> Json:
    output_uri = storage.absolute(uri)
    if id_.encode(errors="replace").decode() != id_:
        raise UserError("--id is not valid UTF-8, and every id is. Copy it from the input or the index.")
    show_lookup(found := look_up(output_uri, Manifest.load(output_uri), id_))
    return asdict(found)

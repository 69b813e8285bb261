"""What a job wrote, as `shardmill prepare` and `inspect` print it."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from prep import storage
from prep.errors import UserError
from prep.filenames import CONTAMINATION, REPORT, RUN, SKIPPED
from prep.formats import FORMATS
from prep.formats.format import Format, TokenFormat
from prep.formats.text import TextFormat
from prep.loader.decoding import Decoder
from prep.numerals import plural, share, size
from prep.output.contamination import Contamination
from prep.output.manifest import FIM_HOLES, Json, Manifest, read_json
from prep.parts.receipt import Counts
from prep.recipe import SPLITS
from ray_jobs.terminal.text import say, say_table
from ray_jobs.terminal.training import trained_rows

MOST_NAMES_SHOWN = 3

log = logging.getLogger(__name__)


def show_output(output_uri: str, manifest: Manifest, seconds: float) -> None:
    place = short_path(output_uri)
    _show(output_uri, manifest, f"Finished {place} in {seconds:.1f} s")
    say("Next:")
    say(f"  shardmill verify {shlex.quote(place)}")
    if manifest.recipe.train_tokenizer.only:
        say(f"  shardmill compare gpt2 {shlex.quote(place)} source.path=YOUR_TEXT")
        say(f"  shardmill prepare tokenizer.name={shlex.quote(place)} source.path=YOUR_TEXT")
    elif isinstance(FORMATS.get(manifest.format), TextFormat):
        say(f"  shardmill inspect {shlex.quote(place)} --at 0")
    elif manifest.shards():
        code = f"import shardmill; print(shardmill.open({place!r}).tokens()[:20])"
        say(f"  python -c {_quoted(code)}")


def show_summary(output_uri: str, manifest: Manifest) -> None:
    about = manifest.tokenizer
    tokenizer = f"{about['name'] or 'your own'}, {about['id_limit']:,} ids, sha256 {about['sha256'][:12]}"
    _show(output_uri, manifest, short_path(storage.shown(output_uri)), ("tokenizer", tokenizer))


def warn_about(output_uri: str, manifest: Manifest) -> None:
    for sentence in manifest.note_sentences():
        log.warning(sentence)
    if any(file.name == SKIPPED and file.bytes for file in manifest.files):
        listing = storage.join(short_path(storage.shown(output_uri)), SKIPPED)
        log.warning("Some records could not be read. %s lists them.", listing)


def _show(output_uri: str, manifest: Manifest, title: str, *first_rows: tuple[str, str]) -> None:
    warn_about(output_uri, manifest)
    place = short_path(storage.shown(output_uri))
    run = read_json(storage.join(output_uri, RUN))
    others = sorted({"".join(file.name.partition("/")[:2]) for file in manifest.files if not file.split})
    contamination = Contamination.read(output_uri) if CONTAMINATION in others else []
    rows = [*first_rows, *trained_rows(manifest)]
    if manifest.shards():
        rows += _contents(manifest, run)
        rows += [("found", str(each)) for each in contamination]
        rows += [("frame", _stored_frame(output_uri, manifest)), ("also", ", ".join(others))]
    else:
        rows.append(("files", ", ".join(others)))
    if ignored := run.get("passed_over"):
        rows.append(("ignored", first_few(ignored)))
    if ran := run.get("ran"):
        rows.append(("ran", ran))
    if storage.stat(storage.join(output_uri, REPORT)):
        rows.append(("report", storage.join(place, REPORT)))
    say(title)
    say_table(rows)


def _contents(manifest: Manifest, run: Json) -> Iterator[tuple[str, str]]:
    for split in SPLITS:
        if shards := manifest.shards(split):
            names = shards[0].name if len(shards) == 1 else f"{shards[0].name} to {shards[-1].name}"
            yield (
                split,
                f"{plural(manifest.tokens(split), 'token')} in {plural(len(shards), 'shard')}: {names}",
            )
    if manifest.trained_tokens is not None:
        yield (
            "trained",
            _trained(manifest.trained_tokens, {split: manifest.tokens(split) for split in SPLITS}),
        )
    yield "documents", _documents(manifest.documents)
    if holes := manifest.notes.get(FIM_HOLES):
        yield "fim", f"{plural(holes, 'hole')} to fill in"
    for name, source in manifest.sources.items():
        by_split = ", ".join(f"{tokens:,} in {split}" for split, tokens in source["tokens"].items())
        tokens = f"tokens: {by_split}"
        if repeated := source["repeated_tokens"]:
            tokens += f"; repeats in train: {repeated:,}"
        if manifest.has_loss_masks:
            tokens += f"; trained: {_trained(source['trained_tokens'], source['tokens'])}"
        if per_token := manifest.bytes_per_token(name):
            tokens += f"; {per_token:.2f} bytes per token"
        val_file = f"; validation: {source['val_file']}" if "val_file" in source else ""
        yield f"  {name}", f"{tokens}; documents: {_documents(source['documents'])}{val_file}"
    if manifest.row_length and manifest.ragged_rows:
        rows, room = plural(manifest.ragged_rows, "row"), manifest.ragged_rows * manifest.row_length
        yield "packing", f"{rows} of up to {manifest.row_length:,}; {manifest.tokens() / room:.2%} full"
    elif manifest.row_length:
        rows = plural(manifest.tokens() // manifest.row_length, "row")
        waste = f"{manifest.partial_row_tokens:,} tokens left over"
        if manifest.padding_tokens:
            waste = f"{manifest.padding_tokens / manifest.tokens():.2%} padding"
        yield "packing", f"{rows} of {manifest.row_length:,}; {waste}"
    # An earlier release's output tells only the figure that counts the frames.
    per_token = manifest.bytes_per_token() or manifest.text_bytes / manifest.text_tokens()
    yield "text", f"{size(manifest.text_bytes)}, {per_token:.2f} bytes per token"
    as_text = isinstance(FORMATS.get(manifest.format), TextFormat)
    stored_as = manifest.recipe.output.compression if as_text else manifest.dtype
    yield "format", f"{manifest.format}, {stored_as}, {size(sum(shard.bytes for shard in manifest.shards()))}"
    if by_reference := run.get("text_bytes_by_reference"):
        yield "engine", f"the reference encoded {by_reference / run['text_bytes_in_parts']:.2%} of the text"
    if reused := run.get("parts_reused"):
        yield "resumed", f"{reused:,} of {plural(reused + run['parts_encoded'], 'part')} were already encoded"


def _trained(trained: Mapping[str, int], tokens: Mapping[str, int]) -> str:
    counts = {split: trained.get(split, 0) for split in SPLITS if tokens.get(split)}
    shown = (f"{n:,} ({share(n, tokens[split])}) of {split}" for split, n in counts.items())
    return ", ".join(shown) or "none"


def _stored_frame(output_uri: str, manifest: Manifest) -> str:
    try:
        decoder = Decoder.of(output_uri, manifest)
    except UserError:  # Reporting damage is the job of `verify`.
        decoder = None
    with_conversations = FORMATS.get(manifest.format) if manifest.has_loss_masks else None
    return describe_frame(
        manifest.tokenizer["before"], manifest.tokenizer["after"], decoder, with_conversations
    )


def describe_frame(
    before: Sequence[int], after: Sequence[int], decoder: Decoder | None, with_conversations: Format | None
) -> str:
    """`with_conversations` is the format, if the output holds any."""

    def named(id_: int) -> str:
        name = decoder and decoder.name(id_)
        return f"{name!r} ({id_})" if name else f"id {id_}"

    sides = {"before": before, "after": after}
    shown = [f"{' '.join(map(named, ids))} {side}" for side, ids in sides.items() if ids]
    frame = " and ".join(shown) or "no token around"
    if not with_conversations:
        return f"{frame} each document"
    is_ended = isinstance(with_conversations, TokenFormat) and with_conversations.is_scanned_for_end_token
    own = f"ends with {named(after[-1])}" if is_ended and after else "has only its template's tokens"
    return f"a conversation {own}; {frame} any plain text"


def _documents(documents: Json) -> str:
    joined = documents.get("joined", 0)
    return str(Counts(documents["kept"], dropped=Counter(documents["dropped"]), joined=joined))


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMES_SHOWN]) + (", and more" if len(names) > MOST_NAMES_SHOWN else "")


def short_path(uri: str) -> str:
    with suppress(FileNotFoundError):  # Ray may have replaced a job's working directory.
        return uri.removeprefix(str(Path.cwd()).rstrip("/") + "/")
    return uri


def _quoted(code: str) -> str:
    """Quote for a shell: readably where that is safe."""
    return shlex.quote(code) if set(code) & set('"$`\\!') else f'"{code}"'

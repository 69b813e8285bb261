"""What `shardmill inspect --id` prints: where a document went, or why it did not."""

from collections import defaultdict

from prep.loader.lookup import Lookup
from prep.numerals import plural
from prep.output.manifest import Json
from ray_jobs.terminal.text import on_one_line, say, say_grid, say_quoted

MOST_SHOWN = 20
"""Of the records with one id, and of one document's fragments."""
MOST_CHARACTERS_SHOWN = 2000
SEE_JSON = "--json gives all of them"


def show_lookup(found: Lookup) -> None:
    documents: dict[tuple[str | None, int], list[Json]] = defaultdict(list)
    for fragment in found.written:
        documents[fragment["source"], fragment["document"]].append(fragment)
    id_ = on_one_line(found.id)
    if records := len(documents) + len(found.dropped):
        outcome = f"{len(documents):,} written, {len(found.dropped):,} dropped"
        say(f"{plural(records, 'record')} with the id {id_}: {outcome}")
    elif found.doubts:
        say(f"No document with the id {id_} was written. This output cannot tell why:")
    else:
        say(f"No record that the job read has the id {id_}.")
    for doubt in found.doubts:
        say(f"  {doubt}")
    for fragments in list(documents.values())[:MOST_SHOWN]:
        _show_written(fragments)
    for record in found.dropped[:MOST_SHOWN]:
        _show_dropped(record)
    if max(len(documents), len(found.dropped)) > MOST_SHOWN:
        say(f"\nThere are more records; {SEE_JSON}.")


def _show_written(fragments: list[Json]) -> None:
    first_token = min(each["document_offset"] for each in fragments)
    passes = sum(each["document_offset"] == first_token for each in fragments)
    say(f"\n{_origin(fragments[0])}: written" + (f", in {passes:,} passes" if passes > 1 else ""))
    numbers = ("offset", "tokens", "document_offset", "at")
    rows = [[each["split"], each["shard"], *(f"{each[name]:,}" for name in numbers)] for each in fragments]
    say_grid(["split", "shard", "offset", "tokens", "from its token", "--at"], rows[:MOST_SHOWN], words=2)
    if len(rows) > MOST_SHOWN:
        say(f"  and {len(rows) - MOST_SHOWN:,} more; {SEE_JSON}")


def _show_dropped(record: Json) -> None:
    say(f"\n{_origin(record)}: dropped by {on_one_line(record['step'])} as {record['reason']}")
    if record["detail"]:
        say(f"  {on_one_line(record['detail'])}")
    if text := record["text"]:
        say_quoted(text[:MOST_CHARACTERS_SHOWN])
        if len(text) > MOST_CHARACTERS_SHOWN:
            say(f"  and {plural(len(text) - MOST_CHARACTERS_SHOWN, 'more character')}; {SEE_JSON}")


def _origin(record: Json) -> str:
    source = f"{record['source']}: " if record["source"] else ""
    return on_one_line(f"{source}{record['file']}, row {record['row']}")

"""Finds the records with a given id, in the index and in the files of `output.dropped`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from prep.filenames import SKIPPED
from prep.formats.parquet import RowGroups
from prep.formats.text import ORIGIN, ids_of
from prep.loader.files import ListedFile, ListedFiles, shard_starts
from prep.numerals import plural
from prep.output.dropped import dropped_names, dropped_schema
from prep.output.index import SCHEMA, index_names
from prep.output.manifest import Json, Manifest
from prep.recipe import SPLITS
from prep.records import UNREADABLE
from prep.threads import map_ahead

FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Lookup:
    id: str
    written: list[Json]
    """Rows of the index, in token order. `at` is each one's position in its split."""
    dropped: list[Json]
    doubts: list[str]
    """If nothing was found: why the input may have such a record all the same."""


def look_up(output_uri: str, manifest: Manifest, id_: str) -> Lookup:
    """Neither kind of file is sorted by id, so this reads that column of them all."""
    files, seen = ListedFiles(output_uri, manifest), Counter[str]()

    def search(names: Sequence[str], columns: Sequence[str], kind: str) -> list[Json]:
        found = []
        for rows, counts in map_ahead(lambda name: _search(files[name], columns, id_), names, FILES_AT_ONCE):
            found += rows
            seen.update({kind: counts["rows"], "ids": counts["ids"]})
        return found

    starts = {
        shard.name: int(start)
        for split in SPLITS
        for shard, start in zip(manifest.shards(split), shard_starts(manifest.shards(split)), strict=False)
    }
    fragments = search(list(index_names(manifest).values()), SCHEMA.names, "written")
    written = [row | {"at": starts[row["shard"]] + row["offset"]} for row in fragments]
    written.sort(key=lambda row: (SPLITS.index(row["split"]), row["at"]))
    dropped = search(dropped_names(manifest), dropped_schema(bool(manifest.sources)).names, "dropped")
    doubts = [] if written or dropped else list(_doubts(manifest, seen["dropped"], seen["ids"]))
    return Lookup(id_, written, [{"source": None} | row for row in dropped], doubts)


def _search(file: ListedFile, columns: Sequence[str], id_: str) -> tuple[list[Json], Counter[str]]:
    """Also count the file's rows, and those that have an id. One that has none goes by `FILE/ROW`."""
    may_be_origin = id_.rpartition("/")[2].isdecimal() and "/" in id_
    origin = [name for name in ORIGIN if name in columns and may_be_origin]
    file.check_size()
    groups, found, counts = RowGroups(file.open, columns), [], Counter[str]()
    for group in range(len(groups.groups)):
        rows = groups.read(group, ["id", *origin])
        counts.update(rows=len(rows), ids=len(rows) - rows["id"].null_count)
        ids = ids_of(rows) if origin else rows["id"]
        if pc.any(matches := pc.equal(ids, id_)).as_py():
            found += groups.read(group, columns).filter(matches).drop_columns("id").to_pylist()
    return found, counts


def _doubts(manifest: Manifest, listed: int, ids: int) -> Iterator[str]:
    recipe, dropped = manifest.recipe, manifest.documents["dropped"]
    if manifest.shards() and not ids:
        origin = "SOURCE/FILE/ROW" if manifest.sources else "FILE/ROW"
        yield (
            f"No record in the output has an id. Ask for {origin} in its place, with rows counted from 0, "
            "or set source.id_column to the column that holds the ids."
        )
    if unlisted := sum(dropped.values()) - listed:
        yield (
            f"With output.dropped={recipe.output.dropped}, the output does not list "
            f"{plural(unlisted, 'dropped record')}. A job with output.dropped=all lists each one."
        )
    if joined := manifest.documents.get("joined"):
        yield (
            f"The index names only the first file of a repository's document. It does not list the "
            f"{plural(joined, 'other file')} in those documents."
        )
    if unreadable := sum(dropped.get(reason, 0) for reason in UNREADABLE):
        yield f"{plural(unreadable, 'record')} could not be read, and may have lost the id. See {SKIPPED}."
    budgets = list(filter(None, [recipe.budget.tokens, recipe.budget.train_tokens]))
    allocated = manifest.tokens() + manifest.partial_row_tokens - manifest.padding_tokens
    if budgets and allocated >= min(budgets) and recipe.shuffle.mode != "global":
        yield (
            "The budget may have ended the reading before that record. A job with no budget, or with "
            "shuffle.mode=global, reads every record."
        )

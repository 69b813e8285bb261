"""Finding the input files, in order, from the paths that the user names."""

import logging
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from prep import storage
from prep.errors import UserError
from prep.numerals import plural
from prep.recipe import Source
from prep.sources import common_crawl, copies, crawls, folders, layouts, selection
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.outputs import OtherOutputs, OutputFinder, ShardFinder
from prep.sources.paths import FolderListing, look_up
from prep.sources.readers import READERS
from prep.sources.selection import as_text, source_file

MOST_NAMES_SHOWN = 5

log = logging.getLogger(__name__)


class _Expansion(NamedTuple):
    """What one path leads to."""

    files: Sequence[SourceFile]
    expected: Sequence[SourceFile] = ()
    """The files that the user may expect to be read. The job warns of those that no path leads to."""
    listed: Mapping[str, storage.Entry] = {}
    """All that are not excluded, by name."""


def discover(
    paths: Sequence[str], key: str, source: Source, find_outputs: OutputFinder, find_shards: ShardFinder
) -> tuple[list[SourceFile], list[str]]:
    """Return the input files, and the names of the files beside them that are ignored.

    `key` names the setting that holds the paths.
    """
    outputs = OtherOutputs(key, source, find_shards)

    def expand(path: str) -> _Expansion:
        named = look_up(path, key)
        if isinstance(named, FolderListing):
            return _expand_folder(named, key, source, outputs, find_outputs(list(named.entries.values())))
        return _Expansion(_expand_file(named, key, source, outputs))

    found = {path: expand(path) for path in paths}
    reached = [(path, file) for path in paths for file in found[path].files]
    chosen = {file.entry.uri for _, file in reached}
    _warn_if_left_out([f for each in found.values() for f in each.expected if f.entry.uri not in chosen], key)
    files = copies.without_packed_copies(copies.once_each(reached, key), key)
    files = [replace(file, exclude=source.exclude) if file.format == "archive" else file for file in files]
    copies.warn_if_unpacked(files, key)
    read = {file.entry.uri for file in files}
    ignored = [
        name for each in found.values() for name, entry in each.listed.items() if entry.uri not in read
    ]
    return _with_distinct_names(files), ignored


def _expand_file(entry: storage.Entry, key: str, source: Source, outputs: OtherOutputs) -> list[SourceFile]:
    if common_crawl.is_list(entry.uri, source):
        return common_crawl.listed_files(entry, key, source)
    if manifest := outputs.named_by(entry):
        return [manifest]
    name = posixpath.basename(storage.shown(entry.uri))
    name = unquote(name) if storage.is_web(entry.uri) else name
    files = folders.with_formats_found([source_file(entry, name, source.format)], source)
    return crawls.pages_among(files, source) or files


def _expand_folder(
    listing: FolderListing, key: str, source: Source, outputs: OtherOutputs, written_by_jobs: set[str]
) -> _Expansion:
    listed = {
        name: entry
        for name, entry in listing.entries.items()
        if entry.uri not in written_by_jobs and not selection.is_excluded(name, source.exclude)
    }
    visible = {name: entry for name, entry in listed.items() if not selection.HIDDEN.search(name)}
    unwanted = layouts.unwanted(listing.root, listing.entries, visible, source.split, key)
    candidates = [source_file(visible[name], name, source.format) for name in visible if name not in unwanted]
    if files := outputs.meant_by(listing, [f for f in candidates if not selection.is_about_the_data(f)]):
        are_tokens = files[0].format == OUTPUT_FORMAT
        return _Expansion(files) if are_tokens else _Expansion(files, candidates, listed)
    if source.format not in ("auto", *READERS):  # In token shards, a document may go on in the next one.
        candidates.sort(key=lambda file: _with_numbers(file.name))
    files, expected = folders.choose(candidates, source, key)
    if not files:
        hint = f" To read the outputs below it, set source.format={OUTPUT_FORMAT}."
        raise UserError(
            f"{key}: {storage.shown(listing.uri)} holds no input, only output, hidden or excluded files "
            f"such as {min(listing.entries)}. Check the path and source.exclude."
            + (hint if outputs.has_tokens(listing) else "")
        )
    return _Expansion(files, expected, listed)


def _with_numbers(name: str) -> list[str | int]:
    """A key by which `shard_10` comes after `shard_9`."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]


def _warn_if_left_out(ignored: Sequence[SourceFile], key: str) -> None:
    """A rotated or renamed file, such as `b.jsonl.1`, would otherwise be lost unnoticed."""
    if doubtful := [f.name for f in ignored if f.entry.size and selection.may_hold_documents(f.name)]:
        log.warning(
            "%s: %s beside the data may hold documents, but will not be read: %s. To read such a file, give "
            "it a known extension or set source.format; for an archive, add it to %s. To ignore it in "
            "silence, use source.exclude.",
            key,
            plural(len(doubtful), "file"),
            ", ".join(doubtful[:MOST_NAMES_SHOWN]) + (", ..." if len(doubtful) > MOST_NAMES_SHOWN else ""),
            key,
        )


def _with_distinct_names(files: list[SourceFile]) -> list[SourceFile]:
    """If two files share a name, name every file by its path below their common folder."""
    uris = {file.entry.uri: file.shown for file in files}
    if len({file.name for file in files}) >= len(uris):
        return files
    common = os.path.commonprefix(list(uris.values())).rpartition("/")[0]  # noqa: RUF071
    names = {uri: as_text(shown[len(common) :].lstrip("/")) for uri, shown in uris.items()}
    if len(set(names.values())) < len(names):
        # URLs that differ only in their query are numbered, since a query may hold a signature or a token.
        names = {uri: f"{number}/{name}" for number, (uri, name) in enumerate(names.items(), start=1)}
    return [replace(file, name=names[file.entry.uri]) for file in files]

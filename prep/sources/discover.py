"""Finding the input files, in order, from the paths that the user names."""

import glob
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.filenames import CLAIM, MANIFEST
from prep.numerals import plural
from prep.recipe import Source, SplitName
from prep.sources import checkouts, common_crawl, copies, crawls, kinds, layouts, selection
from prep.sources.content import first_content
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.readers import READERS, warc
from prep.sources.selection import as_text, source_file
from prep.storage.local import broken_link
from prep.threads import map_ahead

MOST_NAMES_SHOWN = 5
_WILDCARD = re.compile(r"[*?\[]")

log = logging.getLogger(__name__)

OutputFinder = Callable[[Sequence[storage.Entry]], set[str]]
"""Given a listing, returns the URIs in it that are some job's output or scratch, and so are not input."""
ShardFinder = Callable[[str], Mapping[str, SplitName]]
"""Given a folder that is an output of text, returns the split of each shard by its name. For an output of
tokens it names just the manifest, for an unfinished one just the claim, and for any other folder nothing."""
Discovered = tuple[list[SourceFile], list[str]]
"""The input files, and the names of the files beside them that are ignored."""


class _Expansion(NamedTuple):
    """What one path leads to."""

    files: Sequence[SourceFile]
    candidates: Sequence[SourceFile] = ()
    """Those that `files` were chosen from: not hidden, and not some tool's old versions or caches."""
    listed: Sequence[tuple[str, storage.Entry]] = ()
    """All that are not excluded, with their names."""


def discover(
    paths: Sequence[str], key: str, source: Source, find_outputs: OutputFinder, find_shards: ShardFinder
) -> Discovered:
    """Expand each path in turn. `key` names the setting that holds the paths."""
    found = {path: _expand(path, key, source, find_outputs, find_shards) for path in paths}
    reached = [(path, file) for path in paths for file in found[path].files]
    chosen = {file.entry.uri for _, file in reached}
    _warn_if_left_out(
        [f for each in found.values() for f in each.candidates if f.entry.uri not in chosen], key
    )
    files = copies.without_packed_copies(copies.once_each(reached, key), key)
    files = [replace(file, exclude=source.exclude) if file.format == "archive" else file for file in files]
    copies.warn_if_unpacked(files, key)
    read = {file.entry.uri for file in files}
    ignored = [name for each in found.values() for name, entry in each.listed if entry.uri not in read]
    return _with_distinct_names(files), ignored


def _expand(
    path: str, key: str, source: Source, find_outputs: OutputFinder, find_shards: ShardFinder
) -> _Expansion:
    if not path:  # As from a shell variable that is not set. It would mean the working directory.
        raise UserError(f"{key} holds an empty path. Remove it, or write . for the working directory.")
    uri = storage.absolute(path)
    # A path is a pattern only if nothing has exactly that name: brackets are ordinary in file names.
    entry, entries = _exactly_at(uri)
    if entry and common_crawl.is_list(uri, source):
        return _Expansion(common_crawl.listed_files(entry, key, source))
    may_be_output = source.format in ("auto", OUTPUT_FORMAT) and posixpath.basename(uri) == MANIFEST
    if entry and may_be_output and MANIFEST in find_shards(posixpath.dirname(uri)):
        return _Expansion([SourceFile(entry, MANIFEST, OUTPUT_FORMAT)])
    if entry and source.format == OUTPUT_FORMAT:
        raise UserError(_no_output_at(uri, key))
    if entry:
        name = posixpath.basename(storage.shown(uri))
        name = unquote(name) if storage.is_web(uri) else name
        files = _with_formats_found([source_file(entry, name, source.format)], source)
        return _Expansion(crawls.pages_among(files, source) or files)
    root = uri
    if not entries and _WILDCARD.search(uri) and not storage.is_web(uri):
        root, entries = _glob(uri, key)
    if not entries:
        raise UserError(f"{key}: {_nothing_at(uri)}")
    outputs = find_outputs(entries)
    # Only one slash is removed, since in a bucket `in/a` and `in//a` are two files.
    named = [(as_text(entry.uri[len(root) :].removeprefix("/")), entry) for entry in entries]
    named.sort(key=lambda pair: pair[0])
    listed = [
        (name, entry)
        for name, entry in named
        if entry.uri not in outputs and not selection.is_excluded(name, source.exclude)
    ]
    visible = {name: entry for name, entry in listed if not selection.HIDDEN.search(name)}
    unwanted = layouts.unwanted(root, dict(named), visible, source.split, key)
    candidates = [source_file(visible[name], name, source.format) for name in visible if name not in unwanted]
    shards = find_shards(uri) if root == uri and MANIFEST in dict(named) else {}
    if MANIFEST not in shards and (files := _among_shards(shards, dict(named), key, source)):
        return _Expansion(files, candidates, listed)
    # A job may have written beside its own input, and the folder has always meant that input.
    beside = [file for file in candidates if not selection.is_about_the_data(file)]
    if source.format == OUTPUT_FORMAT or (not beside and (shards or root != uri)):
        if files := _outputs_of_tokens(named, key, source, find_shards):
            return _Expansion(files)
        if source.format == OUTPUT_FORMAT:
            raise UserError(_no_output_at(uri, key))
    else:
        _warn_of_unread_outputs(named, beside, key, source, find_shards)
    if source.format not in ("auto", *READERS):  # A document may go on in the next shard.
        candidates.sort(key=lambda file: _with_numbers(file.name))
    found = _with_formats_found(candidates, source)
    if files := crawls.pages_among([file for file in found if not selection.is_about_the_data(file)], source):
        missed = [f for f in found if not (crawls.is_left_by_a_crawler(f) or crawls.is_named_as("warc", f))]
        return _Expansion(files, missed, listed)
    if (data := _data_among(found, source.format)) is not None:
        files = data
    else:  # What is left out of a tree has a warning of its own.
        files = candidates = _as_tree(found, source, key)
    crawls.refuse_warc_among_text(files, key)
    selection.warn_if_mixed(files, key)
    if not files:
        has_outputs = any(MANIFEST in shards for _, shards in _outputs_in(named, source, find_shards))
        hint = f" To read the outputs below it, set source.format={OUTPUT_FORMAT}." if has_outputs else ""
        raise UserError(
            f"{key}: {storage.shown(uri)} holds no input, only output, hidden or excluded files such as "
            f"{named[0][0]}. Check the path and source.exclude.{hint}"
        )
    return _Expansion(files, candidates, listed)


def _outputs_in(
    named: Sequence[tuple[str, storage.Entry]], source: Source, find_shards: ShardFinder
) -> Iterator[tuple[SourceFile, Mapping[str, SplitName]]]:
    """Yield the manifest or the claim of each other job's output, with what `find_shards` says of it."""
    for name, entry in named:
        is_marker = posixpath.basename(name) in (MANIFEST, CLAIM)
        if is_marker and not selection.is_excluded(name, source.exclude):
            shards = find_shards(posixpath.dirname(entry.uri))
            if shards and (CLAIM in shards) == name.endswith(CLAIM):
                yield SourceFile(entry, name, OUTPUT_FORMAT), shards


def _outputs_of_tokens(
    named: Sequence[tuple[str, storage.Entry]], key: str, source: Source, find_shards: ShardFinder
) -> list[SourceFile]:
    """Return their manifests. An output among them that cannot be read with them is refused."""
    outputs = list(_outputs_in(named, source, find_shards))
    manifests = [file for file, shards in outputs if MANIFEST in shards]
    for file, shards in outputs if manifests else ():
        if MANIFEST not in shards:
            fault, remedy = (
                ("is unfinished", "Run its job again")
                if CLAIM in shards
                else ("holds text, and the others hold tokens", "Make each a source of a mixture")
            )
            raise UserError(
                f"{key}: the output {posixpath.dirname(file.shown)} {fault}. {remedy}, or leave it out with "
                "source.exclude."
            )
    return manifests


def _warn_of_unread_outputs(
    named: Sequence[tuple[str, storage.Entry]],
    beside: Sequence[SourceFile],
    key: str,
    source: Source,
    find_shards: ShardFinder,
) -> None:
    """If all the input lies within the folders of finished outputs, the user may have meant those."""
    markers = [entry.uri for name, entry in named if posixpath.basename(name) == MANIFEST]
    folders = tuple(uri.removesuffix(MANIFEST) for uri in markers)
    if not beside or not all(file.entry.uri.startswith(folders) for file in beside):
        return
    for file, shards in _outputs_in(named, source, find_shards):
        if MANIFEST in shards and beside[0].entry.uri.startswith(file.entry.uri.removesuffix(MANIFEST)):
            log.warning(
                "%s: %s holds a finished output, but also other files, such as %s. Only those are read. To "
                "read the output's tokens instead, set source.format=%s.",
                *(key, posixpath.dirname(file.shown), beside[0].name, OUTPUT_FORMAT),
            )
            return


def _no_output_at(uri: str, key: str) -> str:
    return (
        f"{key}: {storage.shown(uri)} is not the folder of another job's finished token shards, with their "
        f"{MANIFEST}. Check the path; if a run was stopped, run it again. Or set another source.format."
    )


def _with_numbers(name: str) -> list[str | int]:
    """A key by which `shard_10` comes after `shard_9`."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]


def _among_shards(
    shards: Mapping[str, SplitName], entries: Mapping[str, storage.Entry], key: str, source: Source
) -> list[SourceFile]:
    """Choose from an output of text. Its shards keep their splits, unless `source.val_path` is set."""
    wanted = {"train"} if source.val_path else {"train", "val"}
    if key == "source.val_path" and "val" in shards.values():
        wanted = {"val"}
    return [
        replace(source_file(entries[name], name, source.format), split=split)
        for name, split in shards.items()
        if split in wanted and not selection.is_excluded(name, source.exclude)
    ]


def _exactly_at(uri: str) -> tuple[storage.Entry | None, list[storage.Entry]]:
    """Return the file of that name, or else the files in the folder of that name."""
    try:
        entry = storage.stat(uri)
        return entry, [] if entry else list(storage.list_files(uri))
    except storage.RefusedError:
        # SeaweedFS refuses any name with a * to keys that are limited to a prefix.
        root = _before_wildcards(uri)
        if root == uri or any(f"{each.uri}/".startswith(f"{uri}/") for each in storage.list_files(root)):
            raise
        return None, []


def _before_wildcards(pattern: str) -> str:
    while _WILDCARD.search(pattern) and not Path(pattern).is_dir():
        pattern = pattern.rpartition("/")[0]
    return pattern


def _glob(pattern: str, key: str) -> tuple[str, list[storage.Entry]]:
    """Return the folder before the first wildcard, and the files that match or are in matching folders."""
    root = _before_wildcards(pattern)
    below = pattern[len(root) :].lstrip("/")
    return root, (_remote_matches if storage.scheme_of(pattern) else _local_matches)(root, below, key)


def _remote_matches(root: str, pattern: str, key: str) -> list[storage.Entry]:
    from fsspec.utils import glob_translate  # Slow to import.

    try:
        matcher = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}")
    except ValueError:
        raise UserError(f"{key}: in {pattern}, ** must stand alone, as in **/*.jsonl.") from None
    below = (entry for entry in storage.list_files(root) if entry.uri.startswith(f"{root}/"))
    return [entry for entry in below if matcher.match(entry.uri[len(root) :].lstrip("/"))]


def _local_matches(root: str, pattern: str, key: str) -> list[storage.Entry]:
    """Use `glob`, because listing everything under `root` could mean a whole home directory."""
    entries: dict[str, storage.Entry] = {}
    real, top = cache(Path.resolve), Path(root)
    for match in glob.iglob(storage.join(glob.escape(root), pattern), recursive=True):  # noqa: PTH207
        path = Path(match)
        folders = path.parents[: len(path.parts) - len(top.parts)] if "**" in pattern else ()
        if len(set(map(real, folders))) < len(folders):
            raise UserError(
                f"{key}: links form a loop in {path.parent}, where ** would find the same files again "
                "and again. Name the folder instead of a pattern, or remove the link."
            )
        file = storage.stat(match) or broken_link(path)
        entries |= {entry.uri: entry for entry in ([file] if file else storage.list_files(match))}
    if locked := sorted(set(_locked_folders(root, pattern))):
        log.warning(
            "%s: %s could not be searched, such as %s. If it holds input, get permission to read it.",
            key,
            plural(len(locked), "folder"),
            locked[0],
        )
    return list(entries.values())


def _locked_folders(root: str, pattern: str) -> Iterator[str]:
    """Yield the folders that the pattern must search but cannot list. `glob` treats them as empty."""
    steps = pattern.split("/")
    for depth in range(len(steps) + 1 if steps[-1] == "**" else len(steps)):
        for folder in glob.iglob("/".join([glob.escape(root), *steps[:depth], ""]), recursive=True):  # noqa: PTH207
            try:
                os.scandir(folder).close()
            except PermissionError:
                yield folder


def _with_formats_found(files: list[SourceFile], source: Source) -> list[SourceFile]:
    """Find WARC files by their content, if the first file that would be plain text is one."""

    def holds_warc(file: SourceFile) -> bool:
        return bool(warc.SIGNATURE.match(first_content(file)))

    files = _with_archives_found(files)
    texts = [file for file in files if file.format == "text" and not selection.is_about_the_data(file)]
    if source.format != "auto" or not texts or not holds_warc(texts[0]):
        return files
    warcs = set(compress(texts, map_ahead(holds_warc, texts, ahead=8)))
    return [replace(file, format="warc") if file in warcs else file for file in files]


def _with_archives_found(files: list[SourceFile]) -> list[SourceFile]:
    """Look into compressed files whose names state no format. OpenWebText's `.xz` files are tar archives."""

    def holds_archive(file: SourceFile) -> bool:
        return kinds.is_archive(first_content(file))

    unnamed = [file for file in files if file.compression and not selection.is_data(file)]
    # Each remote file costs a request, so the first speaks for the others unless it is an archive.
    if not unnamed or (storage.scheme_of(unnamed[0].entry.uri) and not holds_archive(unnamed[0])):
        return files
    archives = set(compress(unnamed, map_ahead(holds_archive, unnamed, ahead=8)))
    return [replace(file, format="archive") if file in archives else file for file in files]


def _data_among(files: list[SourceFile], forced_format: str) -> list[SourceFile] | None:
    """Return the files to read in a folder of data, and None for a tree of text or code."""
    if forced_format == "text":
        return None
    content = [file for file in files if not selection.is_about_the_data(file)]
    if forced_format != "auto":
        return content
    data = list(filter(selection.is_data, content))
    # An archive beside a larger amount of loose data is most likely what that data was unpacked from.
    # So is a WARC file.
    for packed in (("archive", "warc"), ("warc",)):
        if selection.is_folder_of_data(content, chosen := [f for f in data if f.format not in packed]):
            return chosen
    return None


def _as_tree(files: list[SourceFile], source: Source, key: str) -> list[SourceFile]:
    """Every file is input. In a tree of code, that is every file that holds text."""
    # Most checkouts have a file of JSON or CSV, so there only JSON Lines is worth a warning.
    records = ("jsonl",) if source.is_code else selection.ALSO_PLAIN_TEXT
    if doubtful := [f.name for f in files if f.format in records and not selection.is_about_the_data(f)]:
        log.warning(
            "Most of this folder is not data files, so it is read as a tree of text, and so is %s. "
            "To read records instead, name the files, as in source.path='FOLDER/*%s'.",
            doubtful[0],
            posixpath.splitext(doubtful[0])[1],
        )
    if source.is_code:
        return checkouts.text_files_among(files, source, key)
    return [
        replace(file, format="text") if file.format in selection.ALSO_PLAIN_TEXT else file for file in files
    ]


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


def _nothing_at(uri: str) -> str:
    if _WILDCARD.search(uri) and not storage.is_web(uri):
        return f"no file matches {uri}. Check the pattern."
    if storage.scheme_of(uri):
        return f"{storage.shown(uri)} does not exist. Check the address."
    path = Path(uri)
    if path.is_dir():
        return f"the folder {uri} holds no files."
    if path.exists():
        return f"{uri} is not a regular file. Save the text to a file first."
    if broken_link(path):
        return f"{uri} is a broken link. Restore the file that it points to."
    neighbours = (other.name for other in path.parent.glob("*"))
    return f"{uri} does not exist.{did_you_mean(path.name, neighbours) or ' Check the path.'}"

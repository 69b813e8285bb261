"""What a path names: a file, the files in a folder, or those that match a glob."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.numerals import plural
from prep.sources.selection import as_text
from prep.storage.local import broken_link

_WILDCARD = re.compile(r"[*?\[]")
_LIKE_A_HUB_NAME = re.compile(r"[\w-]+/[\w-]+")

log = logging.getLogger(__name__)


class FolderListing(NamedTuple):
    """The files in a folder, or the matches of a glob."""

    uri: str
    root: str
    """The folder itself, or the one before the glob's first wildcard."""
    entries: dict[str, storage.Entry]
    """By their names below the root, in the order of those names. There is at least one."""

    @property
    def is_glob(self) -> bool:
        return self.root != self.uri


def look_up(path: str, key: str) -> storage.Entry | FolderListing:
    """Raise if the path leads to no file. `key` names the setting that holds it."""
    if not path:  # As from a shell variable that is not set. It would mean the working directory.
        raise UserError(f"{key} holds an empty path. Remove it, or write . for the working directory.")
    root = uri = storage.absolute(path)
    file, entries = _exactly_at(uri)
    if file:
        return file
    # A path is a glob only if nothing has exactly that name: brackets are ordinary in file names.
    if not entries and _may_be_glob(uri):
        root, entries = _glob(uri, key)
    if not entries:
        raise UserError(f"{key}: {_nothing_at(uri)}{_other_meaning(path, key)}")
    # Only one slash is removed, since in a bucket `in/a` and `in//a` are two files.
    named = {as_text(entry.uri[len(root) :].removeprefix("/")): entry for entry in entries}
    return FolderListing(uri, root, dict(sorted(named.items())))


def _may_be_glob(uri: str) -> bool:
    return bool(_WILDCARD.search(uri)) and not storage.is_web(uri)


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


def _other_meaning(path: str, key: str) -> str:
    """Return a sentence, with a space before it, if what is not a path looks like something else."""
    if "," in path and not storage.scheme_of(path):
        return " To name several paths, put them in brackets: [A,B]."
    if key.endswith(".path") and _LIKE_A_HUB_NAME.fullmatch(path) and not Path(path).parent.exists():
        return f" For a data set on the Hub, set {key.removesuffix('.path')}.dataset instead."
    return ""


def _nothing_at(uri: str) -> str:
    if _may_be_glob(uri):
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

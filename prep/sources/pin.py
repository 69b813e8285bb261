"""Pinning a job's input: fixing which files are read, their sizes and versions, and how much of each."""

import codecs
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prep import storage
from prep.errors import UserError
from prep.recipe import Source
from prep.sources import common_crawl, crawls, misnamed, readers, selection
from prep.sources.content import head_of, is_read_as_stored, open_text
from prep.sources.copies import real_uri
from prep.sources.discover import discover
from prep.sources.files import Slice, SourceFile
from prep.sources.outputs import OutputFinder, ShardFinder
from prep.sources.readers.archive import first_members
from prep.sources.readers.text import warn_of_backslash
from prep.sources.records import BATCH_BYTES, Request
from prep.threads import map_ahead

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    files: tuple[SourceFile, ...] = ()
    """In stream order: those of `source.val_path` first."""
    commits: Mapping[str, str] | None = None
    """The commit of each Hub repository."""
    passed_over: tuple[str, ...] = ()
    """The names of the files beside the input that are ignored, such as a README."""


def pin_input(source: Source, find_outputs: OutputFinder, find_shards: ShardFinder = lambda _: None) -> Input:
    paths, val_paths, commits = list(source.path), list(source.val_path), dict[str, str]()
    key = "source.path" if paths else "source.dataset"
    if not paths and common_crawl.is_dump(source):
        paths = [common_crawl.list_of(source)]
    if any(storage.scheme_of(path) == "hf" for path in paths + val_paths):
        from prep.sources.hub import pin_paths  # The Hub's client is slow to import.

        pinned, commits = pin_paths(paths + val_paths, source.revision)
        paths, val_paths = pinned[: len(paths)], pinned[len(paths) :]
    train_files, train_ignored = discover(paths, key, source, find_outputs, find_shards)
    val_files, val_ignored = discover(val_paths, "source.val_path", source, find_outputs, find_shards)
    val_files += [file for file in train_files if file.split == "val"]
    train_files = [file for file in train_files if file.split == "train"]
    if not paths:
        from prep.sources.hub import dataset_files

        train_files, dataset_commit = dataset_files(source)
        commits |= dataset_commit
    held_out = set(map(real_uri, val_files))
    if both := next((file for file in train_files if held_out and real_uri(file) in held_out), None):
        log.warning(
            "%s is in both source.path and source.val_path, so a model would train on its validation text. "
            "Narrow source.path, or leave the file out of its folder with source.exclude.",
            both.shown,
        )
    warn_of_backslash(source)
    crawls.warn_if_markup_is_text([*val_files, *train_files], source)
    encoding = codecs.lookup(source.encoding).name
    val_files = [
        replace(file, split="val", encoding=encoding, records_key=source.field) for file in val_files
    ]
    train_files = [replace(file, encoding=encoding, records_key=source.field) for file in train_files]
    files = (
        *first_bytes(val_files, source.val_max_bytes, "val_max_bytes"),
        *first_bytes(train_files, source.max_bytes, "max_bytes"),
    )
    return Input(files, commits or None, (*val_ignored, *train_ignored))


def check_files(files: Sequence[SourceFile], request: Request) -> set[str]:
    """Check every local file and the first remote one for a wrong column or damage, before any work.

    Of the archives, only the start of the first is checked, since that takes unpacking it. Return the
    formats that were found.
    """

    def check(file: SourceFile) -> tuple[SourceFile, str | None]:
        readers.check(file, request)
        return file, misnamed.record_format(file, request.source)

    loose = [file for file in files if file.format != "archive" and file.format in readers.READERS]
    local = [file for file in loose if not storage.scheme_of(file.entry.uri)]
    remote = [file for file in loose if storage.scheme_of(file.entry.uri)]
    checked = list(map_ahead(check, local + remote[:1], ahead=8))
    if archive := next((file for file in files if file.format == "archive" and file.entry.size), None):
        with archive.explain_read_errors():
            members = list(map(check, first_members(archive, request.source)))
        selection.warn_if_mixed([file for file, _ in members], archive.shown)
        checked += members
    misnamed.report(checked, request.source)
    return {file.format for file in (*loose, *(file for file, _ in checked))}


def first_bytes(files: Sequence[SourceFile], limit: int | None, key: str) -> Iterator[SourceFile]:
    """Yield files until they hold `limit` bytes of plain text. The last may be cut short by a limit."""
    for file in files:
        if limit is None:
            yield file
            continue
        if file.format != "text":
            raise UserError(
                f"source.{key} limits plain text, but {file.shown} is {file.format}. "
                f"Set source.{key}=null, and budget.tokens to read less."
            )
        with file.explain_read_errors():
            start = head_of(file).start
            size = _content_size(file, start + limit + 1) - start
        yield file if size <= limit else replace(file, limit=start + limit)
        if (limit := limit - size) <= 0:
            return


def _content_size(file: SourceFile, enough: int) -> int:
    if file.limit is not None:
        return file.limit
    if is_read_as_stored(file):
        return file.entry.size
    size = 0
    with open_text(Slice.whole(file), in_full=False) as content:
        while size < enough and (chunk := content.read(BATCH_BYTES)):
            size += len(chunk)
    return size

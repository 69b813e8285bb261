"""Which files of a folder are input, and in which format.

A folder holds one of three things: a crawl's pages; data, beside which other files are ignored; or a tree of
text or code, in which every file is a document.
"""

import logging
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from prep import storage
from prep.numerals import plural
from prep.recipe import Source
from prep.sources import crawls, kinds, selection
from prep.sources.content import first_content, is_lfs_pointer, is_not_text
from prep.sources.files import SourceFile
from prep.sources.readers import warc
from prep.threads import map_ahead

_BINARY_FORMATS = ("parquet", "arrow", "warc")

log = logging.getLogger(__name__)


def choose(files: list[SourceFile], source: Source, key: str) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the files to read, and all those that the user may expect to be read."""
    files = with_formats_found(files, source)
    content = [file for file in files if not selection.is_about_the_data(file)]
    if pages := crawls.pages_among(content, source):
        return pages, [
            f for f in files if not (crawls.is_left_by_a_crawler(f) or crawls.is_named_as("warc", f))
        ]
    if (chosen := _data_among(content, source.format)) is None:
        # What is left out of a tree has a warning of its own.
        chosen = files = _tree_of_code(files, source, key) if source.is_code else _tree_of_text(files)
    crawls.refuse_warc_among_text(chosen, key)
    selection.warn_if_mixed(chosen, key)
    return chosen, files


def with_formats_found(files: list[SourceFile], source: Source) -> list[SourceFile]:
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


def _data_among(content: list[SourceFile], forced_format: str) -> list[SourceFile] | None:
    """Return the files to read in a folder of data, and None for a tree of text or code."""
    if forced_format == "text":
        return None
    if forced_format != "auto":
        return content
    data = list(filter(selection.is_data, content))
    # An archive or a WARC file beside a larger amount of loose data is most likely where that data came from.
    for packed in (("archive", "warc"), ("warc",)):
        if selection.is_folder_of_data(content, chosen := [f for f in data if f.format not in packed]):
            return chosen
    return None


def _tree_of_text(files: Sequence[SourceFile]) -> list[SourceFile]:
    _warn_of_records(files, selection.ALSO_PLAIN_TEXT)
    return [
        replace(file, format="text") if file.format in selection.ALSO_PLAIN_TEXT else file for file in files
    ]


def _tree_of_code(files: Sequence[SourceFile], source: Source, key: str) -> list[SourceFile]:
    """Leave out the binary files. Each of the others is plain text, even if it is named as records."""

    def is_binary(file: SourceFile) -> bool:
        if file.format == "archive" or selection.named_format(file.name)[0] in _BINARY_FORMATS:
            return True
        head = first_content(file)
        # A PDF may begin with pages of plain text, and an LFS pointer stands for a file that is no code.
        return is_not_text(head, source.encoding) or head.startswith(b"%PDF-") or is_lfs_pointer(head)

    _warn_of_records(files, ("jsonl",))  # Most checkouts have a file of JSON or CSV, which is no surprise.
    if all(file.format == "archive" or selection.is_about_the_data(file) for file in files):
        return list(files)  # The code is inside the archives.
    if binary := set(compress(files, map_ahead(is_binary, files, ahead=16))):
        log.warning(
            "%s is read as a tree of code, without its %s, such as %s.",
            *(key, plural(len(binary), "binary file"), min(file.name for file in binary)),
        )
    return [replace(file, format="text") for file in files if file not in binary]


def _warn_of_records(files: Sequence[SourceFile], formats: Sequence[str]) -> None:
    if doubtful := [f.name for f in files if f.format in formats and not selection.is_about_the_data(f)]:
        log.warning(
            "Most of this folder is not data files, so it is read as a tree of text, and so is %s. "
            "To read records instead, name the files, as in source.path='FOLDER/*%s'.",
            doubtful[0],
            posixpath.splitext(doubtful[0])[1],
        )

"""Reads the lists that a user names: files, folders and archives, on a disk or elsewhere."""

import io
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, NamedTuple

from prep import storage
from prep.errors import UserError
from prep.sources import kinds, selection
from prep.sources.archives import Allowance, members
from prep.sources.content import BYTE_ORDER_MARKS, refuse_failed_download
from prep.sources.files import SourceFile, as_file
from prep.transforms.pinned_file import PinnedFile

UT1_LISTS = ("domains", "urls")
"""A category of the Université Toulouse's lists is a folder with these, and with files that are no lists."""
CHUNK_BYTES = 1 << 16
BYTES_ALWAYS_ALLOWED = 1 << 28

log = logging.getLogger(__name__)


class ListText(NamedTuple):
    shown: str
    chunks: Iterator[str]
    """Whole lines, in lower case and ending in a plain newline. Read them before asking for the next list."""


def read_lists(name: str) -> Iterator[ListText]:
    uri = storage.absolute(name)
    if entry := storage.stat(uri):
        yield from _lists_in(entry)
        return
    entries = {each.uri[len(uri) :].lstrip("/"): each for each in storage.list_files(uri)}
    if not (chosen := _choose(entries, storage.shown(uri))):
        raise UserError(f"there is no list at {storage.shown(uri)}. Check the name.")
    for each in chosen:
        yield from _lists_in(entries[each])


def _choose(names: Iterable[str], shown: str) -> list[str]:
    """Return the lists among the files of a folder or an archive."""
    files = [_as_source_file(storage.Entry(name, 0, ""), name) for name in sorted(names)]
    visible = [file for file in files if not selection.HIDDEN.search(posixpath.normpath(file.name))]
    ut1 = [file.name for file in visible if posixpath.basename(file.stem) in UT1_LISTS]
    if len(categories := sorted({posixpath.basename(posixpath.dirname(name)) for name in ut1})) > 1:
        log.warning(
            "%s has %d categories, and all are blocked: %s. To block only some, name their folders.",
            *(shown, len(categories), ", ".join(categories)),
        )
    return ut1 or [file.name for file in visible if not selection.is_about_the_data(file)]


def _as_source_file(entry: storage.Entry, name: str) -> SourceFile:
    return selection.source_file(entry, name, "auto")


def _lists_in(entry: storage.Entry) -> Iterator[ListText]:
    file = _as_source_file(entry, posixpath.basename(storage.shown(entry.uri)))
    local = PinnedFile.of(entry).path() if storage.scheme_of(entry.uri) else entry.uri
    try:
        with file.explain_read_errors(), open(local, "rb") as stored:  # noqa: PTH123
            if file.format != "archive":
                yield ListText(file.shown, _lines(file, stored))
                return
            # A first pass finds the lists, since the members of a tar archive can only be read in order.
            found = members(file, stored, Allowance.of(file, BYTES_ALWAYS_ALLOWED))
            chosen = set(_choose([member.name for member in found if member.open], file.shown))
            stored.seek(0)
            for member in members(file, stored, Allowance.of(file, BYTES_ALWAYS_ALLOWED)):
                if member.name in chosen and member.open:
                    inner = storage.Entry(f"{file.shown}/{member.name}", member.size, "", pinned=True)
                    yield ListText(inner.uri, _lines(_as_source_file(inner, member.name), member.open()))
    except UserError as error:
        raise _about_a_list(error) from None


def _lines(file: SourceFile, stored: IO[bytes]) -> Iterator[str]:
    try:
        with file.explain_read_errors():
            content = file.decompress(as_file(iter(lambda: stored.read(CHUNK_BYTES), b"")))
            head = content.read(CHUNK_BYTES)
            encoding = next(
                (name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "utf-8"
            )
            refuse_failed_download(file, head)
            if encoding == "utf-8" and kinds.is_binary(head):
                raise UserError(f"{file.shown} is not text. Save it as UTF-8, with one entry on each line.")
            chunks = chain([head], iter(lambda: content.read(CHUNK_BYTES), b""))
            text = io.TextIOWrapper(as_file(chunks), encoding, errors="replace")
            while chunk := text.read(CHUNK_BYTES) + text.readline():
                yield chunk.replace("\ufeff", "").lower()
    except UserError as error:
        raise _about_a_list(error) from None


def _about_a_list(error: UserError) -> UserError:
    """Cut off the remedies that are keys of `source`, which do not apply to a list."""
    return UserError(
        re.sub(r"(, or leave it out|; or, if the page|\. Otherwise leave it out).*", ".", str(error))
    )

"""A Common Crawl dump, which is read through the list of its files, such as `warc.paths.gz`.

A dump has about 90,000 files, and its server answers 503 to anyone who asks too often. So the driver asks
for the sizes of only the first few. The others are taken to be as large, and never to change; a worker asks
about each when it gets to it.
"""

import gzip
import os
import re
from dataclasses import replace
from statistics import mean

from prep import storage
from prep.errors import UserError
from prep.recipe import Source
from prep.sources import selection
from prep.sources.files import DAMAGE, SourceFile, find_listed
from prep.threads import map_ahead

SERVER = "https://data.commoncrawl.org"
SERVER_VARIABLE = "COMMON_CRAWL_URL"
FILES_ASKED_ABOUT = 16
REQUESTS_AT_ONCE = 4
KINDS = ("warc", "wet")
_DUMP = re.compile(r"CC-MAIN-\d{4}(-\d+)?")
_LIST = re.compile(r"(^|[/._-])(warc|wet|wat)\.paths(\.gz)?$", re.IGNORECASE)
_PATH = re.compile(r"\S+\.(warc|wet|wat)(\.\w+)?", re.IGNORECASE)


def is_dump(source: Source) -> bool:
    return bool(_DUMP.fullmatch(source.dataset or ""))


def list_of(source: Source) -> str:
    """Return the address of the list of the dump that `source.dataset` names."""
    if (kind := source.config or KINDS[0]) not in KINDS:
        raise UserError(f"source.config={kind} is not valid: for a Common Crawl dump, it takes warc or wet.")
    return f"{_server()}/crawl-data/{source.dataset}/{kind}.paths.gz"


def is_list(uri: str, source: Source) -> bool:
    return source.format in ("auto", "warc") and bool(_LIST.search(storage.shown(uri)))


def listed_files(listing: storage.Entry, key: str, source: Source) -> list[SourceFile]:
    names = [name for name in _lines(listing, key) if not selection.is_excluded(name, source.exclude)]
    if not names:
        raise UserError(f"{key}: {storage.shown(listing.uri)} lists no file that is not excluded.")
    root = _root(listing.uri, names[0])
    uris = [name if storage.scheme_of(name) else storage.join(root, name) for name in names]
    asked = uris[:FILES_ASKED_ABOUT] if storage.scheme_of(uris[0]) else uris
    entries = list(map_ahead(find_listed, asked, ahead=REQUESTS_AT_ONCE))
    size = max(1, round(mean(entry.size for entry in entries)))
    entries += [storage.Entry(uri, 0, storage.shown(uri), pinned=True) for uri in uris[len(asked) :]]
    files = [
        selection.source_file(entry, storage.shown(name), "warc")
        for entry, name in zip(entries, names, strict=True)
    ]
    return [*files[: len(asked)], *(replace(file, estimated_size=size) for file in files[len(asked) :])]


def _server() -> str:
    return storage.absolute(os.environ.get(SERVER_VARIABLE) or SERVER).rstrip("/")


def _lines(listing: storage.Entry, key: str) -> list[str]:
    shown, data = storage.shown(listing.uri), bytes(storage.read(listing.uri))
    try:
        text = (gzip.decompress(data) if shown.lower().endswith(".gz") else data).decode("utf-8-sig")
    except DAMAGE as error:
        raise UserError(
            f"{key}: {shown} is cut off, or not a list of files: {error}. Fetch it again."
        ) from None
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if wrong := next((line for line in lines if not _PATH.fullmatch(storage.shown(line))), None):
        raise UserError(f"{key}: {shown} must list WARC or WET files, but has the line {wrong[:100]!r}.")
    return lines


def _root(listing: str, first_name: str) -> str:
    """Return where the list's paths begin. A local list is often a download, without its files."""
    above, has_folder, _ = listing.rpartition("/crawl-data/")
    root = above if has_folder else listing.partition("?")[0].rpartition("/")[0]
    if storage.scheme_of(listing) or storage.stat(storage.join(root, first_name)):
        return root
    return _server()

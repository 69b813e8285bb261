"""WARC files, and the WET files in which Common Crawl stores its pages' plain text.

Every record of the file is a row. Those that only describe the crawl, such as requests, are no documents.
fastwarc takes a file that is cut off for a whole one, so each record's length is checked here.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from prep.errors import UserError
from prep.recipe import Source
from prep.sources import pages
from prep.sources.content import check_file_type, first_content, open_stored
from prep.sources.files import CHUNK_BYTES, Slice, SourceFile, as_file
from prep.sources.gzip_members import stored_chunks
from prep.sources.pages import MOST_PAGE_BYTES, Page
from prep.sources.records import BATCH_BYTES, Batch, Reader, Request
from prep.sources.responses import BrokenResponseError, Response, charset_of, media_type

SIGNATURE = re.compile(rb"WARC/\d\.\d+\r\n")
COLUMNS = ("id", "url", "date", "truncated")
ABOUT_THE_CRAWL = ("warcinfo", "request", "metadata")
HTML_TYPES = ("text/html", "application/xhtml+xml")
RECORD_END = b"\r\n\r\n"
MOST_HEADER_BYTES = 1 << 20
PAGE_BATCH_BYTES = 4 * BATCH_BYTES
"""Only a twentieth of a page is text, and each transform after `extract` costs a little for each batch."""
BYTES_OF_A_ROW = 1 << 10
"""What a record counts for in a batch besides its content."""


class _Record(NamedTuple):
    headers: Any
    block: bytes
    """All that follows the headers, or as much of it as a document may have."""
    is_whole: bool
    reached: int
    """How far the stored file has been read."""


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    if not piece.start:
        check(piece.file, request)
    most_bytes = request.source.max_document_bytes
    held: list[Page] = []
    rows, size, reported = 0, 0, piece.start
    for rows, record in enumerate(_records(piece, most_bytes), start=1):
        if page := _page(record, rows - 1, most_bytes):
            held.append(page)
            size += len(page.content or b"") + BYTES_OF_A_ROW
        if size >= PAGE_BATCH_BYTES:
            reached = max(reported, min(record.reached, piece.stop))
            yield Batch(pages.page_records(piece.file, held, request), rows, reached - reported)
            held, size, reported = [], 0, reached
    if rows:
        yield Batch(pages.page_records(piece.file, held, request), rows, piece.stop - reported)


def count_rows(piece: Slice, source: Source) -> int:
    return sum(1 for _ in _records(piece, None))


def check(file: SourceFile, request: Request) -> None:
    check_file_type(file)
    if file.stem.endswith(".wat"):
        raise UserError(
            f"{file.shown} is a WAT file, which holds the links and headers of pages, but not their text. "
            "Name the crawl's WARC or WET files instead."
        )
    if (head := first_content(file)) and not SIGNATURE.match(head):
        raise UserError(
            f"{file.shown} does not begin as a WARC file does, but with {head[:16]!r}. If an editor has "
            "saved it, fetch it again. Otherwise set source.format, or leave it out with source.exclude."
        )
    pages.check_request(file, request, COLUMNS)


def _page(record: _Record, row: int, most_bytes: int) -> Page | None:
    headers = record.headers
    kind = headers.get("WARC-Type", "").lower()
    url = headers.get("WARC-Target-URI")
    if url and url.startswith("<"):  # As the grammar of WARC 1.0 has it, and wget writes it.
        url = url[1:].removesuffix(">")
    if kind in ABOUT_THE_CRAWL or (url or "").startswith("metadata:"):  # The second is wget's log.
        return None
    page = Page(row, {"id": headers.get("WARC-Record-ID"), "url": url, "date": headers.get("WARC-Date")})
    if cause := headers.get("WARC-Truncated") or ("WARC-Segment-Number" in headers and "segmented"):
        page.columns["truncated"] = cause
    if kind == "revisit":
        return page.drop("revisit")
    if kind not in ("response", "resource", "conversion"):
        return page.drop("not_html", f"a record of the type {kind[:100]!r}")
    try:
        return _filled(page, record, kind, most_bytes)
    except BrokenResponseError as error:
        return page.drop("broken_response", str(error))


def _filled(page: Page, record: _Record, kind: str, most_bytes: int) -> Page:
    from resiliparse.parse.encoding import detect_mime

    content_type, response = record.headers.get("Content-Type", ""), None
    is_http = media_type(content_type) == "application/http" or record.block.startswith(b"HTTP/")
    if is_http and kind == "response":
        response = Response.parse(record.block)
        if not 200 <= response.status < 300:
            return page.drop("http_error", f"HTTP {response.status}")
        content_type = response.content_type
    # Common Crawl identifies the type from the content, since servers are often wrong.
    found = media_type(record.headers.get("WARC-Identified-Payload-Type") or content_type)
    page.is_html = kind != "conversion" or media_type(content_type) not in ("text/plain", "")
    if page.is_html and found and found not in HTML_TYPES:
        return page.drop("not_html", found[:100])
    if page.is_html and not record.is_whole:
        return page.fill(record.block, None, most_bytes)  # Which drops it for its size.
    body, is_whole = response.body(MOST_PAGE_BYTES) if response else (record.block, True)
    if page.is_html and not found and detect_mime(body) not in HTML_TYPES:
        return page.drop("not_html", "no type is stated")
    if not is_whole:
        page.columns.setdefault("truncated", "unspecified")
    return page.fill(body, charset_of(content_type) if page.is_html else "utf-8", most_bytes)


def _records(piece: Slice, most_bytes: int | None) -> Iterator[_Record]:
    """Yield the records that begin in the slice. Without `most_bytes`, their blocks are left empty."""
    from fastwarc.warc import ArchiveIterator

    # Where a record of an uncompressed file ends depends on all the lengths before it. So a worker
    # skips to its slice from the last record start that it has seen.
    is_scanned = not piece.file.compression and piece != Slice.whole(piece.file)
    known = _known_starts(piece.file) if is_scanned else {0}
    first = max(start for start in known.copy() if start <= piece.start)
    with _open(piece, first) as content:
        for record in ArchiveIterator(
            content, parse_http=False, stream_detect=False, max_header_len=MOST_HEADER_BYTES
        ):
            start, length, headers = first + record.stream_pos, record.content_length, record.headers
            if is_scanned and start >= piece.stop:
                known.add(start)
                return
            is_wanted = not is_scanned or start >= piece.start
            size = min(length, _enough(headers, most_bytes)) if is_wanted else 0
            block = record.reader.read(size) if size else b""
            if len(block) + record.reader.consume() < length:
                raise EOFError("it ends in the middle of a record")
            if not headers.get("Content-Length", "").isdecimal():
                raise OSError("a record does not state its length")
            if is_wanted:
                yield _Record(headers, block, size == length, content.stored.tell())
        if content.tail not in (RECORD_END, b""):
            raise EOFError("it ends in the middle of a record")


def _enough(headers: Any, most_bytes: int | None) -> int:
    """Return how much of a record to read, so that one with more is certainly too large."""
    if most_bytes is None:
        return 0
    is_text = headers.get("WARC-Type", "").lower() == "conversion"
    return max(most_bytes if is_text else 0, MOST_PAGE_BYTES) + MOST_HEADER_BYTES


@lru_cache(maxsize=128)
def _known_starts(file: SourceFile) -> set[int]:
    return {0}


class _Stream:
    """The stream that fastwarc reads. It keeps its last bytes, which show whether the last record ended."""

    def __init__(self, stream: BinaryIO, stored: BinaryIO) -> None:
        self.stored, self.tail = stored, b""
        self._stream, self._position = stream, 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        self.tail = (self.tail + data[-len(RECORD_END) :])[-len(RECORD_END) :]
        return data

    def tell(self) -> int:
        return self._position


@contextmanager
def _open(piece: Slice, first: int) -> Iterator[_Stream]:
    from isal import igzip, isal_zlib

    file = piece.file
    expected = (piece.start if file.compression else first, piece.stop + CHUNK_BYTES // 4)
    with open_stored(file.entry, [expected]) as stored:
        if file.is_gzip:  # For these files, ISA-L is up to a quarter faster than zlib-ng.
            stream = file.metered(igzip.open(as_file(stored_chunks(stored, piece))))
        else:
            stored.seek(first)
            stream = file.decompress(stored)
        try:
            yield _Stream(stream, stored)
        except isal_zlib.error as error:
            raise OSError(str(error)) from None


READER = Reader(
    (".warc", ".wet"), read, check, "by_scanning", count_rows, row_word=lambda _: "record", enters_gzip=True
)

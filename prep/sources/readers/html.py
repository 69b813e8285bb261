"""HTML files. Each is one page."""

from collections.abc import Iterator

from prep.sources import kinds, pages
from prep.sources.content import BYTE_ORDER_MARKS, check_file_type, open_stored
from prep.sources.files import Slice, SourceFile
from prep.sources.pages import MOST_PAGE_BYTES, Page
from prep.sources.records import Batch, Reader, Request


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, page = piece.file, Page(0)
    check(file, request)
    with open_stored(file.entry, [(0, min(file.entry.size, MOST_PAGE_BYTES + 1))]) as stored:
        data = file.decompress(stored).read(MOST_PAGE_BYTES + 1)
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    encoding = marked or (None if file.encoding == "utf-8" else file.encoding)
    if encoding and len(data) <= MOST_PAGE_BYTES:
        data = data.decode(encoding, errors="replace").encode(errors="replace")
    if kinds.is_binary(data):
        page.drop("not_html", kinds.describe(data[:4096]) or "binary")
    else:
        page.fill(data, None, request.source.max_document_bytes)
    yield Batch(pages.page_records(file, [page], request), 1, file.entry.size)


def check(file: SourceFile, request: Request) -> None:
    check_file_type(file, may_be_html=True)
    pages.check_request(file, request, ())


READER = Reader((), read, check, "at_start", row_word=lambda _: "page")
"""It has no suffixes, since in a tree of text or code an HTML file is plain text: see `crawls`."""

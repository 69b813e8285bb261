"""Web pages as records. The readers of WARC and of HTML files share this.

A page's text is its HTML, until the transform `extract` replaces it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import with_columns
from prep.errors import UserError
from prep.extras import missing_library
from prep.records import NOTE_PREFIX, Column, too_large
from prep.sources.files import SourceFile
from prep.sources.records import Request, missing_column, record_table
from prep.sources.values import Faults, from_python

FORMATS = ("warc", "html")
MOST_PAGE_BYTES = 8 << 20
"""Common Crawl cuts pages off at 5 MiB."""
IS_HTML = Column("shardmill:is_html", "number", required=False)
"""1 for a page, and 0 for the plain text of a WET file. Other formats do not say, so theirs is null."""
PAGE_TOO_LARGE = "page_too_large"
REASONS = {
    "http_error": "The response is not a success: a redirect or an error, for example",
    "not_html": "The response is not a web page",
    "broken_response": "The response is not HTTP, or its body cannot be decompressed",
    "revisit": "The crawler had stored this content before, and did not store it again",
    PAGE_TOO_LARGE: "The page has too many bytes, tags or attributes",
}


@dataclass
class Page:
    row: int
    columns: dict[str, str | None] = field(default_factory=dict)
    content: bytes | None = None
    """In UTF-8."""
    is_html: bool = True
    reason: str | None = None
    detail: str | None = None

    def fill(self, data: bytes, charset: str | None, most_bytes: int) -> "Page":
        """Set the content, unless it is too large. `most_bytes` is the limit for any document."""
        if self.is_html and len(data) > MOST_PAGE_BYTES:
            return self.drop(PAGE_TOO_LARGE, f"it has over {MOST_PAGE_BYTES:,} bytes")
        if len(data) > most_bytes:
            return self.drop(*too_large(most_bytes))
        self.content = as_utf8(data, charset)
        return self

    def drop(self, reason: str, detail: str | None = None) -> "Page":
        self.reason, self.detail = reason, detail
        return self


def as_utf8(data: bytes, charset: str | None) -> bytes:
    """Most pages are UTF-8 already, whatever they declare. Decoding them would cost a tenth of a job."""
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    try:
        pa.scalar(data, pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        declared = charset and map_encoding_to_html5(charset, fallback_utf8=False)
        text: str = bytes_to_str(data, declared or detect_encoding(data, from_html_meta=True), "replace", ())
        return text.encode()
    return data


def check_request(file: SourceFile, request: Request, names: Sequence[str]) -> None:
    """Raise unless the job can read pages, and needs no column besides their text and these."""
    for library in ("fastwarc", "isal", "resiliparse"):
        if not find_spec(library):
            raise UserError(missing_library(library, file.shown))
    for column in request.columns:
        if column.required and not column.find_in([request.source.text_column, *names]):
            raise missing_column(file, column, [request.source.text_column, *names])


def page_records(file: SourceFile, pages: Sequence[Page], request: Request) -> pa.Table:
    if IS_HTML.field not in (column.field for column in request.columns):
        raise UserError(
            f"{file.shown} holds web pages, but the start of the input has none. Put extract first in "
            "source.transforms, or leave the file out with source.exclude."
        )
    faults: Faults = {}

    def values(column: Column) -> pa.Array:
        if column.field == IS_HTML.field:
            return pa.array([float(page.is_html) for page in pages], pa.float64())
        if column.kind == "record":
            return from_python([page.columns for page in pages], column, faults)
        name = column.find_in({name for page in pages for name in page.columns})
        if name or not column.find_in([request.source.text_column]):
            return from_python([page.columns.get(name or "") for page in pages], column, faults)
        texts = pa.array([page.content for page in pages], pa.large_binary()).view(pa.large_string())
        return texts if column.kind == "text" else from_python(texts.to_pylist(), column, faults)

    rows = np.array([page.row for page in pages], np.int64)
    records = record_table(file, rows, {column: values(column) for column in request.columns}, faults)
    reasons = pa.array([page.reason for page in pages], pa.string())
    details = pa.array([page.detail for page in pages], pa.string())
    is_cut = pa.array([int("truncated" in page.columns) for page in pages], pa.int64())
    return with_columns(
        records,
        {
            "reason": pc.coalesce(reasons, records["reason"]),
            "detail": pc.if_else(reasons.is_valid(), details, records["detail"]),
            f"{NOTE_PREFIX}truncated_pages": is_cut,
        },
    )

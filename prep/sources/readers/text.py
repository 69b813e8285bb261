"""Plain text, cut into documents at `source.separator`."""

import logging
import re
from collections.abc import Iterator

import numpy as np

from prep.errors import UserError
from prep.recipe import Source
from prep.records import too_large
from prep.sources import misnamed
from prep.sources.content import head_of, refuse_failed_download
from prep.sources.cutting import RecordRun, Separator, separated
from prep.sources.files import Slice, SourceFile
from prep.sources.records import MOST_RECORDS_IN_A_BATCH, Batch, Reader, Request, record_table, share_of
from prep.sources.values import from_arrow, nulls

SUFFIXES = (".txt", ".text")
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\0": "\0"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))

log = logging.getLogger(__name__)


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, source = piece.file, request.source
    check(file, request)
    row = 0
    for run in _runs(piece, source):
        for first in range(0, len(run), MOST_RECORDS_IN_A_BATCH):
            rows = np.arange(first, min(first + MOST_RECORDS_IN_A_BATCH, len(run)))
            faults = {0: too_large(source.max_document_bytes)} if run.is_too_large else {}
            values = {
                column: from_arrow(run.array(rows), column, faults, head_of(file).encoding)
                if column.name == source.text_column
                else nulls(column, len(rows))
                for column in request.columns
            }
            records = record_table(file, row + rows, values, faults)
            stored_bytes = share_of(run.stored_bytes, first, len(rows), len(run))
            yield Batch(records, row + first + len(rows), stored_bytes)
        row += len(run)


def count_rows(piece: Slice, source: Source) -> int:
    return sum(map(len, _runs(piece, source)))


def check(file: SourceFile, request: Request) -> None:
    # In a tree of text or code, a web page is one more document.
    may_be_html = request.source.format == "text" or not file.stem.endswith(SUFFIXES)
    refuse_failed_download(file, head_of(file).text, may_be_html)
    misnamed.refuse_records(file, request.source)
    for column in request.columns:
        if column.required and column.name != request.source.text_column:
            raise UserError(
                f"{file.shown} is plain text, with no column {column.name!r}. Set {column.setting} to null."
            )


def warn_of_backslash(source: Source) -> None:
    """A separator that is never found would silently make each file one document."""
    if re.search(r"\\n(?![a-z])", _unescaped(source.separator)):
        log.warning(
            "source.separator holds a backslash and an n, which are matched literally. For a line end, write "
            "$'...\\n...' in a shell, or double quotes in a YAML file."
        )


def _unescaped(separator: str) -> str:
    r"""Unescape `\n\n` or `\n---\n`, which a shell passes on as typed. Leave `\newpage` as it is."""
    if separator[:2] in _ESCAPES and separator[-2:] in _ESCAPES:
        return _ESCAPE.sub(lambda match: _ESCAPES[match[0]], separator)
    return separator


def _runs(piece: Slice, source: Source) -> Iterator[RecordRun]:
    separator = _unescaped(source.separator)
    takes_crlf = "\n" in separator and "\r" not in separator
    return separated(piece, Separator(separator.encode(), takes_crlf), source.max_document_bytes)


READER = Reader(SUFFIXES, read, check, "anywhere", count_rows=count_rows, row_word=lambda _: "document")

"""Plain text, cut into documents at `source.separator`."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from prep.errors import UserError
from prep.recipe import Source
from prep.records import too_large
from prep.sources.content import head_of, refuse_failed_download
from prep.sources.cutting import RecordRun, Separator, separated
from prep.sources.files import Slice, SourceFile
from prep.sources.records import MOST_RECORDS_IN_A_BATCH, Batch, Reader, Request, record_table, share_of
from prep.sources.values import from_arrow, nulls

SUFFIXES = (".txt", ".text")
_NAMED_AS_RECORDS = (".json", ".jsonl", ".ndjson", ".jsonlines", ".csv", ".tsv")
"""Such a file is plain text only if the user has said so, or if it is part of a tree of text or code."""
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\0": "\0"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_JSON_LINES = re.compile(rb'\s*+\{ ?"[^\n]*?": ?[^\n]*\}\s*?\n\s*+\{ ?"')
_JSON = re.compile(rb'\s*+(?:\[\s*+)?\{\s*+"[^"\n]*+"\s*+:')
_CSV_HEADER = re.compile(
    rb'(?:"?[A-Za-z_][\w .-]*+"?)?([,;|\t])(?:"?[A-Za-z_][\w .-]*+"?(?:\1|(?=\r?\n)))++\r?\n'
)
_NO_TELLING_SUFFIX = re.compile(
    r"(^|/)[^./]*$|\.\w*(json|[ct]sv)"
    r"|\.(te?xt|data?|dump|out|raw|tab|psv|jl|log|bak|old|orig|tmp|part|train|val|valid|dev|test|\w*\d\w*)$"
)
"""Other suffixes, such as .ipynb or .map, belong to documents that happen to be JSON."""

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
    name, is_forced = file.stem, request.source.format == "text"
    # In a tree of text or code, a web page is one more document, and so is a file of JSON or CSV.
    refuse_failed_download(file, head_of(file).text, may_be_html=is_forced or not name.endswith(SUFFIXES))
    if not is_forced and not name.endswith(_NAMED_AS_RECORDS):
        _refuse_misnamed_records(file, head_of(file).text, request.source.text_column)
    for column in request.columns:
        if column.required and column.name != request.source.text_column:
            raise UserError(
                f"{file.shown} is plain text, with no column {column.name!r}. Set {column.setting} to null."
            )


def _refuse_misnamed_records(file: SourceFile, first_bytes: bytes, text_column: str) -> None:
    """Raise for WARC, JSON Lines or TSV in a file named as plain text. It would be read as one document."""
    if re.match(rb"WARC/\d\.\d+\r\nWARC-", first_bytes):
        raise UserError(
            f"{file.shown} is a WARC or WET file among files of plain text. End its name in .warc, or set "
            "source.format=warc to read its pages, or source.format=text to take the file as it is."
        )
    name = re.escape(text_column.encode())
    patterns = {
        "jsonl": rb'\s*+\{(?=")[^\n]*?"%b": ?"' % name,
        "csv": rb'(?=[^\n]*\w"?\t"?\w)(?:[\w "]*+\t)*"?%b"?[\t\r\n]' % name,
    }
    for kind, pattern in patterns.items():
        if re.match(pattern, first_bytes):
            raise UserError(
                f"{file.shown} seems to hold records with a column {text_column!r}, not plain text. "
                f"Set source.format={kind} to read them, or source.format=text to take the file as it is."
            )


def record_format(file: SourceFile, source: Source) -> str | None:
    """Return the format of the records that a file of plain text seems to hold, if it does."""
    if file.format != "text" or source.format == "text" or file.stem.endswith(_NAMED_AS_RECORDS):
        return None
    head = head_of(file).text
    is_separated = source.separator == Source.separator and source.separator.encode() in head
    if _JSON_LINES.match(head):
        return "json" if is_separated else "jsonl"  # Both read it, but only the second stops a job.
    if is_separated or not _NO_TELLING_SUFFIX.search(file.stem):
        return None
    if _JSON.match(head):
        return "json"
    if header := _CSV_HEADER.match(head):
        lines = head.decode(errors="replace").replace("\r", "").split("\n")
        rows = list(islice(filter(None, csv.reader(lines, delimiter=header[1].decode())), 3))
        return "csv" if len(rows) > 1 and len(set(map(len, rows))) == 1 else None
    return None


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

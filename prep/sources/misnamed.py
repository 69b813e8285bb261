"""Records in a file whose name says plain text. Read as text, all of them would be one document.

If the file clearly has the job's text column, it is refused. If it only looks like records, the job warns.
"""

import csv
import logging
import re
from collections.abc import Sequence
from itertools import islice

from prep.errors import UserError
from prep.numerals import plural
from prep.recipe import Source
from prep.sources import selection
from prep.sources.content import head_of
from prep.sources.files import SourceFile

_NAMED_AS_RECORDS = (".json", ".jsonl", ".ndjson", ".jsonlines", ".csv", ".tsv")
"""Such a file is plain text only if the user has said so, or if it is part of a tree of text or code."""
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


def refuse_records(file: SourceFile, source: Source) -> None:
    """Raise for WARC, or for JSON Lines or TSV with the text column."""
    if not _is_text_by_default(file, source):
        return
    first_bytes, text_column = head_of(file).text, source.text_column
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
    if not _is_text_by_default(file, source):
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


def report(checked: Sequence[tuple[SourceFile, str | None]], source: Source) -> None:
    """Take files, each with the format of the records that it seems to hold although it is read as text."""
    if not (misnamed := [(file, kind) for file, kind in checked if kind]):
        return
    file, kind = misnamed[0]
    advice = (
        f"{file.shown} seems to hold records, but its name says plain text. Set source.format={kind} and "
        "source.text_column to read the records, or source.format=text to take the file as it is."
    )
    # A tree of code may well hold a few such files, and a separator may be meant to cut JSON at line ends.
    is_certain = all(kind == "jsonl" and not selection.is_data(file) for file, kind in checked)
    if is_certain and source.separator == Source.separator:
        raise UserError(advice)
    log.warning("%s This job reads %s as text, syntax and all.", advice, plural(len(misnamed), "such file"))


def _is_text_by_default(file: SourceFile, source: Source) -> bool:
    return file.format == "text" and source.format != "text" and not file.stem.endswith(_NAMED_AS_RECORDS)

"""Files that are not what their names say, known by their first bytes."""

import re

from prep.errors import UserError
from prep.sources.files import SourceFile

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n")
_WEB_PAGE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:<\?xml[^>]*+>\s*+|<!--.*?-->\s*+)*+<(?:!doctype html|html|error>)",
    re.IGNORECASE | re.DOTALL,
)
_UNPACK = "Unpack it, or leave it out with source.exclude."
_NOT_TEXT = {
    rb"\x1f\x8b\x08": "is compressed with gzip. End its name in .gz.",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. End its name in .zst.",
    rb"BZh[1-9]1AY&SY": "is compressed with bzip2. End its name in .bz2.",
    rb"\xfd7zXZ\0": "is compressed with xz. End its name in .xz.",
    rb"PAR1\x15": "is parquet. End its name in .parquet, or set source.format=parquet.",
    rb"ARROW1\0\0": "is Arrow. End its name in .arrow, or set source.format=arrow.",
    rb"(?s)ORC.{0,8}\0|Obj\x01": "is ORC or Avro. Write it again as parquet.",
    rb"SQLite format 3\0": "is a database. Export its table as CSV or JSON Lines.",
    rb"\xd0\xcf\x11\xe0": "is an Office file. Save it as CSV or text, or leave it out with source.exclude.",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|7z\xbc\xaf|Rar!\x1a": f"is lz4, snappy, 7z or RAR. {_UNPACK}",
    rb"PK\x03\x04": f"is a zip archive or a workbook. Save a workbook as CSV. {_UNPACK}",
    rb"(?s).{257}ustar(?:\x0000|  \0)": f"is a tar archive. {_UNPACK}",
    rb"(?:[\t\n\r -~]\0){8}": "is UTF-16 with no byte-order mark. Set source.encoding=utf-16-le.",
    rb"(?:\0[\t\n\r -~]){8}": "is UTF-16 with no byte-order mark. Set source.encoding=utf-16-be.",
}


def refuse_stand_in(file: SourceFile, first_bytes: bytes, may_be_html: bool = False) -> None:
    """Raise for what a failed download leaves in a file's place."""
    if _LFS_POINTER.match(first_bytes):
        raise UserError(f"{file.shown} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
    if not may_be_html and _WEB_PAGE.match(first_bytes):
        raise UserError(
            f"{file.shown} is a web page, such as a failed download leaves. Fetch the file itself; "
            "or, if the page is the text that you want, set source.format=text."
        )


def refuse_other_kind(file: SourceFile, first_bytes: bytes) -> None:
    """Raise for a file that is about to be read as text, but is something else."""
    for pattern, cause in _NOT_TEXT.items():
        if re.match(pattern, first_bytes):
            raise UserError(f"{file.shown} {cause}")


def refuse_records(file: SourceFile, first_bytes: bytes, text_column: str) -> None:
    """Raise for records under a name that says plain text. They would pass for one document."""
    name = re.escape(text_column.encode())
    patterns = {
        "jsonl": rb'\s*+\{(?=")[^\n]*?"%b": ?"' % name,
        "csv": rb'(?=[^\n]*\w"?\t"?\w)(?:[\w "]*+\t)*"?%b"?[\t\r\n]' % name,
    }
    for kind, pattern in patterns.items():
        if re.match(pattern, first_bytes):
            raise UserError(
                f"{file.shown} seems to hold records with a column {text_column!r}, but is not named so. "
                f"Set source.format={kind} to read them, or source.format=text to take the file as it is."
            )

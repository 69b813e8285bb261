"""Why a record cannot be read, and what its owner can do about it."""

import re
from typing import NamedTuple

TOO_LARGE = "too_large"
BROKEN_FILE = "broken_file"
NEVER_SKIPPED = (TOO_LARGE, BROKEN_FILE)
"""Reading may have stopped at such a record, or it may hide any number of others."""


class Fault(NamedTuple):
    reason: str
    """The name under which the record is counted."""
    detail: str

    def at_line(self, line: int) -> "Fault":
        """Name the line, for a format whose rows are not lines."""
        return self._replace(detail=f"at line {line}, {self.detail}")

    @property
    def line(self) -> int | None:
        return int(match[1]) if (match := re.match(r"at line (\d+), ", self.detail)) else None


def too_large(most_bytes: int) -> Fault:
    return Fault(TOO_LARGE, f"it has over {most_bytes:,} bytes")


def undecodable(what: str, error: UnicodeDecodeError, encoding: str = "utf-8") -> Fault:
    data, line = error.object, error.object.count(b"\n", 0, error.start) + 1
    where = f"its line {line}" if b"\n" in data else f"offset {error.start}"
    cause = f"UTF-8: byte 0x{data[error.start]:02X}" if encoding == "utf-8" else encoding
    return Fault("invalid_utf8", f"{what} is not {cause} at {where}")


def explain(fault: Fault, can_skip: bool) -> str:
    """Return the cause and the remedy, for an error."""
    skip = ", or set source.on_error=skip to pass over such records" * can_skip
    remedy = {
        TOO_LARGE: "Check source.format and source.separator, or raise source.max_document_bytes",
        BROKEN_FILE: "Mend the file or fetch it again, or leave it out with source.exclude",
        "invalid_utf8": f"Name the file's encoding, as in source.encoding=cp1252, or mend it{skip}",
    }.get(fault.reason, f"Mend it{skip}")
    return f"{fault.detail}. {remedy}."

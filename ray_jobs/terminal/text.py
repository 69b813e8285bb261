"""Printing in which users' text stays text."""

import logging
import re
import sys
from collections.abc import Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey: a file's name or a record can hold escape codes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def tell(text: str) -> None:
    # Looked up each time: while a progress bar is live, it stands in for the stream and prints above itself.
    print(printable(text), file=sys.stderr, flush=True)


def say_table(rows: Sequence[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        say(f"  {label:<{width}}  {value}".rstrip())


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

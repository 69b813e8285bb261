"""Prints messages, in such a way that a user's text cannot control the terminal."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARGIN = "  │ "
"""Starts each line of a document, so that its text cannot be mistaken for a command's own output."""
BRACKETS = "«»"
"""Enclose highlighted text where there is no colour."""
_BLACK_ON_GREEN, _PLAIN = "\x1b[30;42m", "\x1b[0m"


def printable(text: str) -> str:
    """Escape the control codes, which a file's name or a record can hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def tell(text: str) -> None:
    # Look sys.stderr up each time: a live progress bar replaces it, to print messages above the bar.
    print(printable(text), file=sys.stderr, flush=True)


def say_table(rows: Sequence[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        say(f"  {label:<{width}}  {value}".rstrip())


def say_grid(head: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> None:
    """The first `words` columns hold words, and the others numbers."""
    lines = [[printable(on_one_line(cell)) for cell in cells] for cells in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        padded = (f"{cell:{'<' if at < words else '>'}{widths[at]}}" for at, cell in enumerate(cells))
        say(f"  {'  '.join(padded)}".rstrip())


def say_quoted(text: str) -> None:
    for line in text.split("\n"):
        say(MARGIN + line.replace("\t", "    "))


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say_highlighted(runs: Iterable[tuple[str, bool]]) -> None:
    """Like `say_quoted`, for runs of text of which some are highlighted."""
    if not has_colour():
        say_quoted("".join(text.join(BRACKETS) if is_highlighted else text for text, is_highlighted in runs))
        return
    shown = ""
    for text, is_highlighted in runs:
        # A line end has no width, so it needs a sign to show its colour.
        lines = printable(text.replace("\t", "    ").replace("\n", "↵\n")).split("\n")
        shown += "\n".join(f"{_BLACK_ON_GREEN}{line}{_PLAIN}" if is_highlighted else line for line in lines)
    print(MARGIN + shown.replace("\n", "\n" + MARGIN), flush=True)


def on_one_line(text: str) -> str:
    return text.replace("\n", r"\n")


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

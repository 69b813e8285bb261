"""What the project knows about one format of input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from prep.recipe import Source
from prep.sources.files import Slice, SourceFile
from prep.sources.records import Batch, Request


@dataclass(frozen=True)
class Reader:
    suffixes: tuple[str, ...]
    read: Callable[[Slice, Request], Iterator[Batch]]
    check: Callable[[SourceFile, Request], None]
    """Raises what `read` would about a file's columns or its kind, at little cost."""
    entry: Literal["anywhere", "by_scanning", "at_start"]
    """Where it can begin in an uncompressed file: `by_scanning` if it must pass over all before that."""
    count_rows: Callable[[Slice, Source], int] | None = None
    """Set if `read` numbers rows from the start of the slice, since it cannot know how many came before."""
    find_rows: Callable[[Slice], range] | None = None
    """Set if the file itself says which rows a slice holds."""
    row_word: Callable[[SourceFile], str] = lambda _: "row"
    """What the format's users call a row. They count a `row` from 0, and anything else from 1."""

"""The report's section on duplicates: the most copied documents, and pairs of near-duplicates."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from prep.numerals import plural
from prep.report.funnel import Example, place_of
from prep.report.markup import Content, Markup, section, table, tag

COMPARED_BYTES = 8000
CHARACTERS_IN_A_ROW = 120
WORDS_AROUND_A_CHANGE = 20
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+\s*|\S\s*|\s+")
"""With the space after it. In a script without spaces, a character."""


@dataclass(frozen=True)
class CopiedDocument:
    original: Example
    copies: int
    exact_copies: int


@dataclass(frozen=True)
class Copies:
    total: int
    counted: int
    """How many of them the rest was found among."""
    most_copied: Sequence[CopiedDocument]
    pairs: Sequence[tuple[Example, Example]]
    """An original, and a near-duplicate of it."""


def duplicates(copies: Copies) -> Markup:
    lead = f"{plural(copies.total, 'document')} repeated an earlier one."
    if copies.counted < copies.total:
        lead += f" The counts below are among a sample of {copies.counted:,} of those."
    rows = [
        (
            " ".join((each.original.excerpt or "").split())[:CHARACTERS_IN_A_ROW],
            tag("span.quiet", f"{each.original.file}, {place_of(each.original)}"),
            f"{each.exact_copies:,}",
            f"{each.copies - each.exact_copies:,}",
        )
        for each in copies.most_copied
    ]
    content = [tag("div.copied", table(["The most copied", "First seen", "Exact copies", "Near"], rows))]
    if copies.pairs:
        content.append(tag("h3", "Near-duplicates beside their originals, with the differences marked"))
    return section(
        "Duplicates", lead, content, (tag("div.pair.compared", _cards(*each)) for each in copies.pairs)
    )


def _cards(original: Example, copy: Example) -> Iterator[Markup]:
    words = [_WORD.findall(each.excerpt or "") for each in (original, copy)]
    one, other = (list(map(str.strip, each)) for each in words)
    changes = SequenceMatcher(None, one, other).get_opcodes()
    for side, (title, example) in enumerate({"Original": original, "Dropped": copy}.items()):
        runs = (
            _run(words[side][bounds[2 * side] : bounds[2 * side + 1]], is_changed=change != "equal")
            for change, *bounds in changes
        )
        header = tag(
            "header", tag("span", tag("b", title), f" {example.file}"), tag("span.quiet", place_of(example))
        )
        is_cut = len((example.excerpt or "").encode()) > COMPARED_BYTES - 4  # A character may have been cut.
        yield tag("article", header, tag("p.tokens", runs, tag("em", " …") if is_cut else None))


def _run(words: list[str], is_changed: bool) -> Content:
    content: Content = "".join(words)
    if len(words) > 3 * WORDS_AROUND_A_CHANGE:
        first, last = words[:WORDS_AROUND_A_CHANGE], words[-WORDS_AROUND_A_CHANGE:]
        content = [
            "".join(first),
            tag("em", f" [{len(words) - len(first) - len(last):,} more words] "),
            "".join(last),
        ]
    return tag("mark", content) if is_changed and words else content

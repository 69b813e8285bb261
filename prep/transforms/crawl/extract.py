"""`extract`: replaces a page's HTML with its main text.

The text depends on the page alone. There is no time limit, and no memory of what other pages held. A page
that would take too long is known by its size and its markup instead.
"""

import logging
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import one_array, with_columns
from prep.recipe import Source, TransformSettings
from prep.records import Column, Records, is_kept
from prep.sources import pages
from prep.sources.pages import IS_HTML, MOST_PAGE_BYTES, PAGE_TOO_LARGE
from prep.transforms.built_in import BuiltIn
from prep.transforms.verdicts import DropVerdict, with_verdicts

KIND = "extract"
DEEPEST = 256
"""As in libxml2, trafilatura's parser, which leaves out whatever is deeper."""
LARGE_PAGE_BYTES, DEEPEST_IN_A_LARGE_PAGE = 512 << 10, 64
"""Of the stripped page. The extractor reads each element's whole content, so its time is size times depth."""
PAGE_TOO_DEEP = "page_too_deep"
MOST_TAGS = 200_000
TAGS_BETWEEN_DEPTH_CHECKS = 10_000
LIMITS = {
    "tags_and_attributes": (MOST_TAGS, PAGE_TOO_LARGE, "tags and attributes"),
    "attributes": (1000, PAGE_TOO_LARGE, "attributes on one element"),
    "options": (10_000, PAGE_TOO_LARGE, "options in its menus"),
    "tag_names": (1000, PAGE_TOO_LARGE, "different tag names"),
    "copied_bytes": (128 << 20, PAGE_TOO_DEEP, "bytes of unclosed formatting elements to copy"),
}
"""For each measure of `MarkupCounts`: its limit, the reason for going over it, and its words."""
SHORTEST_MAIN_TEXT = 200
AROUND_THE_TEXT = ("nav", "aside", "header", "footer")
_MARKUP = re.compile(rb"</[a-z]\w*\s*>|<(?:!doctype|html|body|p|div|br)\b[^<>]{0,1000}>", re.IGNORECASE)

Engine = Callable[[bytes, Any], str | None]
"""Takes a page as UTF-8, and as resiliparse's tree of its stripped markup."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extract(BuiltIn):
    version = 2

    engine: Literal["resiliparse", "trafilatura", "none"] = "resiliparse"
    pages_only: bool = False
    """Leave all text as it is that does not come from a WARC or HTML file."""

    @property
    def libraries(self) -> tuple[str, ...]:
        others = ("trafilatura", "lxml") if self.engine == "trafilatura" else ()
        return ("resiliparse", *others)

    @property
    def reads(self) -> tuple[Column, ...]:
        return (IS_HTML,)

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "no_text": "The extractor found no text in the page",
            PAGE_TOO_DEEP: "The page's elements are nested too deeply",
            **pages.REASONS,
        }

    def load(self) -> Callable[[Records], Records]:
        if self.engine == "none":
            return lambda records: records
        return partial(self._apply, _trafilatura() if self.engine == "trafilatura" else _resiliparse())

    def _apply(self, engine: Engine, records: Records) -> Records:
        texts, is_html = one_array(records["text"]), records[IS_HTML.field].to_pylist()
        contents = texts.view(pa.large_binary())
        results: dict[int, str | DropVerdict | None] = {}
        for at, kept in enumerate(is_kept(records).tolist()):
            if is_html[at] and not kept:
                results[at] = None  # A part is cut by the size of its text, and need not hold this.
            elif kept and (is_html[at] or (is_html[at] is None and not self.pages_only)):
                html = contents[at].as_py()
                # Plain text would lose its line breaks.
                if html is not None and (is_html[at] or _MARKUP.search(html)):
                    results[at] = _extracted(engine, html)
        if not results:
            return records
        new = pa.array([each if isinstance(each, str) else None for each in results.values()], texts.type)
        if len(results) < len(texts):
            new = pc.replace_with_mask(texts, pa.array([at in results for at in range(len(texts))]), new)
        outcomes = map(results.get, range(len(texts)))
        verdicts = [each if isinstance(each, DropVerdict) else None for each in outcomes]
        return with_verdicts(with_columns(records, {"text": new}), verdicts)


def _extracted(engine: Engine, html: bytes) -> str | DropVerdict:
    from resiliparse.parse.html import HTMLTree

    from prep.transforms.crawl.markup import strip_and_count  # It loads the compiler.

    if len(html) > MOST_PAGE_BYTES:
        return DropVerdict(PAGE_TOO_LARGE, f"it has over {MOST_PAGE_BYTES:,} bytes")
    stripped, counts = strip_and_count(html)
    for name, (limit, reason, words) in LIMITS.items():
        if getattr(counts, name) > limit:
            return DropVerdict(reason, f"it has over {limit:,} {words}")
    tag_starts = np.flatnonzero(np.frombuffer(stripped, np.uint8) == ord("<"))
    if len(tag_starts) > MOST_TAGS:
        return DropVerdict(PAGE_TOO_LARGE, f"it has over {MOST_TAGS:,} times the sign <")
    deepest = DEEPEST if len(stripped) <= LARGE_PAGE_BYTES else DEEPEST_IN_A_LARGE_PAGE
    # Parsing takes the square of the depth, and only a parser knows which end tags close anything. So it gets
    # ever longer beginnings of a large page, and never meets much more depth than the last one had.
    for end in (*tag_starts[TAGS_BETWEEN_DEPTH_CHECKS::TAGS_BETWEEN_DEPTH_CHECKS], len(stripped)):
        tree = HTMLTree.parse_from_bytes(stripped[:end], "utf-8")
        if tree.document.first_element_child.matches(f":has({'>*' * deepest})"):
            return DropVerdict(PAGE_TOO_DEEP, f"its elements are nested over {deepest} deep")
    text = engine(html, tree)
    return text if text and not text.isspace() else DropVerdict("no_text", f"in {len(html):,} bytes of HTML")


def _resiliparse() -> Engine:
    from resiliparse.extract.html2text import extract_plain_text

    from prep.transforms.crawl.markup import NO_ICON

    def extract(_: bytes, tree: Any) -> str:
        text: str = extract_plain_text(tree, main_content=True, alt_texts=False, comments=False)
        if len(text) < SHORTEST_MAIN_TEXT:
            # Its rules have probably taken the element that holds everything for a menu or a sidebar.
            whole = extract_plain_text(tree, alt_texts=False, skip_elements=AROUND_THE_TEXT)
            text = max(text, whole, key=len)
        return text.replace(NO_ICON, "")

    return extract


def _trafilatura() -> Engine:
    """FineWeb's settings, except that repeated paragraphs are not remembered from page to page."""
    # Its import looks for a library for proxies, though it downloads nothing here.
    warnings.filterwarnings("ignore", "SOCKS support in urllib3")
    import trafilatura

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # It warns of each page that has no text.
    settings = {"favor_precision": True, "include_comments": False, "deduplicate": False}
    return lambda html, _: trafilatura.extract(html.decode("utf-8-sig"), **settings)


def with_extraction(source: Source, formats: Collection[str]) -> Source:
    """Put `extract` first if the input holds pages, unless the source's list places it."""
    if {source.format, *formats}.isdisjoint(pages.FORMATS):
        return source
    kinds = [each.kind for each in source.transforms]
    if KIND not in kinds:
        name = KIND if KIND not in (each.name for each in source.transforms) else f"{KIND}_pages"
        added = TransformSettings(name, KIND, {"pages_only": True})
        return replace(source, transforms=(added, *source.transforms))
    earlier = source.transforms[: kinds.index(KIND)]
    if misplaced := [each.key for each in earlier if each.is_built_in and each.kind != "url"]:
        log.warning(
            "%s comes before extract, so it sees the pages' HTML and not their text. Name extract first, as "
            "in 'source.transforms=[extract,...]'.",
            misplaced[0],
        )
    return source

"""Which files of a folder or an archive are a crawl's pages. Crawlers leave much else beside them."""

import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from prep.errors import UserError
from prep.numerals import plural
from prep.recipe import Source
from prep.sources import selection
from prep.sources.files import SourceFile
from prep.sources.pages import FORMATS

_HTML = re.compile(r"\.(html?|xhtml)(\?[^/]*)?$")
"""wget keeps a page's query in its file's name."""
_NO_PAGE = re.compile(
    r"(\.(wat|cdxj?|log|css|m?js|map|svg|ico|woff2?|[ot]tf|eot)|(^|/)robots\.txt)(\?[^/]*)?$"
)

log = logging.getLogger(__name__)


def format_of_pages(files: Sequence[SourceFile], source: Source) -> str | None:
    """Return `warc` or `html` if only the files of that format are to be read."""
    warcs, htmls = ([file for file in files if is_named_as(kind, file)] for kind in FORMATS)
    if source.format not in ("auto", "archive"):
        return source.format if {"warc": warcs, "html": htmls}.get(source.format) else None
    if _outweigh_the_rest(warcs, files):
        return "warc"
    # The first release read HTML files as plain text, and no job of that time has a built-in transform.
    kinds = [each.kind for each in source.transforms if each.is_built_in]
    # In a job for code, they are source files.
    if kinds and ("extract" in kinds or not source.is_code) and _outweigh_the_rest(htmls, files):
        return "html"
    has_data = any(selection.is_data(file) and not is_left_by_a_crawler(file) for file in files)
    return "html" if htmls and "extract" in kinds and not has_data else None


def pages_among(files: Sequence[SourceFile], source: Source) -> list[SourceFile]:
    """Return the WARC files or the HTML files, if that is what these files mainly are."""
    if not (kind := format_of_pages(files, source)):
        return []
    return _without_wet_copies([replace(file, format=kind) for file in files if is_named_as(kind, file)])


def is_named_as(kind: str, file: SourceFile) -> bool:
    if kind == "html":
        return bool(_HTML.search(file.stem))
    return selection.named_format(file.name)[0] == "warc"


def is_left_by_a_crawler(file: SourceFile) -> bool:
    """Whether it is an index, a log or an asset of a page, which nobody misses."""
    return bool(_NO_PAGE.search(file.stem) or selection.MEDIA.search(file.stem))


def _outweigh_the_rest(chosen: Sequence[SourceFile], files: Sequence[SourceFile]) -> bool:
    """Beside its WARC file, wget also saves the pages themselves. They do not count against it."""
    rest = (
        f for f in files if f.format != "warc" and not (is_named_as("html", f) or is_left_by_a_crawler(f))
    )
    return bool(chosen) and sum(file.entry.size for file in chosen) >= sum(file.entry.size for file in rest)


def _without_wet_copies(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Common Crawl stores the text of warc/A.warc.gz in wet/A.warc.wet.gz."""
    names = {posixpath.basename(file.stem) for file in files}

    def is_copy(file: SourceFile) -> bool:
        name, suffix = posixpath.splitext(posixpath.basename(file.stem))
        return suffix == ".wet" and (name in names or f"{name}.warc" in names)

    if copies := list(filter(is_copy, files)):
        log.warning(
            "%s, such as %s, will not be read, since a WARC file of the same name holds the same pages. "
            "To read WET instead, set 'source.exclude=[*.warc,*.warc.gz]'.",
            plural(len(copies), "WET file"),
            copies[0].name,
        )
    return [file for file in files if not is_copy(file)]


def refuse_warc_among_text(files: Sequence[SourceFile], key: str) -> None:
    warc = next((file for file in files if file.format == "warc"), None)
    if warc and (other := next((file for file in files if file.format not in ("warc", "archive")), None)):
        raise UserError(
            f"{key} holds the WARC file {warc.name} among other files, such as {other.name}. Set "
            "source.format=warc to read only the WARC files, or leave one kind out with source.exclude."
        )


def warn_if_markup_is_text(files: Sequence[SourceFile], source: Source) -> None:
    htmls = [file for file in files if file.format == "text" and is_named_as("html", file)]
    if source.format != "text" and not source.is_code and _outweigh_the_rest(htmls, files):
        log.warning(
            "This job reads %s, such as %s, as plain text with all the markup. To extract their text, set "
            "source.format=html. To keep the markup without this warning, set source.format=text.",
            plural(len(htmls), "HTML file"),
            htmls[0].name,
        )

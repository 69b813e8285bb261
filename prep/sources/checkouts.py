"""Which files of a tree of source code are input. A checkout also holds pictures, builds and test data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from prep.numerals import plural
from prep.recipe import Source
from prep.sources import selection
from prep.sources.content import first_content, is_lfs_pointer, is_not_text
from prep.sources.files import SourceFile
from prep.threads import map_ahead

_BINARY_FORMATS = ("parquet", "arrow", "warc")

log = logging.getLogger(__name__)


def text_files_among(files: Sequence[SourceFile], source: Source, key: str) -> list[SourceFile]:
    """Leave out the binary files. Each of the others is plain text, even if it is named as records."""

    def is_binary(file: SourceFile) -> bool:
        if file.format == "archive" or selection.named_format(file.name)[0] in _BINARY_FORMATS:
            return True
        head = first_content(file)
        # A PDF may begin with pages of plain text, and an LFS pointer stands for a file that is no code.
        return is_not_text(head, source.encoding) or head.startswith(b"%PDF-") or is_lfs_pointer(head)

    if all(file.format == "archive" or selection.is_about_the_data(file) for file in files):
        return list(files)  # The code is inside the archives.
    if binary := set(compress(files, map_ahead(is_binary, files, ahead=16))):
        log.warning(
            "%s is read as a tree of code, without its %s, such as %s.",
            *(key, plural(len(binary), "binary file"), min(file.name for file in binary)),
        )
    return [replace(file, format="text") for file in files if file not in binary]

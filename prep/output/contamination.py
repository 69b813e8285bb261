"""`contamination.json`: what `decontaminate` has found of each benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from prep import storage
from prep.filenames import CONTAMINATION
from prep.numerals import plural, share
from prep.output.manifest import Json


@dataclass(frozen=True)
class Contamination:
    benchmark: str
    dropped: bool
    """False if the job only reports, and keeps the documents."""
    items: int
    items_searched: int
    """The others have no n-gram that is distinctive enough to look for."""
    items_found: int
    documents: int
    found: Sequence[Json]
    """For each item that was found, its name as `item`, and in how many `documents` it is."""

    @classmethod
    def read(cls, output_uri: str) -> list["Contamination"]:
        """Return nothing if the file is missing or damaged, which is for `verify` to report."""
        try:
            stored = orjson.loads(storage.read_if_present(storage.join(output_uri, CONTAMINATION)) or b"")
            return [cls(**each) for each in stored]
        except (ValueError, TypeError):
            return []

    def __str__(self) -> str:
        found = (
            f"{self.items_found:,} of {plural(self.items, 'item')} ({share(self.items_found, self.items)})"
        )
        fate = "dropped" if self.dropped else "kept"
        return f"{self.benchmark}: {found}, in {plural(self.documents, f'{fate} document')}"

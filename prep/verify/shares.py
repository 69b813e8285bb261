"""What each source gives to each split, by the index. An output that is no mixture has one source."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prep.output.manifest import Manifest
from prep.recipe import SplitName
from prep.verify.runs import Run

ShareKey = tuple[int, SplitName]
"""The source's number, and the split."""


@dataclass(frozen=True)
class Share:
    tokens: int = 0
    begun: int = 0
    """How often a document's first token was met."""
    highest: int = -1
    """Of the documents' numbers."""
    last: tuple[int, int, int] = (-1, -1, -1)
    """The shard, the offset and the document of its last stretch."""

    def __add__(self, other: "Share") -> "Share":
        return Share(
            self.tokens + other.tokens,
            self.begun + other.begun,
            max(self.highest, other.highest),
            max(self.last, other.last),
        )


def source_names(manifest: Manifest) -> list[str | None]:
    """A source's place in this list is its number."""
    return [*manifest.sources] or [None]


def is_repeated(manifest: Manifest, source: int) -> bool:
    name = source_names(manifest)[source]
    return name is not None and manifest.sources[name]["repeated_tokens"] > 0


def shares_of(run: Run, shard: int, split: SplitName) -> Iterator[tuple[ShareKey, Share]]:
    for source in np.unique(run.sources).tolist():
        rows = np.flatnonzero(run.sources == source)
        last = shard, int(run.offsets[rows[-1]]), int(run.documents[rows[-1]])
        tokens, begun = int(run.lengths[rows].sum()), int((run.skipped[rows] == 0).sum())
        yield (source, split), Share(tokens, begun, int(run.documents[rows].max()), last)

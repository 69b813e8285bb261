"""The `rows` split: packed rows, drawn for each shard in the order of a seeded permutation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from prep.arrays import Int64s, offsets_of
from prep.layout.spans import Segments
from prep.recipe import Split, SplitName


@dataclass(frozen=True, slots=True)
class Draw:
    """Rows `start` to `stop` of the permutation of all `count` rows. Each writer works it out for itself."""

    count: int
    length: int
    seed: int
    start: int
    stop: int

    def places(self) -> Int64s:
        """Return where in the shard each row of the stream goes; -1 if it is another shard's."""
        # NumPy's and not ours, to match `datasets.Dataset.train_test_split`.
        drawn = np.random.default_rng(self.seed).permutation(self.count)[self.start : self.stop]
        places = np.full(self.count, -1, np.int64)
        places[drawn] = np.arange(len(drawn))
        return places

    def move(self, segments: Segments, places: Int64s) -> Segments:
        """Cut segments of the stream at row ends, and send those of the drawn rows to their places."""
        first_rows = segments.target // self.length
        row_counts = (segments.target + segments.length - 1) // self.length - first_rows + 1
        which = np.repeat(np.arange(len(first_rows)), row_counts)
        rows = first_rows[which] + np.arange(len(which)) - offsets_of(row_counts)[which]
        drawn = places[rows] >= 0
        which, rows = which[drawn], rows[drawn]
        pieces = segments.trim(which, rows * self.length, (rows + 1) * self.length)
        return replace(pieces, target=pieces.target + (places[rows] - rows) * self.length)


def draw_rows(
    count: int, length: int, split: Split, shard_rows: Mapping[SplitName, int]
) -> dict[SplitName, list[Draw]]:
    val_rows = math.ceil(split.fraction * count)
    bounds: dict[SplitName, tuple[int, int]] = {"val": (0, val_rows), "train": (val_rows, count)}
    return {
        name: [
            Draw(count, length, split.seed, at, min(at + shard_rows[name], stop))
            for at in range(start, stop, shard_rows[name])
        ]
        for name, (start, stop) in bounds.items()
    }

"""All-to-all through storage: each task stores a file, and each of the next tasks reads a bit of all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep import storage
from prep.arrays import Int64s
from prep.threads import map_ahead

READS_AT_ONCE = 16

Range = tuple[str, int, int]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Sections:
    """A file of arrays, end to end, of which each reader wants a few neighbours."""

    uri: str
    offsets: Int64s
    """In bytes."""

    @classmethod
    def store(cls, uri: str, values: NDArray[Any], offsets: Int64s) -> "Sections":
        storage.write(uri, values.view(np.uint8).data, durable=False)
        return cls(uri, offsets * values.itemsize)


@dataclass(frozen=True)
class OnDemand(Sequence[Item]):
    """Tasks' items, each made when it is submitted. Together they hold a range for every pair of tasks."""

    make: Callable[[int], Item]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, at: Any) -> Any:
        return self.make(self.numbers[at])


def ranges_of(files: Sequence[Sections], first: int, stop: int) -> list[Range]:
    return [(file.uri, int(file.offsets[first]), int(file.offsets[stop])) for file in files]


def fetch(ranges: Sequence[Range], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(b"".join(map_ahead(lambda each: storage.read(*each), ranges, READS_AT_ONCE)), dtype)

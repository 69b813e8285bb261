"""What the tasks that shape a stream share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from prep.arrays import from_binary, one_array
from prep.fingerprint import fingerprint
from prep.landmarks import Landmarks
from prep.parts.part import DamagedPartError, Part, Reading
from prep.scratch import Scratch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Spread(Protocol):
    def __call__(
        self, step: str, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Run a task for each item, and yield the results in the items' order."""
        ...


@dataclass(frozen=True)
class Bench:
    job: str
    """The fingerprint of the whole recipe and input."""
    scratch: Scratch
    landmarks: Landmarks
    dtype: str
    """Of the tokens in parts."""
    trusts_stored: bool = True

    def name(self, *work: object) -> str:
        """Name a task's result by all that it is made from."""
        return f"{self.job}-{fingerprint(*work)}"

    def open(self, part: str) -> Part:
        self.landmarks.check("scratch.uri")
        return Part.open(self.scratch.part(part))

    def records(self, part: str) -> pa.Table:
        return self.open(part).records

    def store(self, part: str, documents: pa.Table) -> pa.Table:
        """Make a part of documents as a `Stretch` gives them. Return its records."""
        tokens = from_binary(one_array(documents["ids"]), np.dtype(self.dtype))
        records = documents.drop_columns("ids")
        return Part.store(self.scratch.part(part), records, tokens, Reading(True, 0, 0, 0)).records

    def store_once(self, part: str, make: Callable[[], pa.Table]) -> pa.Table:
        try:
            return self.records(part) if self.trusts_stored else self.store(part, make())
        except DamagedPartError:
            return self.store(part, make())

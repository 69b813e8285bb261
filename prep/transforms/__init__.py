"""Transforms turn a reader's records into documents: they filter, fill templates and normalize.

`pipeline` puts a source's transforms in order. An entry of `source.transforms` is either one of the kinds in
`built_in`, whose code is in the subpackages, or the user's own (`user_transform`).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Protocol

from prep.records import Column, Records


@dataclass(frozen=True, slots=True)
class Drop:
    """A function of a record returns this to drop the record. It is counted under the reason."""

    reason: str


class Transform(Protocol):
    """Works on a batch of records, and on each record by itself.

    A transform is a frozen dataclass that inherits from this class, and its fields are its config keys.
    It keeps the rows and their order. It may change `text`, add columns, or drop records with
    `prep.records.drop`. The batch also holds the records that are already dropped, whose text may be null.
    """

    version: ClassVar[int] = 1
    """Raise it when the same input would give another result, so that stored parts are not used again."""
    cpus: ClassVar[int] = 1
    gpus: ClassVar[float] = 0
    """What each worker reserves on Ray. With a share of a GPU, such as 0.25, several workers use one."""

    @property
    def reads(self) -> tuple[Column, ...]:
        """The input's columns that it needs, besides the fixed ones. Each arrives as `column.field`."""
        return ()

    @property
    def reasons(self) -> Mapping[str, str]:
        """The reasons under which it drops records, each with an explanation for the report."""
        return {}

    def pin(self) -> "Transform":
        """Runs once, on the driver. Return a copy whose fields fix its inputs, such as a file's hash."""
        return self

    def load(self) -> Callable[[Records], Records]:
        """Runs once in each worker. Load whatever is needed, and return the function that does the work."""


def in_turn(*functions: Callable[[Records], Records]) -> Callable[[Records], Records]:
    """Join loaded transforms into one."""
    return lambda records: reduce(lambda so_far, function: function(so_far), functions, records)

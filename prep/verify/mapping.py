"""Where the tasks of a verification run: on this process's threads, or through a runner's `map`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

from prep.threads import map_ahead

FILES_AT_ONCE = 4

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")


class Map(Protocol):
    def __call__(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Call a function for each item; yield the results in any order."""
        ...


def on_threads(
    function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
) -> Iterator[Result]:
    return map_ahead(partial(function, shared), items, FILES_AT_ONCE)

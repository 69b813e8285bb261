"""A payload: bytes that travel with a part's documents. They may lie in any number of files.

Each page has its own checksum, so a reader that needs a few documents fetches little and can still trust it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from prep import storage
from prep.arrays import Int64s, copy_ranges, group_positions, merge_adjacent, offsets_of
from prep.errors import JobError
from prep.storage.ranged import CHEAPER_THAN_A_REQUEST
from prep.threads import map_ahead

PAGE_BYTES = 1 << 16
BYTES_AT_ONCE, MOST_REQUESTS_AT_ONCE = 1 << 26, 8


class DamagedPartError(JobError):
    """A file in scratch is missing, or is not what was written."""


@dataclass(frozen=True)
class Extent:
    """Consecutive pages of a payload, in one file. One request fetches them."""

    uri: str
    at: int
    """The offset in the file."""
    start: int
    """The offset in the payload."""
    size: int
    pages: list[int]
    """The checksum of each page."""

    def covering(self, starts: Int64s, sizes: Int64s) -> Iterator["Extent"]:
        """Yield the extents that hold some ranges of this one, with any gap that is not worth a request."""
        offsets = starts - self.start
        firsts, lasts = offsets // PAGE_BYTES, (offsets + sizes - 1) // PAGE_BYTES
        begun, ended = (np.bincount(each, minlength=len(self.pages) + 1) for each in (firsts, lasts + 1))
        used = np.flatnonzero(np.cumsum(begun - ended))
        firsts, ends = merge_adjacent(used, used + 1, CHEAPER_THAN_A_REQUEST // PAGE_BYTES)
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
            skipped, stop = first * PAGE_BYTES, min(end * PAGE_BYTES, self.size)
            yield Extent(
                self.uri, self.at + skipped, self.start + skipped, stop - skipped, self.pages[first:end]
            )

    def fetch(self) -> NDArray[np.uint8]:
        data = memoryview(read_scratch(self.uri, self.at, self.at + self.size) if self.size else b"")
        if page_checksums([data]) != self.pages:
            raise DamagedPartError(f"{self.uri} is damaged.")
        return np.frombuffer(data, np.uint8)


@dataclass(frozen=True)
class Payload:
    """The ranges that its methods take may be in any order, and may overlap. Each is within one extent."""

    width: int | None
    """The bytes for each token. None if each document has its own size."""
    extents: list[Extent]
    """In order. Those of different files have a gap between them, so that no range runs on into the next."""

    @property
    def end(self) -> int:
        return self.extents[-1].start + self.extents[-1].size if self.extents else 0

    def shifted(self, distance: int) -> "Payload":
        return replace(self, extents=[replace(each, start=each.start + distance) for each in self.extents])

    def covering(self, starts: Int64s, sizes: Int64s) -> "Payload":
        """Return only as much of the payload as these ranges need."""
        return replace(self, extents=[extent for extent, _ in self._requests(*_not_empty(starts, sizes))])

    def read(self, starts: Int64s, sizes: Int64s) -> NDArray[np.uint8]:
        """Return the ranges, end to end."""
        starts, sizes = _runs(*_not_empty(starts, sizes))
        requests, targets = list(self._requests(starts, sizes)), offsets_of(sizes)
        if len(starts) == 1:
            ((extent, _),) = requests
            return extent.fetch()[starts[0] - extent.start :][: sizes[0]]
        result = np.empty(targets[-1], np.uint8)

        def fill(held: tuple[Extent, Int64s]) -> None:
            extent, its = held
            copy_ranges(extent.fetch(), starts[its] - extent.start, sizes[its], result, targets[its])

        largest = max((extent.size for extent, _ in requests), default=1)
        threads = min(max(1, BYTES_AT_ONCE // largest), MOST_REQUESTS_AT_ONCE)
        list(map_ahead(fill, requests, threads))
        return result

    def _requests(self, starts: Int64s, sizes: Int64s) -> Iterator[tuple[Extent, Int64s]]:
        """Yield the extents to fetch for these ranges, each with the positions of its ranges in the list."""
        for whole, its in _holders(self.extents, starts):
            its_starts = starts[its]
            needed = list(whole.covering(its_starts, sizes[its]))
            yield from ((extent, its[within]) for extent, within in _holders(needed, its_starts))


def _holders(extents: list[Extent], starts: Int64s) -> list[tuple[Extent, Int64s]]:
    """Return each extent in which some of the ranges start, with their positions in the list."""
    if len(extents) == 1 and len(starts):
        return [(extents[0], np.arange(len(starts)))]
    numbers = np.searchsorted([extent.start for extent in extents], starts, "right") - 1
    return [(extents[number], its) for number, its in group_positions(numbers)]


def _not_empty(starts: Int64s, sizes: Int64s) -> tuple[Int64s, Int64s]:
    return (starts, sizes) if sizes.all() else (starts[sizes > 0], sizes[sizes > 0])


def _runs(starts: Int64s, sizes: Int64s) -> tuple[Int64s, Int64s]:
    """Join each range to the one before it, if it begins where that one ends."""
    firsts = np.flatnonzero(starts != np.r_[-1, (starts + sizes)[:-1]])
    return starts[firsts], np.add.reduceat(sizes, firsts)


def page_checksums(chunks: Iterable[memoryview]) -> list[int]:
    """Treat the chunks as if they were joined, but copy only the pages that lie in several."""
    checksums, held = [], b""
    for chunk in chunks:
        start = -len(held) % PAGE_BYTES
        if len(held := held + chunk[:start]) == PAGE_BYTES:
            checksums.append(checksum(held))
            held = b""
        starts = range(start, len(chunk) - PAGE_BYTES + 1, PAGE_BYTES)
        checksums += [checksum(chunk[at : at + PAGE_BYTES]) for at in starts]
        held += chunk[start + len(starts) * PAGE_BYTES :]
    return [*checksums, checksum(held)] if held else checksums


def read_scratch(uri: str, start: int, stop: int | None) -> storage.Bytes:
    try:
        return storage.read(uri, start, stop)
    except FileNotFoundError:
        raise DamagedPartError(f"{uri} is missing.") from None

"""Pointers: documents, or pieces of them, that are known by where their payloads lie in scratch.

Mixing and packing join, cut and reorder these, and store them as parts. So they move no payload.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, as_binary, concat, offsets_of, rows_at, with_columns
from prep.fingerprint import fingerprint
from prep.parts.part import AT, SIZE, Part
from prep.parts.payload import Payload
from prep.parts.spans import START, Segments


@dataclass(frozen=True)
class Pointers:
    records: pa.Table
    """Besides a part's own columns, it has `document`, `skipped` and `start`. Its `row` is the input's."""
    payloads: dict[str, Payload]

    @classmethod
    def into(
        cls, part: Part, segments: Segments, first_row: int, is_wanted: Callable[[str], bool]
    ) -> "Pointers":
        """Point to some segments of a part. Keep the columns and the payloads that are wanted."""
        payloads = {name: each for name, each in part.payloads.items() if is_wanted(name)}
        own = {"document": segments.document, "skipped": segments.skipped, "tokens": segments.length}
        own[START] = segments.source
        placing = [key + name for name in payloads for key in (AT, SIZE)]
        names = [name for name in part.records.column_names if is_wanted(name) or name in placing]
        records = part.records.select([name for name in names if name not in own])
        # A slice keeps the whole table in memory, so a few records are copied.
        is_most = 2 * len(segments.record) > len(records)
        records = rows_at(records, segments.record) if is_most else records.take(segments.record)
        return cls(with_columns(records, {"row": pc.add(records["row"], first_row), **own}), payloads)

    @classmethod
    def join(cls, several: Sequence["Pointers"]) -> "Pointers":
        """Lay their records end to end, and their payloads too. Equal payloads are laid down once."""
        payloads = {name: replace(each, extents=[]) for name, each in several[0].payloads.items()}
        shifts: dict[str, dict[str, int]] = {}
        tables = []
        for each in several:
            if (key := fingerprint(each.payloads)) not in shifts:
                shifts[key] = _append(payloads, each.payloads)
            moved = {column: pc.add(each.records[column], shift) for column, shift in shifts[key].items()}
            tables.append(with_columns(each.records, moved))
        return cls(concat(tables), payloads)

    @property
    def lengths(self) -> Int64s:
        return np.asarray(self.records["tokens"])

    def with_columns(self, **columns: object) -> "Pointers":
        return replace(self, records=with_columns(self.records, columns))

    def with_numbered_files(self) -> "Pointers":
        """Hold each file's name only once. For short documents, it would be much of each row."""
        return self.with_columns(file=pc.dictionary_encode(self.records["file"]))

    def take(self, which: Int64s | slice) -> "Pointers":
        return replace(
            self, records=self.records[which] if isinstance(which, slice) else self.records.take(which)
        )

    def pieces(self, which: Int64s, skipped: Int64s, lengths: Int64s) -> "Pointers":
        """Return so many tokens of each of these records, after skipping so many."""
        taken = self.take(which)
        moved = {name: pc.add(taken.records[name], skipped) for name in ("skipped", START)}
        return taken.with_columns(tokens=lengths, **moved)

    def store(self, uri: str) -> None:
        """Store a part that has no payloads of its own."""
        needed = {name: each.covering(*self._ranges(name)) for name, each in self.payloads.items()}
        Part.store_table(uri, self.records, needed)

    def read(self) -> pa.Table:
        """Return the records with their payloads, as `Part.store` takes them."""
        columns = {}
        for name, payload in self.payloads.items():
            starts, sizes = self._ranges(name)
            columns[name] = as_binary(payload.read(starts, sizes), offsets_of(sizes))
        kept = [name for name in self.records.column_names if not name.startswith((AT, SIZE))]
        return with_columns(self.records.select(kept).drop_columns(START), columns)

    def _ranges(self, name: str) -> tuple[Int64s, Int64s]:
        if (width := self.payloads[name].width) is None:
            return np.asarray(self.records[AT + name]), np.asarray(self.records[SIZE + name])
        return np.asarray(self.records[START]) * width, self.lengths * width


def _append(payloads: dict[str, Payload], more: dict[str, Payload]) -> dict[str, int]:
    """Extend each payload, after a gap. Return what to add to each column that places records in `more`."""
    shifts = {START: 1 + max((each.end // each.width for each in payloads.values() if each.width), default=0)}
    for name, payload in payloads.items():
        distance = shifts[START] * payload.width if payload.width else payload.end + 1
        if not payload.width:
            shifts[AT + name] = distance
        payload.extents.extend(more[name].shifted(distance).extents)
    return shifts

"""Recognises a document of which an earlier output holds only a piece, since a budget or a row cut it.

A document matches if it has the piece's ids at the piece's offset. A short piece, or one of a licence that
heads many files, would match countless others. Such a piece must also agree in the id or the row.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from prep.arrays import Flags, Int64s, flags, offsets_of
from prep.loader.frames import FrameIds
from prep.shape.document_ids import DocumentIds

SHORTEST_DISTINCTIVE = 16
"""In tokens. This number decides stored bytes."""


@dataclass(frozen=True)
class CutDocument:
    rank: int
    """See `prep.shape.used_ranks`."""
    offset: int
    length: int
    first_ids: list[int]
    digest: str
    """These four describe the piece, without the frame."""
    id: str | None
    row: int
    file_bytes: int | None
    """The size of the input file, which a new name does not change."""
    is_distinctive: bool

    @classmethod
    def of(
        cls, document: dict[str, Any], dtype: str, frame: FrameIds, rank: int, size: int | None
    ) -> "CutDocument":
        """`document` is a row of a `DocumentScan`."""
        offset = document["document_offset"] - len(frame.before)
        ids = np.frombuffer(document["ids"], dtype)[max(0, -offset) :].astype(np.uint32)
        while len(ids) and ids[-1] in frame.after:
            ids = ids[:-1]
        piece = max(0, offset), len(ids), ids[:SHORTEST_DISTINCTIVE].tolist(), xxh3_128_hexdigest(ids.data)
        return cls(rank, *piece, document["id"], document["row"], size, len(ids) >= SHORTEST_DISTINCTIVE)

    def find_in(self, documents: DocumentIds) -> Int64s:
        """Return the numbers of the documents that contain the piece."""
        tokens, starts = documents.tokens, offsets_of(documents.lengths) + self.offset
        found = np.flatnonzero(documents.lengths >= self.offset + self.length)
        for at, id_ in enumerate(self.first_ids):
            found = found[tokens[starts[found] + at] == id_]
        if self.length <= len(self.first_ids):
            return found
        digests = (xxh3_128_hexdigest(tokens[start : start + self.length].data) for start in starts[found])
        return found[np.fromiter((each == self.digest for each in digests), np.bool_, len(found))]

    def is_among(self, records: pa.Table, first_row: int, files: Collection[str]) -> Flags:
        """Given records that contain the piece, flag those that count as this document.

        `files` are the input's files of the right size. If there are none, the input was converted or
        changed, and any file will do.
        """
        if self.is_distinctive:
            return np.ones(len(records), np.bool_)
        in_place: Flags = np.asarray(records["row"]) + first_row == self.row
        if files:
            in_place &= flags(pc.is_in(records["file"], pa.array(files)))
        return in_place if self.id is None else in_place | flags(pc.equal(records["id"], self.id))


def pieces_in(documents: DocumentIds, cuts: Sequence[CutDocument]) -> pa.ListArray:
    """List for each document the numbers of the pieces that it contains."""
    found = [np.zeros(0, np.int64), *(cut.find_in(documents) for cut in cuts)]
    owners = np.concatenate(found)
    numbers = np.repeat(np.arange(len(cuts), dtype=np.int32), [len(each) for each in found[1:]])
    offsets = offsets_of(np.bincount(owners, minlength=len(documents.lengths)))
    return pa.ListArray.from_arrays(offsets, numbers[np.argsort(owners, kind="stable")])

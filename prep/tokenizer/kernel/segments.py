"""A batch on its way through the passes: one text, cut into segments that are encoded apart."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TEXT = -1
"""The id of a segment that is no added token."""


@dataclass(frozen=True)
class Segments:
    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]
    """Where each segment begins, then where the last ends. None is empty, and none spans two documents."""
    ids: NDArray[np.int64]
    """Each segment's added token, or TEXT."""
    documents: NDArray[np.int64]
    """Where each document begins, then where the last ends."""

    @classmethod
    def of_documents(cls, text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> "Segments":
        bounds = offsets[np.diff(offsets, prepend=-1) > 0]
        return cls(text, bounds, np.full(len(bounds) - 1, TEXT), offsets)

    def pieces(self, ranges: NDArray[np.int64]) -> pa.LargeStringArray:
        """Cut the text at ranges, given as start, end, start, end. The odd pieces are the ranges."""
        offsets = np.concatenate([[0], ranges, [len(self.text)]])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.text)]
        return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)

    def replace(self, ranges: NDArray[np.int64], replacements: pa.LargeStringArray) -> "Segments":
        """Put other text in place of ranges, each within a segment. What is put at its start joins it."""
        import pyarrow.compute as pc

        pieces = self.pieces(ranges)
        odd_bits = pa.py_buffer(bytes([0b10101010]) * (len(pieces) // 8 + 1))
        is_range = pa.Array.from_buffers(pa.bool_(), len(pieces), [None, odd_bits])  # See `as_texts`.
        replaced = pc.replace_with_mask(pieces, is_range, replacements)
        _, offset_buffer, data = replaced.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(pieces) + 1)
        growth: NDArray[np.int64] = np.concatenate([[0], offsets[2::2] - ranges[1::2]])

        def moved(positions: NDArray[np.int64]) -> NDArray[np.int64]:
            return positions + growth[np.searchsorted(ranges[::2], positions)]

        text = np.frombuffer(data, np.uint8, offsets[-1])
        return Segments(text, moved(self.bounds), self.ids, moved(self.documents))

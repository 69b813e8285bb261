"""The oddities that every engine reports in the same way: see `Encoded.notes`."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.tokenizer.engine import joined_text

_STEP = 1 << 20


def take_notes(
    texts: pa.LargeStringArray,
    tokens: NDArray[np.uint32],
    lengths: NDArray[np.int64],
    *,
    control_ids: Collection[int],
    lost_bytes: Collection[int],
) -> dict[str, NDArray[np.int64]]:
    """Count each document's `control_ids` and `lost_bytes`. Counts that are all zero are left out."""
    text, offsets = joined_text(texts)
    notes = {
        "control_ids_in_text": _count(control_ids, tokens, np.cumsum(lengths)),
        "bytes_without_token": _count(lost_bytes, text, offsets[1:]),
    }
    return {name: counts for name, counts in notes.items() if counts.any()}


def _count(
    wanted: Collection[int], values: NDArray[np.uint8] | NDArray[np.uint32], ends: NDArray[np.int64]
) -> NDArray[np.int64]:
    counts = np.zeros(len(ends), np.int64)
    if wanted:
        is_wanted = np.zeros(max(wanted) + 2, np.bool_)
        is_wanted[list(wanted)] = True
        for start in range(0, len(values), _STEP):
            found = start + np.flatnonzero(is_wanted.take(values[start : start + _STEP], mode="clip"))
            np.add.at(counts, np.searchsorted(ends, found, side="right"), 1)
    return counts

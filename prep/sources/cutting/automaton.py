"""Runs a table of states over bytes. CSV and JSON arrays are each such a table."""

import numpy as np
from numpy.typing import NDArray

from prep.compiled import compiled


@compiled
def run_table(
    table: NDArray[np.uint8],
    first_mark: int,
    state: int,
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    marks: NDArray[np.uint8],
) -> tuple[int, int]:
    """Note each byte that leads to a state from `first_mark` on. Return how many do, and the last state."""
    count = 0
    row = table[state]
    for at in range(len(data)):
        following = row[data[at]]
        # Most bytes change nothing. As a branch, that is predicted, and no look-up waits for the last one.
        if following != state or following >= first_mark:
            state, row = following, table[following]
            if state >= first_mark:
                offsets[count], marks[count] = at, state
                count += 1
    return count, state

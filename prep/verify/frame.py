"""The ids that stand before and after each document."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.verify.runs import Run


@dataclass(frozen=True)
class Frame:
    before: tuple[int, ...]
    after: tuple[int, ...]

    def wrong_beginning(self, run: Run) -> str | None:
        for number, expected in enumerate(self.before):
            positions = _positions_of(number, run)
            if len(wrong := positions[run.tokens[positions] != expected]):
                return f"{run.place(wrong[0])} is {run.tokens[wrong[0]]}, where the frame has {expected}"
        return None

    def closes(self, run: Run) -> NDArray[np.bool_]:
        """Whether each stretch ends as a document does. One that does not must go on elsewhere."""
        closes = np.ones(len(run.lengths), np.bool_)
        for back, expected in enumerate(reversed(self.after), start=1):
            closes &= (run.lengths < back) | (run.tokens[np.maximum(run.stops - back, 0)] == expected)
        return closes

    def seams(self, run: Run) -> Int64s:
        """Return the positions whose token was not encoded together with the one before it."""
        seams = [_positions_of(number, run) for number in range(len(self.before) + 1)]
        for back in range(1, len(self.after) + 1):
            positions = (run.stops - back)[run.lengths >= back]
            seams.append(positions[np.isin(run.tokens[positions], self.after)])
        return np.unique(np.concatenate(seams))


def _positions_of(number: int, run: Run) -> Int64s:
    """Find the token of this number in each document, where the run holds it."""
    within = number - run.skipped
    positions: Int64s = (run.starts + within)[(within >= 0) & (within < run.lengths)]
    return positions

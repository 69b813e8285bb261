"""Fill rows of the mask on one core."""

import numpy as np
from numpy.typing import NDArray

from prep.compiled import compiled
from prep.mask.plan import MaskPlan
from prep.tokenizer.forgebpe.model import NONE


@compiled
def fill_rows(plan: MaskPlan, first_row: int, rows: NDArray[np.uint8]) -> None:
    """Overwrite `rows` with those of the mask from `first_row` on."""
    clashes = plan.clashes
    for token in range(first_row, first_row + len(rows)):
        row = rows[token - first_row]
        row[:] = 0
        piece, rule_stop = token, clashes.first_rule[token + 1]
        while piece != NONE:
            for rule in range(clashes.first_rule[piece], rule_stop):
                # Unsigned indices spare numba's test for negative ones.
                for place in range(np.uint64(clashes.run_start[rule]), np.uint64(clashes.run_stop[rule])):
                    column = np.uint32(clashes.columns[place])
                    row[column >> np.uint32(3)] |= 1 << (column & 7)
            piece, rule_stop = clashes.right[piece], clashes.inherited_stop[piece]

        same_word, impossible = plan.same_word[plan.row_kind[token]], plan.impossible[plan.row_kind[token]]
        for at in range(len(row)):
            row[at] = row[at] & same_word[at] | impossible[at]

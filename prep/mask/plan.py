"""All that a builder needs to fill any rows of a mask: a few MB, whatever the size of the mask."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.mask.clashes import Clashes


class MaskPlan(NamedTuple):
    """Row p is `clashes of p & same_word[kind] | impossible[kind]`, where kind is `row_kind[p]`."""

    clashes: Clashes
    row_kind: NDArray[np.uint8]
    same_word: NDArray[np.uint8]
    """By kind, a row of bits: the tokens that can only follow within the same word."""
    impossible: NDArray[np.uint8]
    """By kind, a row of bits: the tokens that cannot follow, clash or no clash."""

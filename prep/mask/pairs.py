"""Look for a forbidden pair in a stream of tokens."""

from collections.abc import Collection

import numpy as np

from prep.arrays import Int64s, Tokens
from prep.compiled import compiled
from prep.mask.build import Mask


def first_forbidden(
    mask: Mask, tokens: Tokens, document_starts: Int64s, *, ignore: Collection[tuple[int, int]] = ()
) -> int | None:
    """Return the first position whose token may not follow the one before it in its document, or None.

    `document_starts` are ascending positions in `tokens`; those outside it do no harm. Chunks of one stream
    must overlap by a token. An id that the mask has no room for forbids nothing, nor does a pair in `ignore`.
    """
    if np.ndim(tokens) != 1:
        raise ValueError(f"tokens must be one stream, not of shape {np.shape(tokens)}. Give each row alone.")
    starts, at = np.asarray(document_starts, np.int64), 0
    while (at := _next_forbidden(np.asarray(mask), np.asarray(tokens), starts, at + 1)) < len(tokens):
        if (int(tokens[at - 1]), int(tokens[at])) not in ignore:
            return at
    return None


@compiled
def _next_forbidden(mask: Mask, tokens: Tokens, document_starts: Int64s, start: int) -> int:
    size = np.uint64(min(mask.shape[0], mask.shape[1] * 8))
    for at in range(start, len(tokens)):
        previous, token = np.uint64(tokens[at - 1]), np.uint64(tokens[at])
        if (
            max(previous, token) < size
            and mask[previous, token >> np.uint64(3)] >> (token & np.uint64(7)) & 1
        ):
            document = np.searchsorted(document_starts, at)
            if document == len(document_starts) or document_starts[document] != at:
                return at
    return len(tokens)

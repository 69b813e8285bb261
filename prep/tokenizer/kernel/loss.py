"""The loss mask: which tokens overlap the trained ranges.

Encoding keeps no offsets, since that would slow every job. They are sums of the tokens' sizes instead, from
the start of a segment, and only a segment in which a range begins or ends needs them.
"""

import numpy as np

from prep.arrays import Flags, Int64s
from prep.compiled import compiled
from prep.tokenizer.engine import UInt8s, UInt32s
from prep.tokenizer.kernel.text import TEXT, SegmentedText
from prep.tokenizer.kernel.view import View
from prep.tokenizer.markup import overlaps


def loss_mask(
    segments: SegmentedText, tokens: UInt32s, offsets: Int64s, sizes: View, undecided: Flags
) -> UInt8s:
    """`offsets` say where each segment's tokens begin. Set `undecided` where the sizes do not add up.

    They fall short if the text has a byte without a token, or a METASPACE of its own. They are never too
    large, so two such errors cannot cancel. Unigram and WordPiece have no sizes, since they drop white space
    and fuse unknown text, so each of their documents with a trained range is undecided.
    """
    mask, unsure = np.zeros(len(tokens), np.uint8), np.zeros(len(segments.ids), np.uint8)
    if not sizes.size:
        undecided |= overlaps(segments.trained, segments.documents[:-1], segments.documents[1:])
    elif len(segments.trained):
        past_the_end = len(segments.text) + 1
        ranges = View(np.append(segments.trained, [past_the_end, past_the_end]))
        batch = View(segments.bounds), View(segments.ids), View(tokens), View(offsets)
        _mark(*batch, sizes, ranges, View(mask), View(unsure))
        undecided[segments.documents_at(segments.bounds[np.flatnonzero(unsure)])] = True
    return mask


@compiled
def _mark(
    bounds: View, ids: View, tokens: View, offsets: View, sizes: View, ranges: View, mask: View, unsure: View
) -> None:
    current = 0
    for segment in range(ids.size):
        at, end = bounds[segment], bounds[segment + 1]
        while ranges[current + 1] <= at:
            current += 2
        if ranges[current] >= end:
            continue
        if ids[segment] != TEXT or (ranges[current] <= at and end <= ranges[current + 1]):
            for token in range(offsets[segment], offsets[segment + 1]):
                mask[token] = 1
            continue
        for token in range(offsets[segment], offsets[segment + 1]):
            while ranges[current + 1] <= at:
                current += 2
            at += sizes[tokens[token]]
            mask[token] = ranges[current] < at
        unsure[segment] = at != end

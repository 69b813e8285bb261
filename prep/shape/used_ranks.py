"""What `after` knows of a document in an earlier output, packed into one number: its rank.

From the highest bits down, a rank holds whether the document was only in validation, how it matches, its
source, and its number there. The sources of all earlier outputs are numbered together. If a new document has
several matches, the least rank counts. So train beats validation, and the same text beats a near copy.
"""

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s

MATCHES = SAME, PIECE, NEAR = ("same", "cut", "near")
_SOURCE_SHIFT, _MATCH_SHIFT = 44, 60
ONLY_VALIDATED = 1 << 62
NOT_USED = np.iinfo(np.int64).max


def rank_of(in_train: Flags, match: str, earlier_sources: Int64s, documents: Int64s) -> Int64s:
    use = np.where(in_train, 0, ONLY_VALIDATED) | MATCHES.index(match) << _MATCH_SHIFT
    ranks: Int64s = use | earlier_sources << _SOURCE_SHIFT | documents
    return ranks


def describe_ranks(ranks: Int64s, earlier_sources: Sequence[tuple[int, str | None]]) -> pa.StringArray:
    """Undo `rank_of`, and return JSON for the `detail` of dropped records."""

    def opening(rank: int) -> bytes:
        """All but the document's number, so that Python runs once for each source and not each record."""
        output, source = earlier_sources[rank % (1 << _MATCH_SHIFT) >> _SOURCE_SHIFT]
        split = "val" if rank >= ONLY_VALIDATED else "train"
        match = MATCHES[rank % ONLY_VALIDATED >> _MATCH_SHIFT]
        known = {"output": output, "split": split, "match": match} | ({"source": source} if source else {})
        return orjson.dumps(known | {"document": 0}).removesuffix(b"0}")

    documents = ranks % (1 << _SOURCE_SHIFT)
    kinds, which = np.unique(ranks - documents, return_inverse=True)
    openings = pa.array(map(opening, kinds.tolist()), pa.string()).take(which)
    return pc.binary_join_element_wise(openings, pa.array(documents).cast(pa.string()), "}", "")

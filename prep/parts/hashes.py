"""Hashes of documents, for de-duplication and the hash split. They are of the text, so of no tokenizer."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from prep.arrays import one_array, string_buffers


def hash_columns(records: pa.Table) -> dict[str, NDArray[np.uint64]]:
    """`group` decides a record's side of a split: by `split.column`, or where that is null, by its text."""
    hashes = _hashes(one_array(records["text"]))
    group = hashes[:, 0]
    if "group" in records.column_names:
        labels = one_array(pc.cast(records["group"], pa.large_string()))
        group = np.where(np.asarray(labels.is_valid()), _hashes(labels)[:, 0], group)
    return {"hash_high": hashes[:, 0], "hash_low": hashes[:, 1], "group": group}


def _hashes(texts: pa.LargeStringArray) -> NDArray[np.uint64]:
    offsets, data = string_buffers(texts)
    view, bounds = data.data, offsets.tolist()
    digests = b"".join(xxh3_128_digest(view[start:stop]) for start, stop in pairwise(bounds))
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)

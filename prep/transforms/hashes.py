"""Hashes of documents, for de-duplication and the hash split. They do not depend on the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from prep.arrays import as_binary, flags, one_array, string_buffers, with_columns
from prep.records import KEY_PREFIX, TRAINED, Column, Records, is_kept
from prep.transforms import Transform
from prep.transforms.pipeline_step import PipelineStep

HASH_HIGH, HASH_LOW, BANDS, GROUP = (
    KEY_PREFIX + name for name in ("hash_high", "hash_low", "bands", "group")
)
COMPARED = "dedup:compared"
"""If a transform adds this column, MinHash reads it instead of the text, most of which may be a template."""


@dataclass(frozen=True)
class TextHash(PipelineStep):
    """Adds the two halves of a 128-bit hash of the text.

    A conversation with its loss elsewhere teaches something else, so it is no duplicate. That changes only
    the low half. The hash split reads the high one, and so keeps the two on one side.
    """

    def load(self) -> Callable[[Records], Records]:
        def add_hashes(records: Records) -> Records:
            hashes = hashes_of(one_array(records["text"]))
            if TRAINED in records.column_names:
                ranges = one_array(records[TRAINED])
                bounds = np.asarray(ranges.offsets)
                of_ranges = hashes_of(as_binary(np.asarray(ranges.values), bounds))[:, 1]
                hashes[:, 1] ^= np.where(flags(ranges.is_valid()), of_ranges, np.uint64(0))
            return with_columns(records, {HASH_HIGH: hashes[:, 0], HASH_LOW: hashes[:, 1]})

        return add_hashes


@dataclass(frozen=True)
class MinHash(Transform):
    """Adds the bands of the text's MinHash signature."""

    ngram: int
    bands: int
    rows: int

    def load(self) -> Callable[[Records], Records]:
        from prep.transforms.minhash import sign  # numba is slow to import.

        def add_bands(records: Records) -> Records:
            kept, bands = is_kept(records), np.zeros((len(records), self.bands), np.uint64)
            texts = records[COMPARED if COMPARED in records.column_names else "text"]
            texts = texts if kept.all() else texts.filter(kept)
            bands[kept] = sign(one_array(texts), self.ngram, self.bands, self.rows)
            return with_columns(
                records, {BANDS: pa.FixedSizeListArray.from_arrays(bands.ravel(), self.bands)}
            )

        return add_bands


@dataclass(frozen=True)
class GroupHash(PipelineStep):
    """Adds a hash of `split.column`. Where that is null, it takes the hash that `TextHash` added."""

    column: str

    @property
    def reads(self) -> tuple[Column, ...]:
        return (Column(self.column, "label", "split.column"),)

    def load(self) -> Callable[[Records], Records]:
        def add_group(records: Records) -> Records:
            labels = one_array(records[self.reads[0].field].cast(pa.large_string()))
            groups = np.where(
                flags(labels.is_valid()), hashes_of(labels)[:, 0], np.asarray(records[HASH_HIGH])
            )
            return with_columns(records, {GROUP: groups})

        return add_group


def hashes_of(texts: pa.LargeStringArray | pa.LargeBinaryArray, seed: int = 0) -> NDArray[np.uint64]:
    """Return the two halves of each one's 128-bit hash."""
    offsets, data = string_buffers(texts)
    view, bounds = data.data, offsets.tolist()
    digests = b"".join(xxh3_128_digest(view[start:stop], seed) for start, stop in pairwise(bounds))
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)

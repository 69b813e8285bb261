"""How to read shards that another tool wrote, and that therefore have no manifest to describe them.

Each class finds where a file's tokens are and what type they have, and where its index says that documents
begin. They raise ValueError at a file that is not of their format.
"""

import gzip
import io
import math
import posixpath
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from prep import storage
from prep.arrays import Int64s, one_array
from prep.formats import megatron
from prep.formats.flat import LLMC_HEADER_INTS, LLMC_MAGIC_AND_VERSION
from prep.formats.olmo import LOSS_MASK_WORD, Olmo

HEAD_BYTES = 1 << 16
NUMBERS_IN_A_PAGE = 1 << 15
PAGES_KEPT = 64
_NPY_MAGIC = b"\x93NUMPY"
_MEGATRON_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenExtent(NamedTuple):
    """Where a file's tokens are."""

    header_bytes: int
    dtype: str | None
    """None if the header does not say."""
    tokens: int | None = None


class DocumentBounds(Protocol):
    """What an index file says. Documents are numbered from 0, and lie end to end."""

    count: int
    dtype: str | None = None

    def start_of(self, number: int) -> int:
        """Return a document's first token. The number `count` gives the end of the last one."""

    def bounds(self, first: int, stop: int) -> Int64s:
        """Return the start of each of these documents, and then the end of the last."""

    def ids(self, first: int, stop: int) -> pa.Array:
        return pa.nulls(stop - first, pa.string())


class _StoredNumbers:
    """An array in a file, which may be too large to fetch. A binary search touches few of its pages."""

    def __init__(self, uri: str, at: int, count: int, dtype: str) -> None:
        self._uri, self._at, self._count, self._dtype = uri, at, count, np.dtype(dtype)
        self._page = lru_cache(PAGES_KEPT)(lambda first: self.between(first, first + NUMBERS_IN_A_PAGE))

    def __getitem__(self, number: int) -> int:
        if not 0 <= number < self._count:
            raise ValueError(f"its index refers to entry {number:,} of {self._count:,}")
        return int(self._page(number - number % NUMBERS_IN_A_PAGE)[number % NUMBERS_IN_A_PAGE])

    def between(self, first: int, stop: int) -> Int64s:
        start, end = (self._at + min(each, self._count) * self._dtype.itemsize for each in (first, stop))
        data = storage.read(self._uri, start, end) if start < end else b""
        return np.frombuffer(data, self._dtype).astype(np.int64)


class _MegatronBounds(DocumentBounds):
    """A document may be several sequences, such as its sentences."""

    def __init__(self, index: storage.Entry) -> None:
        head = bytes(storage.read(index.uri, 0, megatron.HEADER.size)) if index.size else b""
        magic, version, code, sequences, marks = megatron.HEADER.unpack(head.ljust(megatron.HEADER.size))
        if (magic, version) != (megatron.MAGIC, megatron.VERSION) or code not in _MEGATRON_TYPES:
            raise ValueError("its index does not begin as Megatron's index of tokens does")
        if index.size < megatron.HEADER.size + 12 * sequences + 8 * marks:
            raise ValueError("its index has been cut off")
        self.count, self.dtype, self._sequences = max(0, marks - 1), _MEGATRON_TYPES[code], sequences
        self._width = np.dtype(self.dtype).itemsize
        self._lengths = _StoredNumbers(index.uri, at := megatron.HEADER.size, sequences, "<i4")
        self._pointers = _StoredNumbers(index.uri, at + 4 * sequences, sequences, "<i8")
        self._firsts = _StoredNumbers(index.uri, at + 12 * sequences, marks, "<i8")

    def start_of(self, number: int) -> int:
        if (sequence := self._firsts[number] if self._sequences else 0) != self._sequences:
            return self._pointers[sequence] // self._width
        return self._pointers[sequence - 1] // self._width + self._lengths[sequence - 1] if sequence else 0

    def bounds(self, first: int, stop: int) -> Int64s:
        sequences = self._firsts.between(first, stop + 1)
        low, high = sequences[[0, -1]].tolist()
        starts = np.r_[self._pointers.between(low, high) // self._width, self.start_of(stop)]
        if (np.diff(sequences) < 0).any() or not np.array_equal(
            np.diff(starts), self._lengths.between(low, high)
        ):
            raise ValueError("the sequences of its index do not lie end to end")
        bounds: Int64s = starts[sequences - low]
        return bounds


class _DatatroveBounds(DocumentBounds):
    def __init__(self, index: storage.Entry) -> None:
        self.count = index.size // 8
        self._ends = _StoredNumbers(index.uri, 0, self.count, "<u8")

    def start_of(self, number: int) -> int:
        return self._ends[number - 1] if number else 0

    def bounds(self, first: int, stop: int) -> Int64s:
        bounds: Int64s = np.r_[self.start_of(first), self._ends.between(first, stop)]
        return bounds


class _OlmoBounds(DocumentBounds):
    def __init__(self, index: storage.Entry) -> None:
        from pyarrow import csv  # Few jobs need it.

        types = {"f0": pa.int64(), "f1": pa.int64(), "f2": pa.string()}
        rows = pa.schema(types).empty_table()
        if text := gzip.decompress(storage.read(index.uri)):
            rows = csv.read_csv(
                io.BytesIO(text),
                csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(
                    column_types=types, include_columns=list(types), include_missing_columns=True
                ),
            )
        self.count, self._ids = len(rows), one_array(rows["f2"])
        self._bounds: Int64s = np.r_[0, np.asarray(rows["f1"])]
        if not np.array_equal(self._bounds[:-1], np.asarray(rows["f0"])):
            raise ValueError("the documents of its index do not lie end to end")

    def start_of(self, number: int) -> int:
        return int(self._bounds[number])

    def bounds(self, first: int, stop: int) -> Int64s:
        return self._bounds[first : stop + 1]

    def ids(self, first: int, stop: int) -> pa.Array:
        return self._ids[first:stop]


def _llmc_extent(head: bytes) -> TokenExtent:
    magic, version, tokens = struct.unpack_from("<3i", head.ljust(12))
    for dtype, known in LLMC_MAGIC_AND_VERSION.items():
        if (magic, version) == known:
            return TokenExtent(4 * LLMC_HEADER_INTS, np.dtype(dtype).newbyteorder("<").str, tokens)
    raise ValueError(
        "it does not begin with llm.c's header. For tokens with no header, set source.format=raw"
    )


def _npy_extent(head: bytes) -> TokenExtent:
    if not head.startswith(_NPY_MAGIC):
        raise ValueError(
            "it has no NumPy header. OLMo's .npy files have none: for those, set source.format=olmo"
        )
    np.lib.format.read_magic(stream := io.BytesIO(head))
    read = np.lib.format.read_array_header_1_0 if head[6] == 1 else np.lib.format.read_array_header_2_0
    shape, is_by_column, dtype = read(stream)
    if dtype.kind not in "iu" or (is_by_column and len(shape) > 1):
        raise ValueError(f"it holds {dtype} {'by column' if is_by_column else 'values'}, and not rows of ids")
    return TokenExtent(stream.tell(), dtype.str, math.prod(shape))


def _plain_extent(head: bytes) -> TokenExtent:
    """A header that is read as tokens could pass for some."""
    magics = {struct.pack("<2i", *known): "llmc" for known in LLMC_MAGIC_AND_VERSION.values()}
    for magic, name in (magics | {_NPY_MAGIC: "npy"}).items():
        if head.startswith(magic):
            raise ValueError(f"it begins with a header. Set source.format={name}")
    return TokenExtent(0, None)


def is_loss_mask_file(name: str) -> bool:
    return posixpath.basename(name).startswith(LOSS_MASK_WORD) and name.endswith(Olmo.suffix)


def loss_mask_files(shard: str) -> list[str]:
    """Return where a shard's loss mask may be. OLMo-core's scripts take it with or without `part_`."""
    if not shard.endswith(Olmo.suffix):
        return []
    folder, base = posixpath.split(Olmo().loss_mask_file(shard))
    return [posixpath.join(folder, each) for each in dict.fromkeys([base, base.replace("_part_", "_", 1)])]


@dataclass(frozen=True)
class ForeignFormat:
    suffix: str
    extent: Callable[[bytes], TokenExtent] = _plain_extent
    """Takes the file's first `HEAD_BYTES`."""
    index_suffix: str | None = None
    """Replaces the suffix. A shard that has no index is cut into documents at the end token."""
    open_index: Callable[[storage.Entry], DocumentBounds] | None = None
    needs_index: bool = False


FOREIGN_FORMATS = {
    "raw": ForeignFormat(".bin"),
    "npy": ForeignFormat(".npy", _npy_extent),
    "llmc": ForeignFormat(".bin", _llmc_extent),
    "megatron": ForeignFormat(".bin", _plain_extent, ".idx", _MegatronBounds, needs_index=True),
    "datatrove": ForeignFormat(".ds", _plain_extent, ".ds.index", _DatatroveBounds),
    "olmo": ForeignFormat(".npy", _plain_extent, ".csv.gz", _OlmoBounds),
}

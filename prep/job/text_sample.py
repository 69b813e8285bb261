"""An even sample of a source's text, after its transforms. The same input always gives the same sample.

`shardmill plan` samples the first records of a few blocks, for as long as a clock allows. That tells how
large a job is, but it is not repeatable, and of a small input it sees only the start.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, offsets_of, one_array
from prep.encode.sources import Read
from prep.encode.stored_records import StoredRecordReader
from prep.fingerprint import permutation
from prep.parts.receipt import Counts
from prep.recipe import Shuffle
from prep.records import Records, is_kept
from prep.resolve.sources import ResolvedSource
from prep.sources import readers
from prep.sources.blocks import Block, cut_blocks
from prep.sources.records import Batch
from prep.tokenizer.engine import UInt8s, joined_text, split_text
from prep.transforms.pipeline import naming_record

PLACES = 16
"""The input is divided into this many ranges of blocks, and the start of each is read."""
READ_FACTOR = 32
"""At least so many times the sample's size is read."""
TRANSFORMED_FACTOR = 2
"""`source.transforms` may be slow, so at first they get only so many times the sample's size."""
EXCERPT_BYTES = 2048
"""Documents differ widely. So excerpts of many tell more about a source than a few whole ones."""
SMALLEST_BLOCK_BYTES = 64 << 10
_LONGEST_WORD = 64


@dataclass(frozen=True)
class SampledText:
    texts: pa.LargeStringArray
    """Documents, and excerpts of them."""
    counts: Counts
    """Of the records that the texts were taken from. Its `text_bytes` is the size of the texts."""


def sample_text(source: ResolvedSource, sample_bytes: int) -> SampledText:
    """Return about so many bytes of text, or all of a smaller source. Validation is left out."""
    source.pipeline.needs.check_this_machine()
    ranges, transform = _read_ranges(source, sample_bytes), source.pipeline.load()
    total, kept_bytes = sum(each.estimated_bytes for each in ranges), 0
    wanted = sample_bytes * (TRANSFORMED_FACTOR if source.settings.transforms else READ_FACTOR)
    # The transforms may drop most records, or most of a page. Then a further round draws more.
    while any(each.has_more for each in ranges) and kept_bytes < sample_bytes:
        for sampled in ranges:
            for block, drawn in sampled.draw(wanted * sampled.estimated_bytes / total):
                with naming_record(block, drawn, source.settings):
                    sampled.add(transform(drawn))
        wanted, kept_bytes = 2 * wanted, sum(each.counts.text_bytes for each in ranges)
    all_text = max(sample_bytes, sum(each.estimated_text for each in ranges))
    excerpts = [_thin(each.texts, sample_bytes / all_text * each.estimated_text) for each in ranges]
    texts = one_array(pa.chunked_array(excerpts, pa.large_string()))
    counts = Counts.sum(each.counts for each in ranges)
    return SampledText(texts, replace(counts, text_bytes=len(joined_text(texts)[0])))


class _SampledRange:
    """The records that were read from the start of one range of blocks. They are drawn in a random order."""

    def __init__(self, batches: Sequence[tuple[Block, Records]], estimated_bytes: float) -> None:
        self.estimated_bytes = estimated_bytes
        """The size of all its records, read or not."""
        self.counts = Counts()
        self._batches, self._drawn, self._kept = batches, 0, list[pa.LargeStringArray]()
        sizes = np.concatenate([_sizes(records) for _, records in batches])
        self._order = permutation(len(sizes), "sample")
        self._offsets = offsets_of(sizes[self._order])

    @property
    def has_more(self) -> bool:
        return self._drawn < len(self._order)

    def draw(self, total_bytes: float) -> Iterator[tuple[Block, Records]]:
        """Yield further records, until all that were drawn have this size."""
        stop = int(np.searchsorted(self._offsets[:-1], total_bytes))
        chosen, self._drawn = np.sort(self._order[self._drawn : stop]), stop
        for block, records in self._batches:
            if len(rows := chosen[(chosen >= 0) & (chosen < len(records))]):
                yield block, records.take(rows)
            chosen = chosen - len(records)

    def add(self, transformed: Records) -> None:
        self._kept.append(texts := one_array(transformed["text"].filter(is_kept(transformed))))
        dropped = Counter(transformed["reason"].drop_null().to_pylist())
        self.counts.add(Counts(len(texts), text_bytes=len(joined_text(texts)[0]), dropped=dropped))

    @property
    def texts(self) -> pa.LargeStringArray:
        return one_array(pa.chunked_array(self._kept, pa.large_string()))

    @property
    def estimated_text(self) -> float:
        """The size of the text that the transforms would leave of all its records."""
        return self.counts.text_bytes * (self.estimated_bytes / int(self._offsets[self._drawn]))


def _thin(texts: pa.LargeStringArray, size: float) -> pa.LargeStringArray:
    """Return evenly spaced excerpts with about this size in all. An excerpt ends where its document does."""
    text, offsets = joined_text(texts)
    if len(text) <= size:
        return texts
    count = math.ceil(size / EXCERPT_BYTES)
    middles = (np.arange(count) + 0.5) * len(text) / count
    edges = np.column_stack([middles - size / count / 2, middles + size / count / 2]).ravel()
    bounds = np.array([_next_word(text, offsets, int(at)) for at in edges.tolist()])
    cuts = np.union1d(offsets, bounds)
    return split_text(text, cuts).filter(np.searchsorted(np.sort(bounds), cuts[:-1], "right") % 2 == 1)


def _next_word(text: UInt8s, offsets: Int64s, at: int) -> int:
    """Return a place at or after `at` where a cut adds no token, or else one between two characters."""
    end = int(offsets[np.searchsorted(offsets, at)])
    near = text[at : min(end, at + _LONGEST_WORD)]
    if at + len(near) == end:
        return end
    is_space = near == ord(" ")
    return at + int(np.argmax(is_space if is_space.any() else near & 0xC0 != 0x80))


def _sizes(records: Records) -> Int64s:
    """Return the bytes of each record's text, page or messages. Even an empty one counts for one."""
    sizes = np.ones(len(records), np.int64)
    for name, column in zip(records.column_names, records.columns, strict=True):
        if name != "file" and column.type in (pa.large_string(), pa.large_binary()):
            sizes += np.asarray(pc.binary_length(column).fill_null(0))
    return sizes


def _read_ranges(source: ResolvedSource, sample_bytes: int) -> list[_SampledRange]:
    read, ranges = _reader(source), list[_SampledRange]()
    groups = _divide(source)
    total, stored = sum(map(_stored_bytes, groups)), 0
    # Blocks are empty if they fall within a row group or a document that begins earlier. So go backward, and
    # count their size for the range before them.
    for blocks in reversed(groups):
        stored += _stored_bytes(blocks)
        if sampled := _read_range(read, blocks, stored, READ_FACTOR * sample_bytes * stored / total):
            ranges.insert(0, sampled)
            stored = 0
    return ranges


def _read_range(read: Read, blocks: Sequence[Block], stored_bytes: int, most: float) -> _SampledRange | None:
    def batches() -> Generator[tuple[Block, Batch]]:
        for block in blocks:
            for piece in block.slices:
                yield from ((block, batch) for batch in read(piece) if len(batch.records))

    held, size, stored_read = list[tuple[Block, Records]](), 0, 0
    with closing(batches()) as stream:
        for block, batch in stream:
            held.append((block, batch.records))
            size, stored_read = size + int(_sizes(batch.records).sum()), stored_read + batch.stored_bytes
            if size >= most:
                return _SampledRange(held, size * max(1, stored_bytes / stored_read if stored_read else 1))
    return _SampledRange(held, size) if held else None


def _divide(source: ResolvedSource) -> list[list[Block]]:
    """Divide the input into at most PLACES runs of blocks, of about the same stored size."""
    files = [file for file in source.input.files if file.split == "train"] or source.input.files
    fine = max(SMALLEST_BLOCK_BYTES, sum(file.stored_size for file in files) // (4 * PLACES))
    blocks = cut_blocks(files, min(source.settings.block_bytes, fine), Shuffle())
    sizes = np.array([_stored_bytes([block]) for block in blocks])
    places = (np.cumsum(sizes) - sizes) * PLACES // sizes.sum()
    return [[blocks[at] for at in np.flatnonzero(places == place)] for place in np.unique(places)]


def _stored_bytes(blocks: Sequence[Block]) -> int:
    return sum(max(1, block.stored_bytes) for block in blocks)  # A data set may not state its size.


def _reader(source: ResolvedSource) -> Read:
    if source.shards:
        return StoredRecordReader(source.shards, source.pipeline, decodes=True, copy_for=None)
    return lambda piece: readers.read(piece, source.pipeline.request)

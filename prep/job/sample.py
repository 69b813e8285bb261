"""The sample from which `shardmill plan` estimates: the first records of blocks from all over a source."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from prep.arrays import concat
from prep.encode.blocks import encode_traced, weights_of
from prep.encode.documents import EncodedRecords
from prep.encode.sources import LoadEngine
from prep.encode.step import part_source, text_keeping
from prep.parts.funnel import READ
from prep.recipe import SPLITS, SplitName
from prep.records import Records
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.sources import readers
from prep.sources.blocks import Block
from prep.sources.files import Slice
from prep.sources.records import Batch
from prep.transforms import in_turn
from prep.transforms.pipeline import naming_record
from prep.transforms.tracing import Tracer

SAMPLED_BLOCKS = 8
SAMPLED_BYTES_OF_A_BLOCK = 1 << 20
TRANSFORM_SECONDS = 12.0
"""A model may need minutes for the whole sample. So each block gets an equal share of this time."""
FIRST_RECORDS = 8


@dataclass(frozen=True)
class SampledBatch:
    transformed: Records
    encoded: EncodedRecords
    block: Block
    stored_bytes: int
    weight: int
    """What it counts for when a block is cut into parts."""


class Sampler:
    def __init__(self, job: Job, source: ResolvedSource, load_engine: LoadEngine) -> None:
        source.pipeline.needs.check_this_machine()
        self._source, self._texts = source, text_keeping(job, source)
        # A sample of dropped texts takes next to no scratch, so excerpts stand for it.
        self.tracer = Tracer(whole_texts=self._texts.mode == "all")
        signatures = (each.load() for each in source.signatures)
        kind = part_source(job, source)
        self._transform = in_turn(kind.load_transform(self.tracer, None), *signatures)
        self._read, self._encode = kind.load_reader(), kind.load_encoder(load_engine)
        self._seconds_left = math.inf

    def sample(self, split: SplitName) -> Iterator[SampledBatch]:
        blocks = [block for block in self._source.blocks if block.split == split]
        bounds = sorted({len(blocks) * number // SAMPLED_BLOCKS for number in range(SAMPLED_BLOCKS + 1)})
        for first, stop in pairwise(bounds):
            size, self._seconds_left = 0, TRANSFORM_SECONDS / (len(bounds) - 1)
            # A block is empty if it falls within one large row group or document.
            for block, batch in self.tracer.timing_each(READ, self._batches(blocks[first:stop])):
                yield self._sampled(block, batch, is_first=not size)
                size += batch.records.nbytes
                if size >= SAMPLED_BYTES_OF_A_BLOCK or self._seconds_left <= 0:
                    break

    def _batches(self, blocks: list[Block]) -> Iterator[tuple[Block, Batch]]:
        for block in blocks:
            for piece in block.slices:
                yield from ((block, batch) for batch in self._read(piece))

    def _sampled(self, block: Block, batch: Batch, is_first: bool) -> SampledBatch:
        settings = self._source.settings
        if settings.transforms:
            records = concat(list(self._while_there_is_time(block, batch.records, is_first)))
        else:
            records = self._transformed(block, batch.records)
        with naming_record(block, records, settings):
            encoded = encode_traced(self._encode, self.tracer, self._texts, records)
        stored_bytes = batch.stored_bytes
        if len(records) < len(batch.records):
            stored_bytes = stored_bytes * batch.records.slice(0, len(records)).nbytes // batch.records.nbytes
        return SampledBatch(records, encoded, block, stored_bytes, int(weights_of(records).sum()))

    def _while_there_is_time(self, block: Block, records: Records, is_first: bool) -> Iterator[Records]:
        """Each call takes half as many records as all earlier ones, so that none overruns by much."""
        done = 0
        while True:
            started, count = time.monotonic(), max(FIRST_RECORDS, done // 2)
            yield self._transformed(block, records.slice(done, count))
            if done or not is_first:  # The first call may also load or compile something.
                self._seconds_left -= time.monotonic() - started
            if (done := done + count) >= len(records) or self._seconds_left <= 0:
                return

    def _transformed(self, block: Block, records: Records) -> Records:
        with naming_record(block, records, self._source.settings):
            return self._transform(records)


def block_weights(source: ResolvedSource, sample: list[SampledBatch]) -> list[float]:
    """A row group that spans several blocks is all in the first, and leaves the others empty."""
    weights = scaled_to_blocks(source, sample, lambda batch: batch.weight)
    piece, rows = sample[0].block.slices[0], len(sample[0].encoded.records)
    find_rows = readers.reader_of(piece.file).find_rows
    if not find_rows or piece == Slice.whole(piece.file):
        return weights
    held_bytes = sample[0].stored_bytes * len(find_rows(piece)) / rows
    spanned = max(1, round(held_bytes / source.settings.block_bytes))
    return [0 if at % spanned else sum(weights[at : at + spanned]) for at in range(len(weights))]


def scaled_to_blocks(
    source: ResolvedSource, sample: list[SampledBatch], measure: Callable[[SampledBatch], int]
) -> list[float]:
    """Estimate a measure for each block, from its stored size. It is infinite if that is not known."""
    measured, stored = Counter[SplitName](), Counter[SplitName]()
    for batch in sample:
        measured[batch.block.split] += measure(batch)
        stored[batch.block.split] += batch.stored_bytes
    rates = {split: measured[split] / stored[split] for split in +stored}
    unknown = dict.fromkeys(+measured, math.inf)
    return [
        rates[block.split] * block.stored_bytes if block.split in rates else unknown.get(block.split, 0)
        for block in source.blocks
    ]


def available_tokens(source: ResolvedSource, sample: list[SampledBatch]) -> dict[SplitName, float]:
    available = dict.fromkeys(SPLITS, 0.0)
    tokens = scaled_to_blocks(
        source, sample, lambda batch: int(batch.encoded.records["tokens"].to_numpy().sum())
    )
    for block, its_tokens in zip(source.blocks, tokens, strict=True):
        available[block.split] += its_tokens
    return available

"""Which text is counted: an even sample of each source, in the proportion of the weights.

Each record has a *rank* from 0 to 1, which follows from its place in its block. A sample is the records whose
rank is below a *rate*, so a worker needs nothing else to take its part. Each rank is an irrational step on
from the last, so every stretch of the input gets its share. Above a rate of 1, records count more than once.

Only the transforms can tell how much text a rate gives. So a pilot first measures that, on a little of it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.errors import UserError
from prep.numerals import size
from prep.resolve.bpe_training import Training
from prep.resolve.sources import ResolvedSource
from prep.sources.blocks import Block

Ranks = NDArray[np.float64]

RECORD_STEP, PIECE_STEP, BLOCK_STEP, START_STEP = (math.sqrt(5) - 1) / 2, *map(math.sqrt, (2, 3, 7))
FEWEST_BLOCKS = 256
MOST_READ_FOR_A_BYTE = 4
"""A small sample of a large source comes from only so many blocks, or from so many times its own size."""
PILOT_BYTES = 32 << 20
"""Of a source, as it is stored."""
PILOT_BINS = 4096
FEWEST_PILOT_DOCUMENTS, PILOT_GROWTH = 500, 16
"""If the filters keep fewer, the estimate would be poor. The pilot is then repeated, so many times larger."""


@dataclass(frozen=True)
class EvenSample:
    block_count: int
    rate: float

    def blocks_of(self, source: ResolvedSource) -> list[Block]:
        """Choose them from all over. Every n-th would not do: large row groups leave most blocks empty."""
        ranks = ranks_from(0, BLOCK_STEP, 0, len(source.blocks))
        chosen = np.sort(np.argsort(ranks, kind="stable")[: self.block_count])
        return [source.blocks[at] for at in chosen.tolist()]


def ranks_from(start: float, step: float, first: int, count: int) -> Ranks:
    return np.mod(start + step * np.arange(first, first + count), 1)


def record_ranks(block: Block, first: int, count: int) -> Ranks:
    """`first` is the number of the block's records before these."""
    return ranks_from(0.5 + START_STEP * block.index % 1, RECORD_STEP, first, count)


def times_counted(ranks: Ranks, rate: float) -> Int64s:
    return np.ceil(rate - ranks).astype(np.int64)


def _stored_bytes(blocks: Sequence[Block]) -> int:
    """A `datasets` shard may state no size."""
    return sum(max(1, block.stored_bytes) for block in blocks)


def pilot_of(source: ResolvedSource, attempt: int) -> EvenSample:
    blocks = EvenSample(FEWEST_BLOCKS, 1).blocks_of(source)
    return EvenSample(
        FEWEST_BLOCKS, min(1.0, PILOT_BYTES * PILOT_GROWTH**attempt / max(1, _stored_bytes(blocks)))
    )


@dataclass(frozen=True)
class Measurement:
    """What a pilot has found in a source."""

    source: ResolvedSource
    pilot: EvenSample
    text_bytes: Int64s
    """What the transforms have kept, in bins of equal width, from rank 0 to the pilot's rate."""

    @property
    def available(self) -> float:
        """Estimate the text of the whole source. It is exact if the pilot has taken all of it."""
        return int(self.text_bytes.sum()) / (self.pilot.rate * self._share_read(self.pilot))

    def _share_read(self, sample: EvenSample) -> float:
        return _stored_bytes(sample.blocks_of(self.source)) / _stored_bytes(self.source.blocks)

    def sample_of(self, wanted: float) -> EvenSample:
        passes = wanted / self.available
        if math.isclose(passes, round(passes)):
            return EvenSample(len(self.source.blocks), round(passes))
        count = max(FEWEST_BLOCKS, math.ceil(MOST_READ_FOR_A_BYTE * passes * len(self.source.blocks)))
        rate = passes / self._share_read(EvenSample(count, 1))
        whole, rest = divmod(rate, 1)
        if rest < self.pilot.rate and min(count, len(self.source.blocks)) <= FEWEST_BLOCKS:
            # The pilot has seen those very records, so it can correct for their sizes.
            sums = np.cumsum(self.text_bytes)
            last = int(np.searchsorted(sums, sums[-1] * rest / self.pilot.rate))
            rate = whole + self.pilot.rate * (last + 1) / PILOT_BINS
        return EvenSample(count, rate)


def shares_of_sample(training: Training, available: Sequence[float]) -> list[float]:
    """Divide the largest sample that follows the weights, within `sample_bytes` and each `max_passes`."""
    most = [(training.settings.sample_bytes or math.inf) / sum(training.weights)]
    for source, weight, text_bytes in zip(training.sources, training.weights, available, strict=True):
        most.append(text_bytes * source.max_passes / weight)
    return [min(most) * weight for weight in training.weights]


def shortfall(training: Training, available: Sequence[float]) -> Iterator[str]:
    """Name the source that keeps a mixture's sample smaller than it could be."""
    shares, asked = shares_of_sample(training, available), training.settings.sample_bytes
    if len(shares) > 1 and 0 < sum(shares) < 0.9 * min(asked or math.inf, sum(available)):
        passes = [shares[at] / available[at] / each.max_passes for at, each in enumerate(training.sources)]
        source, has = training.sources[at := passes.index(max(passes))], available[at]
        yield (
            f"{source.key} has only about {size(has)} of text, so a sample that follows the weights has only "
            f"{size(sum(shares))}. For more, lower its weight or raise {source.key}.max_passes."
        )


def no_text(source: ResolvedSource, documents: object) -> UserError:
    return UserError(
        f"{source.key} gives no text to train the tokenizer on (documents: {documents}). "
        f"Check the input, {source.key}.filter and {source.key}.transforms."
    )

"""How much scratch a job would take at its peak.

This follows a stream through the steps, in the order of `prep.plan`. Each step says what it would store.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from prep.encode.blocks import estimate_parts
from prep.formats import text_format
from prep.job.placement import Placement
from prep.machine import allowed_cpus
from prep.parts.volume import Usage, Volume
from prep.recipe import SPLITS, Shuffle, SplitName
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.shape.after import estimate_earlier_keys
from prep.shape.dedup import corpus_filter
from prep.shape.mixture import estimate_mixture
from prep.shape.packing import PACKERS
from prep.shape.shuffle import estimate_shuffle
from prep.transforms.hashes import BANDS, HASH_HIGH, HASH_LOW

BLOCKS_FOR_A_RAY_WORKER = 1.5
"""When a budget is met, each has finished the one that it was on, and may have finished a second."""
SHARD_RECORD_BYTES = 2000
BYTES_FOR_A_COUNT = 2.5
"""A write task saves its statistics as JSON, with a count for each id."""


class ScratchEstimate:
    def __init__(self, job: Job, placement: Placement) -> None:
        self._job, self._placement, self._filter = job, placement, corpus_filter(job.recipe.dedup)
        self._room = estimate_earlier_keys(job.earlier, job.recipe)
        self._splits: dict[SplitName, dict[str | None, Volume]] = {split: {} for split in SPLITS}

    def add_source(
        self,
        source: ResolvedSource,
        sample: pa.Table,
        sample_weight: int,
        block_weights: Sequence[float],
        wanted_tokens: float,
        tokens: Mapping[SplitName, float],
    ) -> None:
        """`wanted_tokens` would meet its budget, and `tokens` are what it gives to each split."""
        sampled = Volume.of(sample)
        kept_share = self._filter.kept_share(sample) if self._filter and sampled.tokens else 1
        wanted_tokens /= kept_share
        wanted = math.inf
        if source.may_stop_early and sampled.tokens:
            wanted = sample_weight * wanted_tokens / sampled.tokens
        if math.isinf(min(wanted, sum(block_weights))):
            self._room = Usage.of(math.inf)
            return
        stream, encoded = (
            replace(sampled.times(weight / sample_weight), parts=parts)
            for weight, parts in estimate_parts(
                block_weights, wanted, source.settings.block_bytes, self._blocks_at_once(source)
            )
        )
        shuffle = Shuffle("global") if source.repositories else self._job.recipe.shuffle
        stream, shuffled = estimate_shuffle(shuffle, stream, wanted_tokens, self._blocks_at_once(source))
        if source.repositories:  # Joining the files copies their tokens once more.
            shuffled = shuffled.then(Usage.of(stream.first_parts(wanted_tokens).bytes))
        self._room = self._room.then(Usage.of(encoded.bytes)).then(shuffled)
        if self._filter:
            # Each part has its table twice: with the signatures, which the sample has, and without.
            plain = Volume.of(
                sample.select(
                    [name for name in sample.column_names if name not in (HASH_HIGH, HASH_LOW, BANDS)]
                )
            )
            tables = replace(
                plain.times(encoded.tokens / max(1, plain.tokens)), parts=encoded.parts
            ).table_bytes
            self._room = (
                Usage.of(tables).then(self._room).then(self._filter.estimate(sample, stream, wanted_tokens))
            )
        # Duplicates leave a source short, unless its budget reads on or repeats it.
        given = min(1, kept_share * stream.tokens * source.max_passes / max(1, sum(tokens.values())))
        for split in SPLITS:
            self._splits[split][source.name] = sampled.with_tokens(given * tokens[split])

    def total(self, shards: float) -> float:
        job, packer, stored = self._job, PACKERS[self._job.recipe.pack.mode], 0.0
        for streams in self._splits.values():
            mixed, mixing = estimate_mixture(streams)
            stored += mixing + packer.scratch_bytes(
                mixed, job.row_length or 1, job.recipe.output.shard_tokens
            )
        ids = 0 if text_format(job.recipe.output) else job.tokenizer.id_limit
        counts = ids * (1 + job.recipe.unigram_counts.enabled)
        stored += shards * (SHARD_RECORD_BYTES + BYTES_FOR_A_COUNT * counts)
        return self._room.then(Usage.of(stored)).peak

    def _blocks_at_once(self, source: ResolvedSource) -> float:
        """A cluster's size is not known before it starts, so this machine stands for it."""
        workers = self._placement.workers or allowed_cpus()
        if self._placement.mode == "ray":
            return BLOCKS_FOR_A_RAY_WORKER * workers
        return 1 if source.settings.user_code else workers

"""A worker reads a few blocks, takes their part of the sample, transforms it, and counts its words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, as_binary, flags, one_array, string_buffers
from prep.encode.blocks import joined_tables
from prep.encode.stored_records import StoredRecordReader
from prep.errors import UserError
from prep.parts.receipt import Counts
from prep.parts.workspace import SharedStorageCheck
from prep.recipe import WordSplit
from prep.records import NEVER_SKIPPED, UNREADABLE, Fault, Records, is_kept
from prep.resolve.bpe_training import Training
from prep.resolve.sources import ResolvedSource, naming_source
from prep.resolve.stored_outputs import TokenShards
from prep.runner import Client
from prep.sources import readers
from prep.sources.blocks import Block
from prep.sources.row_numbers import RowNumbers
from prep.threads import check_cancelled
from prep.tokenizer.bpe.counting import WordCounter, WordCounts
from prep.tokenizer.bpe.words import WordSplitter
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.kernel.text import FIRST_CONTINUATION, FIRST_LEAD
from prep.train.sample import PIECE_STEP, PILOT_BINS, Ranks, ranks_from, record_ranks, times_counted
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pipeline import TransformPipeline, naming_record
from prep.transforms.template import PIECES, any_of

LONG_RECORD_BYTES = 1 << 20
PIECE_BYTES = 1 << 13
"""A source may be a few huge documents. So one that long is sampled in pieces, each with its own rank."""
SEARCHED_FOR_A_SPACE = 256


@dataclass(frozen=True)
class TextToCount:
    """What a worker needs to know of a source."""

    name: str | None
    pipeline: TransformPipeline
    shards: TokenShards | None
    special_tokens: tuple[str, ...]
    cuts_special_tokens: bool

    @classmethod
    def of(cls, source: ResolvedSource, training: Training) -> "TextToCount":
        shards = source.shards and replace(source.shards, outputs=(), originals=())
        return cls(
            source.name, source.pipeline, shards, training.special_tokens, training.cuts_special_tokens
        )

    def running_texts(self, records: Records) -> pa.LargeListArray | pa.LargeStringArray:
        """Return each record's text, as a list of the runs between its special tokens if it can have any."""
        texts, has_pieces = one_array(records["text"]), PIECES in records.column_names
        if not self.special_tokens or not (has_pieces or self.cuts_special_tokens):
            return texts
        runs = pc.split_pattern_regex(texts, any_of(self.special_tokens))
        if has_pieces and records[PIECES].null_count < len(records):
            own = [pieces and pieces[::2] for pieces in records[PIECES].to_pylist()]
            runs = pc.coalesce(pa.array(own, runs.type), runs)
        return runs


@dataclass(frozen=True)
class CountTask:
    source: int
    blocks: Sequence[Block]
    rate: float
    is_pilot: bool


@dataclass(frozen=True)
class Tally:
    counts: Counts
    """Of the sample. Its `text_bytes` are as often as the text is counted."""
    words: WordCounts
    bytes_by_rank: Int64s
    """Only a pilot measures these, and it counts no words."""


@dataclass(frozen=True)
class _SampledTexts:
    texts: pa.LargeStringArray
    ranks: Ranks
    counts: Counts


class WordWorker:
    def __init__(
        self,
        sources: Sequence[TextToCount],
        split: WordSplit,
        check: SharedStorageCheck,
        client: Client | None = None,
    ) -> None:
        self._split, self._check_storage = WordSplitter(split), lru_cache(1)(check)
        # Sources come in turn, so only one's transforms are held.
        self._reader_of = lru_cache(1)(lambda number: _SampleReader(sources[number], client))

    def __call__(self, task: CountTask) -> Iterator[Tally]:
        self._check_storage()
        reader, counts = self._reader_of(task.source), Counts()
        counter, bytes_by_rank = WordCounter(), np.zeros(PILOT_BINS, np.int64)
        with naming_source(reader.source.name):
            for sampled in (each for block in task.blocks for each in reader.take(block, task)):
                counts.add(sampled.counts)
                sizes, times = (
                    np.diff(string_buffers(sampled.texts)[0]),
                    times_counted(sampled.ranks, task.rate),
                )
                counts.text_bytes += int(sizes @ times)
                if task.is_pilot:
                    bins = np.minimum(sampled.ranks / task.rate * PILOT_BINS, PILOT_BINS - 1).astype(np.int64)
                    np.add.at(bytes_by_rank, bins, sizes)
                    continue
                for each in np.unique(times).tolist():
                    texts = sampled.texts if (times == each).all() else sampled.texts.filter(times == each)
                    for text, bounds in self._split(texts):
                        counter.add(text, bounds, each)
        yield Tally(counts, counter.counts(), bytes_by_rank)


class _SampleReader:
    def __init__(self, source: TextToCount, client: Client | None) -> None:
        self.source, pipeline = source, source.pipeline
        self._transform = pipeline.load(scorer=Scorer(client) if client else None)
        self._stored = source.shards and StoredRecordReader(
            source.shards, pipeline, decodes=True, copy_for=None
        )

    def take(self, block: Block, task: CountTask) -> Iterator[_SampledTexts]:
        """Yield the texts whose rank is below the rate. The transforms see no other short record."""
        first, rate, takes_all = 0, task.rate, task.rate % 1 == 0 and not task.is_pilot
        for records in joined_tables(self._read(block)):
            check_cancelled()
            self._check_readable(block, records)
            ranks, first = record_ranks(block, first, len(records)), first + len(records)
            is_long = (_sizes_as_read(records) > LONG_RECORD_BYTES) & (not takes_all)
            if not (chosen := (ranks < rate) | is_long).any():
                continue
            records = records if chosen.all() else records.filter(chosen)
            with naming_record(block, records, self.source.pipeline.source):
                records = self._transform(records)
            self._check_readable(block, records)
            yield self._kept(records, ranks[chosen], is_long[chosen], rate)
        for piece in block.slices:
            piece.file.check_unchanged()

    def _read(self, block: Block) -> Iterator[Records]:
        for piece in block.slices:
            batches = (
                self._stored(piece) if self._stored else readers.read(piece, self.source.pipeline.request)
            )
            yield from (batch.records for batch in batches)

    def _kept(self, records: Records, ranks: Ranks, is_long: Flags, rate: float) -> _SampledTexts:
        reasons = pc.value_counts(records["reason"].drop_null()).to_pylist()
        dropped = Counter({each["values"]: each["counts"] for each in reasons})
        if not (kept := is_kept(records)).all():
            records, ranks, is_long = records.filter(kept), ranks[kept], is_long[kept]
        texts = self.source.running_texts(records)
        if not pa.types.is_large_string(texts.type):
            record_of = np.asarray(pc.list_parent_indices(texts))
            ranks, is_long, texts = ranks[record_of], is_long[record_of], texts.flatten()
        if is_long.any():
            texts, ranks = _in_pieces(texts, ranks, is_long)
            texts, ranks = texts.filter(ranks < rate), ranks[ranks < rate]
        return _SampledTexts(texts, ranks, Counts(len(records), dropped=dropped))

    def _check_readable(self, block: Block, records: Records) -> None:
        settings = self.source.pipeline.source
        fatal = UNREADABLE if settings.on_error == "fail" else NEVER_SKIPPED
        if (is_fatal := flags(pc.is_in(records["reason"], pa.array(fatal)))).any():
            name, row, reason, detail = (
                records[column][int(is_fatal.argmax())].as_py()
                for column in ("file", "row", "reason", "detail")
            )
            piece = block.slice_of(name)
            file, row = piece.file.holding(name), RowNumbers(settings).first_row(piece) + row
            raise UserError(
                readers.explain_fault(file, row, Fault(reason, detail), settings.on_error == "fail")
            )


def _sizes_as_read(records: Records) -> Int64s:
    sizes = np.zeros(len(records), np.int64)
    for column in records.columns:
        if column.type in (pa.large_string(), pa.large_binary()):
            sizes += np.asarray(pc.binary_length(column).fill_null(0))
    return sizes


def _in_pieces(texts: pa.LargeStringArray, ranks: Ranks, is_long: Flags) -> tuple[pa.LargeStringArray, Ranks]:
    offsets, data = string_buffers(texts)
    cuts = [
        _cut_near(data, at)
        for text in np.flatnonzero(is_long).tolist()
        for at in range(offsets[text] + PIECE_BYTES, offsets[text + 1] - SEARCHED_FOR_A_SPACE, PIECE_BYTES)
    ]
    bounds = np.union1d(offsets, cuts).astype(np.int64)
    text_of = np.searchsorted(offsets, bounds[:-1], "right") - 1
    piece_ranks = ranks[text_of]
    # A long record's pieces are ranked in one sequence, even if special tokens have cut it into texts.
    for rank in np.unique(ranks[is_long]):
        own = np.flatnonzero(ranks[text_of] == rank)
        piece_ranks[own] = ranks_from(rank, PIECE_STEP, 0, len(own))
    return as_binary(data, bounds).view(pa.large_string()), piece_ranks


def _cut_near(data: UInt8s, at: int) -> int:
    """Cut before a space if there is one near, and otherwise before a character."""
    near = data[at : at + SEARCHED_FOR_A_SPACE]
    is_space = near == ord(" ")
    return at + int(
        (is_space if is_space.any() else (near < FIRST_CONTINUATION) | (near >= FIRST_LEAD)).argmax()
    )

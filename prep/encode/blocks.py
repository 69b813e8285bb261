"""A worker reads a block, transforms and tokenizes it, and stores it, unless an earlier run has."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, concat, regroup, with_columns
from prep.encode.documents import EncodedRecords
from prep.encode.sources import Encode, LoadEngine, PartSource, Read
from prep.encode.texts import TextKeeping
from prep.fingerprint import fingerprint, permutation
from prep.layout.splits import SplitRule
from prep.parts import part as part_format
from prep.parts.funnel import DEDUP, ENTERED, READ, TOKENIZE
from prep.parts.part import Part, Reading
from prep.parts.payload import DamagedPartError
from prep.parts.receipt import BlockReceipt
from prep.parts.workspace import Workspace
from prep.recipe import Shuffle
from prep.records import IDS, KEY_PREFIX, RECORD_PREFIX, columns_under, is_kept
from prep.runner import Client
from prep.sources.blocks import Block
from prep.sources.files import Slice
from prep.sources.records import BATCH_BYTES, Batch
from prep.threads import check_cancelled, read_ahead
from prep.tokenizer.load import load_engine
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform, in_turn
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pipeline import TransformPipeline, naming_record
from prep.transforms.tracing import Tracer

BLOCKS_IN_A_PART = 4
"""A block whose text is over this many times `block_bytes`, such as a large .gz, becomes several parts."""
RECORD_WEIGHT = 64
"""Bytes that each record counts for besides its text, so that a part of tiny records is bounded too."""
MOST_CHUNKS_KEPT_APART = 8
KEYS_THAT_CHANGE_NO_PART = {
    *("path", "val_path", "exclude", "dataset", "revision", "max_bytes", "val_max_bytes"),
    *("on_error", "max_skipped_share"),
}
"""These keys of `source` decide only which files are read, and what an unreadable record does to the job."""


@dataclass(frozen=True)
class Encoding:
    """How to encode any block of one source. It is sent to each worker once."""

    pipeline: TransformPipeline
    shuffle: Shuffle
    tokenizer: TokenizerSpec
    source: PartSource
    rule: SplitRule
    """It makes the receipts, and has no effect on the parts."""
    signatures: tuple[Transform, ...]
    """Their columns go into a second table over a part's payloads. So they can be added to a kept part."""
    texts: TextKeeping
    scores_uri: str

    @cached_property
    def _fingerprint(self) -> str:
        source = asdict(self.pipeline.source)
        tokenizer = self.tokenizer
        return fingerprint(
            part_format.VERSION,
            {key: source[key] for key in source if key not in KEYS_THAT_CHANGE_NO_PART},
            [(type(each).__name__, each.version, each.reads) for each in self.pipeline.transforms],
            self.shuffle.seed if self.shuffle.mode == "block" else None,
            (tokenizer.definition.sha256, tokenizer.before, tokenizer.after, tokenizer.special_text),
            self.texts,
            *self.source.identity,
        )

    def key(self, block: Block) -> str:
        """Name a block after all that decides its parts. Its index and the other files play no role."""
        slices = [(piece.file.identity, piece.start, piece.stop) for piece in block.slices]
        return fingerprint(self._fingerprint, slices)

    def signed(self, part: str) -> str:
        """Return the name of a part's table with the signatures. Without any, that is the part itself."""
        signatures = [(type(each).__name__, each.version, each) for each in self.signatures]
        return f"{part}-{fingerprint(signatures)[:16]}" if signatures else part


class BlockEncoder:
    """Encodes one source's blocks. It loads the transforms and the tokenizer only to make a part."""

    def __init__(
        self,
        encoding: Encoding,
        work: Workspace,
        client: Client | None = None,
        load_engine: LoadEngine = load_engine,
    ) -> None:
        self._encoding, self._work, self._load_engine = encoding, work, load_engine
        self._scorer = Scorer(client, encoding.scores_uri) if client else None
        self._check_storage_once = cache(work.check_shared_storage)
        self._tracer = Tracer(whole_texts=encoding.texts.mode != "none")

    @cached_property
    def _transform(self) -> Callable[[pa.Table], pa.Table]:
        return self._encoding.source.load_transform(self._tracer, self._scorer)

    @cached_property
    def _read_slice(self) -> Read:
        return self._encoding.source.load_reader()

    @cached_property
    def _encode_documents(self) -> Encode:
        return self._encoding.source.load_encoder(self._load_engine)

    @cached_property
    def _sign(self) -> Callable[[pa.Table], pa.Table]:
        return in_turn(*(each.load() for each in self._encoding.signatures))

    def __call__(self, block: Block) -> Iterator[BlockReceipt]:
        self._check_storage_once()
        key = self._encoding.key(block)
        for number, (part, reused) in enumerate(self._parts(block, key)):
            name = self._encoding.signed(f"{key}-{number}")
            receipt = self._encoding.rule.receipt(name, part.records, block.split)
            yield BlockReceipt(
                **vars(receipt),
                block=block.index,
                number=number,
                reading=part.reading,
                reused=reused,
                seconds=self._tracer.take_seconds(),
            )

    def _parts(self, block: Block, key: str) -> Iterator[tuple[Part, bool]]:
        """Yield each part of the block, and whether it was already stored."""
        for stored in itertools.count():
            check_cancelled()
            if not (part := self._find(self._encoding.signed(f"{key}-{stored}"))):
                break
            yield part, True
            if part.reading.is_last:
                return
        for number, (records, reading) in enumerate(self._read(block)):
            if number >= stored:
                for piece in block.slices:
                    piece.file.check_unchanged()
                records, name = self._shuffled(block, number, records), f"{key}-{number}"
                if self._encoding.signatures:
                    yield self._make_signed(block, records, reading, name)
                else:
                    yield self._make(block, records, reading, name), False

    def _find(self, name: str) -> Part | None:
        try:
            part = self._work.open(name)
            if not self._work.trusts_stored:
                part.check_payloads()
        except DamagedPartError:
            return None
        return part

    def _read(self, block: Block) -> Iterator[tuple[pa.Table | None, Reading]]:
        """Yield each part's records, after the transforms. The first part that is not full is the last."""
        pipeline = self._encoding.pipeline
        rows = stored_bytes = 0

        def tables() -> Iterator[pa.Table]:
            nonlocal rows, stored_bytes
            for piece in block.slices:
                for batch in self._batches_of(piece):
                    check_cancelled()
                    rows, stored_bytes = batch.next_row, stored_bytes + batch.stored_bytes
                    yield batch.records

        def transformed(records: pa.Table) -> pa.Table:
            with naming_record(block, records, pipeline.source):
                return self._transform(records)

        limit = BLOCKS_IN_A_PART * pipeline.source.block_bytes
        read = self._tracer.timing_each(READ, joined_tables(tables()))
        batches = map(transformed, self._scorer.following(block, read) if self._scorer else read)
        for records in regroup(batches, self._weights, limit):
            if self._scorer:  # Before the part is stored, since no later run would score for it again.
                self._scorer.save()
            is_last = bool(self._weights(records).sum() < limit)
            yield records, Reading(is_last, rows, stored_bytes)
            if is_last:
                return
            stored_bytes = 0
        yield None, Reading(True, rows, stored_bytes)

    def _batches_of(self, piece: Slice) -> Iterator[Batch]:
        """No other worker can share a large compressed file, so a second thread reads a part ahead."""
        batches, block_bytes = self._read_slice(piece), self._encoding.pipeline.source.block_bytes
        if piece.stop - piece.start <= block_bytes:
            return batches
        most = BLOCKS_IN_A_PART * block_bytes
        return read_ahead(batches, lambda batch: batch.records.get_total_buffer_size() + RECORD_WEIGHT, most)

    def _weights(self, records: pa.Table) -> Int64s:
        """Texts for `output.dropped` count too, unless the parts' boundaries decide the documents' order."""
        encoding, weights = self._encoding, weights_of(records)
        if (
            encoding.texts.mode == "none"
            or encoding.shuffle.mode == "block"
            or ENTERED not in records.column_names
        ):
            return weights
        entered: Int64s = np.asarray(pc.binary_length(records[ENTERED]).fill_null(0))
        return np.maximum(weights, entered)

    def _shuffled(self, block: Block, number: int, records: pa.Table | None) -> pa.Table | None:
        shuffle = self._encoding.shuffle
        if records is None or shuffle.mode != "block":
            return records
        # Seeded by size and not by name, so that a copy of the input is shuffled alike wherever it is.
        place = [(piece.file.entry.size, piece.start) for piece in block.slices]
        return records.take(permutation(len(records), shuffle.seed, place, number))

    def _make_signed(
        self, block: Block, records: pa.Table | None, reading: Reading, name: str
    ) -> tuple[Part, bool]:
        """Tokenize only if the part is not stored. Also return whether it was."""
        found = self._find(name)
        is_stored = found is not None and _was_made_from(found, records)
        part = found if found and is_stored else self._make(block, records, reading, name)
        table = part.records
        if records is not None:
            sign = self._sign
            with self._tracer.timing(DEDUP):
                signed = concat([sign(pa.Table.from_batches([run])) for run in records.to_batches()])
            table = with_columns(table, columns_under(KEY_PREFIX, signed))
        return part.store_with_table(self._work.scratch.part(self._encoding.signed(name)), table), is_stored

    def _make(self, block: Block, records: pa.Table | None, reading: Reading, name: str) -> Part:
        if records is None:
            return Part.store(self._work.scratch.part(name), part_format.NO_RECORDS, reading)
        # Encode each of the reader's batches by itself, since joining two would copy their text.
        runs = (pa.Table.from_batches([run]) for run in records.to_batches())
        batches = [
            self._encode(block, cut) for run in runs for cut in regroup([run], weights_of, 2 * BATCH_BYTES)
        ]
        return Part.store(
            self._work.scratch.part(name),
            self._encoding.texts.as_stored(
                concat([batch.records for batch in batches]), block.slices[0].start
            ),
            replace(reading, reference_bytes=sum(batch.reference_bytes for batch in batches)),
        )

    def _encode(self, block: Block, records: pa.Table) -> EncodedRecords:
        check_cancelled()
        with naming_record(block, records, self._encoding.pipeline.source):
            return encode_traced(self._encode_documents, self._tracer, self._encoding.texts, records)


def encode_traced(encode: Encode, tracer: Tracer, texts: TextKeeping, records: pa.Table) -> EncodedRecords:
    with tracer.timing(TOKENIZE):
        encoded = encode(records)
    traced = tracer.follow(TOKENIZE, records, encoded.records)
    return replace(encoded, records=texts.add_documents(traced, records["text"]))


def _was_made_from(part: Part, records: pa.Table | None) -> bool:
    """The user's code may read other data, and so give other documents than when the part was stored."""
    if records is None or len(records) != len(part.records):
        return records is None and not len(part.records)
    sizes = np.where(is_kept(records), _sizes_of(records["text"]), -1)
    return bool((sizes == np.asarray(part.records["text_bytes"]))[part.lengths > 0].all())


def estimate_parts(
    blocks: Sequence[float], wanted: float, block_bytes: int, blocks_at_once: float
) -> tuple[tuple[float, float], tuple[float, float]]:
    """Given the blocks' weights, estimate the parts that reach the wanted weight, and all that are stored.

    Return the weight and the number of each. While one worker reaches it, the others get as far in theirs.
    """
    limit, weights = BLOCKS_IN_A_PART * block_bytes, np.array(blocks)
    last = int(np.searchsorted(np.cumsum(weights), wanted))
    weights[last:] = np.minimum(weights[last:], limit * np.ceil((wanted - weights[:last].sum()) / limit))
    parts = np.maximum(1, np.ceil(weights / limit))

    def up_to(count: float) -> tuple[float, float]:
        shares = np.clip(count - np.arange(len(weights)), 0, 1)
        return float(shares @ weights), float(shares @ parts)

    return up_to(last + 1), up_to(last + blocks_at_once)


def weights_of(records: pa.Table) -> Int64s:
    """What each record counts for when a block is cut into parts. Copied ids count instead of text."""
    return _sizes_of(records[IDS if IDS in records.column_names else "text"]) + RECORD_WEIGHT


def _sizes_of(values: pa.ChunkedArray) -> Int64s:
    return np.asarray(pc.fill_null(pc.binary_length(values), 0))


def _whole_records(table: pa.Table) -> list[pa.Field]:
    """Return the columns that hold whole records. Their types differ if the files' columns do."""
    return [field for field in table.schema if field.name.startswith(RECORD_PREFIX)]


def joined_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join the small tables of a reader, since each transform costs a little for each table."""

    def join(held: list[pa.Table]) -> pa.Table:
        # Each chunk is encoded by itself, which for a tiny one costs far more than a copy.
        return concat(held).combine_chunks() if len(held) > MOST_CHUNKS_KEPT_APART else concat(held)

    held: list[pa.Table] = []
    size = 0
    for table in tables:
        if held and _whole_records(table) != _whole_records(held[0]):
            yield join(held)
            held, size = [], 0
        held.append(table)
        if (size := size + table.get_total_buffer_size()) >= BATCH_BYTES // 4:
            yield join(held)
            held, size = [], 0
    if held:
        yield join(held)

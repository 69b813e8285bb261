"""One task of a verification: a single pass over a shard, with its index file and its sidecar files."""

import gzip
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s
from prep.formats.format import ScannedChunk, ShardShape, Sidecar, sidecars_of
from prep.formats.text import TextFormat
from prep.loader.files import BYTES_HASHED_AT_ONCE, HashedFile, ListedFiles
from prep.loader.index import ShardIndex, open_shard_index
from prep.recipe import SplitName
from prep.shape.packing import row_fill
from prep.verify.canonical_mask import ExcusedPairs, ForbiddenPair, StoredMask
from prep.verify.files import Findings, check_file, open_checked
from prep.verify.fragments import FragmentBatch, Sample, fragment_batches, name_token
from prep.verify.loss_masks import with_loss_masks, wrong_loss_mask
from prep.verify.text import indexed_documents, text_samples

MOST_SUSPECTS_IN_A_SHARD = 4
"""Limits the extra documents that are compared with the source because they hold a forbidden pair."""
_TOTALED_COLUMNS = ("offset", "tokens", "document", "document_offset")


@dataclass(frozen=True)
class Verification:
    """What all tasks of a verification share."""

    files: ListedFiles
    mask: StoredMask | None
    counts_ids: bool
    compares_source: bool


@dataclass(frozen=True)
class ShardToCheck:
    number: int
    name: str
    index_name: str
    sampled_offsets: Int64s


@dataclass(frozen=True)
class IndexTotals:
    """What the index says about one source in one split."""

    tokens: int = 0
    document_starts: int = 0
    highest_document: int = -1
    last_fragment: tuple[int, int, int] = (-1, -1, -1)
    """Its shard, offset and document."""
    first_shard: float = math.inf
    trained_tokens: int = 0

    def __add__(self, other: "IndexTotals") -> "IndexTotals":
        return IndexTotals(
            self.tokens + other.tokens,
            self.document_starts + other.document_starts,
            max(self.highest_document, other.highest_document),
            max(self.last_fragment, other.last_fragment),
            min(self.first_shard, other.first_shard),
            self.trained_tokens + other.trained_tokens,
        )


@dataclass
class ShardResults:
    """The faults of one or more shards, and what the checks of the whole output need from them."""

    findings: Findings = field(default_factory=Findings)
    totals: dict[tuple[int, SplitName], IndexTotals] = field(default_factory=lambda: defaultdict(IndexTotals))
    """By the source's number and the split."""
    padding: int = 0
    """The tokens that the index does not cover."""
    rows: int = 0
    unigram_counts: Int64s | int = 0
    cut_ends: list[pa.Table] = field(default_factory=list)
    excused: ExcusedPairs = field(default_factory=ExcusedPairs)
    samples: list[Sample] = field(default_factory=list)

    def add(self, other: "ShardResults") -> None:
        self.findings.add(other.findings)
        for key, totals in other.totals.items():
            self.totals[key] += totals
        self.padding += other.padding
        self.rows += other.rows
        self.unigram_counts += other.unigram_counts
        self.cut_ends += other.cut_ends
        self.excused.wrongly_forbidden += other.excused.wrongly_forbidden
        self.excused.at_dropped_bytes += other.excused.at_dropped_bytes
        self.samples += other.samples


def check_shard(verification: Verification, shard: ShardToCheck) -> ShardResults:
    return _ShardCheck(verification, shard).run()


class _ShardCheck:
    def __init__(self, verification: Verification, shard: ShardToCheck) -> None:
        self._verification, self._shard, self._results = verification, shard, ShardResults()
        self._files, self._file = verification.files, verification.files[shard.name]
        self._manifest = manifest = verification.files.manifest
        self._id_limit = manifest.tokenizer["id_limit"]
        tokens, tokenizer = self._file.record.tokens or 0, manifest.tokenizer["name"]
        self._shape = ShardShape(
            manifest.dtype,
            tokens,
            tokenizer,
            manifest.row_length,
            row_fill(manifest.recipe),
            manifest.has_loss_masks,
        )

    def run(self) -> ShardResults:
        findings, index_name = self._results.findings, self._shard.index_name
        sidecars = sidecars_of(self._files.format(), self._shard.name)
        findings.add(check_file(self._files, index_name))
        if not findings.faults:
            index_file = self._files[index_name]
            with findings.catching(), index_file.decoding(), open_shard_index(index_file.uri) as index:
                with findings.catching():
                    if isinstance(format_ := self._files.format(), TextFormat):
                        self._check_text(format_, index)
                    else:
                        self._check_tokens(index)
                if index_name not in findings.faults:
                    for name, sidecar in sidecars.items():
                        with findings.catching():
                            self._check_sidecar(name, sidecar, index)
                    return self._results
        # The index is unusable, but the hashes can still tell which other files are bad.
        for name in (self._shard.name, *sidecars):
            findings.add(check_file(self._files, name))
        return self._results

    def _check_text(self, format_: TextFormat, index: ShardIndex) -> None:
        index_file, sources = self._files[self._shard.index_name], self._manifest.source_names
        with open_checked(self._files, self._shard.name) as file:
            for rows in indexed_documents(file, file.documents(format_), index_file, index, self._manifest):
                self._results.samples += text_samples(rows, self._shard.sampled_offsets)
                numbers = np.asarray(pc.index_in(rows["source"], pa.array(sources, pa.string())))
                columns = (np.asarray(rows[name]) for name in (*_TOTALED_COLUMNS, "tokens"))
                self._add_totals(numbers, *columns)  # Every token of a text is trained.

    def _check_tokens(self, index: ShardIndex) -> None:
        index_file, unindexed = self._files[self._shard.index_name], self._shape.tokens
        with open_checked(self._files, self._shard.name) as file:
            chunks = with_loss_masks(self._files, self._shard.name, self._scan(file))
            for batch in fragment_batches(file, chunks, index_file, index, self._manifest):
                self._check_batch(batch)
                unindexed -= len(batch.tokens)
        if unindexed and not self._manifest.padding_tokens:
            raise index_file.damaged(f"it leaves out {unindexed:,} tokens of {self._shard.name}")
        self._results.padding += unindexed

    def _scan(self, file: HashedFile) -> Iterator[ScannedChunk]:
        """Yield the shard's tokens, and check their ids and their number."""
        count = 0
        for chunk in file.scan(self._files.token_format(), self._shape):
            if (tokens := chunk.tokens).max(initial=0) >= self._id_limit:
                at = int(np.argmax(tokens >= self._id_limit))
                raise file.damaged(f"token {count + at:,} is {tokens[at]}, which the tokenizer does not have")
            count += len(tokens)
            self._results.rows += chunk.rows
            yield chunk
        if count != self._shape.tokens:
            raise file.damaged(f"it holds {count:,} tokens, not {self._shape.tokens:,}")

    def _check_batch(self, batch: FragmentBatch) -> None:
        results, shard, split = self._results, self._shard, self._file.record.split or "train"
        if fault := batch.wrong_beginning():
            raise self._file.damaged(fault)
        if self._manifest.has_loss_masks:
            self._check_conversations(batch)
        suspects = np.fromiter(self._check_pairs(batch), np.int64)
        results.samples += batch.samples_at(np.union1d(shard.sampled_offsets, suspects))
        results.cut_ends.append(batch.cut_ends(shard.number, split))
        if self._verification.counts_ids and split == "train":
            results.unigram_counts += np.bincount(batch.tokens, minlength=self._id_limit)
        self._add_totals(
            batch.sources,
            batch.offsets,
            batch.lengths,
            batch.documents,
            batch.document_offsets,
            batch.trained,
        )

    def _check_conversations(self, batch: FragmentBatch) -> None:
        format_ = self._files.token_format()
        if format_.is_scanned_for_end_token and (fault := batch.unended_conversation()):
            raise self._file.damaged(fault)
        if fault := wrong_loss_mask(batch, format_.trains_first_token):
            raise self._files[format_.loss_mask_file(self._shard.name) or self._shard.name].damaged(fault)

    def _add_totals(
        self,
        sources: Int64s,
        offsets: Int64s,
        lengths: Int64s,
        documents: Int64s,
        document_offsets: Int64s,
        trained: Int64s,
    ) -> None:
        for source in np.unique(sources).tolist():
            rows = np.flatnonzero(sources == source)
            self._results.totals[source, self._file.record.split or "train"] += IndexTotals(
                int(lengths[rows].sum()),
                int((document_offsets[rows] == 0).sum()),
                int(documents[rows].max()),
                (self._shard.number, int(offsets[rows[-1]]), int(documents[rows[-1]])),
                self._shard.number,
                int(trained[rows].sum()),
            )

    def _check_pairs(self, batch: FragmentBatch) -> Iterator[int]:
        """Raise at a forbidden pair with no excuse. Yield the offsets of those to compare with the source."""
        if not (mask := self._verification.mask):
            return
        excused = self._results.excused
        for at in mask.forbidden(batch.tokens, np.union1d(batch.starts, batch.text_boundaries)):
            offset, document = batch.locate(at)
            ids = int(batch.tokens[at - 1]), int(batch.tokens[at])
            pair = ForbiddenPair(self._shard.name, name_token(offset, document), ids)
            if not excused.excuse(pair, mask):
                raise self._file.damaged(str(pair))
            is_suspect = 0 < len(excused.at_dropped_bytes) <= MOST_SUSPECTS_IN_A_SHARD
            if is_suspect and self._verification.compares_source:
                yield offset

    def _check_sidecar(self, name: str, sidecar: Sidecar, index: ShardIndex) -> None:
        derived, stored = hashlib.sha256(), hashlib.sha256()
        for data in sidecar.content(self._shape, index):
            derived.update(data)
        with open_checked(self._files, name) as file, file.open() as stream:
            content = gzip.open(stream) if sidecar.is_gzip else stream  # noqa: SIM115
            while data := content.read(BYTES_HASHED_AT_ONCE):
                stored.update(data)
                file.catch_up()
        if stored.digest() != derived.digest():
            raise file.damaged(f"it does not describe {self._shard.name} as the index and the manifest do")

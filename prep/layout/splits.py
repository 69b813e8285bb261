"""Split rules: one class for each `split.mode`. They decide which tokens go to validation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from prep.arrays import Flags, Int64s, offsets_of
from prep.fingerprint import random_ranks
from prep.output.names import ShardNames
from prep.parts.receipt import Counts, Receipt
from prep.parts.spans import Segments, Span
from prep.recipe import SPLITS, Recipe, Split, SplitName
from prep.records import KEY_PREFIX
from prep.transforms.hashes import GROUP, HASH_HIGH, GroupHash, TextHash
from prep.transforms.pipeline_step import PipelineStep

VALIDATED = f"{KEY_PREFIX}validated"
"""A column that flags the documents which `after` has let through for validation alone."""
_NO_SUMS = np.zeros(0, np.int64)


class SplitRule(Protocol):
    """The defaults leave every part in the split that its input file belongs to."""

    settings: Split
    keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `split` that it uses, with the main one first."""
    remedy_for_empty_train: ClassVar[str]
    cuts_a_document: ClassVar[bool] = False
    """Whether a document can begin in validation and go on in train."""
    divides_rows: ClassVar[bool] = False
    """Whether it divides packed rows, and so comes after the budget, the mixing and the packing."""

    @property
    def makes_validation(self) -> bool:
        return True

    @property
    def transforms(self) -> tuple[PipelineStep, ...]:
        """Those that add the key columns which it needs in parts."""
        return ()

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        """Yield a message for each setting that does not go with this rule."""
        yield from ()

    def receipt(self, part: str, records: pa.Table, home: SplitName) -> Receipt:
        """Sum up a part, so that `route` can divide it without its table."""
        return Receipt(part, Counts.of(records), _NO_SUMS, home)

    def route(self, receipt: Receipt, first_document: int, val_so_far: int) -> dict[SplitName, Span]:
        """Divide the stream's next part between the splits."""
        whole = Span(receipt.part, 0, receipt.counts.tokens, first_document)
        return dict(zip(SPLITS, whole.cut(whole.tokens if receipt.home == "val" else 0), strict=True))

    def holds_out_again(self, records: pa.Table, is_in_head: Flags) -> Flags:
        """Flag the records that would surely go to validation, if an earlier output had validated on them."""
        return np.zeros(len(records), np.bool_)

    def sample_rows(
        self, count: int, length: int, shard_rows: Mapping[SplitName, int]
    ) -> dict[SplitName, list["RowSample"]] | None:
        """Choose each shard's rows from train's `count` rows. None leaves the splits as `route` made them."""
        return None

    def val_tokens(self, total: float) -> float:
        """Estimate how many of `total` tokens go to validation."""
        return 0

    def tokens_needed(self, train_tokens: float, val_so_far: int = 0) -> float:
        """Estimate how many tokens must still be read for train to gain `train_tokens`."""
        return train_tokens


@dataclass(frozen=True)
class NoSplit(SplitRule):
    settings: Split
    remedy_for_empty_train = "check source.path and the budget"

    @property
    def makes_validation(self) -> bool:
        return False


@dataclass(frozen=True)
class HeadSplit(SplitRule):
    """The stream's first tokens go to validation."""

    settings: Split
    keys = ("val_tokens",)
    remedy_for_empty_train = "lower split.val_tokens, or add input"
    cuts_a_document = True

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        budget, val_tokens = recipe.budget.tokens, self.settings.val_tokens
        is_used = not recipe.mixture or all(each.val_tokens is None for each in recipe.mixture)
        if budget and is_used and budget <= val_tokens:
            yield (
                f"budget.tokens={budget:,} leaves nothing after split.val_tokens={val_tokens:,}. "
                "Raise the first, lower the second, or set budget.train_tokens instead."
            )

    def route(self, receipt: Receipt, first_document: int, val_so_far: int) -> dict[SplitName, Span]:
        whole = Span(receipt.part, 0, receipt.counts.tokens, first_document)
        head = min(max(0, self.settings.val_tokens - val_so_far), whole.tokens)
        return dict(zip(SPLITS, whole.cut(head), strict=True))

    def holds_out_again(self, records: pa.Table, is_in_head: Flags) -> Flags:
        return is_in_head

    def val_tokens(self, total: float) -> float:
        return min(total, self.settings.val_tokens)

    def tokens_needed(self, train_tokens: float, val_so_far: int = 0) -> float:
        return train_tokens + max(0, self.settings.val_tokens - val_so_far)


class DocumentSplit(SplitRule, Protocol):
    """A rule that sends each document whole to one split."""

    @property
    def val_share(self) -> float: ...

    def goes_to_val(self, records: pa.Table, first_document: int) -> Flags:
        """Return a flag for each of a part's documents, given the first one's number in the stream."""

    def val_sums(self, records: pa.Table) -> Int64s:
        """Return the sums that a receipt needs to tell how many of its tokens go to validation."""

    def val_tokens_in(self, receipt: Receipt, first_document: int) -> int: ...

    def receipt(self, part: str, records: pa.Table, home: SplitName) -> Receipt:
        counts = Counts.of(records)
        return Receipt(part, counts, self.val_sums(records) if counts.tokens else _NO_SUMS, home)

    def route(self, receipt: Receipt, first_document: int, val_so_far: int) -> dict[SplitName, Span]:
        val = self.val_tokens_in(receipt, first_document)
        tokens = {"val": val, "train": receipt.counts.tokens - val}
        return {
            name: Span(receipt.part, 0, tokens[name], first_document, self._sides[name]) for name in SPLITS
        }

    @cached_property
    def _sides(self) -> dict[SplitName, "_Side"]:
        return {name: _Side(self, name == "val") for name in SPLITS}

    def val_tokens(self, total: float) -> float:
        return total * self.val_share

    def tokens_needed(self, train_tokens: float, val_so_far: int = 0) -> float:
        return train_tokens / (1 - self.val_share)


@dataclass(frozen=True)
class _Side:
    """Selects the documents that a rule sends to one of the splits."""

    rule: DocumentSplit
    is_val: bool

    def pick(self, records: pa.Table, first_document: int) -> Flags:
        goes_to_val = self.rule.goes_to_val(records, first_document)
        return goes_to_val if self.is_val else ~goes_to_val


@dataclass(frozen=True)
class EveryNthSplit(DocumentSplit):
    """The documents whose number is a multiple of `split.every` go to validation."""

    settings: Split
    keys = ("every",)
    remedy_for_empty_train = "set split.mode=none"

    @property
    def val_share(self) -> float:
        return 1 / self.settings.every

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        if self.settings.every == 1:
            yield "split.every=1 would leave no train documents. Set it to 2 or more."

    def goes_to_val(self, records: pa.Table, first_document: int) -> Flags:
        numbers = first_document + np.arange(len(_document_lengths(records)))
        return np.equal(numbers % self.settings.every, 0) | _were_validated(records)

    def holds_out_again(self, records: pa.Table, is_in_head: Flags) -> Flags:
        """`after` changes the documents' numbers, so an earlier validation stays whatever those are."""
        return np.ones(len(records), np.bool_)

    def val_sums(self, records: pa.Table) -> Int64s:
        """A worker cannot know its first document's number, so it gives a sum for each possible remainder.

        Before those comes the sum of the documents that go to validation in any case.
        """
        lengths, is_certain = _document_lengths(records), _were_validated(records)
        certain, lengths = lengths[is_certain].sum(), np.where(is_certain, 0, lengths)
        width = min(self.settings.every, len(lengths))
        sums: Int64s = np.r_[
            certain, np.pad(lengths, (0, -len(lengths) % width)).reshape(-1, width).sum(axis=0)
        ]
        return sums

    def val_tokens_in(self, receipt: Receipt, first_document: int) -> int:
        at = 1 + -first_document % self.settings.every
        return int(receipt.val_sums[:1].sum() + receipt.val_sums[at : at + 1].sum())


@dataclass(frozen=True)
class HashSplit(DocumentSplit):
    """A hash of the text, or of `split.column`, decides. So adding or reordering data moves no document."""

    settings: Split
    keys = ("fraction", "seed", "column")
    remedy_for_empty_train = "lower split.fraction, or choose another split.column"

    @property
    def val_share(self) -> float:
        return self.settings.fraction

    @property
    def transforms(self) -> tuple[PipelineStep, ...]:
        return (TextHash(), GroupHash(self.settings.column)) if self.settings.column else (TextHash(),)

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        if not 0 < self.settings.fraction < 1:
            yield "split.mode=hash needs the share of validation. Set split.fraction, for example to 0.01."

    def goes_to_val(self, records: pa.Table, first_document: int) -> Flags:
        return self._is_picked(records)[np.asarray(records["tokens"]) > 0]

    def holds_out_again(self, records: pa.Table, is_in_head: Flags) -> Flags:
        return self._is_picked(records)

    def _is_picked(self, records: pa.Table) -> Flags:
        hashes = np.asarray(records[GROUP if self.settings.column else HASH_HIGH])
        ranks = random_ranks(hashes, "split", self.settings.seed)
        return (ranks >> np.uint64(11)) < self.settings.fraction * 2.0**53  # A float holds 53 bits exactly.

    def val_sums(self, records: pa.Table) -> Int64s:
        sums: Int64s = _document_lengths(records)[self.goes_to_val(records, 0)].sum(keepdims=True)
        return sums

    def val_tokens_in(self, receipt: Receipt, first_document: int) -> int:
        return int(receipt.val_sums.sum())


def _were_validated(records: pa.Table) -> Flags:
    """Return a flag for each document."""
    flagged = (
        np.asarray(records[VALIDATED])
        if VALIDATED in records.column_names
        else np.zeros(len(records), np.bool_)
    )
    return flagged[np.asarray(records["tokens"]) > 0]


def _document_lengths(records: pa.Table) -> Int64s:
    lengths: Int64s = np.asarray(records["tokens"])
    return lengths[lengths > 0]


@dataclass(frozen=True)
class RowsSplit(SplitRule):
    """The packed rows are permuted, and the first ones go to validation."""

    settings: Split
    keys = ("fraction", "seed")
    remedy_for_empty_train = "lower split.fraction"
    divides_rows = True

    @property
    def makes_validation(self) -> bool:
        return self.settings.fraction > 0

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        if self.settings.fraction >= 1:
            yield "split.fraction=1 would leave no train rows. Lower it."
        if self.makes_validation and recipe.budget.train_tokens:
            yield "split.mode=rows takes validation out of budget.train_tokens. Set budget.tokens instead."
        if ShardNames.of(recipe).val_files:
            yield "split.mode=rows mixes the sources within a row. Take {source} out of output.val_name."
        if self.makes_validation and any(each.max_passes > 1 for each in recipe.mixture):
            yield "With split.mode=rows, repeats could put a document in both splits. Set split.mode=hash."

    def sample_rows(
        self, count: int, length: int, shard_rows: Mapping[SplitName, int]
    ) -> dict[SplitName, list["RowSample"]] | None:
        if not self.makes_validation:
            return None
        val_rows = math.ceil(self.settings.fraction * count)
        bounds: dict[SplitName, tuple[int, int]] = {"val": (0, val_rows), "train": (val_rows, count)}
        return {
            name: [
                RowSample(count, length, self.settings.seed, at, min(at + shard_rows[name], stop))
                for at in range(start, stop, shard_rows[name])
            ]
            for name, (start, stop) in bounds.items()
        }

    def val_tokens(self, total: float) -> float:
        return total * self.settings.fraction if self.makes_validation else 0


@dataclass(frozen=True, slots=True)
class RowSample:
    """Rows `start` to `stop` of a permutation of `count` rows. Each write task works it out for itself."""

    count: int
    length: int
    seed: int
    start: int
    stop: int

    def positions(self) -> Int64s:
        """Return where in the shard each row of the stream goes, or -1 if it belongs to another shard."""
        # NumPy's permutation and not ours, to match `datasets.Dataset.train_test_split`.
        sampled = np.random.default_rng(self.seed).permutation(self.count)[self.start : self.stop]
        positions = np.full(self.count, -1, np.int64)
        positions[sampled] = np.arange(len(sampled))
        return positions

    def move(self, segments: Segments, positions: Int64s) -> Segments:
        """Cut the stream's segments where rows end, and move those of sampled rows to their positions."""
        first_rows = segments.target // self.length
        row_counts = (segments.target + segments.length - 1) // self.length - first_rows + 1
        which = np.repeat(np.arange(len(first_rows)), row_counts)
        rows = first_rows[which] + np.arange(len(which)) - offsets_of(row_counts)[which]
        is_sampled = positions[rows] >= 0
        which, rows = which[is_sampled], rows[is_sampled]
        pieces = segments.trim(which, rows * self.length, (rows + 1) * self.length)
        return replace(pieces, target=pieces.target + (positions[rows] - rows) * self.length)


SPLIT_RULES: dict[str, Any] = {
    "none": NoSplit,
    "head": HeadSplit,
    "every_nth": EveryNthSplit,
    "hash": HashSplit,
    "rows": RowsSplit,
}


def split_rule(settings: Split) -> SplitRule:
    rule: SplitRule = SPLIT_RULES[settings.mode](settings)
    return rule

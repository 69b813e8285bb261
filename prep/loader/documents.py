"""Reading a finished output's documents in bulk, each joined from its fragments. Other jobs build on this.

Most outputs hold their documents one after the other, so a range of tokens says which to read. Best-fit
packing and the `rows` split scatter the fragments. Then documents are found by their numbers, which also
restores the order that they had before.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import (
    Flags,
    Int64s,
    as_binary,
    concat,
    cut_by_weight,
    flags,
    offsets_of,
    with_columns,
)
from prep.formats.format import split_range
from prep.formats.parquet import RowGroups
from prep.loader.files import ListedFiles, shard_starts
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.fragments import continues, documents_of, gather, join_by_number, stops_of
from prep.loader.frames import FrameIds
from prep.loader.index import FOOTERS_KEPT, ROW_GROUPS_KEPT, ShardIndex
from prep.loader.output import LossMask, TokenArray
from prep.output.index import IS_CONVERSATION, SCHEMA, index_names, index_schema
from prep.output.manifest import Manifest
from prep.recipe import SPLITS, SplitName
from prep.threads import map_ahead

TOKENS_IN_A_TABLE = 1 << 22


@dataclass(frozen=True)
class _NumberRange:
    """The numbers that one source's documents have in one row group of the index."""

    split: SplitName
    shard: int
    group: int
    source: str | None
    lowest: int
    highest: int


@dataclass(frozen=True)
class _LastFragment:
    """Where one source ends in one split."""

    document: int
    stop: int


class DocumentScan:
    """The documents of one split. The split None stands for validation and train, end to end."""

    def __init__(
        self,
        uri: str,
        manifest: Manifest,
        split: SplitName | None = None,
        is_scattered: bool = False,
        ranges: list[_NumberRange] | None = None,
    ) -> None:
        self._arguments = uri, manifest, split, is_scattered
        self._manifest, self._split, self._ranges = manifest, split, ranges
        self.goes_by_number = split is None or is_scattered
        repeated = sum(source["repeated_tokens"] for source in manifest.sources.values())
        unread = manifest.padding_tokens + (repeated if self.goes_by_number else 0)
        self.share_read: float = 1 - unread / max(1, manifest.tokens())
        """Of the stored tokens, about how many the documents hold."""
        self.dtype = manifest.dtype
        self.frame = FrameIds(tuple(manifest.tokenizer["before"]), tuple(manifest.tokenizer["after"]))
        self._files, self._index_names = ListedFiles(uri, manifest), index_names(manifest)
        self._shards = {each: manifest.shards(each) for each in SPLITS}
        self._starts = {each: shard_starts(self._shards[each]) for each in SPLITS}
        self._tokens = cache(partial(TokenArray, uri, manifest))
        self._loss_mask = cache(partial(LossMask, uri, manifest))
        self.has_loss_masks = manifest.has_loss_masks
        self._index = lru_cache(FOOTERS_KEPT)(self._open_index)
        self._group = lru_cache(ROW_GROUPS_KEPT)(self._read_group)
        self._last_fragments = cache(self._find_last_fragments)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (*self._arguments, self._ranges)

    def prepare(self) -> None:
        """Read what every range needs to know, so that copies of this object need not."""
        if self.goes_by_number:
            self._number_ranges()

    def read(self, start: int, stop: int, with_loss_masks: bool = False) -> Iterator[pa.Table]:
        """Yield the documents of a range of tokens. Ranges that cover the split once give each one once.

        Besides the index's columns, a table has the `ids` and their number of `tokens`; `is_whole`;
        `in_train` and `in_val`; and `is_repeat`. Of a document that is not whole, `ids` is the first
        unbroken run. Going by position, a repeated document is a document like any other. Going by number,
        each further copy is a row with `is_repeat` and no ids. `is_conversation` is always there, and
        `loss_mask` if it is asked for.
        """
        if start >= stop:
            return
        if self._split and not self.goes_by_number:
            documents, pieces = self._by_position(self._split, start, stop)
        elif fragments := self._by_number(start, stop):
            documents, pieces = join_by_number(fragments)
        else:
            return
        if not documents:
            return
        owners = np.asarray(pieces["owner"])
        for rows in cut_by_weight(np.asarray(documents["tokens"]), TOKENS_IN_A_TABLE):
            first, end = np.searchsorted(owners, [rows.start, rows.stop]).tolist()
            table, tokens = documents[rows], gather(self._tokens, pieces[first:end], self._manifest.dtype)
            ids = as_binary(tokens, bounds := offsets_of(np.asarray(table["tokens"])))
            is_whole = flags(table["is_whole"]) & self.frame.surrounds(ids, self._manifest.dtype)
            is_whole |= flags(table[IS_CONVERSATION]) & ~flags(table["is_repeat"])  # None is ever cut.
            columns = {"ids": ids, "is_whole": is_whole}
            if with_loss_masks:
                columns["loss_mask"] = as_binary(gather(self._loss_mask, pieces[first:end], "bool"), bounds)
            yield with_columns(table, columns)

    def _by_position(self, split: SplitName, start: int, stop: int) -> tuple[pa.Table, pa.Table]:
        """A document belongs to the range in which it begins."""
        rows, total = self._between(split, max(0, start - 1), stop), int(self._starts[split][-1])
        first = int(
            np.r_[np.flatnonzero(~continues(rows) & (rows["start"].to_numpy() >= start)), len(rows)][0]
        )
        rows = rows[first:]
        while rows and (end := int(stops_of(rows[-1:])[0])) < total:
            following = self._between(split, end, end + 1)
            if not continues(concat([rows[-1:], following]))[-1]:
                break
            rows = concat([rows, following])
        begins = ~continues(rows)
        documents = documents_of(rows, begins)
        is_whole = np.asarray(documents["document_offset"]) == 0
        owners = np.cumsum(begins) - 1
        if not self.frame.after:
            is_whole[owners[np.isin(stops_of(rows), self._stops_of_cuts(split))]] = False
        return with_columns(documents, {"is_whole": is_whole}), with_columns(rows, {"owner": owners})

    def _by_number(self, start: int, stop: int) -> pa.Table | None:
        """A range takes the same share of each source's numbers, so the sources stay evenly mixed."""
        ranges = [each for each in self._number_ranges() if self._split in (None, each.split)]
        total, tables = self._manifest.tokens(self._split), []
        for source in dict.fromkeys(each.source for each in ranges):
            own = [each for each in ranges if each.source == source]
            lowest = min(each.lowest for each in own)
            count = max(each.highest for each in own) + 1 - lowest
            first, end = (lowest + count * at // total for at in (start, stop))
            if found := list(self._numbered(own, first, end)):
                numbers = np.asarray((rows := concat(found))["document"])
                place, may_be_cut = (numbers - lowest) / count, self._may_be_cut(source, numbers)
                tables.append(with_columns(rows, {"place": place, "may_be_cut": may_be_cut}))
        order = [(name, "ascending") for name in ("place", "source", "document_offset")]
        return concat(tables).sort_by(order).combine_chunks() if tables else None

    def _numbered(self, ranges: list[_NumberRange], first: int, end: int) -> Iterator[pa.Table]:
        for each in ranges:
            if each.lowest < end and first <= each.highest:
                rows = _of_source(self._group(each.split, each.shard, each.group), each.source)
                numbers: Int64s = np.asarray(rows["document"])
                if rows := rows.filter((first <= numbers) & (numbers < end)):
                    yield rows

    def _may_be_cut(self, source: str | None, numbers: Int64s) -> Flags:
        """Flag the documents that may lack their last tokens, where no missing end token would show it."""
        may_be_cut = np.zeros(len(numbers), np.bool_)
        for split in () if self.frame.after else SPLITS:
            # If a budget has cut a repeated document, an earlier copy of it is whole.
            by_budget = self._budget_may_cut(split, source) and not self._repeats(source)
            if by_budget or self._packing_may_cut(split, source):
                may_be_cut |= numbers == self._last_number(split, source)
            if self._split not in (None, split):
                ranges = self._ranges_of(split, source)
                for rows in self._numbered(ranges, int(numbers.min()), int(numbers.max()) + 1):
                    may_be_cut |= np.isin(numbers, np.asarray(rows["document"]))
        return may_be_cut

    def _stops_of_cuts(self, split: SplitName) -> list[int]:
        """Return where documents may break off. Only the last of each source can."""
        return [
            last.stop
            for source, last in self._last_fragments(split).items()
            if self._budget_may_cut(split, source)
            or self._packing_may_cut(split, source)
            or (split == "val" and last.document == self._first_number_in_train(source))
        ]

    def _budget_may_cut(self, split: SplitName, source: str | None) -> bool:
        """Whether a budget may have ended in the last document that this source has in this split."""
        manifest, recipe = self._manifest, self._manifest.recipe
        dropped = manifest.partial_row_tokens
        is_total_met = (recipe.budget.tokens or np.inf) <= manifest.tokens() + dropped
        # A mixture gives each source an exact share, even where the total stays below the budget.
        is_total_met |= bool(recipe.mixture and recipe.budget.tokens)
        if split == "train":
            return is_total_met or (recipe.budget.train_tokens or np.inf) <= manifest.tokens(split) + dropped
        takes_whole_documents = any(each.name == source and each.val_tokens for each in recipe.mixture)
        if not is_total_met or takes_whole_documents or self._repeats(source):
            return False
        return self._last_number("val", source) > self._last_number("train", source)

    def _packing_may_cut(self, split: SplitName, source: str | None) -> bool:
        """Whether the incomplete row that packing dropped may have held the end of this source."""
        if not self._manifest.partial_row_tokens:
            return False
        if self.goes_by_number:  # The rows may be in any order, so their last says nothing.
            return True
        if split == "val" and source and "val_file" in self._manifest.sources[source]:
            return True  # Each source's validation was packed by itself.
        return bool(self._last_fragments(split)[source].stop == self._starts[split][-1])

    def _repeats(self, source: str | None) -> bool:
        return source is not None and self._manifest.sources[source]["repeated_tokens"] > 0

    def _last_number(self, split: SplitName, source: str | None) -> int:
        """Return -1 if the source has no document in the split."""
        if self.goes_by_number:
            return max((each.highest for each in self._ranges_of(split, source)), default=-1)
        last = self._last_fragments(split).get(source)
        return last.document if last else -1

    def _first_number_in_train(self, source: str | None) -> int | None:
        for rows in self._groups_in_order("train", iter) if source in self._sources_in("train") else ():
            if own := _of_source(rows, source):
                return int(own["document"][0].as_py())
        return None

    def _find_last_fragments(self, split: SplitName) -> dict[str | None, _LastFragment]:
        """Sources are interleaved evenly, so the last row group usually holds them all."""
        sources, found = self._sources_in(split), dict[str | None, _LastFragment]()
        for rows in self._groups_in_order(split, reversed):
            for source in sources - found.keys():
                if last := _of_source(rows, source)[-1:]:
                    found[source] = _LastFragment(last["document"][0].as_py(), int(stops_of(last)[0]))
            if len(found) == len(sources):
                break
        return found

    def _sources_in(self, split: SplitName) -> set[str | None]:
        sources = self._manifest.sources
        return {name for name in sources if sources[name]["tokens"].get(split)} if sources else {None}

    def _groups_in_order(
        self, split: SplitName, order: Callable[[range], Iterator[int]]
    ) -> Iterator[pa.Table]:
        for shard in order(range(len(self._shards[split]))):
            for group in order(range(len(self._index(split, shard).file.groups))):
                yield self._group(split, shard, group)

    def _ranges_of(self, split: SplitName, source: str | None) -> list[_NumberRange]:
        return [each for each in self._number_ranges() if (each.split, each.source) == (split, source)]

    def _between(self, split: SplitName, start: int, stop: int) -> pa.Table:
        """Return the fragments that hold any of these tokens, in token order."""
        tables = []
        for shard, low, high in split_range(self._starts[split], start, stop):
            for group in self._index(split, shard).groups_near(low, high):
                rows = self._group(split, shard, group)
                first = int(np.searchsorted(stops_of(rows), start, "right"))
                tables.append(rows[first : int(np.searchsorted(np.asarray(rows["start"]), stop))])
        return concat(tables)

    def _open_index(self, split: SplitName, shard: int) -> ShardIndex:
        file = self._files[self._index_names[self._shards[split][shard].name]]
        file.check_hash()
        return ShardIndex(RowGroups(file.open, SCHEMA.names))

    def _read_group(self, split: SplitName, shard: int, group: int) -> pa.Table:
        rows = self._index(split, shard).file.read(group, index_schema(self.has_loss_masks).names[2:])
        if not self.has_loss_masks:
            rows = with_columns(rows, {IS_CONVERSATION: np.zeros(len(rows), np.bool_)})
        starts = np.asarray(rows["offset"]) + self._starts[split][shard]
        return with_columns(rows, {"start": starts, "in_train": np.full(len(rows), split == "train")})

    def _number_ranges(self) -> list[_NumberRange]:
        def of_shard(place: tuple[SplitName, int]) -> list[_NumberRange]:
            file, ranges = self._index(*place).file, []
            for group in range(len(file.groups)):
                rows = file.read(group, ["document", "source"])
                for source in pc.unique(rows["source"]).to_pylist():
                    numbers = np.asarray(_of_source(rows, source)["document"])
                    ranges.append(_NumberRange(*place, group, source, int(numbers.min()), int(numbers.max())))
            return ranges

        if self._ranges is None:
            shards = [(split, at) for split in SPLITS for at in range(len(self._shards[split]))]
            self._ranges = [each for found in map_ahead(of_shard, shards, REQUESTS_AT_ONCE) for each in found]
        return self._ranges


def _of_source(rows: pa.Table, source: str | None) -> pa.Table:
    return rows if source is None else rows.filter(pc.equal(rows["source"], source))

"""Reading a finished output's documents in bulk, each joined from its fragments. Other jobs build on this.

Most outputs hold their documents one after the other, so a range of tokens says which to read. Best-fit
packing and the `rows` split scatter the fragments. Then documents are found by their numbers, which also
restores the order that they had before.
"""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa

from prep.arrays import as_binary, concat, cut_by_weight, flags, offsets_of, with_columns
from prep.loader.cuts import PossibleCuts
from prep.loader.fragment_index import FragmentIndex
from prep.loader.fragments import continues, documents_of, gather, join_by_number, stops_of
from prep.loader.frames import FrameIds
from prep.loader.output import LossMask, TokenArray
from prep.output.index import IS_CONVERSATION
from prep.output.manifest import Manifest
from prep.recipe import SplitName

TOKENS_IN_A_TABLE = 1 << 22


class DocumentScan:
    """The documents of one split. The split None stands for validation and train, end to end."""

    def __init__(
        self,
        uri: str,
        manifest: Manifest,
        split: SplitName | None = None,
        is_scattered: bool = False,
        index: FragmentIndex | None = None,
    ) -> None:
        self._index = index or FragmentIndex(uri, manifest)
        self._arguments = uri, manifest, split, is_scattered, self._index
        self._manifest, self._split = manifest, split
        self.goes_by_number = split is None or is_scattered
        unread = manifest.padding_tokens + (manifest.repeated_tokens if self.goes_by_number else 0)
        self.share_read: float = 1 - unread / max(1, manifest.tokens())
        """Of the stored tokens, about how many the documents hold."""
        self.dtype, self.has_loss_masks = manifest.dtype, manifest.has_loss_masks
        self.frame = FrameIds(tuple(manifest.tokenizer["before"]), tuple(manifest.tokenizer["after"]))
        self._tokens = cache(partial(TokenArray, uri, manifest))
        self._loss_mask = cache(partial(LossMask, uri, manifest))
        # Where documents have an end token, one that was cut simply lacks it.
        self._cuts = None if self.frame.after else PossibleCuts(manifest, self._index, self.goes_by_number)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments

    def prepare(self) -> None:
        """Read what every range needs to know, so that copies of this object need not."""
        if self.goes_by_number:
            self._index.number_ranges()

    def read(self, start: int, stop: int, with_loss_masks: bool = False) -> Iterator[pa.Table]:
        """Yield the documents of a range of tokens. Ranges that cover the split once give each one once.

        Besides the index's columns, a table has:

            ids, tokens        the ids and their number. If some are missing, only the first unbroken run
            is_whole           whether the document is certain to have all of its tokens
            in_train, in_val   the splits that hold any of it
            is_repeat          going by number, each further copy of a document is such a row, with no ids
            is_conversation    also in an output that has none
            loss_mask          if it is asked for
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
            table, tokens = documents[rows], gather(self._tokens, pieces[first:end], self.dtype)
            ids = as_binary(tokens, bounds := offsets_of(np.asarray(table["tokens"])))
            is_whole = flags(table["is_whole"]) & self.frame.surrounds(ids, self.dtype)
            is_whole |= flags(table[IS_CONVERSATION]) & ~flags(table["is_repeat"])  # No job cuts those.
            columns = {"ids": ids, "is_whole": is_whole}
            if with_loss_masks:
                columns["loss_mask"] = as_binary(gather(self._loss_mask, pieces[first:end], "bool"), bounds)
            yield with_columns(table, columns)

    def _by_position(self, split: SplitName, start: int, stop: int) -> tuple[pa.Table, pa.Table]:
        """A document belongs to the range in which it begins."""
        rows = self._index.between(split, max(0, start - 1), stop)
        begin_here = np.flatnonzero(~continues(rows) & (rows["start"].to_numpy() >= start))
        rows = rows[int(begin_here.min(initial=len(rows))) :]
        while rows and (end := int(stops_of(rows[-1:])[0])) < self._index.tokens(split):
            following = self._index.between(split, end, end + 1)
            if not continues(concat([rows[-1:], following]))[-1]:
                break
            rows = concat([rows, following])
        begins = ~continues(rows)
        documents = documents_of(rows, begins)
        is_whole = np.asarray(documents["document_offset"]) == 0
        owners = np.cumsum(begins) - 1
        if self._cuts:
            is_whole[owners[np.isin(stops_of(rows), self._cuts.stops(split))]] = False
        return with_columns(documents, {"is_whole": is_whole}), with_columns(rows, {"owner": owners})

    def _by_number(self, start: int, stop: int) -> pa.Table | None:
        """A range takes the same share of each source's numbers, so the sources stay evenly mixed."""
        ranges = [each for each in self._index.number_ranges() if self._split in (None, each.split)]
        total, tables = self._manifest.tokens(self._split), []
        for source in dict.fromkeys(each.source for each in ranges):
            own = [each for each in ranges if each.source == source]
            lowest = min(each.lowest for each in own)
            count = max(each.highest for each in own) + 1 - lowest
            first, end = (lowest + count * at // total for at in (start, stop))
            if found := list(self._index.numbered(own, first, end)):
                numbers = np.asarray((rows := concat(found))["document"])
                may_be_cut = np.zeros(len(rows), np.bool_)
                if self._cuts:
                    may_be_cut = self._cuts.among(source, numbers, self._split)
                place = (numbers - lowest) / count
                tables.append(with_columns(rows, {"place": place, "may_be_cut": may_be_cut}))
        order = [(name, "ascending") for name in ("place", "source", "document_offset")]
        return concat(tables).sort_by(order).combine_chunks() if tables else None

"""Which documents of an output may lack their last tokens, if no end token shows that.

A budget, the `head` split and packing can each cut only the last document that a source has in a split. The
manifest does not say whether they did, so this errs towards "may be cut".
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from prep.arrays import Flags, Int64s
from prep.loader.fragment_index import FragmentIndex, NumberRange, of_source
from prep.loader.fragments import stops_of
from prep.output.manifest import Manifest
from prep.recipe import SPLITS, SplitName


class _LastFragment(NamedTuple):
    """Where one source ends in one split."""

    document: int
    stop: int


class PossibleCuts:
    def __init__(self, manifest: Manifest, index: FragmentIndex, goes_by_number: bool) -> None:
        self._manifest, self._index, self._goes_by_number = manifest, index, goes_by_number
        self._last_fragments = cache(self._find_last_fragments)

    def stops(self, split: SplitName) -> list[int]:
        """For a scan by position: return the positions at which a document may break off."""
        return [
            last.stop
            for source, last in self._last_fragments(split).items()
            if self._budget_may_cut(split, source)
            or self._packing_may_cut(split, source)
            or (split == "val" and last.document == self._first_number_in_train(source))
        ]

    def among(self, source: str | None, numbers: Int64s, scanned: SplitName | None) -> Flags:
        """For a scan by number: flag those of a source's documents that may be cut.

        That includes each document which has a fragment outside the split that is `scanned`.
        """
        may_be_cut = np.zeros(len(numbers), np.bool_)
        for split in SPLITS:
            # If a budget has cut a repeated document, an earlier copy of it is whole.
            by_budget = self._budget_may_cut(split, source) and not self._manifest.repeats(source)
            if by_budget or self._packing_may_cut(split, source):
                may_be_cut |= numbers == self._last_number(split, source)
            if scanned not in (None, split):
                ranges = self._ranges_of(split, source)
                for rows in self._index.numbered(ranges, int(numbers.min()), int(numbers.max()) + 1):
                    may_be_cut |= np.isin(numbers, np.asarray(rows["document"]))
        return may_be_cut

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
        if not is_total_met or takes_whole_documents or manifest.repeats(source):
            return False
        return self._last_number("val", source) > self._last_number("train", source)

    def _packing_may_cut(self, split: SplitName, source: str | None) -> bool:
        """Whether the incomplete row that packing dropped may have held the end of this source."""
        if not self._manifest.partial_row_tokens:
            return False
        if self._goes_by_number:  # The rows may be in any order, so their last says nothing.
            return True
        if split == "val" and source in self._manifest.val_files:
            return True  # Each source's validation was packed by itself.
        return self._last_fragments(split)[source].stop == self._index.tokens(split)

    def _last_number(self, split: SplitName, source: str | None) -> int:
        """Return -1 if the source has no document in the split."""
        if self._goes_by_number:
            return max((each.highest for each in self._ranges_of(split, source)), default=-1)
        last = self._last_fragments(split).get(source)
        return last.document if last else -1

    def _first_number_in_train(self, source: str | None) -> int | None:
        if source in self._sources_in("train"):
            for rows in self._index.row_groups("train"):
                if own := of_source(rows, source):
                    return int(own["document"][0].as_py())
        return None

    def _find_last_fragments(self, split: SplitName) -> dict[str | None, _LastFragment]:
        """Sources are interleaved evenly, so the last row group usually holds them all."""
        sources, found = self._sources_in(split), dict[str | None, _LastFragment]()
        for rows in self._index.row_groups(split, reversed):
            for source in sources - found.keys():
                if last := of_source(rows, source)[-1:]:
                    found[source] = _LastFragment(last["document"][0].as_py(), int(stops_of(last)[0]))
            if len(found) == len(sources):
                break
        return found

    def _sources_in(self, split: SplitName) -> set[str | None]:
        sources = self._manifest.sources
        return {name for name in sources if sources[name]["tokens"].get(split)} if sources else {None}

    def _ranges_of(self, split: SplitName, source: str | None) -> list[NumberRange]:
        return [each for each in self._index.number_ranges() if (each.split, each.source) == (split, source)]

"""The ids by which `after` compares documents, and their hashes.

A conversation that `too_long=cut` has shortened has the ids of the whole one, up to a length that the recipe
gives. So this job and the earlier output each also hash the starts of their conversations, at each length at
which the other one cuts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, as_binary, from_binary, offsets_of, token_counts
from prep.formats import FORMATS
from prep.recipe import Recipe
from prep.transforms.hashes import hashes_of


@dataclass(frozen=True)
class DocumentIds:
    """The ids of some documents, without their frames."""

    tokens: NDArray[np.uint32]
    lengths: Int64s

    @classmethod
    def of(cls, documents: pa.LargeBinaryArray, dtype: str) -> "DocumentIds":
        tokens = from_binary(documents, np.dtype(dtype))
        return cls(tokens.astype(np.uint32, copy=False), token_counts(documents, dtype))

    def hashes(self, tokenizer_key: str) -> NDArray[np.uint64]:
        """Return two halves of a hash for each document. The same ids of another tokenizer give another."""
        return hashes_of(as_binary(self.tokens, offsets_of(self.lengths)), int(tokenizer_key[:16], 16))

    def without_endings(self, is_conversation: Flags, endings: Sequence[int]) -> "DocumentIds":
        """Take the special tokens off the end of each conversation, since a format may have added one."""
        if not len(left := np.flatnonzero(is_conversation & (self.lengths > 0))):
            return self
        tokens, lengths, starts = self.tokens, self.lengths.copy(), offsets_of(self.lengths)
        kept = np.ones(len(tokens), np.bool_)
        while len(left := left[np.isin(tokens[starts[left] + lengths[left] - 1], endings)]):
            lengths[left] -= 1
            kept[starts[left] + lengths[left]] = False
            left = left[lengths[left] > 0]
        return DocumentIds(tokens[kept], lengths)

    def hashes_if_cut(
        self, is_conversation: Flags, lengths: Sequence[int], endings: Sequence[int], tokenizer_key: str
    ) -> Iterator[tuple[Int64s, NDArray[np.uint64]]]:
        """For each length, yield the numbers of the longer conversations, and their hashes if cut there."""
        starts = offsets_of(self.lengths)
        for length in sorted(set(lengths)):
            if len(longer := np.flatnonzero(is_conversation & (self.lengths > length))):
                tokens = np.concatenate([self.tokens[at : at + length] for at in starts[longer].tolist()])
                cut = DocumentIds(tokens, np.full(len(longer), length))
                yield longer, cut.without_endings(is_conversation[longer], endings).hashes(tokenizer_key)


def cut_lengths(recipe: Recipe, row_length: int | None) -> list[int]:
    """Return how many of its tokens a cut conversation keeps, in the sources that cut."""
    room_for_end = int(FORMATS[recipe.output.format].is_scanned_for_end_token)
    return [
        longest - room_for_end
        for source in recipe.sources.values() or [recipe.source]  # A stored recipe names no path.
        if any(each.kind == "chat" and each.options.get("too_long") == "cut" for each in source.transforms)
        and (longest := source.filter.longest_conversation(row_length))
    ]

"""Finds documents by the end token, or else the start token, in another tool's shards that have no index.

The files are one stream, since such tools cut a shard wherever it is full.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from prep import storage
from prep.arrays import Int64s, Tokens
from prep.errors import UserError
from prep.loader.documents import TOKENS_IN_A_TABLE
from prep.loader.foreign_shard import CHECK_THE_TOKENIZER, ForeignShard
from prep.loader.frames import FrameIds
from prep.sources.files import SourceFile

FIRST_LOOK_AHEAD = 1 << 12


@dataclass(frozen=True)
class UnindexedStream:
    """Its methods take a shard's number. A shard that has an index interrupts the stream."""

    open: Callable[[int], ForeignShard]
    indexes: Sequence[storage.Entry | None]
    frame: FrameIds
    most_document_bytes: int

    def documents(self, number: int, start: int, stop: int) -> Iterator[tuple[int, Tokens, Int64s]]:
        """Find the documents that begin in a range of a shard. The last one may end in a later shard.

        Yield runs of tokens, each with its position in the shard and with where its documents begin in it.
        """
        shard = self.open(number)
        for low in range(start, stop, TOKENS_IN_A_TABLE):
            tokens = shard.read(low, high := min(stop, low + TOKENS_IN_A_TABLE))
            boundaries = self._boundaries(tokens)
            starts = boundaries[boundaries < len(tokens)]
            if self._follows_a_boundary(number, low):
                starts = np.union1d(starts, [0])
            if not len(starts):
                continue
            if len(tokens) not in boundaries:
                tokens = np.concatenate([tokens, *self._rest_of_document(number, high)])
            yield low, tokens, starts

    def check_for_a_boundary(self, number: int, first_tokens: Tokens) -> None:
        runs = chain([first_tokens], self._following(number, len(first_tokens)))
        if not any(len(self._boundaries(tokens)) for tokens in runs):
            raise self._no_boundary(self.open(number).file)

    def _boundaries(self, tokens: Tokens) -> Int64s:
        """Return where these tokens show that a document begins."""
        if self.frame.after:
            return np.flatnonzero(tokens == self.frame.after[-1]) + 1
        return np.flatnonzero(tokens == self.frame.before[0])

    def _follows_a_boundary(self, number: int, position: int) -> bool:
        """Whether this token is the stream's first, or comes after an end token."""
        while not position and number and not self.indexes[number - 1]:
            position = self.open(number := number - 1).tokens
        return not position or 1 in self._boundaries(self.open(number).read(position - 1, position))

    def _rest_of_document(self, number: int, position: int) -> Iterator[Tokens]:
        for tokens in self._following(number, position):
            if len(boundaries := self._boundaries(tokens)):
                yield tokens[: boundaries[0]]
                return
            yield tokens

    def _following(self, number: int, position: int) -> Iterator[Tokens]:
        """Yield the stream's tokens from here, in growing runs, as far as one document may reach."""
        first, room, step = self.open(number).file, self.most_document_bytes, FIRST_LOOK_AHEAD
        while number < len(self.indexes) and not self.indexes[number]:
            if position == (shard := self.open(number)).tokens:
                number, position = number + 1, 0
                continue
            if room < 0:
                raise self._no_boundary(first)
            yield (tokens := shard.read(position, min(shard.tokens, position + step)))
            position, room = position + len(tokens), room - tokens.nbytes
            step = min(2 * step, TOKENS_IN_A_TABLE)

    def _no_boundary(self, file: SourceFile) -> UserError:
        id_ = (self.frame.after[-1:] or self.frame.before)[0]
        return UserError(
            f"{file.shown} does not seem to hold the id {id_}, which marks a document. "
            f"{CHECK_THE_TOKENIZER}, or name their token with tokenizer.eos. If a document is that long, "
            "raise source.max_document_bytes."
        )

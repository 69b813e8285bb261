"""Reading a shard's tokens together with its index, in batches of document fragments.

A document that crosses the end of a batch is cut there, just as at the end of a shard. So the checks of a
batch need nothing from the batch before, and `totals` matches up the cut ends afterwards.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, Tokens, concat, flags, offsets_of
from prep.formats.format import Contents, IndexRows, ScannedChunk
from prep.loader.files import ListedFile
from prep.output.index import IS_CONVERSATION, SCHEMA, index_schema
from prep.output.manifest import Json, Manifest
from prep.shape.packing import row_fill

TOKENS_OF_A_START = 2048


@dataclass(frozen=True)
class Sample:
    """A fragment to compare with the source. Its tokens travel as a hash."""

    row: Json
    """The index's row, narrowed to the fragment."""
    digest: bytes
    start: Sequence[int] = field(default=(), kw_only=True)
    """Its first tokens. Of a repository, only the first file can be compared."""

    def is_from(self, text: str, tokens: Tokens) -> bool:
        return _digest(tokens[self.row["document_offset"] :][: self.row["tokens"]]) == self.digest


@dataclass(frozen=True)
class ConversationSample(Sample):
    length: int
    """Of the whole conversation, which no frame shows."""
    loss_digest: bytes

    def is_from(self, text: str, tokens: Tokens) -> bool:
        return len(tokens) == self.length and super().is_from(text, tokens)

    def has_loss_mask(self, loss_mask: Flags) -> bool:
        fragment = loss_mask[self.row["document_offset"] :][: self.row["tokens"]]
        return _loss_digest(fragment, self.row) == self.loss_digest


class FragmentBatch:
    """A few million tokens of a shard, and the index rows that describe them: one for each fragment.

    An offset counts within the shard. A position counts within `tokens`, which leaves out padding.
    """

    def __init__(self, chunk: ScannedChunk, first_offset: int, rows: pa.Table, manifest: Manifest) -> None:
        tokens, loss_mask = chunk.tokens, chunk.loss_mask
        self._rows, self._row_length = rows, manifest.row_length
        self._before, self._after = manifest.tokenizer["before"], manifest.tokenizer["after"]
        row_offsets = np.asarray(rows["offset"])
        self.offsets: Int64s = np.maximum(row_offsets, first_offset)
        self.lengths: Int64s = np.minimum(_stops(rows), first_offset + len(tokens)) - self.offsets
        bounds = offsets_of(self.lengths)
        self.starts, self.stops = bounds[:-1], bounds[1:]
        if bounds[-1] < len(tokens):
            padding_before = self.offsets - first_offset - self.starts
            places = np.repeat(padding_before, self.lengths) + np.arange(bounds[-1])
            tokens, loss_mask = tokens[places], None if loss_mask is None else loss_mask[places]
        self.tokens, self._loss_mask = tokens, loss_mask
        self.is_uncut: Flags = self.lengths == np.asarray(rows["tokens"])
        """Whether the batch holds all of each row of the index."""
        self.is_conversation: Flags = np.zeros(len(rows), np.bool_)
        self.trained: Int64s = self.lengths
        """How many of each fragment's tokens have loss."""
        if loss_mask is not None:
            self.is_conversation = flags(rows[IS_CONVERSATION])
            self.trained = np.add.reduceat(loss_mask, self.starts, dtype=np.int64)
        self.documents: Int64s = np.asarray(rows["document"])
        self.document_offsets = np.asarray(rows["document_offset"]) + self.offsets - row_offsets
        """How many of its document's tokens come before each fragment."""
        names = pa.array(manifest.source_names, pa.string())
        self.sources = np.asarray(pc.index_in(rows["source"], names), np.int64)

    def locate(self, position: int) -> tuple[int, int]:
        """Return the offset and the document of a position."""
        at = np.searchsorted(self.stops, position, "right")
        return int(self.offsets[at] + position - self.starts[at]), int(self.documents[at])

    def wrong_beginning(self) -> str | None:
        """Describe a document that does not begin with the frame's ids, if there is one."""
        for number, expected in enumerate(self._before):
            positions = self._positions_of(number)
            if len(wrong := positions[self.tokens[positions] != expected]):
                token = name_token(*self.locate(wrong[0]))
                return f"{token} is {self.tokens[wrong[0]]}, where the frame has {expected}"
        return None

    def unended_conversation(self) -> str | None:
        """For a trainer that finds documents by the frame's last id: describe one that lacks it."""
        stops = self.stops[self.is_conversation & (self.offsets + self.lengths == _stops(self._rows))]
        if len(wrong := stops[self.tokens[stops - 1] != self._after[-1]]):
            return (
                f"a conversation stops at {name_token(*self.locate(wrong[0] - 1))} without {self._after[-1]}"
            )
        return None

    @cached_property
    def text_boundaries(self) -> Int64s:
        """Positions where a text or a frame token begins. The canonical mask does not apply across them."""
        found = [self._positions_of(number) for number in range(len(self._before) + 1)]
        for back in range(1, len(self._after) + 1):
            positions = (self.stops - back)[self.lengths >= back]
            found.append(positions[np.isin(self.tokens[positions], self._after)])
        return np.unique(np.concatenate(found))

    def cut_ends(self, shard: int, split: str) -> pa.Table:
        """Describe each fragment's start that is not its document's, and each stop that may not be."""
        has_ending = self._has_ending()
        at_edge = np.arange(len(has_ending)) == len(has_ending) - 1
        if self._row_length:  # Packing cuts where a full row ends. Best fit gives such a piece its own row.
            at_edge |= self.lengths == self._row_length
            at_edge |= (self.offsets + self.lengths) % self._row_length == 0
        is_text = ~self.is_conversation  # Only the end of a batch cuts a conversation.
        starts = np.flatnonzero(is_text & (self.document_offsets != 0))
        stops = np.flatnonzero(is_text & (at_edge | ~has_ending))
        which = np.r_[starts, stops]
        is_stop = np.arange(len(which)) >= len(starts)
        within = np.where(is_stop, self.lengths[which] - 1, 0)
        positions = self.starts[which] + within
        # This is only used for starts, and most batches have none.
        at_boundary = np.isin(positions, self.text_boundaries if len(starts) else [])
        return pa.table(
            {
                "is_stop": is_stop,
                "source": self.sources[which],
                "document": self.documents[which],
                "cut": self.document_offsets[which] + within + is_stop,
                "shard": np.full(len(which), shard, np.int32),
                "offset": self.offsets[which] + within,
                "token": self.tokens[positions].astype(np.uint32),
                "split": pa.repeat(split, len(which)),
                "has_ending": has_ending[which],
                "at_text_boundary": at_boundary,
            }
        )

    def samples_at(self, offsets: Int64s) -> Iterator[Sample]:
        """Yield the fragments that hold any of these sorted offsets."""
        holds = np.searchsorted(offsets, self.offsets) < np.searchsorted(offsets, self.offsets + self.lengths)
        narrowed = {"offset": self.offsets, "tokens": self.lengths, "document_offset": self.document_offsets}
        for at in np.flatnonzero(holds).tolist():
            whole, own = self._rows.slice(at, 1).to_pylist()[0], slice(self.starts[at], self.stops[at])
            row, digest = whole | {key: int(narrowed[key][at]) for key in narrowed}, _digest(self.tokens[own])
            if self._loss_mask is not None and self.is_conversation[at]:
                yield ConversationSample(
                    row, digest, whole["tokens"], _loss_digest(self._loss_mask[own], row)
                )
            else:
                yield Sample(row, digest, start=self.tokens[own][:TOKENS_OF_A_START].tolist())

    def _has_ending(self) -> Flags:
        """Whether each fragment ends with the frame's ids. One that does not must continue elsewhere."""
        has_ending = np.ones(len(self.lengths), np.bool_)
        for back, expected in enumerate(reversed(self._after), start=1):
            has_ending &= (self.lengths < back) | (self.tokens[np.maximum(self.stops - back, 0)] == expected)
        return has_ending

    def _positions_of(self, number: int) -> Int64s:
        """Find each framed document's token of this number, if the batch holds it."""
        within = number - self.document_offsets
        is_held = (within >= 0) & (within < self.lengths) & ~self.is_conversation
        positions: Int64s = (self.starts + within)[is_held]
        return positions


def name_token(offset: int, document: int) -> str:
    return f"token {offset:,} (document {document:,})"


def fragment_batches(
    shard: ListedFile, chunks: Iterable[ScannedChunk], file: ListedFile, index: IndexRows, manifest: Manifest
) -> Iterator[FragmentBatch]:
    """Match a shard's chunks with the rows of its index, which is stored in `file`. Raise if they differ."""
    groups = checked_rows(shard, file, index, manifest)
    held, start = SCHEMA.empty_table(), 0
    cut_every = manifest.row_length if row_fill(manifest.recipe) == "full" else None
    for chunk in chunks:
        stop, contents = start + len(chunk.tokens), chunk.contents
        while (not held or _stops(held.slice(len(held) - 1))[0] < stop) and (group := next(groups, None)):
            held = concat([held, group])
        rows = held.slice(0, np.searchsorted(np.asarray(held["offset"]), stop))
        if contents and (at := _first_difference(contents, start, rows, cut_every)) is not None:
            raise shard.damaged(f"its documents and those of {file.name} differ at token {at:,}")
        if rows:
            yield FragmentBatch(chunk, start, rows, manifest)
        held, start = held.slice(np.searchsorted(_stops(held), stop, "right")), stop
    for _ in groups:  # Any rows that are left reach past the shard's end, so checking them raises.
        pass


def _first_difference(contents: Contents, start: int, rows: pa.Table, cut_every: int | None) -> int | None:
    """Return the first offset at which the shard and its index disagree on a document's start or stop."""
    bounds, is_text = start + offsets_of(contents.lengths), ~contents.is_padding
    differences = np.r_[
        np.setxor1d(bounds[:-1][is_text], np.asarray(rows["offset"])),
        np.setxor1d(bounds[1:][is_text], _stops(rows)),
    ]
    if cut_every:  # The shard cuts a document wherever a row ends, and the index need not.
        is_within = (bounds[0] < differences) & (differences < bounds[-1])
        differences = differences[is_within & (differences % cut_every != 0)]
    return int(differences.min()) if len(differences) else None


def checked_rows(
    shard: ListedFile, file: ListedFile, index: IndexRows, manifest: Manifest
) -> Iterator[pa.Table]:
    last_stop = 0
    for rows in index.read(*index_schema(manifest.has_loss_masks).names):
        for column, expected in {"shard": shard.name, "split": shard.record.split}.items():
            if others := set(pc.unique(rows[column]).to_pylist()) - {expected}:
                raise file.damaged(f"it names the {column} {others.pop()}, not {expected}")
        if others := set(pc.unique(rows["source"]).to_pylist()) - set(manifest.source_names):
            raise file.damaged(f"it names the source {others.pop()}, which the manifest does not")
        offsets, stops = np.asarray(rows["offset"]), _stops(rows)
        wrong = {
            "is empty": stops <= offsets,
            "overlaps the one before": offsets < np.r_[last_stop, stops[:-1]],
            f"reaches past the end of {shard.name}": stops > (shard.record.tokens or 0),
        }
        if manifest.has_loss_masks:
            is_later_part = np.asarray(rows["document_offset"]) != 0
            wrong["is only a part of a conversation"] = flags(rows[IS_CONVERSATION]) & is_later_part
        for fault, applies in wrong.items():
            if applies.any():
                raise file.damaged(f"its row for token {offsets[applies.argmax()]:,} {fault}")
        last_stop = stops[-1]
        yield rows


def _stops(rows: pa.Table) -> Int64s:
    return np.asarray(pc.add(rows["offset"], rows["tokens"]))


def _loss_digest(loss_mask: Flags, row: Json) -> bytes:
    """A document's first token is left out. No model predicts it, and not every format stores its value."""
    return hashlib.sha256(loss_mask[0 if row["document_offset"] else 1 :].tobytes()).digest()


def _digest(tokens: Tokens) -> bytes:
    return hashlib.sha256(tokens.astype("<u4").data).digest()

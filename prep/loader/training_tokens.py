"""The tokens that windows are cut from: a split of one output, or one source's share of that split."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep import storage
from prep.arrays import Flags, Int64s, concat, offsets_of
from prep.errors import UserError, did_you_mean
from prep.filenames import SAVED_TOKENIZER
from prep.fingerprint import fingerprint
from prep.formats.format import split_range
from prep.loader import fork_safe
from prep.loader.files import ListedFiles
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.index import Location, SplitIndex, numbers_of
from prep.loader.output import LossMask, SplitArray, TokenArray
from prep.output.manifest import Manifest
from prep.parts.spans import PADDING
from prep.recipe import SplitName
from prep.threads import map_ahead

FRAGMENTS_KEPT = 1 << 24
"""About 300 MB in each process, at most. Other shards' index files are read again when they are needed."""


@dataclass(frozen=True)
class _Fragments:
    """The selected rows of one shard's index, in token order."""

    in_split: Int64s
    """Where each one starts in the split."""
    starts: Int64s
    """Where each one starts among the shard's selected tokens, and then their total."""
    is_continuation: Flags
    """Whether it goes on with the document of the one before it in this shard."""
    first_token: tuple[object, ...]
    next_token: tuple[object, ...]
    """The source, the document and the offset of the first token, and of the one after the last."""


class TrainingTokens:
    """Positions count the selected tokens from 0. With no `source`, they are the split's own positions."""

    def __init__(self, uri: str, split: SplitName, source: str | None) -> None:
        manifest = fork_safe.call(Manifest.load, uri)
        self.uri, self._manifest, self._split, self._source = uri, manifest, split, source
        self._tokens, self._index = TokenArray(uri, manifest, split), SplitIndex(uri, manifest, split)
        self._loss_mask, self.has_loss_masks = LossMask(uri, manifest, split), manifest.has_loss_masks
        self.is_padded = manifest.padding_tokens > 0
        if self.is_padded and not self.has_loss_masks:
            raise UserError(
                f"The rows of {storage.shown(uri)} hold padding, which windows would train on. Open it with "
                "datasets.load_dataset, which gives the labels too, or prepare it with pack.mode=concat."
            )
        files, shards = ListedFiles(uri, manifest), manifest.shards(split)
        self.tokenizer = files[SAVED_TOKENIZER].record.sha256
        hashes = [shard.sha256 for shard in shards]
        if self.has_loss_masks:
            names = filter(None, (files.format().loss_mask_file(shard.name) for shard in shards))
            hashes += [files[name].record.sha256 for name in names]
        if source is None:
            self.identity, self._starts = fingerprint(hashes), self._index.starts
        else:
            self._check_source(source)
            counts = list(map_ahead(self._count_tokens, range(len(shards)), REQUESTS_AT_ONCE))
            self.identity, self._starts = fingerprint(hashes, source), offsets_of(np.array(counts, np.int64))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_fragments"}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __str__(self) -> str:
        source = "" if self._source is None else f"{self._source} in "
        return f"{source}{self._split} of {storage.shown(self.uri)}"

    def in_split(self, starts: Int64s) -> Int64s:
        if self._source is None:
            return starts
        return np.array([next(self._ranges(at, at + 1))[0] for at in starts.tolist()], np.int64)

    def gather(self, starts: Int64s, length: int) -> Int64s:
        """Return a row of `length` tokens for each start."""
        return self._gather(self._tokens, starts, length)

    def gather_loss_mask(self, starts: Int64s, length: int) -> Flags:
        return self._gather(self._loss_mask, starts, length)

    def _gather(self, values: SplitArray[Any], starts: Int64s, length: int) -> NDArray[Any]:
        if self._source is None:
            return values.gather(starts, length)
        ranges = [slice(*each) for at in starts.tolist() for each in self._ranges(at, at + length)]
        read = values.__getitem__
        pieces = (
            map_ahead(read, ranges, REQUESTS_AT_ONCE) if storage.scheme_of(self.uri) else map(read, ranges)
        )
        return np.concatenate([np.empty(0, values.gathered_as), *pieces]).reshape(-1, length)

    def document_starts(self, starts: Int64s, length: int) -> Flags:
        """Mark the tokens of each row that do not directly follow the token before them in one document."""
        marks = np.zeros((len(starts), length), np.bool_)
        for row, start in zip(marks, starts.tolist(), strict=True):
            at, expected = 0, None
            for fragments, low, high in self._in_shards(start, start + length):
                first, stop = fragments.starts.searchsorted([low + 1, high]).tolist()
                within = fragments.starts[first:stop][~fragments.is_continuation[first:stop]]
                row[at + within - low] = True
                row[at] = fragments.first_token != expected
                at, expected = at + high - low, fragments.next_token
        return marks

    def locations(self, start: int, stop: int) -> Iterator[tuple[int, int, Location]]:
        """Yield each fragment that holds any of these tokens, after the range of the split that it gives."""
        for low, high in self._ranges(start, stop):
            for found in self._index.between(low, high):
                yield max(low, found.start), min(high, found.stop), found

    def _in_shards(self, start: int, stop: int) -> Iterator[tuple[_Fragments, int, int]]:
        for shard, low, high in split_range(self._starts, start, stop):
            if low < high:  # A shard may hold nothing of the source.
                yield self._fragments(shard), low, high

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield where in the split these selected tokens lie, one fragment at a time."""
        for fragments, low, high in self._in_shards(start, stop):
            for number, first, end in split_range(fragments.starts, low, high):
                yield int(fragments.in_split[number]) + first, int(fragments.in_split[number]) + end

    @cached_property
    def _fragments(self) -> Callable[[int], _Fragments]:
        share = len(self) / self._manifest.text_tokens()
        in_a_shard = share * self._manifest.documents["kept"] / len(self._index.shards)
        return lru_cache(int(FRAGMENTS_KEPT / (in_a_shard + 1)) + 1)(self._read_fragments)

    def _read_fragments(self, shard: int) -> _Fragments:
        columns = ("offset", "tokens", "document", "document_offset")
        rows = self._rows(shard, *columns)
        if self.is_padded and self._source is None:
            rows = _with_padding(rows, self._index.shards[shard].tokens or 0)
        offsets, lengths, documents, firsts = (numbers_of(rows, name) for name in columns)
        sources, ends = pc.fill_null(rows["source"], ""), firsts + lengths
        is_continuation = np.r_[False, (documents[1:] == documents[:-1]) & (firsts[1:] == ends[:-1])]
        for at in np.flatnonzero(is_continuation).tolist():  # Each source numbers its documents from 0.
            is_continuation[at] = sources[at] == sources[at - 1]
        return _Fragments(
            offsets + self._index.starts[shard],
            offsets_of(lengths),
            is_continuation,
            (sources[0].as_py(), documents[0], firsts[0]),
            (sources[-1].as_py(), documents[-1], ends[-1]),
        )

    def _rows(self, shard: int, *columns: str) -> pa.Table:
        rows = self._index.rows(shard, "source", *columns)
        return rows if self._source is None else rows.filter(pc.equal(rows["source"], self._source))

    def _count_tokens(self, shard: int) -> int:
        return int(pc.sum(self._rows(shard, "tokens")["tokens"], min_count=0).as_py())

    def _check_source(self, source: str) -> None:
        if not (names := list(self._manifest.sources)):
            raise UserError(f"{storage.shown(self.uri)} is not a mixture, so leave out source={source!r}.")
        if source not in names:
            raise UserError(
                f"{storage.shown(self.uri)} has no source {source!r}. "
                f"Choose one of {', '.join(names)}.{did_you_mean(source, names)}"
            )


def _with_padding(rows: pa.Table, tokens: int) -> pa.Table:
    """Add a row for each gap that a shard's index leaves."""
    offsets = numbers_of(rows, "offset")
    starts = offsets + numbers_of(rows, "tokens")
    lengths = np.r_[offsets[1:], tokens] - starts
    zeros = np.zeros_like(starts)
    gaps = pa.table(
        {"offset": starts, "tokens": lengths, "document": zeros + PADDING, "document_offset": zeros}
    )
    return concat([rows, gaps.filter(lengths > 0)]).sort_by("offset")

"""Reading the documents of shards that another tool wrote, by their index or by the end token.

Without an index the files are one stream, since such tools cut a shard wherever it is full. A document's
`row` is then the position of its first token in its file, which a worker knows without reading all before.

The documents of shards that have files of loss masks beside them are conversations. Those need an index.
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
import pyarrow as pa

from prep import storage
from prep.arrays import Flags, Int64s, Tokens, as_binary, cut_by_weight, with_columns
from prep.errors import UserError
from prep.formats.foreign import FOREIGN_FORMATS, HEAD_BYTES, DocumentBounds, TokenExtent, loss_mask_files
from prep.loader.decoding import Decoder
from prep.loader.documents import TOKENS_IN_A_TABLE
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.shard_sets import StoredDocuments, Vocabulary
from prep.output.index import IS_CONVERSATION
from prep.parts.part import narrowest_dtype
from prep.sources.files import Slice, SourceFile
from prep.threads import map_ahead

FIRST_LOOK_AHEAD = 1 << 12
SAMPLED_TOKENS = 1 << 18
OPEN_SHARDS = 4
_CHECK_THE_TOKENIZER = (
    "Set source.tokenizer, or else tokenizer.name, to the tokenizer that wrote these shards"
)


@dataclass(frozen=True)
class _OpenShard:
    file: SourceFile
    header_bytes: int
    dtype: np.dtype[np.uint32]
    tokens: int
    index: DocumentBounds | None

    def token_at(self, byte: int) -> int:
        return max(0, byte - self.header_bytes) // self.dtype.itemsize


@dataclass(frozen=True)
class ForeignShards:
    files: Sequence[SourceFile]
    """Those of one split, in order."""
    indexes: Sequence[storage.Entry | None]
    vocabulary: Vocabulary
    most_document_bytes: int
    plain_dtype: str
    """The type of the tokens in files that do not state it."""
    loss_masks: Sequence[storage.Entry] = ()
    """One for each file, or none at all."""
    bytes_per_token: float = 0

    @classmethod
    def find(cls, files: Sequence[SourceFile], vocabulary: Vocabulary, most_bytes: int) -> "ForeignShards":
        indexes = list(map_ahead(_find_index, files, REQUESTS_AT_ONCE))
        largest = max(files, key=lambda file: file.entry.size)
        dtype = _guess_dtype(largest, vocabulary.id_limit)
        return cls(files, indexes, vocabulary, most_bytes, dtype, _find_loss_masks(files, indexes))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def identity(self) -> object:
        beside = [each and each.version for each in (*self.indexes, *self.loss_masks)]
        return [file.identity for file in self.files], beside

    @property
    def has_loss_masks(self) -> bool:
        return bool(self.loss_masks)

    def checked(self) -> "ForeignShards":
        """Refuse a wrong format or tokenizer before any work, and measure the text of a sample."""
        for file in self.files:
            if not storage.scheme_of(file.entry.uri):
                _extent_of(file)
        number = max(range(len(self.files)), key=lambda at: self.files[at].entry.size)
        shard, frame, dtype = self._open(number), self.vocabulary.frame, self._dtype
        if not shard.index and not frame.size:
            raise UserError(
                f"{shard.file.shown} has no index, so only a token can mark its documents. "
                "Set tokenizer.frame to eos or bos."
            )
        if not shard.index and frame.after and frame.after[-1] in frame.before:
            raise UserError(
                f"{shard.file.shown} has no index, and the id {frame.after[-1]} would both begin and end its "
                "documents. Set tokenizer.frame=eos: what lies between two such ids is then one document."
            )
        sample = self._tokens(shard, 0, min(shard.tokens, SAMPLED_TOKENS))
        if shard.index and len(sample):
            with _explaining(shard.file):
                documents = next(self._indexed(shard, 0, len(sample))).table
            if not self.loss_masks and np.mean(np.asarray(documents["is_whole"])) < 0.5:
                ids = np.frombuffer(documents["ids"][0].as_py(), dtype)
                raise UserError(
                    f"The first document of {shard.file.shown} begins with {ids[:1].tolist()} and ends with "
                    f"{ids[-1:].tolist()}, but the tokenizer puts {list(frame.before)} before a document and "
                    f"{list(frame.after)} after it. {_CHECK_THE_TOKENIZER}, and tokenizer.frame to what they "
                    "have: eos, bos, both or none."
                )
        elif len(sample):
            runs = chain([sample], self._following(number, len(sample)))
            if not any(len(self._marks(tokens)) for tokens in runs):
                raise self._no_mark(shard.file)
        body = sample[~np.isin(sample, frame.before + frame.after)]
        decoder = Decoder(self.vocabulary.tokenizer_json)
        (text,) = decoder.decode_many(as_binary(body, np.array([0, len(body)])), dtype)
        return replace(self, bytes_per_token=len(text.as_py().encode()) / max(1, len(sample)))

    def read(self, piece: Slice) -> Iterator[StoredDocuments]:
        shard = self._open(number := self._numbers[piece.file.entry.uri])
        start, stop = shard.token_at(piece.start), shard.token_at(piece.stop)
        with _explaining(piece.file):
            if start < stop:
                yield from (
                    self._indexed(shard, start, stop) if shard.index else self._marked(number, start, stop)
                )

    def document(self, file: SourceFile, row: int) -> StoredDocuments | None:
        """Return the document that has this `row`, in a table of its own."""
        shard = self._open(number := self._numbers[file.entry.uri])
        with _explaining(file):
            if shard.index:
                return next(self._numbered(shard, row, row + 1)) if 0 <= row < shard.index.count else None
            return next(self._marked(number, row, row + 1), None) if 0 <= row < shard.tokens else None

    def _indexed(self, shard: _OpenShard, start: int, stop: int) -> Iterator[StoredDocuments]:
        index = shard.index
        assert index
        first, end = (bisect_left(range(index.count), at, key=index.start_of) for at in (start, stop))
        return self._numbered(shard, first, index.count if stop == shard.tokens else end)

    def _numbered(self, shard: _OpenShard, first: int, end: int) -> Iterator[StoredDocuments]:
        index = shard.index
        assert index
        if first == end:
            return
        bounds = index.bounds(first, end)
        if (np.diff(bounds) < 0).any() or not 0 <= bounds[0] <= bounds[-1] <= shard.tokens:
            raise ValueError("the documents of its index are out of order")
        for rows in cut_by_weight(np.diff(bounds), TOKENS_IN_A_TABLE):
            own, low, high = bounds[rows.start : rows.stop + 1], first + rows.start, first + rows.stop
            tokens = self._tokens(shard, int(own[0]), int(own[-1]))
            found = self._as_documents(
                shard, tokens, own - own[0], np.arange(low, high), index.ids(low, high)
            )
            yield self._as_conversations(shard, found, own) if self.loss_masks else found

    def _as_conversations(self, shard: _OpenShard, found: StoredDocuments, bounds: Int64s) -> StoredDocuments:
        """They have no frame to show that they are whole. But a tool may cut one where a file is full."""
        number = self._numbers[shard.file.entry.uri]
        is_cut = (bounds[:-1] == 0) & self._ends_within_a_document(number - 1)
        is_cut |= (bounds[1:] == shard.tokens) & self._ends_within_a_document(number)
        columns = {
            "loss_mask": as_binary(
                self._loss_mask(shard, int(bounds[0]), int(bounds[-1])), bounds - bounds[0]
            ),
            "is_whole": ~is_cut,
            IS_CONVERSATION: np.ones(len(is_cut), np.bool_),
        }
        return found._replace(table=with_columns(found.table, columns))

    def _ends_within_a_document(self, number: int) -> bool:
        if not (after := self.vocabulary.frame.after) or not 0 <= number < len(self.files) - 1:
            return False
        shard = self._open(number)
        return shard.tokens > 0 and int(self._tokens(shard, shard.tokens - 1, shard.tokens)[0]) != after[-1]

    def _loss_mask(self, shard: _OpenShard, start: int, stop: int) -> Flags:
        entry = self.loss_masks[self._numbers[shard.file.entry.uri]]
        values = np.frombuffer(storage.read(entry.uri, start, stop) if start < stop else b"", np.uint8)
        if entry.size != shard.tokens or len(values) != stop - start or values.max(initial=0) > 1:
            raise UserError(
                f"{storage.shown(entry.uri)} is not a loss mask of {shard.file.shown}, which would be "
                f"a byte, 0 or 1, for each of its {shard.tokens:,} tokens. Fetch both again."
            )
        return values.view(np.bool_)

    def _marked(self, number: int, start: int, stop: int) -> Iterator[StoredDocuments]:
        """A document belongs to the range in which it begins."""
        shard = self._open(number)
        for low in range(start, stop, TOKENS_IN_A_TABLE):
            tokens = self._tokens(shard, low, high := min(stop, low + TOKENS_IN_A_TABLE))
            marks = self._marks(tokens)
            starts = marks[marks < len(tokens)]
            if self._begins_a_document(number, low):
                starts = np.union1d(starts, [0])
            if not len(starts):
                continue
            if len(tokens) not in marks:
                tokens = np.concatenate([tokens, *self._rest_of_document(number, high)])
            ids = pa.nulls(len(starts), pa.string())
            yield self._as_documents(shard, tokens, np.r_[starts, len(tokens)], low + starts, ids)

    def _marks(self, tokens: Tokens) -> Int64s:
        """Return where these tokens show that a document begins."""
        frame = self.vocabulary.frame
        if frame.after:
            return np.flatnonzero(tokens == frame.after[-1]) + 1
        return np.flatnonzero(tokens == frame.before[0])

    def _begins_a_document(self, number: int, position: int) -> bool:
        """Whether what comes before this token says so."""
        while not position and number and not self.indexes[number - 1]:
            position = self._open(number := number - 1).tokens
        return not position or 1 in self._marks(self._tokens(self._open(number), position - 1, position))

    def _rest_of_document(self, number: int, position: int) -> Iterator[Tokens]:
        for tokens in self._following(number, position):
            if len(marks := self._marks(tokens)):
                yield tokens[: marks[0]]
                return
            yield tokens

    def _following(self, number: int, position: int) -> Iterator[Tokens]:
        """Yield the stream's tokens from here, in growing runs, as far as one document may reach."""
        first, room, step = self.files[number], self.most_document_bytes, FIRST_LOOK_AHEAD
        while number < len(self.files) and not self.indexes[number]:
            if position == (shard := self._open(number)).tokens:
                number, position = number + 1, 0
                continue
            if room < 0:
                raise self._no_mark(first)
            yield (tokens := self._tokens(shard, position, min(shard.tokens, position + step)))
            position, room, step = (
                position + len(tokens),
                room - tokens.nbytes,
                min(2 * step, TOKENS_IN_A_TABLE),
            )

    def _no_mark(self, file: SourceFile) -> UserError:
        frame = self.vocabulary.frame
        return UserError(
            f"{file.shown} does not seem to hold the id {(frame.after[-1:] or frame.before)[0]}, which marks "
            f"a document. {_CHECK_THE_TOKENIZER}, or name their token with tokenizer.eos. If a document "
            "is that long, raise source.max_document_bytes."
        )

    def _as_documents(
        self, shard: _OpenShard, tokens: Tokens, bounds: Int64s, rows: Int64s, ids: pa.Array
    ) -> StoredDocuments:
        documents = as_binary(tokens, bounds)
        columns = {
            "file": pa.repeat(shard.file.name, len(rows)),
            "row": rows,
            "id": ids,
            "source": pa.nulls(len(rows), pa.string()),
            "ids": documents,
            "is_whole": self.vocabulary.frame.surrounds(documents, self._dtype) | (np.diff(bounds) == 0),
            **dict.fromkeys(("is_repeat", IS_CONVERSATION), np.zeros(len(rows), np.bool_)),
        }
        return StoredDocuments(
            pa.table(columns), self._dtype, int(bounds[-1] - bounds[0]) * shard.dtype.itemsize
        )

    def _tokens(self, shard: _OpenShard, start: int, stop: int) -> Tokens:
        low, high = (shard.header_bytes + at * shard.dtype.itemsize for at in (start, stop))
        with _explaining(shard.file):
            tokens = np.frombuffer(
                storage.read(shard.file.entry.uri, low, high) if low < high else b"", shard.dtype
            )
            if len(tokens) != stop - start:
                raise ValueError("it has been cut off")
        limit, is_signed = self.vocabulary.id_limit, shard.dtype.kind == "i"
        if int(tokens.max(initial=0)) >= limit or (is_signed and tokens.min(initial=0) < 0):
            at = int(np.argmax((tokens >= limit) | (tokens < 0)))
            raise UserError(
                f"Token {start + at:,} of {shard.file.shown}, read as {shard.dtype.name}, is {tokens[at]}, "
                f"but the tokenizer's ids end at {limit - 1}. {_CHECK_THE_TOKENIZER}. Check source.format."
            )
        return tokens.astype(self._dtype, copy=False)

    @property
    def _dtype(self) -> str:
        return narrowest_dtype(self.vocabulary.id_limit).name

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {file.entry.uri: number for number, file in enumerate(self.files)}

    @cached_property
    def _open(self) -> Callable[[int], _OpenShard]:
        return lru_cache(OPEN_SHARDS)(self._open_shard)

    def _open_shard(self, number: int) -> _OpenShard:
        file, entry = self.files[number], self.indexes[number]
        format_ = FOREIGN_FORMATS[file.format]
        with _explaining(file):
            header_bytes, dtype, stated = _extent_of(file)
            size = file.entry.size - header_bytes
            if index := format_.open_index(entry) if entry and format_.open_index else None:
                if index.start_of(0):
                    raise ValueError("its index leaves out its first tokens")
                stated = index.start_of(index.count)
                dtype = index.dtype or ("<u4" if size == 4 * stated else "<u2")
            width = np.dtype(dtype := dtype or self.plain_dtype).itemsize
            if size != (size // width if stated is None else stated) * width:
                expected = "whole" if stated is None else f"the {stated:,}"
                raise ValueError(f"its {size:,} bytes are not {expected} tokens of {np.dtype(dtype).name}")
        return _OpenShard(file, header_bytes, np.dtype(dtype), size // width, index)


@contextmanager
def _explaining(file: SourceFile) -> Iterator[None]:
    with file.explain_read_errors():
        try:
            yield
        except (ValueError, EOFError, zlib.error) as error:
            file.check_unchanged()
            remedy = "" if "source.format" in str(error) else " Fetch it again, or check source.format."
            raise UserError(f"{file.shown} cannot be read as {file.format}: {error}.{remedy}") from None


def _head(file: SourceFile) -> bytes:
    return (
        bytes(storage.read(file.entry.uri, 0, min(HEAD_BYTES, file.entry.size))) if file.entry.size else b""
    )


def _extent_of(file: SourceFile) -> TokenExtent:
    with _explaining(file):
        return FOREIGN_FORMATS[file.format].extent(_head(file))


def _find_index(file: SourceFile) -> storage.Entry | None:
    format_ = FOREIGN_FORMATS[file.format]
    uri = file.entry.uri.removesuffix(format_.suffix) + (format_.index_suffix or "")
    entry = storage.stat(uri) if format_.index_suffix else None
    if format_.needs_index and not entry:
        raise UserError(
            f"{storage.shown(uri)} is missing. Put it beside its shard, or set source.format=raw to find the "
            "documents by their end token."
        )
    return entry


def _find_loss_masks(
    files: Sequence[SourceFile], indexes: Sequence[storage.Entry | None]
) -> list[storage.Entry]:
    def find(file: SourceFile) -> storage.Entry | None:
        return next(filter(None, map(storage.stat, loss_mask_files(file.entry.uri))), None)

    if not any(found := list(map_ahead(find, files, REQUESTS_AT_ONCE))):
        return []
    for file, loss_mask, index in zip(files, found, indexes, strict=True):
        if not loss_mask:
            raise UserError(
                f"{file.shown} has no file of loss masks beside it, and other shards have. Put it there, or "
                "make the shards of plain text another source of a mixture."
            )
        if not index:
            raise UserError(
                f"{file.shown} has loss masks, and an end token may not end each of its conversations. Set "
                "source.format=olmo, and put the .csv.gz that lists them beside it."
            )
    return [each for each in found if each]


def _guess_dtype(file: SourceFile, id_limit: int) -> str:
    """Ids that fit 16 bits may be stored in 32. Then every second half is zero, which no text gives."""
    with _explaining(file):
        head = _head(file)
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    is_wide = id_limit > 1 << 16 or (file.entry.size % 4 == 0 and not halves[1::2].any())
    return "<u4" if is_wide else "<u2"

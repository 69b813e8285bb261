"""One shard that another tool wrote: the files beside it, the width of its ids, and ranges of its tokens."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from prep import storage
from prep.arrays import Flags, Tokens
from prep.errors import UserError
from prep.formats.foreign import FOREIGN_FORMATS, HEAD_BYTES, DocumentBounds, TokenExtent, loss_mask_files
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.parts.part import narrowest_dtype
from prep.sources.files import SourceFile
from prep.threads import map_ahead

CHECK_THE_TOKENIZER = "Set source.tokenizer, or else tokenizer.name, to the tokenizer that wrote these shards"


@dataclass(frozen=True)
class ForeignShard:
    file: SourceFile
    header_bytes: int
    dtype: np.dtype[np.uint32]
    tokens: int
    index: DocumentBounds | None
    id_limit: int

    @classmethod
    def open(
        cls, file: SourceFile, index_entry: storage.Entry | None, plain_dtype: str, id_limit: int
    ) -> "ForeignShard":
        """`plain_dtype` is the type of the tokens if neither the header nor the index states it."""
        format_ = FOREIGN_FORMATS[file.format]
        with explaining_faults(file):
            header_bytes, dtype, stated = extent_of(file)
            size = file.entry.size - header_bytes
            if index := format_.open_index(index_entry) if index_entry and format_.open_index else None:
                if index.start_of(0):
                    raise ValueError("its index leaves out its first tokens")
                stated = index.start_of(index.count)
                dtype = index.dtype or ("<u4" if size == 4 * stated else "<u2")
            width = np.dtype(dtype := dtype or plain_dtype).itemsize
            if size != (size // width if stated is None else stated) * width:
                expected = "whole" if stated is None else f"the {stated:,}"
                raise ValueError(f"its {size:,} bytes are not {expected} tokens of {np.dtype(dtype).name}")
        return cls(file, header_bytes, np.dtype(dtype), size // width, index, id_limit)

    def token_at(self, byte: int) -> int:
        return max(0, byte - self.header_bytes) // self.dtype.itemsize

    def read(self, start: int, stop: int) -> Tokens:
        """Return tokens in the type that parts store. Raise at an id that the tokenizer does not have."""
        low, high = (self.header_bytes + at * self.dtype.itemsize for at in (start, stop))
        with explaining_faults(self.file):
            data = storage.read(self.file.entry.uri, low, high) if low < high else b""
            if len(tokens := np.frombuffer(data, self.dtype)) != stop - start:
                raise ValueError("it has been cut off")
        limit, is_signed = self.id_limit, self.dtype.kind == "i"
        if int(tokens.max(initial=0)) >= limit or (is_signed and tokens.min(initial=0) < 0):
            at = int(np.argmax((tokens >= limit) | (tokens < 0)))
            raise UserError(
                f"Token {start + at:,} of {self.file.shown}, read as {self.dtype.name}, is {tokens[at]}, "
                f"but the tokenizer's ids end at {limit - 1}. {CHECK_THE_TOKENIZER}. Check source.format."
            )
        return tokens.astype(narrowest_dtype(limit).name, copy=False)

    def read_loss_mask(self, entry: storage.Entry, start: int, stop: int) -> Flags:
        values = np.frombuffer(storage.read(entry.uri, start, stop) if start < stop else b"", np.uint8)
        if entry.size != self.tokens or len(values) != stop - start or values.max(initial=0) > 1:
            raise UserError(
                f"{storage.shown(entry.uri)} is not a loss mask of {self.file.shown}, which would be "
                f"a byte, 0 or 1, for each of its {self.tokens:,} tokens. Fetch both again."
            )
        return values.view(np.bool_)


@contextmanager
def explaining_faults(file: SourceFile) -> Iterator[None]:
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


def extent_of(file: SourceFile) -> TokenExtent:
    with explaining_faults(file):
        return FOREIGN_FORMATS[file.format].extent(_head(file))


def find_index(file: SourceFile) -> storage.Entry | None:
    format_ = FOREIGN_FORMATS[file.format]
    uri = file.entry.uri.removesuffix(format_.suffix) + (format_.index_suffix or "")
    entry = storage.stat(uri) if format_.index_suffix else None
    if format_.needs_index and not entry:
        raise UserError(
            f"{storage.shown(uri)} is missing. Put it beside its shard, or set source.format=raw to find the "
            "documents by their end token."
        )
    return entry


def find_loss_masks(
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


def guess_dtype(file: SourceFile, id_limit: int) -> str:
    """Ids that fit 16 bits may be stored in 32. Then every second half is zero, which no text gives."""
    with explaining_faults(file):
        head = _head(file)
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    is_wide = id_limit > 1 << 16 or (file.entry.size % 4 == 0 and not halves[1::2].any())
    return "<u4" if is_wide else "<u2"

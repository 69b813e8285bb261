"""What every engine does: it takes Arrow text, and returns flat ids with notes on anything unusual."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Int64s, as_binary, string_buffers
from prep.errors import JobError, KernelFaultError, UserError
from prep.tokenizer.markup import MarkupBatch

UInt8s = NDArray[np.uint8]
UInt32s = NDArray[np.uint32]

_COUNTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Encoded:
    tokens: UInt32s
    """The ids of all documents, end to end, without the tokens that frame a document."""
    lengths: Int64s
    """The number of ids in each document."""
    notes: Mapping[str, Int64s] = field(default_factory=dict)
    """Unusual things to tell the user: by name, a count for each document. Every engine gives the same."""
    reference_bytes: int = 0
    """How much of the text the reference encoded, rather than the kernel."""
    loss_mask: UInt8s | None = None
    """For markup: a byte for each token, which is 1 if it overlaps a trained range."""


class Engine(Protocol):
    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        """Encode valid UTF-8 with no nulls. With `control`, the text of a special token gets its id."""
        ...

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        """Encode as with `control`, except in the literal ranges, and also return the loss mask."""
        ...


class DocumentError(Exception):
    """An error about one document of a batch. The caller knows its file and row."""

    def __init__(self, message: str, document: int) -> None:
        super().__init__(message, document)
        self.document = document
        """Its index in the batch."""

    def __str__(self) -> str:
        return str(self.args[0])

    def at(self, place: str) -> Exception:
        return (UserError if isinstance(self, UserError) else JobError)(f"{place}: {self}")


class Mismatch(DocumentError, KernelFaultError):  # noqa: N818
    """The kernel and the reference gave different ids."""

    def at(self, place: str) -> Exception:
        return KernelFaultError(f"{place}: {self}")


class UnencodableError(DocumentError, UserError):
    """The reference fails on the document, or would need too much memory."""


@contextmanager
def renumbering(documents: Sequence[int] | Int64s) -> Iterator[None]:
    """For a call that encodes only these documents of a batch: give its error the index in the batch."""
    try:
        yield
    except DocumentError as error:
        error.document = int(documents[error.document])
        raise


def as_texts(documents: Sequence[str]) -> pa.LargeStringArray:
    """Like `pa.array`, which would import pandas and so add a third of a second to the start."""
    encoded = [document.encode() for document in documents]
    return split_text(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))


def split_text(text: UInt8s, offsets: Int64s) -> pa.LargeStringArray:
    """Undo `joined_text`, without copying the text."""
    return as_binary(text, offsets).view(pa.large_string())


def joined_text(texts: pa.LargeStringArray) -> tuple[UInt8s, Int64s]:
    """Return the documents' bytes end to end, without copying them, and each document's offset in them."""
    if not pa.types.is_large_string(texts.type):
        raise TypeError(f"An engine takes large_string, not {texts.type}.")
    offsets, data = string_buffers(texts)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]


def take_notes(
    texts: pa.LargeStringArray, encoded: Encoded, control_ids: Collection[int], lost_bytes: Collection[int]
) -> dict[str, Int64s]:
    """Count each document's `control_ids` and `lost_bytes`. Counts that are all zero are left out."""
    text, offsets = joined_text(texts)
    notes = {
        "control_ids_in_text": count_by_document(control_ids, encoded.tokens, np.cumsum(encoded.lengths)),
        "bytes_without_token": count_by_document(lost_bytes, text, offsets[1:]),
    }
    return {name: counts for name, counts in notes.items() if counts.any()}


def count_by_document(wanted: Collection[int], values: UInt8s | UInt32s, ends: Int64s) -> Int64s:
    counts = np.zeros(len(ends), np.int64)
    if wanted:
        is_wanted = np.zeros(max(wanted) + 2, np.bool_)
        is_wanted[list(wanted)] = True
        for start in range(0, len(values), _COUNTED_AT_ONCE):
            found = np.flatnonzero(is_wanted.take(values[start : start + _COUNTED_AT_ONCE], mode="clip"))
            np.add.at(counts, np.searchsorted(ends, start + found, side="right"), 1)
    return counts

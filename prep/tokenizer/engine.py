"""What every engine does: Arrow text in, flat ids out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import string_buffers
from prep.errors import JobError


@dataclass(frozen=True)
class Encoded:
    tokens: NDArray[np.uint32]
    """The ids of all documents, end to end, with no frame."""
    lengths: NDArray[np.int64]
    """The number of ids in each document."""
    notes: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """Oddities that the user should hear of: by name, a count for each document. Alike in every engine."""
    reference_bytes: int = 0
    """How much of the text the reference encoded, rather than the kernel."""


class Engine(Protocol):
    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        """Encode valid UTF-8 with no nulls. With `control`, text that spells a special token gets its id."""
        ...


class Mismatch(JobError):  # noqa: N818
    """The kernel and the reference gave different ids for a document of a batch."""

    def __init__(self, message: str, document: int) -> None:
        super().__init__(message, document)
        self.document = document
        """Its index in the batch."""

    def __str__(self) -> str:
        return str(self.args[0])


def as_texts(documents: Sequence[str]) -> pa.LargeStringArray:
    """`pa.array` would import pandas, which adds a third of a second to the start."""
    spelt = [document.encode() for document in documents]
    offsets = np.cumsum([0, *map(len, spelt)])
    return pa.LargeStringArray.from_buffers(len(spelt), pa.py_buffer(offsets), pa.py_buffer(b"".join(spelt)))


def joined_text(texts: pa.LargeStringArray) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the documents' bytes end to end, not copied, and the offsets that bound each in them."""
    if not pa.types.is_large_string(texts.type):
        raise TypeError(f"An engine takes large_string, not {texts.type}.")
    offsets, data = string_buffers(texts)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]

"""The ids around each document, such as its end token: finding them, taking them off and putting them on."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, flags


@dataclass(frozen=True)
class FrameIds:
    """Its methods take one byte string for each document, which holds ids of the type `dtype`."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)

    def surrounds(self, documents: pa.LargeBinaryArray, dtype: str) -> Flags:
        before, after = self._as_bytes(dtype)
        is_long_enough: Flags = np.asarray(pc.binary_length(documents)) >= len(before) + len(after)
        return (
            is_long_enough & flags(pc.starts_with(documents, before)) & flags(pc.ends_with(documents, after))
        )

    def strip(
        self, documents: pa.LargeBinaryArray, dtype: str, is_conversation: Flags | None = None
    ) -> pa.LargeBinaryArray:
        """A document that was cut may lack either side, and loses only what it has.

        A conversation loses nothing: what looks like a frame there is its template's.
        """
        before, after = self._as_bytes(dtype)
        is_framed = True if is_conversation is None else ~is_conversation
        if before:
            rest = pc.binary_replace_slice(documents, 0, len(before), b"")
            documents = _where(flags(pc.starts_with(documents, before)) & is_framed, rest, documents)
        if after:
            rest = pc.binary_slice(documents, 0, -len(after))
            documents = _where(flags(pc.ends_with(documents, after)) & is_framed, rest, documents)
        return documents

    def add(self, documents: pa.LargeBinaryArray, dtype: str) -> pa.LargeBinaryArray:
        before, after, nothing = (
            pa.scalar(each, pa.large_binary()) for each in (*self._as_bytes(dtype), b"")
        )
        return pc.binary_join_element_wise(before, documents, after, nothing)

    def _as_bytes(self, dtype: str) -> tuple[bytes, bytes]:
        return np.array(self.before, dtype).tobytes(), np.array(self.after, dtype).tobytes()


def _where(condition: Flags, then: pa.Array, otherwise: pa.Array) -> pa.Array:
    return then if condition.all() else pc.if_else(condition, then, otherwise)

"""The packed parquet that Megatron-Bridge fine-tunes on. It pads each batch itself, so no row is padded."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import Flags, offsets_of
from prep.formats.format import Chunk, Contents, ShardShape
from prep.formats.parquet import ParquetRows, list_lengths, list_values

STARTS = "seq_start_id"
"""Where each document begins in its row."""
SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), STARTS: pa.list_(pa.int32())}
)


class MegatronBridge(ParquetRows):
    """Its `loss_mask` tells whether the *next* token is trained, so each document's ends with 0."""

    short_rows = "ragged"
    version = 4
    by_document = (STARTS,)
    loss_column = "loss_mask"
    trains_first_token = False

    def schema(self, shape: ShardShape) -> pa.Schema:
        return SCHEMA

    def values(self, shape: ShardShape, chunk: Chunk) -> list[NDArray[Any]]:
        bounds = offsets_of(chunk.contents.lengths if chunk.contents else chunk.lengths)
        is_next_trained = np.ones(len(chunk.tokens), np.int8)
        if chunk.loss_mask is not None:
            is_next_trained[:-1] = chunk.loss_mask[1:]
        is_next_trained[bounds[1:] - 1] = 0
        row_starts, starts = offsets_of(chunk.lengths), bounds[:-1]
        in_row = starts - row_starts[np.searchsorted(row_starts, starts, "right") - 1]
        return [chunk.tokens, is_next_trained, in_row.astype(np.int32)]

    def loss_mask_in(self, values: NDArray[Any]) -> Flags:
        return np.roll(values.astype(np.bool_), 1)

    def packed_contents(self, shape: ShardShape, rows: pa.Table, first_row: int) -> Contents:
        row_bounds = offsets_of(list_lengths(rows["input_ids"]))
        starts = list_values(rows[STARTS]) + np.repeat(row_bounds[:-1], list_lengths(rows[STARTS]))
        lengths = np.diff(starts, append=row_bounds[-1])
        if not (lengths > 0).all() or not np.isin(row_bounds[:-1], starts).all():
            raise ValueError(f"it has a row whose {STARTS} do not rise from 0 to less than its length")
        return Contents.of_documents(lengths)

"""The columns that TRL's `SFTTrainer` keeps. It pads each batch itself, so no row is padded."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.arrays import offsets_of
from prep.formats.format import Chunk, Contents, ShardShape
from prep.formats.parquet import ParquetRows, labels_of, list_lengths, list_values

SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())})
LENGTHS = pa.field("seq_lengths", pa.list_(pa.int32()))
"""The lengths of a packed row's documents. TRL derives the positions from them."""


class Trl(ParquetRows):
    short_rows = "ragged"
    version = 2
    by_document = (LENGTHS.name,)

    def schema(self, shape: ShardShape) -> pa.Schema:
        return SCHEMA.append(LENGTHS) if shape.row_fill else SCHEMA

    def values(self, shape: ShardShape, chunk: Chunk) -> list[NDArray[Any]]:
        if shape.row_fill and chunk.contents:
            return [chunk.tokens, labels_of(chunk), chunk.contents.lengths.astype(np.int32)]
        return [chunk.tokens, labels_of(chunk)]

    def packed_contents(self, shape: ShardShape, rows: pa.Table, first_row: int) -> Contents:
        lengths, firsts = list_values(rows[LENGTHS.name]), offsets_of(list_lengths(rows[LENGTHS.name]))
        if not (lengths > 0).all():
            raise ValueError(f"it has {LENGTHS.name} that are not above 0")
        if (differs := np.diff(offsets_of(lengths)[firsts]) != list_lengths(rows["input_ids"])).any():
            row = first_row + differs.argmax()
            raise ValueError(f"the {LENGTHS.name} of its row {row:,} do not add up to its length")
        return Contents.of_documents(lengths)

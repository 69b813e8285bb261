"""For transforms that judge one record at a time: its value in, and its reason and detail out."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import with_columns
from prep.records import Records


class DropVerdict(NamedTuple):
    reason: str
    detail: str


def kept_values(records: Records, column: str) -> list[str | None]:
    """Return a value for each record, and None for one that is already dropped."""
    values = records[column]
    if records["reason"].null_count < len(records):
        values = pc.if_else(records["reason"].is_null(), values, None)
    return list(values.to_pylist())


def with_verdicts(records: Records, verdicts: Sequence[DropVerdict | None]) -> Records:
    """Drop each record that has a verdict. The first reason that a record gets is the one it keeps."""
    if not any(verdicts):
        return records
    reasons, details = zip(*(each or (None, None) for each in verdicts), strict=True)
    kept = records["reason"].is_null()
    new = {"reason": pa.array(reasons, pa.string()), "detail": pa.array(details, pa.string())}
    return with_columns(records, {name: pc.if_else(kept, new[name], records[name]) for name in new})

"""Finds the most copied documents and a few pairs of near-duplicates, for the report."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import concat, with_columns
from prep.parts.funnel import DEDUP, EXCERPT_BYTES, STEP
from prep.plan.trail import Trail, UsedPart
from prep.publish.examples import DocumentReader
from prep.records import DUPLICATE
from prep.report.copies import COMPARED_BYTES, CopiedDocument, Copies
from prep.report.funnel import Example
from prep.shape.matches import ORIGINAL_PART, ORIGINAL_RECORD
from prep.threads import map_ahead

MOST_PARTS_READ, MOST_RECORDS_READ = 100, 2_000_000
"""The driver reads the tables. Of a larger job, it takes an evenly spaced sample."""
PARTS_AT_ONCE = 8
PAIRS_SHOWN, DOCUMENTS_SHOWN = 4, 10


def find_copies_to_show(trails: Sequence[Trail], read: DocumentReader) -> Copies | None:
    def copies_in(part: UsedPart) -> pa.Table:
        rows = part.dropped(read.work.records(part.name)).filter(pc.field(STEP) == DEDUP)
        rows = with_columns(rows, {"is_exact": pc.equal(rows["reason"], DUPLICATE)})
        return rows.select(
            ["id", "file", "row", "record", "is_exact", "detail", ORIGINAL_PART, ORIGINAL_RECORD]
        )

    def original_of(copy: dict[str, Any], most_bytes: int) -> Example:
        excerpt = read(copy[ORIGINAL_PART], copy[ORIGINAL_RECORD], most_bytes)
        return Example.of(orjson.loads(copy["detail"]) | {"detail": None}, excerpt)

    if not (parts := [part for trail in trails for part in trail.parts_with_copies]):
        return None
    step = max(len(parts) / MOST_PARTS_READ, sum(part.records for part in parts) / MOST_RECORDS_READ)
    sample = parts[:: math.ceil(step)]
    tables = list(map_ahead(copies_in, sample, PARTS_AT_ONCE))

    by_original = concat(tables).group_by(["detail", ORIGINAL_PART, ORIGINAL_RECORD], use_threads=False)
    counts = by_original.aggregate([("is_exact", "count"), ("is_exact", "sum")])
    most_copied = [
        CopiedDocument(original_of(each, EXCERPT_BYTES), each["is_exact_count"], each["is_exact_sum"])
        for each in counts.sort_by([("is_exact_count", "descending")])[:DOCUMENTS_SHOWN].to_pylist()
    ]

    near = [
        [(part, row) for row in table.filter(~pc.field("is_exact"))[: 4 * PAIRS_SHOWN].to_pylist()]
        for part, table in zip(sample, tables, strict=True)
    ]
    one_for_an_original: dict[str, tuple[UsedPart, dict[str, Any]]] = {}
    for part, row in (each for turn in zip_longest(*near) for each in turn if each):
        one_for_an_original.setdefault(row["detail"], (part, row))
    pairs = [
        (original_of(row, COMPARED_BYTES), Example.of(row, read(part.name, row["record"], COMPARED_BYTES)))
        for part, row in list(one_for_an_original.values())[:PAIRS_SHOWN]
    ]
    total = sum(times for trail in trails for (by, _), times in trail.funnel.dropped.items() if by == DEDUP)
    return Copies(total, sum(map(len, tables)), most_copied, pairs)

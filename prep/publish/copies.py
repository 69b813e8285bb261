"""Finds the most copied documents and a few pairs of near-duplicates, for the report."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import concat, flags, with_columns
from prep.parts.funnel import DEDUP, EXCERPT_BYTES, STEP
from prep.plan.drop_log import DropLog, UsedPart
from prep.publish.examples import DocumentReader
from prep.records import DUPLICATE
from prep.report.copies import COMPARED_BYTES, CopiedDocument, Copies
from prep.report.funnel import Example
from prep.shape.matches import ORIGINAL_PART, ORIGINAL_RECORD
from prep.threads import map_ahead

MOST_PARTS_READ, MOST_RECORDS_READ = 100, 2_000_000
"""The driver reads the tables. Of a larger job, it takes an evenly spaced sample."""
PARTS_AT_ONCE = 2
PLACE, ORIGINAL = ["id", "file", "row"], ["detail", ORIGINAL_PART, ORIGINAL_RECORD]
PAIRS_SHOWN, DOCUMENTS_SHOWN = 4, 10


def find_copies_to_show(drop_logs: Sequence[DropLog], read: DocumentReader) -> Copies | None:
    def sum_up(part: UsedPart) -> tuple[pa.Table, list[tuple[UsedPart, dict[str, Any]]]]:
        """Return how often the part copies each original, and its first few near-duplicates."""
        records = read.work.records(part.name).select([*PLACE, "reason", STEP, *ORIGINAL])[: part.records]
        rows = with_columns(records, {"record": np.arange(len(records))})
        is_copy, is_near = pc.equal(rows[STEP], DEDUP), pc.not_equal(rows["reason"], DUPLICATE)
        near = rows.take(np.flatnonzero(flags(pc.and_(is_copy, is_near)))[: 4 * PAIRS_SHOWN]).to_pylist()
        rows = with_columns(rows.select(ORIGINAL), {"all": is_copy, "near": is_near})
        counts = _totals(rows.filter(is_copy))
        return counts, [(part, row | {"row": row["row"] + part.first_row}) for row in near]

    def original_of(copy: dict[str, Any], most_bytes: int) -> Example:
        excerpt = read(copy[ORIGINAL_PART], copy[ORIGINAL_RECORD], most_bytes)
        return Example.of(orjson.loads(copy["detail"]) | {"detail": None}, excerpt)

    if not (parts := [part for drop_log in drop_logs for part in drop_log.parts_with_copies]):
        return None
    step = max(len(parts) / MOST_PARTS_READ, sum(part.records for part in parts) / MOST_RECORDS_READ)
    sample = parts[:: math.ceil(step)]
    tables, near = zip(*map_ahead(sum_up, sample, PARTS_AT_ONCE), strict=True)

    counts = _totals(concat(tables))
    most_copied = [
        CopiedDocument(original_of(each, EXCERPT_BYTES), each["all"], each["all"] - each["near"])
        for each in counts.take(
            pc.sort_indices(counts, [("all", "descending")])[:DOCUMENTS_SHOWN]
        ).to_pylist()
    ]

    one_for_an_original: dict[str, tuple[UsedPart, dict[str, Any]]] = {}
    for part, row in (each for turn in zip_longest(*near) for each in turn if each):
        one_for_an_original.setdefault(row["detail"], (part, row))
    pairs = [
        (original_of(row, COMPARED_BYTES), Example.of(row, read(part.name, row["record"], COMPARED_BYTES)))
        for part, row in list(one_for_an_original.values())[:PAIRS_SHOWN]
    ]
    total = sum(
        times for drop_log in drop_logs for (by, _), times in drop_log.funnel.dropped.items() if by == DEDUP
    )
    return Copies(total, pc.sum(counts["all"]).as_py(), most_copied, pairs)


def _totals(rows: pa.Table) -> pa.Table:
    sums = rows.group_by(ORIGINAL, use_threads=False).aggregate([("all", "sum"), ("near", "sum")])
    return sums.rename_columns({"all_sum": "all", "near_sum": "near"})

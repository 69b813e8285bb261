"""Finds a few dropped documents for each reason, for the report. It reads a few parts' tables for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow.compute as pc

from prep.arrays import from_binary, offsets_of
from prep.parts.funnel import AFTER, BUDGET, DEDUP, ENTERED, EXAMPLES, EXCERPT_BYTES, PACK, STEP
from prep.parts.part import Part
from prep.parts.spans import Segments
from prep.parts.workspace import Workspace
from prep.plan.drop_log import DropLog, UsedPart
from prep.records import IDS, TEXT
from prep.report.funnel import Example
from prep.threads import map_ahead
from prep.tokenizer.spec import TokenizerSpec

MOST_REASONS_SHOWN = 40
REASONS_AT_ONCE = 4


@dataclass(frozen=True)
class DocumentReader:
    """Reads the start of a document that was tokenized, whether or not a later step has dropped it."""

    work: Workspace
    tokenizer: TokenizerSpec
    decode: Callable[[Sequence[int]], str]

    def __call__(self, part_name: str, record: int, most_bytes: int = EXCERPT_BYTES) -> bytes:
        # A later table over the same payloads counts no tokens for a duplicate, so open the first one.
        part = Part.open(self.work.open(part_name).uri)
        before, after = len(self.tokenizer.before), len(self.tokenizer.after)
        start = offsets_of(part.lengths)[record] + before
        length = min(part.lengths[record] - before - after, most_bytes)
        segment = Segments(*(np.array([each]) for each in (record, 0, before, length, start, 0)))
        if TEXT in part.payloads:
            return bytes(part.read(segment, TEXT)[TEXT][0].as_py()[:most_bytes])
        ids = from_binary(part.read(segment, IDS)[IDS], np.dtype(self.work.dtype))
        return self.decode(ids.tolist()).encode()[:most_bytes]


def find_examples(drop_log: DropLog, read: DocumentReader) -> dict[tuple[str, str], list[Example]]:
    """Return them by step and reason, for the commonest reasons."""
    reasons = [key for key, _ in drop_log.funnel.dropped.most_common(MOST_REASONS_SHOWN)]
    return dict(
        zip(reasons, map_ahead(partial(_examples, drop_log, read), reasons, REASONS_AT_ONCE), strict=True)
    )


def _examples(drop_log: DropLog, read: DocumentReader, key: tuple[str, str]) -> list[Example]:
    step, reason = key

    def candidates(part: UsedPart) -> list[tuple[UsedPart, dict[str, Any]]]:
        rows = part.dropped(read.work.records(part.name))
        rows = rows.filter((pc.field(STEP) == step) & (pc.field("reason") == reason))
        if ENTERED in rows.column_names:  # Only some have an excerpt.
            rows = rows.take(pc.sort_indices(rows[ENTERED].is_null()))
        return [(part, row) for row in rows.slice(0, EXAMPLES).to_pylist()]

    in_turns = zip_longest(*map(candidates, drop_log.example_parts(step, reason)))
    chosen = [each for turn in in_turns for each in turn if each][:EXAMPLES]
    was_encoded = step in (AFTER, DEDUP, BUDGET, PACK)
    return [
        Example.of(row, read(part.name, row["record"]) if was_encoded else row[ENTERED])
        for part, row in chosen
    ]

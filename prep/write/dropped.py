"""Writes the files of `output.dropped`. Like shards, they depend on the recipe and the input alone."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import concat, regroup, with_columns
from prep.encode.blocks import RECORD_WEIGHT, weights_of
from prep.encode.texts import RANK, read_texts
from prep.filenames import dropped_name
from prep.fingerprint import fingerprint
from prep.formats.parquet import parquet_writer
from prep.output.dropped import ENCODING, SAMPLE_SIZE, dropped_schema
from prep.output.files import Destination, OutputFiles
from prep.parts.funnel import ENTERED, LOST_PREFIX, STEP, count_earlier, steps_and_reasons
from prep.parts.workspace import Workspace
from prep.plan.drop_log import UsedPart
from prep.plan.step import SourceStatistics
from prep.recipe import Dropped
from prep.records import is_kept
from prep.threads import map_ahead
from prep.write.shard import Written, write_once

BYTES_IN_A_TASK = 1 << 28
MOST_PARTS_IN_A_TASK = 256
BYTES_IN_A_ROW_GROUP = 1 << 25
PARTS_AT_ONCE = 4
_CANDIDATES = pa.schema({STEP: pa.string(), "reason": pa.string(), RANK: pa.uint64(), "part": pa.string()})


@dataclass(frozen=True)
class DroppedFile:
    name: str
    source: str | None
    parts: Sequence[UsedPart]
    highest_ranks: Mapping[str, int] | None = None
    """For a sample: the last rank that it takes, for each step and reason."""


def plan_dropped(mode: Dropped, sources: Mapping[str | None, SourceStatistics]) -> list[DroppedFile]:
    if mode == "none" or not sources:
        return []
    groups = [
        (name, group)
        for name, source in sources.items()
        if (parts := source.drop_log.parts_with_drops)
        for group in (_in_tasks(parts) if mode == "all" else [parts])
    ]
    groups = groups or [(next(iter(sources)), [])]  # An empty file, so that readers find the columns.
    return [DroppedFile(dropped_name(at, len(groups)), *each) for at, each in enumerate(groups)]


def write_dropped(
    work: Workspace, destination: Destination, mode: Dropped, files: Sequence[DroppedFile]
) -> Iterator[Written]:
    if mode == "sample":
        files = [_sampled(work, file) for file in files]
    if files:
        yield from work.map("dropped", partial(_write_file, destination), files)


def estimate_dropped(mode: Dropped, sample: pa.Table, read: float, over_budget: float) -> float:
    """Estimate the files' bytes from a sample of encoded records, with the texts that were traced.

    The job reads `read` times the sample. It drops `over_budget` times the sample's documents as well.
    """
    if mode == "none":
        return 0
    most, size = SAMPLE_SIZE if mode == "sample" else math.inf, 0.0
    if STEP in sample.column_names:
        labels = steps_and_reasons(sample)
        for label in pc.unique(labels.drop_null()):
            rows = sample.filter(pc.equal(labels, label))
            lost = LOST_PREFIX + rows[STEP][0].as_py()
            text_bytes = np.asarray(rows[lost].fill_null(0)).mean() if lost in rows.column_names else 0
            size += min(most, read * len(rows)) * _bytes_of_a_row(rows, text_bytes)
    if over_budget and len(rows := sample.filter(is_kept(sample))):
        text_bytes = np.asarray(rows["text_bytes"]).mean()
        size += min(most, over_budget * len(rows)) * _bytes_of_a_row(rows, text_bytes)
    return size


def _bytes_of_a_row(rows: pa.Table, text_bytes: float) -> float:
    """`text_bytes` is the texts' true mean, since the sample may hold only excerpts of a few."""
    texts = b"".join(rows[ENTERED].drop_null().to_pylist())
    ratio = len(pa.compress(texts, "zstd")) / len(texts) if texts else 1
    origins = rows.select(["id", "file", "row", "detail"])
    # The difference from a file of one row leaves out the footer, which would be multiplied.
    sizes = [_parquet_bytes(each) for each in (origins, origins.slice(0, 1))]
    return ratio * text_bytes + (sizes[0] - sizes[1]) / len(rows)


def _parquet_bytes(rows: pa.Table) -> int:
    with parquet_writer(sink := io.BytesIO(), rows.schema, **ENCODING) as writer:
        writer.write_table(rows)
    return sink.tell()


def _in_tasks(parts: Sequence[UsedPart]) -> list[list[UsedPart]]:
    groups: list[list[UsedPart]] = []
    weight = 0
    for part in parts:
        if not groups or weight >= BYTES_IN_A_TASK or len(groups[-1]) == MOST_PARTS_IN_A_TASK:
            groups.append([])
            weight = 0
        groups[-1].append(part)
        weight += (part.dropped_bytes or 0) + RECORD_WEIGHT * part.records
    return groups


def _sampled(work: Workspace, file: DroppedFile) -> DroppedFile:
    """Find the lowest ranks in all parts. The file's task then opens only the parts that hold them."""
    sample = _CANDIDATES.empty_table()
    for candidates in work.map("dropped", _candidates, _in_tasks(file.parts)) if file.parts else ():
        sample = _lowest_ranks([sample, candidates])
    highest = dict(zip(steps_and_reasons(sample).to_pylist(), sample[RANK].to_pylist(), strict=True))
    names = set(sample["part"].to_pylist())
    return replace(file, parts=[part for part in file.parts if part.name in names], highest_ranks=highest)


def _candidates(work: Workspace, parts: Sequence[UsedPart]) -> pa.Table:
    sample = _CANDIDATES.empty_table()
    for part, records in zip(
        parts, map_ahead(work.records, [p.name for p in parts], PARTS_AT_ONCE), strict=True
    ):
        rows = part.dropped(records)
        rows = with_columns(rows, {"part": pa.repeat(part.name, len(rows))})
        sample = _lowest_ranks([sample, rows.select(_CANDIDATES.names).cast(_CANDIDATES)])
    return sample


def _lowest_ranks(tables: Sequence[pa.Table]) -> pa.Table:
    rows = concat(tables).sort_by(RANK)
    return rows.filter(count_earlier(steps_and_reasons(rows)) < SAMPLE_SIZE)


def _write_file(destination: Destination, work: Workspace, file: DroppedFile) -> Written:
    schema = dropped_schema(is_mixture=file.source is not None)

    def listed(used: UsedPart) -> pa.Table:
        part = work.open(used.name)
        rows = used.dropped(part.records)
        if file.highest_ranks is not None:
            keys = pc.index_in(steps_and_reasons(rows), pa.array(list(file.highest_ranks)))
            highest = pa.array(file.highest_ranks.values(), pa.uint64()).take(keys)
            rows = rows.filter(pc.less_equal(rows[RANK], highest))
        columns = {
            "text": read_texts(part, np.asarray(rows["record"])),
            "step": rows[STEP],
            "source": pa.repeat(pa.scalar(file.source, pa.string()), len(rows)),
        }
        return with_columns(rows, columns).select(schema.names)

    def write() -> Written:
        files, tables = OutputFiles(destination), map_ahead(listed, file.parts, PARTS_AT_ONCE)
        with files.create(file.name) as sink, parquet_writer(sink, schema, **ENCODING) as writer:
            for rows in regroup(tables, weights_of, BYTES_IN_A_ROW_GROUP):
                writer.write_table(rows.combine_chunks().cast(schema))
        return Written(files.records)

    return write_once(work, destination, fingerprint(file), write)

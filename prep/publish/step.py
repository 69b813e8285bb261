"""The publish step: the small files, the report, `run.json`, and the manifest."""

import io
import logging
import os
import platform
import posixpath
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib import metadata

import numpy as np
import orjson

from prep import storage
from prep.arrays import Int64s
from prep.filenames import CONTAMINATION, REPORT, SKIPPED, UNIGRAM_COUNTS
from prep.formats import FORMATS
from prep.output.files import Destination, OutputFiles
from prep.output.manifest import BYTES_PER_TOKEN, LOSS_MASK_VERSION, Json, Manifest, to_json
from prep.output.names import ShardNames
from prep.parts.funnel import FunnelRow
from prep.parts.receipt import Counts
from prep.parts.workspace import Workspace
from prep.plan.step import Plan, SourceStatistics
from prep.publish.contamination import contamination_of
from prep.recipe import SPLITS, Source
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.sources.readers import reader_of
from prep.threads import map_ahead
from prep.write.shard import Written

MOST_IGNORED_FILES_LISTED = 1000
PARTS_AT_ONCE = 4
LIBRARIES = ("shardmill", "ray", "pyarrow", "numpy", "numba", "tokenizers")

log = logging.getLogger(__name__)


def publish(job: Job, work: Workspace, plan: Plan, destination: Destination, written: Written) -> Manifest:
    work.progress.begin("publish")
    files = OutputFiles(destination)
    for name, data in job.tokenizer_files.items():
        files.write(name, data)
    if written.unigram_counts is not None:
        files.write(UNIGRAM_COUNTS, _counts_file(written.unigram_counts, job.recipe.unigram_counts.length))
    if contamination := contamination_of(job, plan):
        files.write(CONTAMINATION, to_json(contamination))
    if SKIPPED in job.other_files:
        _write_skipped(files, work, plan)
    counts, shards = plan.counts, {shard.name for shard in plan.shards}
    val_files = {
        source: name for source, name in ShardNames.of(job.recipe).val_files.items() if name in shards
    }
    version = FORMATS[job.recipe.output.format].version
    manifest = Manifest(
        files=sorted(written.files + files.records, key=lambda file: (file.split is None, file.name)),
        documents=_documents(counts),
        text_bytes=counts.text_bytes,
        partial_row_tokens=plan.partial_row_tokens,
        padding_tokens=plan.padding_tokens,
        sources={
            name: {
                "documents": _documents(source.counts),
                "tokens": source.tokens,
                "repeated_tokens": source.repeated_tokens,
            }
            | ({"val_file": val_files[name]} if name in val_files else {})
            | ({"trained_tokens": _trained(written, name)} if job.has_loss_masks else {})
            | _bytes_per_token(job, source)
            for name, source in plan.sources.items()
            if name is not None
        },
        notes=dict(sorted((counts.notes + written.notes).items())),
        dtype=job.dtype,
        row_length=job.row_length,
        stored_recipe=job.identity.recipe,
        input=job.identity.input,
        tokenizer=job.about_tokenizer | _bytes_per_token(job, *plan.sources.values()),
        ragged_rows=plan.ragged_rows,
        trained_tokens=_trained(written, *plan.sources) if job.has_loss_masks else None,
        format_version=max(version, LOSS_MASK_VERSION) if job.has_loss_masks else version,
    )
    run = _describe_run(job) | work.progress.statistics()
    run["sources"] = [{"name": each.name, "funnel": _funnel(job, work, plan, each)} for each in job.sources]
    job.lease.check()
    try:
        storage.write(destination.uri_of(REPORT), _report(job, work, plan, written, manifest, run))
    except Exception as error:  # Whatever went wrong, the shards are worth more than the page.
        log.warning("The output is whole, but has no %s: %s: %s", REPORT, type(error).__name__, error)
    job.output.publish(destination, manifest, run)
    return manifest


def _documents(counts: Counts) -> Json:
    joined = {"joined": counts.joined} if counts.joined else {}
    dropped = dict(sorted(counts.dropped.items()))
    return {"read": counts.records, "kept": counts.documents, **joined, "dropped": dropped}


def _bytes_per_token(job: Job, *sources: SourceStatistics) -> Json:
    """Each document counts once, and without its frame. The figure is None if there is no text."""
    frame = len(job.tokenizer.before) + len(job.tokenizer.after)
    size = sum(each.counts.text_bytes for each in sources)
    tokens = sum(each.counts.tokens - frame * each.framed_documents for each in sources)
    return {BYTES_PER_TOKEN: round(size / tokens, 4) if size and tokens > 0 else None}


def _trained(written: Written, *sources: str | None) -> dict[str, int]:
    return {split: sum(written.trained_tokens[each, split] for each in sources) for split in sorted(SPLITS)}


def _funnel(job: Job, work: Workspace, plan: Plan, source: ResolvedSource) -> list[FunnelRow]:
    steps = [*source.pipeline.step_names, *job.later_steps(source)]
    return plan.sources[source.name].drop_log.funnel.rows(steps, work.progress.funnel_seconds[source.name])


def _counts_file(counts: Int64s, length: int | None) -> bytes:
    """The array has the wanted length. It is longer only if a larger id really occurs."""
    needed = int(np.flatnonzero(counts).max(initial=-1)) + 1
    sized = np.zeros(max(length or len(counts), needed), "<i8")
    sized[:needed] = counts[:needed]
    np.save(file := io.BytesIO(), sized)
    return file.getvalue()


@storage.retry_broken_transfers
def _write_skipped(files: OutputFiles, work: Workspace, plan: Plan) -> None:
    """List each record that `source.on_error=skip` skipped. Only a few parts' tables are held at a time."""
    has_lines = cache(lambda file: reader_of(file).row_word(file) == "line")
    with files.create(SKIPPED) as sink:
        for name, source in plan.sources.items():
            tables = map_ahead(work.records, [skips.part for skips in source.skips], PARTS_AT_ONCE)
            for skips, records in zip(source.skips, tables, strict=True):
                for file, row, fault in skips.among(records):
                    # Two sources of a mixture may each have a file of the same name.
                    entry = {"source": name} if name else {}
                    line = row + 1 if has_lines(file) else fault.line
                    place = {"file": file.name, "row": row, "line": line}
                    sink.write(
                        orjson.dumps(entry | place | fault._asdict(), option=orjson.OPT_APPEND_NEWLINE)
                    )


def _report(job: Job, work: Workspace, plan: Plan, written: Written, manifest: Manifest, run: Json) -> bytes:
    from prep.publish.details import job_details  # A job that fails earlier need not load `tokenizers`.
    from prep.report.page import draw

    details = job_details(job, work, plan, written, {each["name"]: each["funnel"] for each in run["sources"]})
    return draw(posixpath.basename(job.output.uri), manifest, run, details)


def _describe_run(job: Job) -> Json:
    """`run.json` holds what differs between two runs of the same job: times, hosts and paths."""
    ignored = [name for source in job.inputs for name in source.input.passed_over]
    originals = [each for source in job.inputs if source.shards for each in source.shards.originals]
    return {
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "cpus": os.cpu_count(),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in LIBRARIES}},
        "execution": asdict(job.execution) | {"output_uri": job.output.uri},
        **_paths(job.recipe.source),
        "mixture": {each.name: _paths(each.source) for each in job.recipe.mixture},
        **({"after": [storage.shown(each.uri) for each in job.earlier]} if job.earlier else {}),
        "passed_over": ignored[:MOST_IGNORED_FILES_LISTED],
        "input_versions": job.identity.versions,
        "input_files": [
            {"uri": file.shown.encode(errors="replace").decode(), "format": file.format, "limit": file.limit}
            for source in job.inputs
            for file in source.input.files
        ],
        "tokenizer": {"name": job.recipe.tokenizer.name, "commit": job.tokenizer.commit},
        "engine": job.engine if job.tokenizes else None,
    } | ({"originals": originals} if originals else {})


def _paths(source: Source) -> Json:
    paths = {"source_path": source.path, "source_val_path": source.val_path}
    return {key: [storage.shown(storage.absolute(path)) for path in paths[key]] for key in paths}


@cache
def _version(name: str) -> str | None:
    # A job that Ray runs from an uploaded folder has no installed shardmill.
    return next((found.version for found in metadata.distributions(name=name)), None)

"""What a job would write, as `shardmill plan` prints it."""

import logging
import math
from collections.abc import Iterator, Sequence

from prep.filenames import DROPPED, SAVED_TOKENIZER
from prep.formats import FORMATS
from prep.job.estimate import Estimate, SourceEstimate
from prep.loader.decoding import Decoder
from prep.numerals import count, elapsed, plural, share, size
from prep.parts.funnel import FunnelRow
from prep.resolve.step import Job
from ray_jobs.terminal.summary import describe_frame, first_few, short_path
from ray_jobs.terminal.text import on_one_line, say, say_grid, say_quoted, say_table
from ray_jobs.terminal.training import planned_rows

CHARACTERS_IN_AN_EXAMPLE = 100

log = logging.getLogger(__name__)


def show_estimate(estimate: Estimate) -> None:
    for warning in estimate.warnings:
        log.warning(warning)
    finished = ", which is already finished" if estimate.is_finished else ""
    say(f"Plan for {short_path(estimate.job.output.uri)}{finished}")
    say_table(list(_rows(estimate.job, estimate)))
    if estimate.sources:
        _show_sources(estimate.sources)
    else:
        for source in estimate.training:
            _show_funnel(source.name, source.funnel)


def _rows(job: Job, estimate: Estimate) -> Iterator[tuple[str, str]]:
    """A job makes shards, a tokenizer, a canonical mask, or several of them. Each brings its own rows."""
    if job.sources or job.mask_size:
        how = "copied as they are" if job.sources and not job.tokenizes else f"on {job.engine}"
        yield "tokenizer", f"{job.recipe.tokenizer.name or 'trained'}, {job.tokenizer.id_limit:,} ids, {how}"
    if job.inputs:
        yield from _input(job, estimate)
    yield from planned_rows(job, estimate.training)
    if job.sources:
        yield from _expected(job, estimate)
    if (job.sources or job.mask_size) and math.isfinite(estimate.shard_bytes):
        yield _storage(job, estimate)
    if (old := estimate.old_output_bytes) and not estimate.is_finished:
        room = "which stays until the new one is whole: allow room for both"
        yield "replaces", f"an output of {size(old)}, {room}"
    others = ", ".join([*job.other_files, *([f"{DROPPED}/"] if job.lists_dropped else [])])
    if job.sources:
        decoder = Decoder(job.tokenizer.files[SAVED_TOKENIZER])
        with_conversations = FORMATS[job.recipe.output.format] if job.has_loss_masks else None
        yield "frame", describe_frame(job.tokenizer.before, job.tokenizer.after, decoder, with_conversations)
        yield "also", others
    else:
        yield "files", others


def _input(job: Job, estimate: Estimate) -> Iterator[tuple[str, str]]:
    files = [file for source in job.inputs for file in source.input.files]
    stored = size(sum(file.stored_size for file in files))
    blocks = sum(len(source.blocks) for source in job.inputs)
    yield "input", f"{plural(len(files), 'file')}, {stored} in {plural(blocks, 'block')}"
    yield "runs", str(estimate.placement)
    if ignored := [name for source in job.inputs for name in source.input.passed_over]:
        yield "ignored", first_few(ignored)


def _expected(job: Job, estimate: Estimate) -> Iterator[tuple[str, str]]:
    per_token = f"; {estimate.bytes_per_token:.2f} bytes per token" if estimate.bytes_per_token else ""
    yield "sample", f"{estimate.sample}{per_token}"
    if math.isfinite(estimate.input_tokens):
        yield "available", f"about {count(estimate.input_tokens)} tokens"
    if job.earlier:
        held = plural(sum(each.manifest.documents["kept"] for each in job.earlier), "document")
        used = count(sum(each.used_before for each in estimate.sources))
        yield "after", f"{plural(len(job.earlier), 'output')} with {held}; used_before: about {used} tokens"
    if job.recipe.dedup.mode != "none":
        yield "duplicates", "not estimated: a sample cannot tell"
    if not math.isfinite(estimate.shard_bytes):
        yield "tokens", "unknown, because this data set does not state its size; set a budget"
        return
    for split, tokens in estimate.tokens.items():
        if tokens or split == "train":
            yield split, f"about {count(tokens)} tokens in {plural(estimate.shards[split], 'shard')}"


def _storage(job: Job, estimate: Estimate) -> tuple[str, str]:
    stored_as = (
        job.dtype if FORMATS[job.recipe.output.format].stores_plain_tokens else job.recipe.output.format
    )
    parts = [f"about {size(estimate.shard_bytes)} as {stored_as}"] if job.sources else []
    parts += [f"{size(estimate.dropped_bytes)} for {DROPPED}/"] if estimate.dropped_bytes else []
    parts += [f"{size(estimate.mask_bytes)} for the mask"] if estimate.mask_bytes else []
    scratch = size(estimate.scratch_bytes) if math.isfinite(estimate.scratch_bytes) else "an unknown amount"
    return "storage", f"{', '.join(parts)}, and {scratch} of scratch"


def _show_sources(sources: Sequence[SourceEstimate]) -> None:
    rows = [
        [
            each.name or "source",
            "unknown" if each.tokens is None else count(each.tokens),
            "unknown" if each.val_tokens is None else count(each.val_tokens),
            "unknown" if each.share is None else share(each.share, 1),
            "unknown" if each.passes is None else f"{each.passes:.3g}",
            "unknown" if each.bytes_per_token is None else f"{each.bytes_per_token:.2f}",
        ]
        for each in sources
    ]
    say("By source")
    say_grid(["name", "tokens", "in val", "share", "passes", "bytes per token"], rows)
    for source in sources:
        _show_funnel(source.name, source.funnel)
        _show_excerpts(source)


def _show_funnel(name: str | None, funnel: Sequence[FunnelRow]) -> None:
    say(f"Funnel of the sample of {name}" if name else "Funnel of the sample")
    rows = []
    for row in funnel:
        dropped = share(row.documents_in - row.documents_out, row.documents_in) if row.dropped else ""
        numbers = f"{row.documents_in:,}", f"{row.documents_out:,}", dropped
        rows.append([row.step, *numbers, size(row.bytes_in), size(row.bytes_out), elapsed(row.seconds or 0)])
        for reason, times in row.dropped.items():
            rows.append([f"  {reason}", "", f"-{times:,}", share(times, row.documents_in), "", "", ""])
    say_grid(["step", "documents in", "out", "dropped", "text in", "out", "time"], rows)


def _show_excerpts(source: SourceEstimate) -> None:
    for row in source.funnel:
        for reason in row.dropped:
            if excerpts := source.excerpts.get((row.step, reason)):
                say(f"Dropped by {on_one_line(row.step)} as {reason}")
                for detail, excerpt in excerpts:
                    if detail:
                        say(f"  {on_one_line(detail[:CHARACTERS_IN_AN_EXAMPLE])}")
                    say_quoted(on_one_line(excerpt[:CHARACTERS_IN_AN_EXAMPLE]))

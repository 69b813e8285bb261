"""Gathers what the report shows and the manifest does not hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from prep.encode.documents import REASONS as ENCODE_REASONS
from prep.encode.stored_records import REASONS as SHARD_REASONS
from prep.filenames import SAVED_TOKENIZER
from prep.loader.decoding import Decoder
from prep.parts.funnel import FunnelRow
from prep.parts.workspace import Workspace
from prep.plan.sources import REASONS as PLAN_REASONS
from prep.plan.step import Plan
from prep.publish.contamination import contamination_of
from prep.publish.copies import find_copies_to_show
from prep.publish.examples import DocumentReader, find_examples
from prep.records import UNREADABLE
from prep.report.funnel import SourceFunnel
from prep.report.page import JobDetails
from prep.resolve.step import Job
from prep.shape.after import REASONS as AFTER_REASONS
from prep.shape.dedup import CORPUS_FILTERS
from prep.sources.members import REASONS as ARCHIVE_REASONS
from prep.write.shard import Written

FAULTS = dict.fromkeys(UNREADABLE, "Could not be read; see skipped.jsonl") | {
    "invalid_utf8": "Not in the stated encoding; see skipped.jsonl",
    "normalizer_failed": "normalize.function failed; see skipped.jsonl",
}
UNEXPLAINED = "Dropped by your transform"


def job_details(
    job: Job, work: Workspace, plan: Plan, written: Written, rows: Mapping[str | None, Sequence[FunnelRow]]
) -> JobDetails:
    decoder = Decoder(job.tokenizer.files[SAVED_TOKENIZER])
    read, funnels = DocumentReader(work, job.tokenizer, decoder.decode), []
    own = FAULTS | SHARD_REASONS | ARCHIVE_REASONS | ENCODE_REASONS | PLAN_REASONS | AFTER_REASONS
    if corpus_filter := CORPUS_FILTERS[job.recipe.dedup.mode]:
        own |= corpus_filter.reasons
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for source in job.sources:
        drop_log, stated = plan.sources[source.name].drop_log, source.pipeline.reasons
        explanations = {
            key: stated.get(key) or own.get(key[1], UNEXPLAINED) for key in drop_log.funnel.dropped
        }
        for (_, reason), words in sorted(explanations.items()):
            by_reason[reason][words] = None
        # With `output.dropped`, the folder holds those texts anyway.
        withheld = [] if job.lists_dropped else source.pipeline.steps_before_scrubbing
        examples = find_examples(drop_log, read)
        funnels.append(SourceFunnel(source.name, rows[source.name], explanations, examples, withheld))
    reasons = {reason: "; ".join(words) for reason, words in by_reason.items()}
    copies = find_copies_to_show([source.drop_log for source in plan.sources.values()], read)
    return JobDetails(written.statistics, decoder, reasons, funnels, copies, contamination_of(job, plan))

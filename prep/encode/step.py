"""The encode step as the driver sees it: each source becomes a stream of receipts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

from prep.encode.blocks import BlockEncoder, Encoding
from prep.encode.texts import TextKeeping
from prep.errors import JobError
from prep.parts.funnel import BUDGET
from prep.parts.receipt import BlockReceipt
from prep.parts.workspace import Workspace
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.runner import WorkersDiedError
from prep.sources.row_numbers import describe_block


def encoding_of(job: Job, source: ResolvedSource) -> Encoding:
    tokenizer = replace(job.tokenizer, files={})  # Workers need only its definition.
    return Encoding(
        source.pipeline,
        job.recipe.shuffle,
        tokenizer,
        job.engine,
        source.rule,
        source.signatures,
        text_keeping(job, source),
        job.scores_uri,
    )


def text_keeping(job: Job, source: ResolvedSource) -> TextKeeping:
    # A budget that ends the reading drops nothing: it leaves the rest unread.
    later = set(job.later_steps(source)) - ({BUDGET} if source.may_stop_early else set())
    may_drop = bool(later) or job.execution.keep_scratch  # The next job may de-duplicate the kept parts.
    return TextKeeping(job.recipe.output.dropped, of_documents=job.lists_dropped and may_drop)


class Encoder:
    """Blocks are encoded only as their receipts are asked for, so a budget ends the reading."""

    def __init__(self, job: Job, work: Workspace, on_receipt: Callable[[], object]) -> None:
        self._job, self._work, self._on_receipt = job, work, on_receipt
        self._ends = {source.name: _expected_ends(source) for source in job.sources}
        self._read: dict[str | None, Counter[str]] = defaultdict(Counter)

    def receipts(self, source: ResolvedSource, after: BlockReceipt | None) -> Generator[BlockReceipt]:
        """Yield a source's receipts in order: from its start, or from after one that was yielded before."""
        self._work.progress.begin("encode")
        blocks, settings = source.blocks[after.block if after else 0 :], source.settings
        pool = self._work.runner.pool(
            partial(BlockEncoder, encoding_of(self._job, source), self._work),
            blocks,
            may_stop_early=source.may_stop_early,
            is_thread_safe=not settings.user_code,  # The user's code may hold state.
            needs=source.pipeline.needs,
            service=source.pipeline.service,
        )
        try:
            with closing(pool):
                for receipt in islice(pool, after.number + 1 if after else 0, None):
                    self._show_progress(source, receipt)
                    self._on_receipt()
                    yield replace(receipt, seconds=None)  # A corpus filter may hold many receipts.
        except WorkersDiedError as error:
            raise JobError(
                f"Each worker that took {describe_block(blocks[error.position], settings)} died "
                f"({error.cause}). If memory ran out, lower source.block_bytes or execution.workers. "
                "Otherwise look at those records."
            ) from None

    def _show_progress(self, source: ResolvedSource, receipt: BlockReceipt) -> None:
        counts, reading, progress = receipt.counts, receipt.reading, self._work.progress
        self._read[source.name].update(
            bytes=reading.stored_bytes, tokens=counts.tokens, documents=counts.documents
        )
        progress.totals["parts_reused" if receipt.reused else "parts_encoded"] += 1
        progress.add_to_funnel(source.name, receipt.seconds or {})
        progress.totals["text_bytes_by_reference"] += reading.reference_bytes
        progress.totals["text_bytes_in_parts"] += counts.text_bytes
        shares = [
            max((min(1, self._read[name][unit] / end) for unit, end in ends.items() if end), default=0)
            for name, ends in self._ends.items()
        ]
        read = sum(self._read.values(), Counter[str]())
        progress.step.advance(sum(shares) / len(shares) or None, read["tokens"], read["documents"])


def _expected_ends(source: ResolvedSource) -> dict[str, float]:
    """Return after how many bytes, or how many tokens, the reading will end. Zero means no limit."""
    tokens, train_tokens = source.budget.tokens, source.budget.train_tokens
    limits = [tokens, train_tokens and source.rule.tokens_needed(train_tokens)]
    return {
        "bytes": sum(block.stored_bytes for block in source.blocks),
        "tokens": min(filter(None, limits)) if source.may_stop_early else 0,
    }

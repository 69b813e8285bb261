"""The encode step as the driver sees it: each source becomes a stream of receipts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice

from prep.cache import with_cache
from prep.encode.blocks import BlockEncoder, Encoding
from prep.encode.conversations import ConversationRules
from prep.encode.loss_masks import WithLossMasks
from prep.encode.receipt_log import ReceiptLog
from prep.encode.shard_hashes import check_hash, shards_to_check
from prep.encode.sources import PartSource, ShardSource, TextSource
from prep.encode.texts import TextKeeping
from prep.errors import JobError, UserError
from prep.formats import format_of
from prep.loader.frames import FrameIds
from prep.parts.funnel import BUDGET
from prep.parts.receipt import BlockReceipt
from prep.parts.workspace import Workspace
from prep.records import NEVER_SKIPPED, UNREADABLE
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job
from prep.runner import Client, WorkersDiedError
from prep.shape.filtering import BATCH_MARGIN
from prep.sources.blocks import Block
from prep.sources.row_numbers import describe_block
from prep.tokenizer.load import load_engine
from prep.tokenizer.spec import TokenizerSpec

_Pool = Generator[BlockReceipt, int | None]


def encoding_of(job: Job, source: ResolvedSource) -> Encoding:
    return Encoding(
        source.pipeline,
        job.recipe.shuffle,
        _for_workers(job.tokenizer),
        part_source(job, source),
        source.rule,
        source.signatures,
        text_keeping(job, source),
        job.scores_uri,
    )


def part_source(job: Job, source: ResolvedSource) -> PartSource:
    if not job.has_loss_masks:
        return _text_or_shards(job, source)
    frame = FrameIds(job.tokenizer.before, job.tokenizer.after)
    is_scanned = format_of(job.recipe.output).is_scanned_for_end_token
    return WithLossMasks(_text_or_shards(job, source), frame if is_scanned else None)


def _text_or_shards(job: Job, source: ResolvedSource) -> PartSource:
    tokenizer = _for_workers(job.tokenizer)
    conversations = ConversationRules.of(job.recipe, source.pipeline, tokenizer, job.row_length)
    shards = source.shards and replace(source.shards, outputs=(), originals=())
    if shards and not source.tokenizes:
        is_text_wanted = bool(source.signatures) or job.lists_dropped
        return ShardSource(source.pipeline, tokenizer, shards, is_text_wanted, conversations)
    return TextSource(source.pipeline, tokenizer, job.engine, shards, conversations)


def _for_workers(tokenizer: TokenizerSpec) -> TokenizerSpec:
    return replace(tokenizer, files={})  # They need only its definition.


def text_keeping(job: Job, source: ResolvedSource) -> TextKeeping:
    # A budget that ends the reading drops nothing: it leaves the rest unread.
    later = set(job.later_steps(source)) - ({BUDGET} if source.may_stop_early else set())
    may_drop = bool(later) or job.execution.keep_scratch  # The next job may de-duplicate the kept parts.
    return TextKeeping(job.recipe.output.dropped, of_documents=job.lists_dropped and may_drop)


class PoolWorker:
    """Takes blocks of several sources, each with its source's number. It loads the tokenizer only once."""

    def __init__(self, encodings: Sequence[Encoding], work: Workspace, client: Client | None = None) -> None:
        engine = cache(load_engine)
        # Sources come in turn, so only one's transforms are held.
        self._encoder_of = lru_cache(1)(lambda number: BlockEncoder(encodings[number], work, client, engine))

    def __call__(self, item: tuple[int, Block]) -> Iterable[BlockReceipt]:
        number, block = item
        return self._encoder_of(number)(block)


class Encoder:
    """A lone source's blocks are encoded as their receipts are asked for, so a budget ends the reading.

    A pool is slow to start, and holds the CPUs that the plan step's tasks need. So one pool first encodes
    all sources of a mixture, each as far as its budget should need. If one needs more, it gets a new pool.
    """

    def __init__(self, job: Job, work: Workspace, on_receipt: Callable[[], object]) -> None:
        self._job, self._work, self._on_receipt = job, work, on_receipt
        self._ends = {source.name: _expected_ends(source) for source in job.sources}
        self._read: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._logs: dict[str | None, ReceiptLog] = {}
        self._blocks_read = Counter[str | None]()

    def receipts(self, source: ResolvedSource, after: BlockReceipt | None) -> Generator[BlockReceipt]:
        """Yield a source's receipts in order: from its start, or from after one that was yielded before."""
        self._work.progress.begin("encode")
        if source.blocks and source.name not in self._logs and (others := self._sharing_a_pool_with(source)):
            self._encode_ahead([source, *others])
        if log := self._logs.get(source.name):
            for receipt in log.replay(after):
                yield (after := receipt)
        if not source.blocks or (after and _ends(source, after)):
            return
        items = [(0, block) for block in source.blocks[after.block if after else 0 :]]
        with closing(self._pool([source], items)) as pool:
            for receipt in islice(pool, after.number + 1 if after else 0, None):
                yield self._noted(source, receipt)

    def check_stored_tokens(self) -> None:
        """Call this once no more receipts are needed, and before any shard is written."""
        files = {
            file.uri: file
            for source in self._job.sources
            if source.shards
            for file in shards_to_check(source.shards, source.blocks[: self._blocks_read[source.name]])
        }
        if files and self._job.execution.check_shards:
            list(self._work.map("check", check_hash, list(files.values())))

    def _sharing_a_pool_with(self, source: ResolvedSource) -> list[ResolvedSource]:
        waiting = (each for each in self._job.sources if each.blocks and each.name not in self._logs)
        return [
            each for each in waiting if each.name != source.name and each.kind_of_pool == source.kind_of_pool
        ]

    def _encode_ahead(self, sources: Sequence[ResolvedSource]) -> None:
        """Stop at a source that may fail the job, so that the user hears of it before the rest is encoded."""
        items = [(number, block) for number, source in enumerate(sources) for block in source.blocks]
        skip_to, next_source = None, 0
        with closing(self._pool(sources, items)) as pool:
            for source in sources:
                self._logs[source.name] = log = ReceiptLog()
                with closing(log):
                    if not self._fill(log, source, pool, skip_to):
                        return
                next_source += len(source.blocks)
                skip_to = None if log.last and _ends(source, log.last) else next_source

    def _fill(self, log: ReceiptLog, source: ResolvedSource, pool: _Pool, skip_to: int | None) -> bool:
        """Log what the source should need of the pool's receipts. Return whether all looks well."""
        share, tokens = _tokens_for_budget(source), 0
        enough = share * (BATCH_MARGIN if source.signatures else 1) if source.may_stop_early else math.inf
        fatal = UNREADABLE if source.settings.on_error == "fail" else NEVER_SKIPPED
        while True:
            try:
                receipt, skip_to = pool.send(skip_to), None
            except (UserError, JobError, OSError) as error:
                log.error = error
                return False
            log.append(self._noted(source, receipt))
            tokens += receipt.counts.tokens
            if any(receipt.counts.dropped[reason] for reason in fatal):
                return False
            if tokens >= enough or _ends(source, receipt):
                return tokens * source.max_passes >= share

    def _pool(self, sources: Sequence[ResolvedSource], items: Sequence[tuple[int, Block]]) -> _Pool:
        encodings = [encoding_of(self._job, source) for source in sources]
        try:
            yield from self._work.runner.pool(
                with_cache(partial(PoolWorker, encodings, self._work)),
                items,
                may_stop_early=any(source.may_stop_early for source in sources),
                is_thread_safe=not sources[0].settings.user_code,  # The user's code may hold state.
                needs=sources[0].pipeline.needs,
                service=sources[0].pipeline.service,
            )
        except WorkersDiedError as error:
            number, block = items[error.position]
            raise JobError(
                f"Each worker that took {describe_block(block, sources[number].settings)} died "
                f"({error.cause}). If memory ran out, lower source.block_bytes or execution.workers. "
                "Otherwise look at those records."
            ) from None

    def _noted(self, source: ResolvedSource, receipt: BlockReceipt) -> BlockReceipt:
        self._show_progress(source, receipt)
        self._on_receipt()
        self._blocks_read[source.name] = max(self._blocks_read[source.name], receipt.block + 1)
        return replace(receipt, seconds=None)  # A corpus filter may hold many receipts.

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
    return {
        "bytes": sum(block.stored_bytes for block in source.blocks),
        "tokens": _tokens_for_budget(source) if source.may_stop_early else 0,
    }


def _tokens_for_budget(source: ResolvedSource) -> float:
    """Estimate how many of the source's tokens fill its budget. Zero if it has none."""
    tokens, train_tokens = source.budget.tokens, source.budget.train_tokens
    return min(filter(None, [tokens, train_tokens and source.rule.tokens_needed(train_tokens)]), default=0)


def _ends(source: ResolvedSource, receipt: BlockReceipt) -> bool:
    return receipt.reading.is_last and receipt.block == source.blocks[-1].index

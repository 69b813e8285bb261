"""`shuffle.mode=global`: a uniform permutation of a stream that is far larger than memory.

Each document gets a random rank, from the seed and its number alone, and the documents are sorted by rank.
The exchange brings each range of ranks into one bucket, which is small enough to sort in memory.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from prep.arrays import with_columns
from prep.fingerprint import random_ranks
from prep.layout.splits import SplitRule
from prep.parts.receipt import Receipt
from prep.parts.spans import Span, count_tokens
from prep.parts.volume import Usage, Volume
from prep.parts.workspace import Workspace
from prep.recipe import Shuffle, SplitName
from prep.shape.exchange import BUCKET, Exchange, FileRanges, bucket_of, exchange_room, gather
from prep.shape.windows import Window, read_window, windows

TOKENS_IN_A_WINDOW = 1 << 25
TOKENS_IN_A_BUCKET = 1 << 24
EXCHANGED_ROW_BYTES = 20
"""What a row has more in the exchange: its rank, its bucket, and the offset of its ids."""


def shuffled(
    work: Workspace, spans: Sequence[Span], seed: tuple[object, ...], rule: SplitRule, home: SplitName
) -> Iterator[Receipt]:
    """Yield the receipts of new parts, which hold the spans' documents in random order.

    After the exchange's first round, the work goes only as far as the receipts are asked for.
    """
    if not (tokens := count_tokens(spans)):
        return
    count = math.ceil(tokens / TOKENS_IN_A_BUCKET)
    exchange = Exchange(work, "shuffle", seed, count)
    exchange.scatter(partial(_ranked, seed, count), windows(spans, math.ceil(tokens / TOKENS_IN_A_WINDOW)))
    del spans  # There may be a million, and this frame lives until the stream ends.
    for buckets in exchange.buckets():
        yield from work.map("shuffle", partial(sort_bucket, rule, home), list(filter(None, buckets.values())))


def estimate_shuffle(
    settings: Shuffle, stream: Volume, tokens_wanted: float, tasks_ahead: float
) -> tuple[Volume, Usage]:
    """Return the stream that follows, and what is stored. Only a global shuffle stores anything."""
    if settings.mode != "global" or not stream.tokens:
        return stream, Usage()
    result, items = stream.copied(TOKENS_IN_A_BUCKET), math.ceil(stream.tokens / TOKENS_IN_A_WINDOW)
    rows = result.payload_bytes + result.row_bytes + EXCHANGED_ROW_BYTES * result.documents
    exchanged = exchange_room(rows, items, int(result.parts))
    room = exchanged.then(
        Usage.of(result.first_parts(tokens_wanted + tasks_ahead * TOKENS_IN_A_BUCKET).bytes)
    )
    return result, room if tokens_wanted < stream.tokens else room.then(Usage.of(-exchanged.left))


def _ranked(seed: tuple[object, ...], bucket_count: int, work: Workspace, window: Window) -> pa.Table:
    documents = read_window(work, window)
    ranks = random_ranks(np.asarray(documents["document"]), *seed)
    documents = documents.drop_columns(["document", "skipped"])  # The shuffled stream numbers them anew.
    return with_columns(documents, {"rank": ranks, BUCKET: bucket_of(ranks, bucket_count)})


def sort_bucket(rule: SplitRule, home: SplitName, work: Workspace, bucket: FileRanges) -> Receipt:
    def in_order() -> pa.Table:
        documents = gather(work, bucket)
        return documents.drop_columns(["rank", BUCKET]).take(np.argsort(np.asarray(documents["rank"])))

    name = work.name("sort", bucket)
    return rule.receipt(name, work.store_once(name, in_order), home)

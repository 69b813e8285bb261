"""Cutting a split's spans into shards: at exact tokens, or between documents."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from prep.layout.ledger import LoadRecords
from prep.layout.spans import Span


def take_tokens(spans: deque[Span], tokens: int) -> list[Span]:
    """Remove and return the first so many tokens, or all that there are."""
    taken = []
    while spans and tokens:
        span = spans.popleft()
        if span.tokens > tokens:
            span, rest = span.cut(tokens)
            spans.appendleft(rest)
        taken.append(span)
        tokens -= span.tokens
    return taken


def cut_at_tokens(spans: Sequence[Span], shard_tokens: int) -> Iterator[list[Span]]:
    rest = deque(spans)
    while rest:
        yield take_tokens(rest, shard_tokens)


def cut_between_documents(
    spans: Sequence[Span], shard_tokens: int, load: LoadRecords
) -> Iterator[list[Span]]:
    """Fill each shard with the documents that fit. One that fits no shard gets one to itself."""
    load = lru_cache(maxsize=1)(load)
    rest = deque(spans)
    while rest:
        whole = 0
        for span in rest:
            if whole + span.tokens > shard_tokens:
                ends = whole + np.cumsum(span.segments(load(span.part)).length)
                whole = int(ends[ends <= shard_tokens].max(initial=whole) or ends[0])
                break
            whole += span.tokens
        yield take_tokens(rest, whole)

"""Mixtures: several sources' streams become one, with each source spread evenly over all of it.

A document that begins a third of the way through its source is put a third of the way through the mixture.
That needs no random numbers and no exchange: a window of the result is made from one window of each source.
Its tasks read and store only tables, whose rows point into the sources' parts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.arrays import cut_by_weight
from prep.parts.pointers import Pointers
from prep.parts.spans import Span, count_tokens
from prep.parts.volume import Volume
from prep.parts.workspace import Workspace
from prep.shape.windows import Window, locate, spans_of, store_in_parts, windows

TOKENS_IN_A_WINDOW, DOCUMENTS_IN_A_WINDOW = 1 << 25, 1 << 21
"""A window is large, since its task reads at least one whole table of each source."""
TOKENS_IN_A_PART = 1 << 24
MIXED_ROW_BYTES = 4
"""What a row gains: the number of its source."""


@dataclass(frozen=True)
class SourceStream:
    name: str
    spans: Sequence[Span]
    repeats: Sequence[Span]
    """Further passes over the same documents."""
    mean_length: float
    """Of its documents, in tokens. It only sizes the tasks."""

    @property
    def tokens(self) -> int:
        return count_tokens(self.spans) + count_tokens(self.repeats)


@dataclass(frozen=True)
class _SourceWindow:
    source: str
    window: Window
    first_pass_tokens: int
    tokens: int
    """Both count the source's whole stream."""


def interleaved(work: Workspace, streams: Sequence[SourceStream]) -> list[Span]:
    tokens = sum(stream.tokens for stream in streams)
    documents = sum(stream.tokens / stream.mean_length for stream in streams if stream.spans)
    count = math.ceil(max(tokens / TOKENS_IN_A_WINDOW, documents / DOCUMENTS_IN_A_WINDOW))
    tasks: list[list[_SourceWindow]] = [[] for _ in range(count)]
    for stream in streams:
        if spans := [*stream.spans, *stream.repeats]:
            sizes = count_tokens(stream.spans), count_tokens(spans)
            for task, window in zip(tasks, windows(spans, len(tasks)), strict=True):
                if window.start < window.stop:
                    task.append(_SourceWindow(stream.name, window, *sizes))
    return [span for spans in work.map("mix", merge, [task for task in tasks if task]) for span in spans]


def estimate_mixture(streams: Mapping[str | None, Volume]) -> tuple[Volume, float]:
    """Return a split's stream, and the bytes that are stored. A lone source has no name, and is not mixed."""
    if None in streams:
        return streams[None], 0
    named = (each.pointed_to(math.inf, MIXED_ROW_BYTES) for each in streams.values())
    mixed = Volume.sum(named).copied(TOKENS_IN_A_PART)
    return mixed, mixed.table_bytes


def merge(work: Workspace, sources: list[_SourceWindow]) -> list[Span]:
    def store() -> list[int]:
        found, positions = [], []
        for each in sources:
            documents, starts = locate(work, each.window)
            source = pa.DictionaryArray.from_arrays(np.zeros(len(starts), np.int32), [each.source])
            is_repeat = starts >= each.first_pass_tokens
            found.append(documents.with_numbered_files().with_columns(source=source, is_repeat=is_repeat))
            positions.append(starts / each.tokens)
        mixed = Pointers.join(found).take(np.argsort(np.concatenate(positions), kind="stable"))
        return store_in_parts(work, name, mixed, cut_by_weight(mixed.lengths, TOKENS_IN_A_PART))

    name = work.name("mix", sources)
    return spans_of(work, name, work.save_once(name, store))

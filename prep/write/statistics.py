"""Statistics that the write tasks gather for the report. They add up, and do not grow with the corpus."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prep.arrays import Flags, Int64s, Tokens, offsets_of, one_array
from prep.fingerprint import random_ranks
from prep.layout.shards import Shard
from prep.output.manifest import Json
from prep.parts.spans import PADDING
from prep.records import TEXT
from prep.write.pieces import Piece

BINS_IN_AN_OCTAVE = 16
TOKENS_SAMPLED = 1 << 18
"""The most that are sampled from one shard. Counting so many takes about 2 ms."""
EXCERPTS_KEPT = 4
"""For each source and split."""
CANDIDATES = 256
"""More are looked at than kept, since a mixture may repeat a document."""
TOKENS_IN_AN_EXCERPT = 200
BYTES_IN_A_TEXT_EXCERPT = 800
RUNS_IN_AN_EXCERPT, TOKENS_AT_A_RUNS_END = 7, 32


class Run(NamedTuple):
    """Tokens that are all trained, or all not. A long run loses its middle."""

    is_trained: bool
    head: list[int]
    omitted: int
    tail: list[int]


class Excerpt(NamedTuple):
    """The beginning of a document."""

    rank: int
    """A hash of the document's number. The lowest are kept, so the choice does not depend on the tasks."""
    shard: str
    offset: int
    split: str
    source: str | None
    file: str
    row: int
    ids: list[int]
    is_cut: bool
    text: str | None = None
    """In a text output, in place of the ids."""
    runs: Sequence[Run] = ()
    """With loss masks, in place of the ids. The beginning of a conversation may be all prompt."""


def _nothing() -> Int64s:
    return np.zeros(0, np.int64)


@dataclass
class Statistics:
    lengths: Int64s = field(default_factory=_nothing)
    """How many documents fall into each `length_bin`."""
    longest: int = 0
    frequencies: Int64s = field(default_factory=_nothing)
    """How often each id occurs, scaled up from the sample."""
    sampled: int = 0
    excerpts: list[Excerpt] = field(default_factory=list)

    def add(self, other: "Statistics") -> None:
        self.lengths = _sum(self.lengths, other.lengths)
        self.longest = max(self.longest, other.longest)
        self.frequencies = _sum(self.frequencies, other.frequencies)
        self.sampled += other.sampled
        groups: dict[tuple[str, str | None], dict[int, Excerpt]] = defaultdict(dict)
        for excerpt in sorted(self.excerpts + other.excerpts):
            groups[excerpt.split, excerpt.source].setdefault(excerpt.rank, excerpt)  # A repeat counts once.
        self.excerpts = [each for group in groups.values() for each in list(group.values())[:EXCERPTS_KEPT]]

    def to_json(self) -> Json:
        return vars(self) | {
            "excerpts": [(*each[:-1], list(map(tuple, each.runs))) for each in self.excerpts]
        }

    @classmethod
    def from_json(cls, stored: Json) -> "Statistics":
        lengths, frequencies = (np.array(stored[name], np.int64) for name in ("lengths", "frequencies"))
        excerpts = [Excerpt(*each) for each in stored["excerpts"]]
        excerpts = [each._replace(runs=[Run(*run) for run in each.runs] or ()) for each in excerpts]
        return cls(lengths, stored["longest"], frequencies, stored["sampled"], excerpts)


class ShardObserver:
    """Gathers one shard's statistics, a piece at a time."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._statistics = shard, Statistics()
        self._stride, self._seen = -(-shard.tokens // TOKENS_SAMPLED), 0
        # Sample one token from each stride, at a varying offset, since rows and documents can be periodic.
        strides = np.arange(-(-shard.tokens // self._stride))
        self._places = strides * self._stride + (random_ranks(strides) % self._stride).astype(np.int64)
        self._sample: list[Tokens] = []

    def observe(self, piece: Piece) -> None:
        segments = piece.segments
        is_text, starts = segments.document != PADDING, offsets_of(segments.length)[:-1]
        first, stop = np.searchsorted(self._places, [self._seen, self._seen + len(piece.tokens)])
        places = self._places[first:stop] - self._seen
        if not is_text.all():
            places = places[is_text[np.searchsorted(starts, places, "right") - 1]]
        self._sample.append(piece.tokens[places])
        self._seen += len(piece.tokens)

        skipped = segments.skipped[is_text]
        ends = skipped + segments.length[is_text]
        # Count each segment as if it ended its document, and cancel the count of the segment before it.
        # The sum over all shards is then right, whichever shards hold a document's segments.
        lengths = _sum(np.bincount(length_bin(ends)), -np.bincount(length_bin(skipped[skipped > 0])))
        excerpts = self._excerpts(piece, np.flatnonzero(is_text), starts)
        self._statistics.add(Statistics(lengths, int(ends.max(initial=0)), excerpts=excerpts))

    def finish(self) -> Statistics:
        sample = np.concatenate(self._sample)
        self._statistics.add(Statistics(frequencies=np.bincount(sample) * self._stride, sampled=len(sample)))
        return self._statistics

    def _excerpts(self, piece: Piece, indexed: Int64s, starts: Int64s) -> list[Excerpt]:
        """`indexed` gives the segment of each row of the piece's index."""
        segments, sources = piece.segments, piece.index["source"]
        ranks, begins = random_ranks(segments.document[indexed]), segments.skipped[indexed] == 0
        groups = [begins]
        if not sources.null_count:
            codes = np.asarray(one_array(sources).dictionary_encode().indices)
            groups = [begins & (codes == code) for code in range(codes.max(initial=-1) + 1)]
        excerpts = []
        for rows in map(np.flatnonzero, groups):
            if len(rows) > CANDIDATES:
                rows = np.sort(rows[np.argpartition(ranks[rows], CANDIDATES)[:CANDIDATES]])
            for row in rows[np.unique(ranks[rows], return_index=True)[1][:EXCERPTS_KEPT]].tolist():
                at = indexed[row]
                shown = min(int(segments.length[at]), TOKENS_IN_AN_EXCERPT)
                names = ("shard", "offset", "split", "source", "file", "row")
                place = {name: piece.index[name][row].as_py() for name in names}
                ids = piece.tokens[starts[at] : starts[at] + shown].tolist()
                is_cut = bool(shown < segments.length[at])
                text = None
                if TEXT in piece.payloads:
                    whole = memoryview(piece.payloads[TEXT][at].as_buffer())
                    text = str(whole[:BYTES_IN_A_TEXT_EXCERPT], "utf-8", "ignore")  # A character may be cut.
                    is_cut = len(whole) > BYTES_IN_A_TEXT_EXCERPT
                excerpt = Excerpt(int(ranks[row]), **place, ids=ids, is_cut=is_cut, text=text)
                if piece.loss_mask is not None:
                    own = slice(starts[at], starts[at] + segments.length[at])
                    runs, is_cut = _runs(piece.tokens[own], piece.loss_mask[own])
                    excerpt = excerpt._replace(ids=[], runs=runs, is_cut=is_cut)
                excerpts.append(excerpt)
        return excerpts


def _runs(tokens: Tokens, loss_mask: Flags) -> tuple[list[Run], bool]:
    """Return a document's first runs, and whether it has more."""
    changes = np.flatnonzero(np.diff(loss_mask))[:RUNS_IN_AN_EXCERPT] + 1
    runs = []
    for start, stop in list(pairwise([0, *changes.tolist(), len(tokens)]))[:RUNS_IN_AN_EXCERPT]:
        ids, kept = tokens[start:stop], TOKENS_AT_A_RUNS_END
        head, tail = (ids[:kept], ids[-kept:]) if len(ids) > 3 * kept else (ids, ids[:0])
        runs.append(
            Run(bool(loss_mask[start]), head.tolist(), len(ids) - len(head) - len(tail), tail.tolist())
        )
    return runs, len(changes) == RUNS_IN_AN_EXCERPT


def length_bin(lengths: Int64s) -> Int64s:
    bins: Int64s = (np.log2(lengths) * BINS_IN_AN_OCTAVE).astype(np.int64)
    return bins


def _sum(first: Int64s, second: Int64s) -> Int64s:
    shorter, longer = sorted((first, second), key=len)
    total = longer.copy()
    total[: len(shorter)] += shorter
    return total

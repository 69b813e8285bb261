"""Cuts each split's spans into named shards: at exact tokens, between rows, or by sampled rows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from prep.filenames import index_name
from prep.formats import FORMATS
from prep.layout.splits import RowSample, split_rule
from prep.output.names import ShardNames
from prep.parts.spans import LoadRecords, Span, count_tokens, take_tokens
from prep.recipe import SPLITS, Recipe, SplitName


class ShardGroup(NamedTuple):
    """What is packed and cut into shards by itself: a split, or one source's validation."""

    split: SplitName
    source: str | None = None


Splits = Mapping[ShardGroup, Sequence[Span]]
_Contents = Mapping[ShardGroup, Sequence[tuple[Sequence[Span], RowSample | None]]]


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    split: SplitName
    spans: Sequence[Span]
    rows: RowSample | None
    """If it is set, the spans are the whole stream, and the shard holds only these rows of it."""
    index_name: str

    @property
    def tokens(self) -> int:
        if self.rows:
            return (self.rows.stop - self.rows.start) * self.rows.length
        return count_tokens(self.spans)


def lay_out(splits: Splits, recipe: Recipe, row_length: int | None, load: LoadRecords) -> list[Shard]:
    """`row_length` is set if all rows have that length."""
    contents = _sampled_rows(splits[ShardGroup("train")], recipe, row_length) or {
        group: [(shard, None) for shard in _cut(group.split, spans, recipe, row_length, load)]
        for group, spans in splits.items()
    }
    namer = ShardNames.of(recipe)
    own_files = {name: contents[ShardGroup("val", source)] for source, name in namer.val_files.items()}
    named: list[tuple[str, SplitName, Sequence[Span], RowSample | None]]
    named = [(name, "val", *content) for name in own_files for content in own_files[name]]
    names = namer.assign({split: len(contents.get(ShardGroup(split), ())) for split in SPLITS})
    named += [
        (name, split, *content)
        for split in names
        for name, content in zip(names[split], contents.get(ShardGroup(split), ()), strict=True)
    ]
    return [Shard(*each, index_name(at, len(named))) for at, each in enumerate(named)]


def shard_size(split: SplitName, recipe: Recipe, row_length: int | None) -> int | None:
    """Return the most tokens that a shard of the split holds, or None if the split is one file."""
    size = recipe.output.shard_tokens
    if size is None or (split == "val" and recipe.output.val_name):
        return None
    return size - size % (row_length or 1)


def _sampled_rows(stream: Sequence[Span], recipe: Recipe, row_length: int | None) -> _Contents | None:
    if not row_length or not stream:
        return None
    tokens = count_tokens(stream)
    shard_rows = {split: (shard_size(split, recipe, row_length) or tokens) // row_length for split in SPLITS}
    samples = split_rule(recipe.split).sample_rows(tokens // row_length, row_length, shard_rows)
    return (
        {ShardGroup(each): [(stream, rows) for rows in samples[each]] for each in SPLITS} if samples else None
    )


def _cut(
    split: SplitName, spans: Sequence[Span], recipe: Recipe, row_length: int | None, load: LoadRecords
) -> Iterator[list[Span]]:
    size, rest = shard_size(split, recipe, row_length) or count_tokens(spans), deque(spans)
    between_rows = FORMATS[recipe.output.format].whole_documents and not row_length
    load = lru_cache(maxsize=1)(load)
    while rest:
        yield take_tokens(rest, _whole_rows(rest, size, load) if between_rows else size)


def _whole_rows(spans: deque[Span], size: int, load: LoadRecords) -> int:
    """Count the tokens of the first documents or rows that fit a shard. A larger one gets its own shard."""
    tokens = 0
    for span in spans:
        if tokens + span.tokens > size:
            records = load(span.part)
            ends = tokens + np.cumsum(span.segments(records).row_lengths(records))
            return int(ends[ends <= size].max(initial=tokens) or ends[0])
        tokens += span.tokens
    return tokens

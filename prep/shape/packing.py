"""Packers: one class for each `pack.mode`. They arrange each split's tokens in rows."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from prep.formats import FORMATS
from prep.formats.format import RowFill
from prep.layout.shards import ShardGroup, Splits
from prep.layout.splits import split_rule
from prep.parts.spans import Span, count_tokens, take_tokens
from prep.parts.volume import Volume
from prep.parts.workspace import Workspace
from prep.recipe import Recipe, SplitName
from prep.shape.best_fit import estimate_best_fit, pack_best_fit
from prep.shape.packed_rows import RowSettings


@dataclass
class Leftover:
    """What packing has dropped of one source."""

    tokens: Counter[SplitName] = field(default_factory=Counter)
    repeated_tokens: int = 0
    documents: list[int] = field(default_factory=list)
    """The numbers of the documents of which no token is written."""


class Packed(NamedTuple):
    splits: Splits
    """In whole rows."""
    leftovers: Mapping[str | None, Leftover]
    """By the name of their source."""
    ragged_rows: int | None = None
    """The number of rows, if they differ in length."""


class Packer(Protocol):
    makes_rows: ClassVar[bool] = True
    drops_documents: ClassVar[bool] = False
    keeps_conversations_whole: ClassVar[bool] = True
    leaves_room: ClassVar[bool] = False
    """Whether a row may hold fewer tokens than fit. Such a packer may also reorder documents."""

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        """Yield a message for each setting that does not go with this packer."""
        if FORMATS[name := recipe.output.format].sidecars:
            yield f"{name} keeps documents whole, for its trainer to pack. Set pack.mode=none."

    def pack(self, work: Workspace, splits: Splits, rows: RowSettings) -> Packed: ...

    def scratch_bytes(self, split: Volume, row_length: int, shard_tokens: int | None) -> float:
        """Estimate what `pack` stores for one split."""
        return 0


class NoPacker(Packer):
    makes_rows = False

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        if split_rule(recipe.split).divides_rows:
            yield "split.mode=rows divides packed rows. Set pack.mode=concat, or another split.mode."
        if recipe.pack.length:
            yield "pack.length does nothing with pack.mode=none. Set pack.mode=concat, or pack.length=null."

    def pack(self, work: Workspace, splits: Splits, rows: RowSettings) -> Packed:
        return Packed(splits, {})


class ConcatPacker(Packer):
    """Lays documents end to end, and drops each split's last, partial row."""

    drops_documents = True
    keeps_conversations_whole = False

    def pack(self, work: Workspace, splits: Splits, rows: RowSettings) -> Packed:
        kept: dict[ShardGroup, list[Span]] = {}
        leftovers: dict[str | None, Leftover] = defaultdict(Leftover)
        dropped = set[tuple[str | None, int]]()
        for group, spans in splits.items():
            rest, total = deque(spans), count_tokens(spans)
            kept[group] = take_tokens(rest, total - total % rows.length)
            for source, document, tokens, is_repeat in _segments_of(work, rest):
                leftovers[source].tokens[group.split] += tokens
                if is_repeat:
                    leftovers[source].repeated_tokens += tokens
                else:
                    dropped.add((source, document))
        # If a document is cut, here or by a `head` split, its written piece is at one end of a split.
        ends = [span for spans in kept.values() for span in spans[:1] + spans[1:][-1:]] if dropped else []
        numbers = [document for _, document in dropped]
        written = {(source, document) for source, document, *_ in _segments_of(work, ends, numbers)}
        for source, document in dropped - written:
            leftovers[source].documents.append(document)
        return Packed(kept, dict(leftovers))


def _segments_of(
    work: Workspace, spans: Sequence[Span], documents: Sequence[int] | None = None
) -> Iterator[tuple[str | None, int, int, bool]]:
    """Yield each segment's source, document and length, and whether it repeats an earlier pass."""
    for span in spans:
        segments = span.segments(records := work.records(span.part))
        if documents is not None:
            segments = segments[np.isin(segments.document, documents)]
        count = len(segments.record)
        mixed = records.take(segments.record) if "source" in records.column_names else None
        sources = mixed["source"].to_pylist() if mixed else [None] * count
        repeats = mixed["is_repeat"].to_pylist() if mixed else [False] * count
        yield from zip(sources, segments.document.tolist(), segments.length.tolist(), repeats, strict=True)


class BestFitPacker(Packer):
    """Cuts only the documents that are longer than a row. The format decides whether rows are padded."""

    leaves_room = True

    def conflicts(self, recipe: Recipe) -> Iterator[str]:
        rule, name = split_rule(recipe.split), recipe.output.format
        if rule.divides_rows and rule.makes_validation:
            yield "pack.mode=best_fit does not go with split.mode=rows. Set split.mode=hash."
        if not FORMATS[name].short_rows:
            suitable = " or ".join(other for other in FORMATS if FORMATS[other].short_rows)
            yield f"pack.mode=best_fit pads rows, which {name} cannot mask. Set output.format={suitable}."
        yield from super().conflicts(recipe)

    def pack(self, work: Workspace, splits: Splits, rows: RowSettings) -> Packed:
        packed = {each: pack_best_fit(work, spans, rows, each.split) for each, spans in splits.items()}
        ragged_rows = sum(count for _, count in packed.values()) if rows.pad_id is None else None
        return Packed({each: spans for each, (spans, _) in packed.items()}, {}, ragged_rows)

    def scratch_bytes(self, split: Volume, row_length: int, shard_tokens: int | None) -> float:
        return estimate_best_fit(split, row_length, shard_tokens)


PACKERS: dict[str, Packer] = {"none": NoPacker(), "concat": ConcatPacker(), "best_fit": BestFitPacker()}


def row_fill(recipe: Recipe) -> RowFill | None:
    """Return how a recipe's rows are filled, or None if it packs none."""
    if not (packer := PACKERS[recipe.pack.mode]).makes_rows:
        return None
    return FORMATS[recipe.output.format].short_rows if packer.leaves_room else "full"

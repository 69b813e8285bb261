"""What `pack.mode=concat` drops: each split's last, partial row."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prep.layout.cuts import take_tokens
from prep.layout.ledger import LoadRecords
from prep.layout.spans import Span, count_tokens
from prep.recipe import SplitName


@dataclass
class Leftover:
    tokens: Counter[SplitName] = field(default_factory=Counter)
    repeated_tokens: int = 0
    documents: int = 0
    """Those of which no token is written."""


def whole_rows(
    splits: Mapping[SplitName, Sequence[Span]], row_length: int, load: LoadRecords
) -> tuple[dict[SplitName, list[Span]], dict[str | None, Leftover]]:
    """Return the splits in whole rows, and what is left over of each source."""
    kept: dict[SplitName, list[Span]] = {}
    leftovers: dict[str | None, Leftover] = defaultdict(Leftover)
    unwritten, written = set[tuple[str | None, int]](), set[tuple[str | None, int]]()
    for split, spans in splits.items():
        rest, total = deque(spans), count_tokens(spans)
        kept[split] = rows = take_tokens(rest, total - total % row_length)
        for source, document, tokens, is_repeat in _stretches(rest, load):
            leftovers[source].tokens[split] += tokens
            leftovers[source].repeated_tokens += tokens * is_repeat
            unwritten.update([] if is_repeat else [(source, document)])
        # A document that is cut, here or by a `head` split, has its written piece at an end of a split.
        written.update((source, document) for source, document, *_ in _stretches(rows[:1] + rows[-1:], load))
    for source, _ in unwritten - written:
        leftovers[source].documents += 1
    return kept, dict(leftovers)


def _stretches(spans: Sequence[Span], load: LoadRecords) -> Iterator[tuple[str | None, int, int, bool]]:
    for span in spans:
        segments = span.segments(records := load(span.part))
        count = len(segments.record)
        mixed = records.take(segments.record) if "source" in records.column_names else None
        sources = mixed["source"].to_pylist() if mixed else [None] * count
        repeats = mixed["is_repeat"].to_pylist() if mixed else [False] * count
        yield from zip(sources, segments.document.tolist(), segments.length.tolist(), repeats, strict=True)

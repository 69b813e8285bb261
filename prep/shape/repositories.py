"""Makes one document of a repository's files, wherever in the input they are.

Each file is tokenized as a repository of its own. Then there are two steps, with de-duplication between them,
so that it still compares single files:

1. `sorted_by_repository` takes the place of the global shuffle. The exchange brings a repository's files into
   one bucket, which is sorted by path and cut into documents.
2. `RepositoryJoiner` gives all of a document's tokens to the record of its first file.

So the result depends on neither the input's order nor its blocks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from prep.arrays import (
    Flags,
    Int64s,
    Tokens,
    as_binary,
    cut_by_weight,
    from_binary,
    offsets_of,
    one_array,
    token_counts,
    with_columns,
)
from prep.fingerprint import random_ranks
from prep.layout.splits import SplitRule
from prep.loader.frames import FrameIds
from prep.output.manifest import FIM_HOLES
from prep.parts.funnel import REPOSITORIES, STEP, steps_of
from prep.parts.part import AT, SIZE, Part, Reading
from prep.parts.receipt import Receipt
from prep.parts.spans import START, Span, count_tokens
from prep.parts.workspace import Workspace
from prep.recipe import SplitName
from prep.records import IDS, JOINED, KEY_PREFIX, LOSS_MASK, NOTE_PREFIX
from prep.shape.exchange import BUCKET, Exchange, FileRanges, bucket_of, gather
from prep.shape.filtering import CorpusFilter, PartBatch, SourceParts
from prep.shape.shuffle import TOKENS_IN_A_WINDOW
from prep.shape.windows import Window, point_into, read_window, windows
from prep.transforms.code.fim import PATH, REPOSITORY, WITH_HOLE, ResolvedFim
from prep.transforms.hashes import HASH_HIGH, hashes_of

TOKENS_IN_A_BUCKET = 1 << 22
TOKENS_IN_A_PART = 1 << 23
RANK, DOCUMENT = f"{KEY_PREFIX}repository_rank", f"{KEY_PREFIX}repository_document"
"""A repository's place in the stream, and the number within its bucket of the document that has a file."""
ORDER = [(name, "ascending") for name in (RANK, REPOSITORY, PATH, HASH_HIGH)]


def sorted_by_repository(
    work: Workspace,
    spans: Sequence[Span],
    seed: tuple[object, ...],
    rule: SplitRule,
    home: SplitName,
    most_tokens: int,
) -> Iterator[Receipt]:
    """Yield the receipts of new parts. They hold whole documents, with the repositories in random order."""
    if not (tokens := count_tokens(spans)):
        return
    count = math.ceil(tokens / TOKENS_IN_A_BUCKET)
    exchange = Exchange(work, REPOSITORIES, seed, count)
    exchange.scatter(partial(_ranked, seed, count), windows(spans, math.ceil(tokens / TOKENS_IN_A_WINDOW)))
    del spans  # There may be a million, and this frame lives until the stream ends.
    sort = partial(_sort_bucket, most_tokens, rule, home)
    for buckets in exchange.buckets():
        yield from chain.from_iterable(work.map(REPOSITORIES, sort, list(filter(None, buckets.values()))))


def _ranked(seed: tuple[object, ...], bucket_count: int, work: Workspace, window: Window) -> pa.Table:
    files = read_window(work, window).drop_columns(["document", "skipped"])
    ranks = random_ranks(_name_hashes(files), *seed)
    return with_columns(files, {RANK: ranks, BUCKET: bucket_of(ranks, bucket_count)})


def _name_hashes(files: pa.Table) -> Tokens:
    return hashes_of(one_array(files[REPOSITORY]))[:, 0]


def _sort_bucket(
    most_tokens: int, rule: SplitRule, home: SplitName, work: Workspace, bucket: FileRanges
) -> list[Receipt]:
    name = work.name("sort", bucket)

    def store() -> int:
        files, read = _in_order(work, bucket)
        lengths = np.asarray(files["tokens"])
        begins = _document_starts(one_array(files[REPOSITORY]), lengths, most_tokens)
        documents, bounds = np.cumsum(begins), np.r_[np.flatnonzero(begins), len(files)]
        cuts = cut_by_weight(np.add.reduceat(lengths, bounds[:-1]), TOKENS_IN_A_PART)
        for number, cut in enumerate(cuts):
            rows = slice(bounds[cut.start], bounds[cut.stop])
            uri = work.scratch.part(work.name(name, number))
            Part.store(uri, with_columns(read(rows), {DOCUMENT: documents[rows]}), Reading())
        return len(cuts)

    parts = [work.name(name, number) for number in range(work.save_once(name, store))]
    return [rule.receipt(part, work.records(part), home) for part in parts]


def _in_order(work: Workspace, bucket: FileRanges) -> tuple[pa.Table, Callable[[slice], pa.Table]]:
    """Return the bucket's records, and a function that gives some of them with their payloads.

    A giant repository makes its bucket too large for memory. That is sorted in runs, which are then merged.
    """

    def sort(share: FileRanges) -> pa.Table:
        return gather(work, share).drop_columns(BUCKET).sort_by(ORDER)

    if len(shares := bucket.in_tasks()) == 1:
        files = sort(bucket)
        return files, lambda rows: files[rows]
    runs = []
    for share in shares:
        records = work.store_once(name := work.name("run", share), partial(sort, share))
        runs.append(Span(name, 0, pc.sum(records["tokens"]).as_py()))
    pointers = point_into(work, runs, is_wanted=lambda _: True)
    merged = pointers.take(np.asarray(pc.sort_indices(pointers.records, ORDER), np.int64))
    return merged.records, lambda rows: merged.take(rows).read().drop_columns(["document", "skipped"])


def _document_starts(repositories: pa.LargeStringArray, lengths: Int64s, most_tokens: int) -> Flags:
    """Flag each repository's first file, and each file that would take a document over the limit."""
    begins: Flags = np.r_[True, np.asarray(pc.not_equal(repositories[1:], repositories[:-1]), np.bool_)]
    offsets, bounds = offsets_of(lengths), np.r_[np.flatnonzero(begins), len(begins)]
    for large in np.flatnonzero(np.diff(offsets[bounds]) > most_tokens).tolist():
        at = bounds[large]
        while at < bounds[large + 1]:
            begins[at] = True
            at = max(at + 1, np.searchsorted(offsets, offsets[at] + most_tokens, "right") - 1)
    return begins


@dataclass(frozen=True)
class RepositoryLayout:
    """Joins files' ids. No text can give the ids of the convention's tokens, so those mark the places."""

    fim: ResolvedFim

    @property
    def frame(self) -> FrameIds:
        return FrameIds(*self.fim.frame)

    def join(self, files: Sequence[Tokens], with_holes: Sequence[Tokens]) -> list[Tokens]:
        """Return the pieces of one document, given its files without their frames."""
        name_length = self._name_length(files[0])
        name, bodies = files[0][:name_length], [each[name_length:] for each in files]
        if not len(with_holes[0]):
            return [name, *bodies]
        if self.fim.style.holes == "last_file":
            return [name, *bodies[:-1], with_holes[-1]]
        ends = np.cumsum([len(each) for each in bodies])  # A longer file is more likely to get the hole.
        at = int(np.searchsorted(ends, xxh3_64_intdigest(with_holes[0].data) % int(ends[-1]), "right"))
        opening, rest, middle = self._around_the_document(with_holes[at])
        return [opening, *bodies[:at], rest, *bodies[at + 1 :], middle]

    def possible_starts(self, file: pa.Table, dtype: str) -> list[Tokens]:
        """Given the encoded record of a document's first file, return each way in which that can begin."""
        ((ids,), (with_hole,)) = self.unpack(
            {name: one_array(file[name]) for name in (IDS, WITH_HOLE)}, dtype
        )
        if not len(with_hole):
            starts = [[ids]]
        elif self.fim.style.holes == "last_file":
            starts = [[ids], self.join([ids], [with_hole])]
        else:
            opening, rest, _ = self._around_the_document(with_hole)
            starts = [[opening, ids], [opening, rest]]
        return [np.concatenate([np.array(self.frame.before, np.uint32), *each]) for each in starts]

    def unpack(self, payloads: Mapping[str, pa.Array], dtype: str) -> tuple[list[Tokens], list[Tokens]]:
        """Return each file's ids without their frame, and their version with a hole, which may be empty."""
        return _runs(self.frame.strip(payloads[IDS], dtype), dtype), _runs(payloads[WITH_HOLE], "uint32")

    def _name_length(self, file: Tokens) -> int:
        tokens = self.fim.style.repository_tokens
        return int(np.argmax(file == self.fim.ids[tokens[1]])) if tokens else 0

    def _around_the_document(self, with_hole: Tokens) -> list[Tokens]:
        """Cut off the first token, which opens the document, and the middle, which ends it."""
        return np.split(with_hole, [1, np.argmax(with_hole == self.fim.ids[self.fim.style.tokens[2]])])


def _runs(values: pa.LargeBinaryArray, dtype: str) -> list[Tokens]:
    tokens = from_binary(values, np.dtype(dtype))
    bounds = offsets_of(token_counts(values, dtype)).tolist()
    return [tokens[start:stop] for start, stop in pairwise(bounds)]


class RepositoryJoiner(CorpusFilter):
    """The last of a source's filters. It keeps every record in its place, as the others do."""

    def __init__(self, layout: RepositoryLayout) -> None:
        self._layout = layout
        self.records_ahead = 0
        """From the start of the part that it gave last, to that of the last part that it has taken."""

    def begin_source(self, source: SourceParts) -> None:
        self.records_ahead = 0

    def filter(
        self, work: Workspace, source: SourceParts, batch: PartBatch, is_last: bool
    ) -> Iterator[Receipt]:
        tasks = [(receipt.part, receipt.home) for receipt in batch.receipts]
        starts = offsets_of(np.array(batch.records))
        for at, receipt in enumerate(
            work.map(REPOSITORIES, partial(_join_part, self._layout, source.rule), tasks)
        ):
            self.records_ahead = int(starts[-2] - starts[at])
            yield receipt


def _join_part(
    layout: RepositoryLayout, rule: SplitRule, work: Workspace, task: tuple[str, SplitName]
) -> Receipt:
    part_name, home = task
    name = work.name("join", part_name)

    def store() -> bool:
        part = work.open(part_name)
        records, ids = _joined(layout, part, work.dtype)
        joined = {"tokens": records["tokens"], IDS: ids}
        if LOSS_MASK in part.payloads:  # In a mixture with conversations. Every token of code has loss.
            offsets = offsets_of(np.asarray(records["tokens"]))
            joined[LOSS_MASK] = as_binary(np.ones(offsets[-1], np.uint8), offsets)
        stored = Part.store(work.scratch.part(work.name(name, IDS)), pa.table(joined), Reading())
        # The part keeps the files' `uri`, at which the report finds the tokens of a file that was dropped.
        payloads = {key: each for key, each in part.payloads.items() if key != WITH_HOLE} | stored.payloads
        replace(part, payloads=payloads).store_with_table(work.scratch.part(name), records)
        return True

    work.save_once(name, store)
    return rule.receipt(name, work.records(name), home)


def _joined(layout: RepositoryLayout, part: Part, dtype: str) -> tuple[pa.Table, pa.LargeBinaryArray]:
    """Return the part's new table, and the ids of each of its records."""
    records, lengths = part.records, np.zeros(len(part.records), np.int64)
    if not len(kept := np.flatnonzero(part.lengths)):
        return records, as_binary(np.empty(0, dtype), offsets_of(lengths))
    segments = Span("", 0, int(part.lengths.sum())).segments(records)
    files, with_holes = layout.unpack(part.read(segments, IDS, WITH_HOLE), dtype)
    starts = np.flatnonzero(np.diff(np.asarray(records[DOCUMENT])[kept], prepend=-1))
    before, after = (np.array(each, dtype) for each in (layout.frame.before, layout.frame.after))
    documents = [
        [before, *layout.join(files[start:stop], with_holes[start:stop]), after]
        for start, stop in pairwise([*starts.tolist(), len(kept)])
    ]
    lengths[kept[starts]] = [sum(map(len, pieces)) for pieces in documents]
    tokens = np.concatenate(list(chain.from_iterable(documents)), dtype=dtype, casting="unsafe")

    columns = _with_later_files_joined(records, kept, starts) | {"tokens": lengths}
    columns[HASH_HIGH] = _name_hashes(records)  # So the hash split keeps a repository's documents together.
    if layout.fim.has_one_hole:
        columns[NOTE_PREFIX + FIM_HOLES] = holes = np.zeros(len(records), np.int64)
        holes[kept[starts]] = [len(with_holes[start]) > 0 for start in starts.tolist()]
    unused = (START, REPOSITORY, PATH, RANK, DOCUMENT, AT + WITH_HOLE, SIZE + WITH_HOLE)
    records = records.select([name for name in records.column_names if name not in unused])
    return with_columns(records, columns), as_binary(tokens, offsets_of(lengths))


def _with_later_files_joined(records: pa.Table, kept: Int64s, starts: Int64s) -> dict[str, Any]:
    """Mark each document's later files as joined, and count their text with its first file."""
    is_joined = np.zeros(len(records), np.bool_)
    is_joined[np.delete(kept, starts)] = True
    text_bytes = np.zeros(len(records), np.int64)
    text_bytes[kept[starts]] = np.add.reduceat(np.asarray(records["text_bytes"])[kept], starts)
    return {
        "reason": pc.if_else(is_joined, JOINED, records["reason"]),
        "text_bytes": text_bytes,
        STEP: pc.if_else(is_joined, REPOSITORIES, steps_of(records)),
    }

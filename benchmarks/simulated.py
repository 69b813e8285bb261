"""A cluster for the real driver. It runs no task, but gives each a result of the right size at once.

It counts the files that the real task would store, and its requests: one for each read and each write, two to
open a part, and one to remove or to list a thousand files.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa

from prep.layout.shards import Shard
from prep.parts import workspace
from prep.parts.funnel import DEDUP, Funnel
from prep.parts.part import Reading
from prep.parts.receipt import BlockReceipt, Counts, Receipt
from prep.parts.spans import Span
from prep.records import DUPLICATE
from prep.runner import ThreadRunner
from prep.shape import exchange
from prep.shape.dedup import KEY_BYTES
from prep.shape.exchange import FileRanges
from prep.shape.matches import Group, KeyMatcher
from prep.shape.mixture import TOKENS_IN_A_PART
from prep.shape.packed_rows import StoredRows
from prep.shape.windows import Window
from prep.sources.blocks import Block

TOKENS_IN_A_BLOCK, TOKENS_IN_A_DOCUMENT = 15_000_000, 1500
BYTES_FOR_A_TOKEN = 2.2
"""Its id, and its share of its document's row."""
COPIES = 0.3
"""The share of the documents that are copies, each of a document in another task."""
MATCH_BYTES, NAMED_MATCH_BYTES = 20, 50
TO_OPEN, FILES_IN_A_REQUEST = 2, 1000
POINTS = "*"
"""Ends the name of a part that points into others."""


def receipt_of(block: Block) -> BlockReceipt:
    documents = TOKENS_IN_A_BLOCK // TOKENS_IN_A_DOCUMENT
    reading = Reading(True, documents, block.stored_bytes, 0)
    receipt = _receipt(f"{block.index:032x}-0", documents, 0)
    return BlockReceipt(**vars(receipt), block=block.index, number=0, reading=reading, reused=False)


def _receipt(name: str, documents: int, copies: int) -> Receipt:
    tokens = documents * TOKENS_IN_A_DOCUMENT
    counts = Counts(documents, tokens, 4 * tokens, funnel=Funnel(documents, 4 * tokens))
    if copies:
        counts.dropped[DUPLICATE] = counts.funnel.removed[DEDUP, DUPLICATE] = copies
        counts.funnel.lost_bytes[DEDUP] = 4 * copies * TOKENS_IN_A_DOCUMENT
    return Receipt(name, counts, np.full(100, tokens // 100), "train")


def _name(one: int, other: int) -> str:
    """It is as long as a real name, and holds two numbers for whoever reads the file."""
    return f"{0:032x}-{one:016x}{other:016x}"


def _numbers_in(name: str) -> tuple[int, int]:
    return int(name[33:49], 16), int(name[49:65], 16)


def _files_behind(part: str) -> int:
    return _numbers_in(part)[1] if part.endswith(POINTS) else 1


def _size(ranges: FileRanges) -> int:
    return sum(ranges.stops) - sum(ranges.starts)


def _records(_: object, part: str) -> pa.Table:
    """The driver opens a filtered part where a budget ends."""
    tokens = np.full(_numbers_in(part)[0], TOKENS_IN_A_DOCUMENT)
    return pa.table({"tokens": tokens, "text_bytes": tokens, "reason": pa.nulls(len(tokens), pa.string())})


@lru_cache(1024)
def _offsets(size: int, buckets: int, width: int, fan_out: int) -> list[int]:
    return [size * min(number * width, buckets) // buckets for number in range(fan_out + 1)]


class SimulatedCluster(ThreadRunner):
    """Each of a task's methods has the task's name."""

    def __init__(self, signs: bool) -> None:
        super().__init__(1)
        self.requests = self.files_made = self.most_files = self._files = self._bucket_count = 0
        self._files_for_a_block = 1 + signs

    @classmethod
    @contextmanager
    def standing_in(cls, signs: bool) -> Iterator["SimulatedCluster"]:
        cluster, scatter = cls(signs), exchange.Exchange.scatter

        def noting_buckets(self: exchange.Exchange, *arguments: Any) -> None:
            cluster._bucket_count = self._bucket_count
            scatter(self, *arguments)

        with (
            patch.object(exchange.Exchange, "scatter", noting_buckets),
            patch.object(workspace, "_remove", cluster._remove),
            patch.object(workspace.Workspace, "records", _records),
            patch.object(workspace.Workspace, "store_once", lambda *_: cluster._store(1, reads=1)),
        ):
            yield cluster

    def pool(self, make_worker: Any, *arguments: Any, **options: Any) -> Generator[Any, Any]:
        def counting(item: object) -> Any:
            self._store(self._files_for_a_block, reads=self._files_for_a_block)
            return worker(item)

        worker = make_worker()
        return super().pool(lambda: counting, *arguments, **options)

    def map(self, function: Callable[..., Any], shared: Any, items: Sequence[Any]) -> Iterator[Any]:
        if function is not workspace._run_task:
            return super().map(function, shared, items)
        return map(self._stand_in_for(shared[0]), items)

    def write_and_clean_up(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._store(1, reads=1 + sum(TO_OPEN + _files_behind(span.part) for span in shard.spans))
            self.requests += 2 * 2  # It writes the shard and its index, and looks up their versions.
        self.requests += 256 * (1 + 2 * math.ceil(self._files / 256 / FILES_IN_A_REQUEST))

    def _stand_in_for(self, task: Any) -> Callable[[Any], Any]:
        function = getattr(task, "func", task)
        method = getattr(self, getattr(function, "__name__", type(function).__name__).lstrip("_").lower())
        return lambda item: method(task, item)

    def _store(self, files: int, reads: int = 0) -> None:
        self.requests += files + reads
        self.files_made += files
        self._files += files
        self.most_files = max(self.most_files, self._files)

    def _remove(self, _: object, names: Sequence[str]) -> None:
        self.requests += math.ceil(len(names) / FILES_IN_A_REQUEST)
        self._files -= len(names)

    def scatter(self, task: Any, item: Any) -> tuple[str, list[int]]:
        size, buckets = int(self._stand_in_for(task.load)(item)), self._bucket_count
        if isinstance(item, FileRanges):
            file_size, file_buckets = _numbers_in(item.files[0])
            buckets = max(1, round(file_buckets * (item.stops[0] - item.starts[0]) / file_size))
        self._store(2, reads=1)
        return _name(size, buckets), _offsets(size, buckets, task.width, task.fan_out)

    # These load a task's rows for the exchange, and return their size.

    def gather(self, _: object, ranges: FileRanges) -> float:
        self.requests += len(ranges.files)
        return _size(ranges)

    def ranked(self, _: object, window: Window) -> float:
        self.requests += (TO_OPEN + 1) * len(window.spans)
        return (window.stop - window.start) * BYTES_FOR_A_TOKEN

    def distinct_keys(self, task: Any, group: Group) -> float:
        self.requests += TO_OPEN * len(group.parts)
        return (group.positions[-1] - group.positions[0]) * task.args[0] * KEY_BYTES

    def keymatcher(self, task: KeyMatcher, item: tuple[int, FileRanges]) -> float:
        self._store(int(not task.is_last), reads=len(task.before.files_of(item[0], task.after.bucket_count)))
        return self.gather(task, item[1]) / KEY_BYTES * COPIES * MATCH_BYTES

    def name_originals(self, task: Any, item: tuple[Group, FileRanges]) -> float:
        self.requests += TO_OPEN * len(item[0].parts)
        return self.gather(task, item[1]) / MATCH_BYTES * NAMED_MATCH_BYTES

    # These make parts.

    def sort_bucket(self, _: object, ranges: FileRanges) -> Receipt:
        self._store(1, reads=1 + len(ranges.files))
        return _receipt(_name(0, 0), round(_size(ranges) / BYTES_FOR_A_TOKEN / TOKENS_IN_A_DOCUMENT), 0)

    def drop_copies(self, _: object, item: tuple[Group, FileRanges]) -> list[Receipt]:
        group, ranges = item
        # It opens each part for its keys, for the originals, for its new table, and for its receipt.
        self._store(1 + len(group.parts), reads=1 + len(ranges.files) + 4 * TO_OPEN * len(group.parts))
        counts = [
            (each - int(each * COPIES), int(each * COPIES)) for each in np.diff(group.positions).tolist()
        ]
        return [_receipt(_name(*each), *each) for each in counts]

    def merge(self, _: object, sources: Sequence[Any]) -> list[Span]:
        """It reads only tables. A part's name holds how many other parts it points into."""
        tokens = sum(each.window.stop - each.window.start for each in sources)
        count, opened = math.ceil(tokens / TOKENS_IN_A_PART), sum(len(each.window.spans) for each in sources)
        self._store(1 + count, reads=1 + TO_OPEN * opened)
        name = _name(0, math.ceil((opened + (count - 1) * len(sources)) / count)) + POINTS
        return [Span(name, 0, (tokens + at) // count) for at in range(count)]

    def count_documents(self, _: object, spans: Sequence[Span]) -> list[int]:
        self.requests += TO_OPEN * len(spans)
        return [span.tokens // TOKENS_IN_A_DOCUMENT for span in spans]

    def arrange(self, task: Any, windows: Any) -> StoredRows:
        """Documents of this length need no copy, and a task's rows fit one part. One file is the padding."""
        length, files = task.args[0].length, len(windows.spans) + 1
        rows = (windows.stop - windows.start) * TOKENS_IN_A_DOCUMENT // length
        self._store(2, reads=1 + TO_OPEN * files)
        return StoredRows([Span(_name(0, files) + POINTS, 0, rows * length)], rows)

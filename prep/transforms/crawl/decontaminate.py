"""`decontaminate`: drops the documents that share a word n-gram with an item of a benchmark."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from prep.arrays import one_array, with_columns
from prep.errors import UserError, did_you_mean
from prep.fingerprint import fingerprint
from prep.output.contamination import Contamination
from prep.recipe import Count
from prep.records import FOUND_PREFIX, Records, is_kept
from prep.transforms.built_in import BuiltIn, pinned_among
from prep.transforms.crawl.benchmarks import BenchmarkData
from prep.transforms.crawl.ngram_index import NgramIndex, Ngrams
from prep.transforms.pipeline_step import PipelineStep
from prep.transforms.verdicts import DropVerdict, with_verdicts

DATATROVE_NGRAM, DISTINCTIVE_WORDS = Count(12), Count(8)
LONGEST_NGRAM = 100
MOST_SHARE_UNSEARCHED = 0.1
"""If more of a benchmark's items have no n-gram to look for, the job warns."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decontaminate(BuiltIn):
    against: tuple[str, ...]
    columns: tuple[str, ...] = ()
    ngram: Count = DATATROVE_NGRAM
    min_words: Count = DISTINCTIVE_WORDS
    drop: bool = True

    def pin(self) -> "PinnedBenchmarks":
        if not self.against:
            raise UserError("against is empty. Name a benchmark's file, or a Hub data set.")
        if self.ngram > LONGEST_NGRAM:
            raise UserError(f"ngram is over {LONGEST_NGRAM} words. Lower it.")
        read = [BenchmarkData.read(name) for name in dict.fromkeys(self.against)]
        self._check_columns(read)
        names, benchmarks, ngrams, first = Counter(each.name for each in read), [], [], 0
        for data in read:
            ngrams.append(own := self._ngrams_of(data, first))
            name = data.name if names[data.name] == 1 else data.given
            searched = len(np.unique(own.items))
            benchmarks.append(Benchmark(name, first, tuple(item.name for item in data.items), searched))
            self._check_searchable(benchmarks[-1])
            first += len(data.items)
        index = NgramIndex.of(Ngrams.join(ngrams), self._shortest, self.ngram)
        return PinnedBenchmarks(tuple(benchmarks), index, self.drop)

    @property
    def _shortest(self) -> int:
        return min(self.min_words, self.ngram)

    def _ngrams_of(self, data: BenchmarkData, first: int) -> Ngrams:
        def cut(texts: Mapping[int, Sequence[str]]) -> Ngrams:
            items = np.array([item for item in texts for _ in texts[item]], np.int32)
            flat = pa.array([text for each in texts.values() for text in each], pa.large_string())
            return Ngrams.of(flat, items, self._shortest, self.ngram)

        texts = {first + at: item.texts(self.columns) for at, item in enumerate(data.items)}
        apart = cut(texts)
        # A short question and its short answer may be distinctive together.
        short = texts.keys() - set(np.unique(apart.items).tolist())
        joined = cut({item: [" ".join(texts[item])] for item in short})
        return Ngrams.join([apart, joined]).distinctive(len(data.items))

    def _check_columns(self, read: Sequence[BenchmarkData]) -> None:
        """Each benchmark need have only some of the columns, but each column must be in some benchmark."""
        for column in self.columns:
            if not any(item.texts([column]) for data in read for item in data.items):
                present = list(dict.fromkeys(name for data in read for name in data.items[0].fields))
                raise UserError(
                    f"columns has {column}, and no benchmark has text in such a column."
                    f"{did_you_mean(column, present)} Their columns are {', '.join(present)}."
                )

    def _check_searchable(self, benchmark: "Benchmark") -> None:
        items, where = len(benchmark.items), ", ".join(self.columns) or "any column"
        lack = f"no distinctive text of at least {self._shortest} words in {where}"
        if not benchmark.searched:
            raise UserError(f"the items of {benchmark.name} have {lack}. Check columns, or lower min_words.")
        if items - benchmark.searched > MOST_SHARE_UNSEARCHED * items:
            log.warning(
                "decontaminate cannot find %d of the %d items of %s: they have %s.",
                *(items - benchmark.searched, items, benchmark.name, lack),
            )


@dataclass(frozen=True)
class Benchmark:
    name: str
    first: int
    """The number of its first item. Items are numbered through all the benchmarks."""
    items: tuple[str, ...]
    searched: int
    """How many of the items have an n-gram in the index."""


@dataclass(frozen=True)
class PinnedBenchmarks(BuiltIn):
    """It holds the index itself, so workers need no file. On Ray, a node's workers share one copy.

    Its `found:` column lists, for each record, the items that it overlaps, and -1 - n for the n-th benchmark.
    The job counts the records for each of these numbers.
    """

    benchmarks: tuple[Benchmark, ...]
    index: NgramIndex
    drops: bool

    @property
    def identity(self) -> object:
        tables = [xxh3_128_hexdigest(each.data) for each in (self.index.keys, self.index.items)]
        return self.benchmarks, tables, self.drops

    @property
    def reasons(self) -> Mapping[str, str]:
        return {"contaminated": "It shares a run of words with an item of a benchmark."}

    @property
    def found_column(self) -> str:
        return FOUND_PREFIX + fingerprint(self.identity)

    def load(self) -> Callable[[Records], Records]:
        firsts, found_column = [each.first for each in self.benchmarks], self.found_column

        def apply(records: Records) -> Records:
            kept = np.flatnonzero(is_kept(records))
            texts = records["text"] if len(kept) == len(records) else records["text"].take(kept)
            found: list[list[int] | None] = [None] * len(records)
            names: list[str | None] = [None] * len(records)
            overlaps = zip(*self.index.search(one_array(texts)), strict=True)
            for text, group in groupby(overlaps, key=lambda overlap: overlap[0]):
                ngrams = {item: count for _, item, count in group}
                homes = {item: bisect_right(firsts, item) - 1 for item in ngrams}
                found[kept[text]] = [*ngrams, *sorted({-1 - home for home in homes.values()})]
                closest = max(sorted(ngrams), key=ngrams.__getitem__)
                benchmark = self.benchmarks[homes[closest]]
                names[kept[text]] = f"{benchmark.name}: {benchmark.items[closest - benchmark.first]}"
            numbers = pa.array(found, pa.list_(pa.int32()))
            if found_column in records.column_names:  # The same search is listed twice.
                numbers = pc.coalesce(records[found_column], numbers)
            records = with_columns(records, {found_column: numbers})
            if self.drops:
                return with_verdicts(records, [DropVerdict("contaminated", n) if n else None for n in names])
            return with_columns(records, {"contaminated": pa.array(names, pa.string())})

        return apply


def findings(
    transforms: Iterable[PipelineStep], documents: Mapping[tuple[str, int], int]
) -> list[Contamination]:
    """Describe each benchmark of these transforms, given the records for each `found:` column and number."""
    # The sources of a mixture share a column if they search alike.
    searches = {each.found_column: each for _, each in pinned_among(transforms, PinnedBenchmarks)}
    described = []
    for column, search in searches.items():
        for number, each in enumerate(search.benchmarks):
            counts = ((name, documents.get((column, at))) for at, name in enumerate(each.items, each.first))
            found = [{"item": name, "documents": count} for name, count in counts if count]
            sizes = len(each.items), each.searched, len(found), documents.get((column, -1 - number), 0)
            described.append(Contamination(each.name, search.drops, *sizes, found))
    return described

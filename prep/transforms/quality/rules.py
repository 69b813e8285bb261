"""What the four filters share. Compiled code counts, and plain rules compare the counts with settings."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import flags, one_array, with_columns
from prep.records import Records, is_kept
from prep.tokenizer.kernel.view import View
from prep.transforms.built_in import BuiltIn
from prep.transforms.quality.guard import SplitterGuard, run_probes, shared_guard
from prep.transforms.quality.splitter import Passages, Splitter, shared_splitter
from prep.transforms.user_calls import TransformError

MOST_DOCUMENT_BYTES = 1 << 30
"""About spaCy's own limit. It lets a place in a document fit in 32 bits."""


class Bound(NamedTuple):
    """A rule: it drops the documents whose value is over `most` or under `least`. NaN is neither."""

    reason: str
    what: str
    values: NDArray[Any]
    least: float | None = None
    most: float | None = None


class Measures(NamedTuple):
    bounds: Iterable[Bound]
    """In order. The first that a document breaks gives its reason."""
    texts: pa.LargeStringArray | None = None
    """The new text of each document, if the filter rewrites it."""


Examine = Callable[[Splitter, Passages], Measures]


@dataclass(frozen=True, kw_only=True)
class QualityFilter(BuiltIn):
    language: str = "en"

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("spacy",)

    @property
    def identity(self) -> object:
        return self, unicodedata.unidata_version  # It decides what a letter is.

    def examiner(self) -> Examine:
        """Return the function that measures a batch's documents."""
        raise NotImplementedError

    def pin(self) -> "QualityFilter":
        """Also make the tables and compile the code, so that the workers of this machine find them cached."""
        run_probes(splitter := shared_splitter(self.language))
        self.examiner()(splitter, Passages.of(pa.nulls(0, pa.large_string())))
        return self

    def load(self) -> Callable[[Records], Records]:
        return partial(_apply, self.examiner(), self.language, shared_guard(self.language))


def _apply(examine: Examine, language: str, guard: SplitterGuard, records: Records) -> Records:
    splitter, texts = shared_splitter(language), one_array(records["text"])
    is_wanted = is_kept(records) & flags(texts.is_valid())
    numbers, documents = np.flatnonzero(is_wanted).tolist(), Passages.of(texts).only(is_wanted)
    for at in np.flatnonzero(documents.sizes >= MOST_DOCUMENT_BYTES).tolist():
        message = "The quality filters take documents of under 1 GiB. Lower source.max_document_bytes."
        raise TransformError(message, numbers[at])
    guard.check_if_due(splitter, documents, numbers)

    reasons, details = records["reason"].to_pylist(), records["detail"].to_pylist()
    findings, passes = examine(splitter, documents), np.ones(len(numbers), np.bool_)
    for reason, what, values, least, most in findings.bounds:
        for side, breaks, limit in (("under", np.less, least), ("over", np.greater, most)):
            for at in np.flatnonzero(passes & breaks(values, limit)).tolist() if limit is not None else ():
                passes[at], reasons[numbers[at]] = False, reason
                details[numbers[at]] = f"{what}: {values[at]:.6g}, {side} {limit:.6g}"
    if findings.texts is not None:  # A dropped document keeps the text that it came with.
        places = np.zeros(len(texts), np.int64)
        places[numbers], is_wanted[numbers] = np.arange(len(numbers)), passes
        texts = pc.if_else(is_wanted, findings.texts.take(places), texts) if passes.any() else texts
    columns = {"reason": pa.array(reasons, pa.string()), "detail": pa.array(details, pa.string())}
    return with_columns(records, columns | {"text": texts})


def new_counts(documents: Passages, kinds: int) -> tuple[View, NDArray[np.int64]]:
    """Return zeros for a kernel, which fills a row for each document. Also return them as columns."""
    counts = np.zeros((documents.starts.size, kinds), np.int64)
    return View(counts.ravel()), counts.T


def scratch(size: int, dtype: type[np.generic]) -> View:
    """Return room for the worst case. Memory that is never written costs nothing."""
    return View(np.empty(size, dtype))


def ratio(counts: NDArray[np.int64], totals: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return NaN where the total is 0, so that the rule does not apply. datatrove would fail there."""
    return counts / np.where(totals > 0, totals, np.nan)

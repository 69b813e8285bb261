"""The guard: while a job runs, the reference repeats a sample of the kernel's work."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.tokenizer.engine import (
    Encoded,
    Engine,
    Mismatch,
    UInt8s,
    UInt32s,
    joined_text,
    renumbering,
    split_text,
)
from prep.tokenizer.markup import MarkupBatch, byte_offsets
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.spec import Definition

SAMPLE_SHARE = 0.02
"""The time spent on checks, as a fraction of the kernel's time."""
EXCERPT_BYTES = 2048
FIRST_CHECKS = 8
"""The excerpts of its first batch that a worker checks if it does not load the reference at once."""

LOADING_SHARE = 0.03
"""The fraction of a worker's time that loading the reference may take, beyond _GRACE_SECONDS."""
_GRACE_SECONDS = 0.5
_LOADED_AT_ONCE_BYTES = 12e6
_LOADED_BYTES_PER_SECOND = 11e6
"""Both count the bytes of a definition, which has no white space: Gemma's file of 33 MB becomes 14 MB."""

_EncodeExcerpt = Callable[[int, int, Engine], Encoded]


def is_slow_to_load(definition: Definition) -> bool:
    return len(definition.data) > _LOADED_AT_ONCE_BYTES


class GuardedEngine:
    """The kernel, with a seeded random sample of its work repeated by the reference.

    No ids are returned before a check has passed. A reference of up to 12 MB is loaded at once. Gemma's takes
    over a second, so it is loaded only when that is a small fraction of the time that the worker has run.
    Its first batch is checked against an abridged one.
    """

    def __init__(
        self,
        kernel: Engine,
        reference: Callable[[], Engine],
        definition: Definition,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._kernel, self._reference, self._clock = kernel, reference, clock
        self._definition, self._has_passed_a_check = definition, False
        self._begins = clock()
        if is_slow_to_load(definition):
            seconds = len(definition.data) / _LOADED_BYTES_PER_SECOND
            self._begins += (seconds - _GRACE_SECONDS) / LOADING_SHARE
        self._chance = random.Random(0)
        self._spare_seconds = 0.0
        """The time left for checks. The last check may exceed it."""
        if clock() >= self._begins:
            reference()

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        text, offsets = joined_text(texts)

        def encode_excerpt(start: int, stop: int, engine: Engine) -> Encoded:
            return engine.encode(split_text(text, np.array([start, stop])), control=control)

        return self._guarded(
            partial(self._kernel.encode, texts, control=control), text, offsets, encode_excerpt
        )

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        def encode_excerpt(start: int, stop: int, engine: Engine) -> Encoded:
            return engine.encode_markup(markup.excerpt(start, stop))

        encode = partial(self._kernel.encode_markup, markup)
        return self._guarded(encode, markup.text, markup.offsets, encode_excerpt)

    def _guarded(
        self, encode: Callable[[], Encoded], text: UInt8s, offsets: Int64s, encode_excerpt: _EncodeExcerpt
    ) -> Encoded:
        began = self._clock()
        encoded = encode()
        if not len(text):
            return encoded
        batch = _EncodedBatch(self._kernel, text, offsets, encoded, encode_excerpt)
        if began >= self._begins:
            self._spare_seconds += SAMPLE_SHARE * (self._clock() - began)
            reference = self._reference()  # Load it first, so that this does not count as a check.
            while self._spare_seconds > 0 or not self._has_passed_a_check:
                began = self._clock()
                batch.check(batch.excerpt_at(self._chance.randrange(len(text))), reference)
                self._spare_seconds -= self._clock() - began
                self._has_passed_a_check = True
        elif not self._has_passed_a_check:
            self._check_first_batch(batch, len(text))
            self._has_passed_a_check = True
        return encoded

    def _check_first_batch(self, batch: "_EncodedBatch", size: int) -> None:
        """Check evenly spaced excerpts, without loading the whole reference unless one seems wrong."""
        from prep.tokenizer.abridged import abridge  # It imports numba, which is slow.

        places = (size * (2 * number + 1) // (2 * FIRST_CHECKS) for number in range(FIRST_CHECKS))
        excerpts = list(dict.fromkeys(map(batch.excerpt_at, places)))
        definition = abridge(self._definition, [batch.text_of(each) for each in excerpts])
        abridged = ReferenceEngine(definition) if definition else None
        for excerpt in excerpts:
            if not abridged or batch.difference(excerpt, abridged):
                batch.check(excerpt, self._reference())


class _CheckedRange(NamedTuple):
    document: int
    start: int
    """Like `stop`, an offset in the batch's text."""
    stop: int


@dataclass(frozen=True)
class _EncodedBatch:
    """A batch that the kernel has encoded, from which excerpts are taken."""

    kernel: Engine
    text: UInt8s
    offsets: Int64s
    encoded: Encoded
    encode_excerpt: _EncodeExcerpt

    def excerpt_at(self, at: int) -> _CheckedRange:
        """Return the document that contains the byte `at`, or a piece of it if it is long."""
        document = int(np.searchsorted(self.offsets, at, "right")) - 1
        start, stop = self.offsets[document : document + 2].tolist()
        if stop - start > EXCERPT_BYTES:
            start = min(at, stop - EXCERPT_BYTES)
            characters = start + byte_offsets(self.text[start : min(stop, start + EXCERPT_BYTES + 1)])
            start, stop = int(characters[0]), int(characters[characters <= start + EXCERPT_BYTES][-1])
        return _CheckedRange(document, start, stop)

    def text_of(self, excerpt: _CheckedRange) -> str:
        return self.text[excerpt.start : excerpt.stop].tobytes().decode()

    def difference(self, excerpt: _CheckedRange, reference: Engine) -> str | None:
        document, start, stop = excerpt
        with renumbering([document]):
            if [start, stop] == self.offsets[document : document + 2].tolist():
                first = self.encoded.lengths[:document].sum()
                ours = comparable(self.encoded, slice(first, first + self.encoded.lengths[document]))
            else:
                ours = comparable(self.encode_excerpt(start, stop, self.kernel))
            theirs = comparable(self.encode_excerpt(start, stop, reference))
        return None if np.array_equal(ours, theirs) else describe_difference(ours, theirs)

    def check(self, excerpt: _CheckedRange, reference: Engine) -> None:
        if difference := self.difference(excerpt, reference):
            begins = self.offsets[excerpt.document]
            where = f"bytes {excerpt.start - begins:,} to {excerpt.stop - begins:,}"
            raise Mismatch(f"In {where} of the document, {difference}", excerpt.document)


def comparable(encoded: Encoded, tokens: slice = slice(None)) -> UInt32s:
    """Return the ids. For markup each is a row, with its byte of the loss mask."""
    ids, loss_mask = encoded.tokens[tokens], encoded.loss_mask
    return ids if loss_mask is None else np.column_stack([ids, loss_mask[tokens]])


def describe_difference(ours: UInt32s, theirs: UInt32s) -> str:
    shared = min(len(ours), len(theirs))
    at = int(np.nonzero(ours[:shared] != theirs[:shared])[0].min(initial=shared))
    return (
        f"the kernel and the reference differ from token {at}: "
        f"{ours[at : at + 5].tolist()} against {theirs[at : at + 5].tolist()}. "
        "This is a bug in shardmill: please report it. With tokenizer.engine=reference the job will run."
    )

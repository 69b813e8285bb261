"""The guard: while a job runs, the reference repeats a sample of the kernel's work."""

import random
import time
from collections.abc import Callable
from functools import partial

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
from prep.tokenizer.spec import Definition

SAMPLE_SHARE = 0.02
"""The time spent on checks, as a fraction of the kernel's time."""
EXCERPT_BYTES = 2048

LOADING_SHARE = 0.03
"""The fraction of a worker's time that loading the reference may take, beyond _GRACE_SECONDS."""
_GRACE_SECONDS = 0.5
_LOADED_AT_ONCE_BYTES = 12e6
_LOADED_BYTES_PER_SECOND = 11e6
"""Both count the bytes of a definition, which has no white space: Gemma's file of 33 MB becomes 14 MB."""

_EncodeExcerpt = Callable[[int, int, Engine], Encoded]


class GuardedEngine:
    """The kernel, with a seeded random sample of its work repeated by the reference.

    Sampling begins once the reference is loaded. A reference of up to 12 MB is loaded at once. Gemma's takes
    over a second, so it is loaded only when that is a small fraction of the time that the worker has run.
    """

    def __init__(
        self,
        kernel: Engine,
        reference: Callable[[], Engine],
        definition: Definition,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._kernel, self._reference, self._clock = kernel, reference, clock
        self._begins = clock()
        if (size := len(definition.data)) > _LOADED_AT_ONCE_BYTES:
            self._begins += (size / _LOADED_BYTES_PER_SECOND - _GRACE_SECONDS) / LOADING_SHARE
        self._chance = random.Random(0)
        self._spare_seconds = 0.0
        """The time left for checks. One check may exceed it, so that even the smallest job gets one."""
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
        if began >= self._begins:
            self._spare_seconds += SAMPLE_SHARE * (self._clock() - began)
            self._reference()  # Load it first, so that this does not count as time spent on checks.
            while self._spare_seconds > 0 and len(text):
                began = self._clock()
                self._check(text, offsets, self._chance.randrange(len(text)), encoded, encode_excerpt)
                self._spare_seconds -= self._clock() - began
        return encoded

    def _check(
        self, text: UInt8s, offsets: Int64s, at: int, encoded: Encoded, encode_excerpt: _EncodeExcerpt
    ) -> None:
        """Check the document that contains the byte `at`, or an excerpt if the document is long."""
        document = int(np.searchsorted(offsets, at, "right")) - 1
        start, end = offsets[document : document + 2].tolist()
        whole = end - start <= EXCERPT_BYTES
        if not whole:
            start = min(at, end - EXCERPT_BYTES)
            characters = start + byte_offsets(text[start : min(end, start + EXCERPT_BYTES + 1)])
            start, end = int(characters[0]), int(characters[characters <= start + EXCERPT_BYTES][-1])
        with renumbering([document]):
            if whole:
                first = encoded.lengths[:document].sum()
                ours = comparable(encoded, slice(first, first + encoded.lengths[document]))
            else:
                ours = comparable(encode_excerpt(start, end, self._kernel))
            theirs = comparable(encode_excerpt(start, end, self._reference()))
        if not np.array_equal(ours, theirs):
            where = f"bytes {start - offsets[document]:,} to {end - offsets[document]:,}"
            raise Mismatch(f"In {where} of the document, {describe_difference(ours, theirs)}", document)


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

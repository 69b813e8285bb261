"""Checks of the kernel against the reference: probes before a run, and a sample of its text during it."""

import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.errors import JobError
from prep.tokenizer.engine import Encoded, Engine, Mismatch, as_texts, joined_text
from prep.tokenizer.probes import probe_texts
from prep.tokenizer.spec import Definition
from prep.tokenizer.stored import Arrays, stored

SAMPLE_SHARE = 0.02
"""The time that goes to checks, as a part of the kernel's."""
EXCERPT_BYTES = 2048

LOADING_SHARE = 0.03
"""The part of a worker's time that may go to loading the reference, beyond a grace."""
_GRACE_SECONDS = 0.5
_LOADED_AT_ONCE_BYTES = 12e6
_LOADED_BYTES_PER_SECOND = 11e6
"""Of a definition, which has no white space: Gemma's file of 33 MB makes one of 14."""

_REMEDY = "This is a fault in shardmill: please report it. With tokenizer.engine=reference the job will run."


def run_probes(
    kernel: Engine, reference: Callable[[], Engine], definition: Definition, added_tokens: Sequence[str]
) -> None:
    """Raise `JobError` if the engines differ on a probe.

    The reference's answers are kept on disk, since it can take seconds to load. The kernel runs every time.
    """
    probes = probe_texts(added_tokens)
    texts = as_texts(probes)

    def answers(engine: Engine) -> Arrays:
        both = [engine.encode(texts, control=control) for control in (False, True)]
        tokens, lengths = [each.tokens for each in both], [each.lengths for each in both]
        return {"tokens": np.concatenate(tokens), "lengths": np.concatenate(lengths)}

    def by_probe(arrays: Arrays) -> list[NDArray[np.uint32]]:
        return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])

    library = "tiktoken" if definition.kind == "tiktoken" else "tokenizers"
    expected = stored("prep.tokenizer.load", library, definition.sha256, lambda: answers(reference()))
    for text, ours, theirs in zip(probes * 2, by_probe(answers(kernel)), by_probe(expected), strict=True):
        if not np.array_equal(ours, theirs):
            raise JobError(f"On the probe {text[:60]!r}, {_difference(ours, theirs)} {_REMEDY}")


class GuardedEngine:
    """The kernel, with a seeded sample of its work done again by the reference.

    The sample begins once the reference is loaded. One of up to 12 MB is loaded at once; Gemma's, which
    takes over a second, waits until the worker has run long enough for that to be a small part of its time.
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
        """What checks may take now. One may overdraw it, so even the smallest job has a check."""
        if clock() >= self._begins:
            reference()

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        began = self._clock()
        encoded = self._kernel.encode(texts, control=control)
        if began >= self._begins:
            self._spare_seconds += SAMPLE_SHARE * (self._clock() - began)
            self._sample(*joined_text(texts), encoded, control)
        return encoded

    def _sample(
        self, text: NDArray[np.uint8], offsets: NDArray[np.int64], encoded: Encoded, control: bool
    ) -> None:
        self._reference()  # Loading it has a share of its own.
        while self._spare_seconds > 0 and len(text):
            began = self._clock()
            self._check(text, offsets, self._chance.randrange(len(text)), encoded, control)
            self._spare_seconds -= self._clock() - began

    def _check(
        self, text: NDArray[np.uint8], offsets: NDArray[np.int64], at: int, encoded: Encoded, control: bool
    ) -> None:
        """Check the document that holds a byte, or an excerpt of a long one."""
        document = int(np.searchsorted(offsets, at, "right")) - 1
        start, end = offsets[document : document + 2].tolist()
        whole = end - start <= EXCERPT_BYTES
        if not whole:
            start = min(at, end - EXCERPT_BYTES)
            end = start + EXCERPT_BYTES
        sample = as_texts([text[start:end].tobytes().decode(errors="ignore")])
        if whole:
            first = encoded.lengths[:document].sum()
            ours = encoded.tokens[first : first + encoded.lengths[document]]
        else:
            ours = self._kernel.encode(sample, control=control).tokens
        theirs = self._reference().encode(sample, control=control).tokens
        if not np.array_equal(ours, theirs):
            where = f"bytes {start - offsets[document]:,} to {end - offsets[document]:,}"
            raise Mismatch(f"In {where} of the document, {_difference(ours, theirs)} {_REMEDY}", document)


def _difference(ours: NDArray[np.uint32], theirs: NDArray[np.uint32]) -> str:
    shared = min(len(ours), len(theirs))
    at = int(np.append(ours[:shared] != theirs[:shared], True).argmax())
    return (
        f"the kernel and the reference differ from token {at}: "
        f"{ours[at : at + 5].tolist()} against {theirs[at : at + 5].tolist()}."
    )

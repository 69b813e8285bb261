"""Checks of the kernel against the reference: fixed test texts before a run, and a sample during it."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s
from prep.errors import JobError
from prep.tokenizer.engine import (
    Encoded,
    Engine,
    Mismatch,
    UInt8s,
    UInt32s,
    as_texts,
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

_REMEDY = "This is a bug in shardmill: please report it. With tokenizer.engine=reference the job will run."

# Together these reach every clause of every split rule and normalizer.
_PROBES = (
    "",
    "The miller's wheel won't turn; they'd said it'll rain. I'M SURE WE'VE 'rested', it'\u017f o'clock's.",
    "In 1999 the 12,345,678.90 kg became 1234567 (+7%), \u0663\u0664\u0665\u0666 \u00bd \u2167 \U0001d7d9.",
    "def grind(self):\r\n\tif camelCaseHTTPServer:\n        return {'a': b/c}\n\n  \n    //!\n/x  \n ",
    "  two  spaces\u00a0and\u3000wide\u2003\u2003ones \x85\u2028\x0b\x0c\x1c\x00\x04 t\x04he end  ",
    "<table><tr><td>a</td> </tr> </table> \u2581literal \u2581\u2581 marks\u2581",
    "Cafe\u0301 caf\u00e9 \u212b \u1100\u1161\u11a8 a\u0323\u0307 q\u0307\u0323 \u0958 >\u0338 \ufb01",
    "\u041c\u0435\u043b\u044c\u043d\u0438\u0446\u0430 \u03bc\u03cd\u03bb\u03bf\u03c2 \u0637\u0627\u062d",
    "\u98a8\u8eca\u304c\u56de\u308b\u3002\u98ce\u8f66\uff0cABC \ud48d\ucc28 \u091a\u0915\u094d\u0915\u0940",
    "\U0001f469\u200d\U0001f33e\U0001f1f3\U0001f1f1 \U00020000\U000323b0\U0010ffff\ue000\ufeff\ufffd",
    *(letter * 700 + "x" for letter in "a7 \n=\u7c89"),
)
_PROBED_ADDED_TOKENS = 40
_EncodeExcerpt = Callable[[int, int, Engine], Encoded]


def run_probes(
    kernel: Engine,
    reference: Callable[[], Engine],
    definition: Definition,
    added_tokens: Sequence[str],
    *,
    markup: bool = False,
) -> None:
    """Raise `JobError` if the engines differ on a probe, one of the fixed test texts.

    The reference's answers are cached on disk, since it can take seconds to load. The kernel always runs.
    With `markup` the probes have ranges, and the loss masks are compared too.
    """
    from prep.compiled import Arrays, cached_arrays  # numba is slow to import.

    probes = _probe_texts(added_tokens)
    texts = as_texts(probes)

    def answers(engine: Engine) -> Arrays:
        if markup:
            both = [engine.encode_markup(_with_ranges(texts, seed)) for seed in range(2)]
        else:
            both = [engine.encode(texts, control=control) for control in (False, True)]
        tokens, lengths = [_comparable(each) for each in both], [each.lengths for each in both]
        return {"tokens": np.concatenate(tokens), "lengths": np.concatenate(lengths)}

    def by_probe(arrays: Arrays) -> list[UInt32s]:
        return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])

    library = "tiktoken" if definition.kind == "tiktoken" else "tokenizers"
    subject = f"{definition.sha256} as markup" if markup else definition.sha256
    expected = cached_arrays("prep.tokenizer.load", library, subject, lambda: answers(reference()))
    for text, ours, theirs in zip(probes * 2, by_probe(answers(kernel)), by_probe(expected), strict=True):
        if not np.array_equal(ours, theirs):
            raise JobError(f"On the probe {text[:60]!r}, {_difference(ours, theirs)} {_REMEDY}")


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
                ours = _comparable(encoded, slice(first, first + encoded.lengths[document]))
            else:
                ours = _comparable(encode_excerpt(start, end, self._kernel))
            theirs = _comparable(encode_excerpt(start, end, self._reference()))
        if not np.array_equal(ours, theirs):
            where = f"bytes {start - offsets[document]:,} to {end - offsets[document]:,}"
            raise Mismatch(f"In {where} of the document, {_difference(ours, theirs)} {_REMEDY}", document)


def _comparable(encoded: Encoded, tokens: slice = slice(None)) -> UInt32s:
    """Return the ids. For markup each is a row, with its byte of the loss mask."""
    ids, loss_mask = encoded.tokens[tokens], encoded.loss_mask
    return ids if loss_mask is None else np.column_stack([ids, loss_mask[tokens]])


def _difference(ours: UInt32s, theirs: UInt32s) -> str:
    shared = min(len(ours), len(theirs))
    at = int(np.nonzero(ours[:shared] != theirs[:shared])[0].min(initial=shared))
    return (
        f"the kernel and the reference differ from token {at}: "
        f"{ours[at : at + 5].tolist()} against {theirs[at : at + 5].tolist()}."
    )


def _with_ranges(texts: pa.LargeStringArray, seed: int) -> MarkupBatch:
    """Give the texts literal and trained ranges that begin and end at random ASCII characters."""
    text, offsets = joined_text(texts)
    chance, places = random.Random(seed), np.flatnonzero(text < 0x80).tolist()
    literal, trained = (np.array(sorted(chance.sample(places, len(places) // 80 * 2))) for _ in range(2))
    return MarkupBatch(text, offsets, literal, trained)


def _probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Return the texts above, random strings of their characters, and added tokens in various contexts."""
    chance = random.Random(0)
    letters = "".join(text[:100] for text in _PROBES[:-1])
    shuffled = ["".join(chance.choices(letters, k=200)) for _ in range(20)]
    tokens = chance.sample(added_tokens, min(len(added_tokens), _PROBED_ADDED_TOKENS))
    return [*_PROBES, *shuffled, *(f"{t}a{t} {t}{t}, {t} b {t[:-1]}.{t}" for t in tokens)]

"""Checks of the splitter against spaCy: fixed test texts before a run, and a sample during it."""

import random
import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from prep.errors import JobError
from prep.tokenizer.engine import Mismatch
from prep.transforms.quality.reference import ask_spacy
from prep.transforms.quality.splitter import Passages, Splitter
from prep.transforms.quality.tables import PROBES

FIRST_CHECK_SECONDS = 30
"""A check has to start spaCy, which takes over a second. So a shorter job is checked only by the probes."""
CHECK_SHARE = 0.02
"""The time spent on checks, as a fraction of the time that the worker runs."""
EXCERPTS, EXCERPT_BYTES = 64, 2048
_LONGEST_CHUNK = 200
"""An excerpt's chunks are cut to this length, since spaCy may take quadratic time on one."""

_REMEDY = "This is a bug in shardmill: please report it, with the version of spaCy."


def run_probes(splitter: Splitter) -> None:
    for text, ours, theirs in zip(
        PROBES, splitter.words_and_sentences(PROBES), splitter.probe_answers, strict=True
    ):
        if difference := _difference(ours, theirs):
            raise JobError(f"On the probe {text[:60]!r}, {difference}. {_REMEDY}")


class SplitterGuard:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_check = clock() + FIRST_CHECK_SECONDS
        self._chance = random.Random(0)

    def check_if_due(self, splitter: Splitter, documents: Passages, numbers: Sequence[int]) -> None:
        """Compare excerpts from seeded random places. `numbers` are the documents' places in their batch."""
        if (began := self._clock()) < self._next_check or not numbers:
            return
        chosen = sorted(self._chance.sample(range(len(numbers)), min(EXCERPTS, len(numbers))))
        excerpts = [self._excerpt(documents, at) for at in chosen]
        answers = ask_spacy(splitter.language, excerpts)["splits"]
        for at, ours, theirs in zip(chosen, splitter.words_and_sentences(excerpts), answers, strict=True):
            if difference := _difference(ours, theirs):
                raise Mismatch(f"In a part of the document, {difference}. {_REMEDY}", numbers[at])
        self._next_check = began + (self._clock() - began) / CHECK_SHARE

    def _excerpt(self, documents: Passages, at: int) -> str:
        start, end = documents.starts[at], documents.ends[at]
        start = self._chance.randint(start, max(start, end - EXCERPT_BYTES))
        text = documents.text.array[start : min(end, start + EXCERPT_BYTES)].tobytes().decode(errors="ignore")
        text = text.replace("IS_ALPHA", "is_alpha")  # This one word makes spaCy fail an assertion.
        return re.sub(rf"(\S{{{_LONGEST_CHUNK}}})\S+", r"\1", text)


@cache
def shared_guard(language: str) -> SplitterGuard:
    """One for all the filters of a process, so that they share the time for checks."""
    return SplitterGuard()


def _difference(ours: tuple[list[str], int], theirs: Sequence[Any]) -> str | None:
    for our_word, their_word in zip_longest(ours[0], theirs[0]):
        if our_word != their_word:
            return f"the quality filters find the word {our_word!r} where spaCy finds {their_word!r}"
    if ours[1] != theirs[1]:
        return f"the quality filters find {ours[1]} sentences where spaCy finds {theirs[1]}"
    return None

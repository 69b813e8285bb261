"""The windows of all outputs and epochs as one stream, whose order depends only on the seed.

A place in the stream is a count of windows. This module knows nothing of steps, ranks or torch.
"""

import operator
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prep import storage
from prep.arrays import Int64s, offsets_of
from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.loader.order import shuffled
from prep.loader.training_tokens import TrainingTokens
from prep.numerals import plural
from prep.recipe import SplitName

Folder = str | os.PathLike[str]
MOST_WINDOWS = 1 << 52
"""Of one output. No run gets that far, and a huge `epochs` that stands for "forever" must not overflow."""


class WindowStarts(NamedTuple):
    """Some windows of the stream, in order."""

    outputs: Int64s
    """The number of each one's output."""
    starts: Int64s
    """Where each one begins among its output's training tokens."""


class WindowStream:
    """Each output gives all of its epochs, and then the next one begins."""

    def __init__(
        self,
        outputs: Folder | Sequence[Folder],
        split: SplitName,
        source: str | None,
        length: int,
        seed: int | None,
        epochs: int | Sequence[int],
    ) -> None:
        folders = [outputs] if isinstance(outputs, str | os.PathLike) else list(outputs)
        if not folders:
            raise UserError("The list of outputs is empty. Name at least one.")
        self.length = positive("length", length)
        self._seed = None if seed is None else operator.index(seed)
        self._outputs = [TrainingTokens(storage.absolute(os.fspath(each)), split, source) for each in folders]
        for each in self._outputs:
            if len(each) < self.length:
                raise UserError(f"length={length:,} is more than the {len(each):,} tokens of {each}.")
            if each.tokenizer != self._outputs[0].tokenizer:
                raise UserError(
                    f"{self._outputs[0]} and {each} have different tokenizers, so an id would change its "
                    "meaning during training. Prepare both with the same tokenizer settings."
                )
        self.with_loss_masks = [each for each in self._outputs if each.has_loss_masks]
        self._counts = np.array([len(each) // self.length for each in self._outputs], np.int64)
        each_epochs = zip(self._counts.tolist(), _epochs_of_each(epochs, len(folders)), strict=True)
        totals = [min(count * times, MOST_WINDOWS) for count, times in each_epochs]
        self._first_places = offsets_of(np.array(totals, np.int64))

    def __len__(self) -> int:
        return int(self._first_places[-1])

    def identity(self, place: int) -> dict[str, object]:
        """Describe all that decides the windows before a place. Later outputs and epochs may then change."""
        current = int(self._first_places[1:-1].searchsorted(place))
        tokens = self._outputs[current].identity
        if current:
            earlier = [each.identity for each in self._outputs[:current]]
            tokens = fingerprint(earlier, self._first_places[: current + 1].tolist(), tokens)
        return {"tokens": tokens, "length": self.length, "seed": self._seed}

    def windows_at(self, places: Int64s) -> WindowStarts:
        outputs = self._first_places.searchsorted(places, "right") - 1
        windows = places - self._first_places[outputs]
        for output in np.unique(outputs).tolist():
            own, count = outputs == output, int(self._counts[output])
            seed = self._seed
            windows[own] = windows[own] % count if seed is None else shuffled(windows[own], count, seed)
        return WindowStarts(outputs, windows * self.length)

    def by_output(self, batch: WindowStarts) -> Iterator[tuple[TrainingTokens, Int64s]]:
        """Yield each output's share of a batch, in order. An empty batch gives one empty share."""
        first, last = (int(batch.outputs[0]), int(batch.outputs[-1])) if len(batch.outputs) else (0, 0)
        if first == last:
            yield self._outputs[first], batch.starts
            return
        for output in range(first, last + 1):
            yield self._outputs[output], batch.starts[batch.outputs == output]


def positive(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise UserError(f"{name}={value} must be 1 or more.")
    return operator.index(value)


def _epochs_of_each(epochs: int | Sequence[int], outputs: int) -> list[int]:
    listed = epochs if isinstance(epochs, Sequence) else [epochs] * outputs
    if len(listed) != outputs:
        raise UserError(
            f"epochs={epochs} is for {plural(outputs, 'output')}. Give one number, or one for each."
        )
    return [positive("epochs", each) for each in listed]

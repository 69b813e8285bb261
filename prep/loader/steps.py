"""Assigns a stream's windows to training steps and ranks, and saves and restores how far a run has come.

Each step takes the next windows, and gives them to the ranks in turn. So any process can compute any batch
without asking another, and a run can resume with another batch size or world size.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from prep.arrays import Int64s
from prep.errors import UserError
from prep.loader.index import Location
from prep.loader.stream import WindowStream, positive

STATE_KEYS = ("tokens", "length", "seed", "position")
"""All that is needed to go on with the same windows."""
_NOT_A_STATE = (
    "state is not what Windows.state returns, nor what state_dict does. Pass one of them, unchanged."
)


class EqualSteps(NamedTuple):
    """Consecutive steps that have the same size."""

    steps: int
    windows: int
    """In each step, over all ranks."""
    world_size: int


class DocumentInStep(NamedTuple):
    """The tokens that one document gives to one window."""

    rank: int
    window: int
    """Its row in the rank's batch."""
    output: str
    at: int
    """The position in the split of the first of these tokens."""
    tokens: int
    location: Location


class Steps:
    """The steps from a saved state to the end of the stream. Only a global step counts earlier ones too."""

    def __init__(
        self,
        stream: WindowStream,
        batch_size: int,
        world_size: int,
        drop_last: bool = False,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self._stream, self.world_size = stream, positive("world_size", world_size)
        self._windows = positive("batch_size", batch_size) * self.world_size
        self._first = 0 if state is None else _resumed_place(state, stream)
        left = max(0, len(stream) - self._first)
        self._end = self._first + left - (left % self._windows if drop_last else 0)
        self._earlier = self._earlier_steps(state or {})

    def __len__(self) -> int:
        return -((self._first - self._end) // self._windows)

    def places(self, steps: range, rank: int) -> Int64s:
        """Return the places in the stream of one rank's windows, for some steps in a row."""
        start, stop = (self._place_after(each) for each in (steps.start, steps.stop))
        return np.arange(start + rank, stop, self.world_size, dtype=np.int64)

    def global_places(self, step: int) -> list[Int64s]:
        """Return the places of each rank's windows, for a step that counts from the start of the run."""
        if (history := self._history(len(self))) is None:
            raise UserError(
                "The run was resumed with another batch size or world size, from a state that does not count "
                "its steps. Save Windows.state_dict, which does."
            )
        start, left = 0, step
        for steps, windows, world_size in history:
            if 0 <= left < steps:
                places = start + left * windows + np.arange(windows, dtype=np.int64)
                return [places[rank::world_size] for rank in range(world_size)]
            start, left = start + steps * windows, left - steps
        raise UserError(f"There is no step {step:,}: the run has {step - left:,}, numbered from 0.")

    def documents(self, global_step: int) -> Iterator[DocumentInStep]:
        for rank, places in enumerate(self.global_places(global_step)):
            shares = self._stream.by_output(self._stream.windows_at(places))
            windows = ((tokens, start) for tokens, starts in shares for start in starts.tolist())
            for window, (tokens, start) in enumerate(windows):
                for at, stop, found in tokens.locations(start, start + self._stream.length):
                    yield DocumentInStep(rank, window, tokens.uri, at, stop - at, found)

    def state(self, steps: int) -> dict[str, Any]:
        """Describe the run after so many of these steps."""
        if not 0 <= operator.index(steps) <= len(self):
            raise UserError(
                f"steps={steps:,} is not from 0 to {len(self):,}. Count only the batches that this object "
                "has given, and not those before it was resumed."
            )
        place, history = self._place_after(operator.index(steps)), self._history(operator.index(steps))
        return {
            **self._stream.identity(place),
            "position": place,
            "history": history and [*map(list, history)],
        }

    def _place_after(self, steps: int) -> int:
        return min(self._first + steps * self._windows, self._end)

    def _history(self, steps: int) -> list[EqualSteps] | None:
        if self._earlier is None:
            return None
        full, rest = divmod(self._place_after(steps) - self._first, self._windows)
        history = list(self._earlier)
        if history and history[-1][1:] == (self._windows, self.world_size):
            full += history.pop().steps
        history += [EqualSteps(full, self._windows, self.world_size), EqualSteps(1, rest, self.world_size)]
        return [each for each in history if each.steps and each.windows]

    def _earlier_steps(self, state: Mapping[str, Any]) -> list[EqualSteps] | None:
        """Return None if they are not known."""
        if "history" not in state:  # Take them to be of today's size, where that is possible.
            steps, rest = divmod(self._first, self._windows)
            return None if rest else [EqualSteps(steps, self._windows, self.world_size)]
        if state["history"] is None:
            return None
        try:
            earlier = [EqualSteps._make(map(operator.index, each)) for each in state["history"]]
        except TypeError:
            raise UserError(_NOT_A_STATE) from None
        if sum(each.steps * each.windows for each in earlier) != self._first:
            raise UserError(_NOT_A_STATE)
        return earlier


def _resumed_place(state: Mapping[str, Any], stream: WindowStream) -> int:
    place = state.get("position") if isinstance(state, Mapping) else None
    if not isinstance(place, int) or place < 0 or not state.keys() >= {*STATE_KEYS}:
        raise UserError(_NOT_A_STATE)
    identity = stream.identity(place)
    for key in ("length", "seed"):
        if state[key] != identity[key]:
            raise UserError(f"state was saved with {key}={state[key]}, not {identity[key]}. Use the same.")
    if state["tokens"] != identity["tokens"]:
        raise UserError(
            "state was saved for other tokens. Open the same split and source of the outputs that the run "
            "has reached, with the same epochs for those that it has finished. Or pass no state."
        )
    return place

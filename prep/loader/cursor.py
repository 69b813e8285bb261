"""How far a `Windows` has been read, for its `state_dict`.

A `for` loop takes its count from the data set. A StatefulDataLoader asks by index and keeps a count of its
own, and a plain DataLoader keeps none. So a state says how it was counted, and a resume that would repeat or
skip batches is refused.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from prep.errors import UserError
from prep.loader.steps import Steps

_RESUME_WITHOUT_LOADER = (
    "To go on with other arguments or another loader, pass state=earlier.state_dict(steps) to Windows, where "
    "earlier is a Windows with the earlier arguments, and do not call load_state_dict."
)
_STARTS_AGAIN = (
    f"This loader starts again at the first batch, though the state was saved later. {_RESUME_WITHOUT_LOADER}"
)


class _Flag(IntEnum):
    READ_BY_WORKERS = 0
    OUTDATED = 1
    """The training process has loaded a state since the workers copied the dataset."""
    HAS_NEW_STEPS = 2
    """A StatefulDataLoader's state is from a shorter run, and the new last step has not been read yet."""


class _SharedFlags:
    """What a process and its DataLoader's workers tell each other. They share nothing else."""

    def __init__(self) -> None:
        self._values = torch.zeros(len(_Flag), dtype=torch.bool, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        self._values = state["_values"].share_memory_()  # `pickle` and `deepcopy` give private memory.

    def __getitem__(self, flag: _Flag) -> bool:
        return bool(self._values.numpy()[flag])

    def __setitem__(self, flag: _Flag, value: bool) -> None:
        self._values.numpy()[flag] = value  # torch refuses to write to a tensor made in `inference_mode`.


class Cursor:
    def __init__(
        self,
        steps_from: Callable[[Mapping[str, Any] | None], Steps],
        sizes: list[int],
        state: Mapping[str, Any] | None,
    ) -> None:
        """`sizes` are the batch size and the world size."""
        self._steps_from, self._sizes = steps_from, sizes
        self._shared, self._open_loops = _SharedFlags(), 0
        self._start_from(state)

    def _start_from(self, state: Mapping[str, Any] | None) -> None:
        self.steps = self._steps_from(state)
        self._taken, self._is_indexed = 0, False
        """One more than the latest step that was read, and whether by its index, as a DataLoader does."""
        self._steps_to_skip = 0
        """After `load`, the steps that a StatefulDataLoader is about to skip by itself."""

    def note_index(self, index: int) -> None:
        """Call this before a step is read."""
        if get_worker_info():
            self._check_worker(index)
        if not index and 0 < self._steps_to_skip < len(self.steps):
            raise UserError(_STARTS_AGAIN)
        self._taken, self._is_indexed, self._steps_to_skip = index + 1, True, 0

    def _check_worker(self, index: int) -> None:
        if self._shared[_Flag.OUTDATED]:
            raise UserError(
                "This DataLoader's workers started before load_state_dict, so they do not have that state. "
                "Make a new DataLoader after it."
            )
        # A loader that had finished begins a new pass, and does not go on with the steps that were added.
        if not index and self._shared[_Flag.HAS_NEW_STEPS]:
            raise UserError(_STARTS_AGAIN)
        if index == len(self.steps) - 1:
            self._shared[_Flag.HAS_NEW_STEPS] = False
        self._shared[_Flag.READ_BY_WORKERS] = True

    def loop(self, read: Callable[[int], Any]) -> Iterator[Any]:
        if self._steps_to_skip:  # No loader counts these steps, so they can be numbered from the resume.
            self._start_from(self.steps.state(self._steps_to_skip))
        steps, is_under_loader = self.steps, self._is_indexed and self._taken > 1
        self._open_loops += 1
        try:
            for step in range(len(steps)):
                batch = read(step)
                self._is_indexed = False
                yield batch
                if self.steps is not steps or self._steps_to_skip:
                    raise UserError("load_state_dict was called during this loop. Start a new loop after it.")
        finally:
            self._open_loops -= 1
            if is_under_loader and self.steps is steps:  # That loader still has its own count.
                self._is_indexed = True

    def state(self) -> dict[str, Any]:
        if get_worker_info():  # Only a StatefulDataLoader asks there.
            return self.state_at(self._taken, self._is_indexed or _is_indexing_worker())
        remedy = "Call state_dict(steps) with the number of batches that you have trained on."
        if self._shared[_Flag.READ_BY_WORKERS]:
            raise UserError(f"A DataLoader's workers have read batches that are not counted here. {remedy}")
        if self._is_indexed and self._open_loops:
            raise UserError(f"Batches are being read both by a loop and by their index. {remedy}")
        return self.state_at(self._taken, self._is_indexed)

    def state_at(self, steps: int, is_indexed: bool) -> dict[str, Any]:
        """Add what decides whether a loader's own count of steps still means the same after a resume."""
        counted = {"index": steps if is_indexed else 0, "sizes": list(self._sizes), "steps": len(self.steps)}
        return self.steps.state(steps) | counted

    def load(self, state: Mapping[str, Any]) -> None:
        resumed, index = self._steps_from(state), state.get("index", 0)
        # A worker's state can be older than its loader's count, so there even an index of 0 is checked.
        if index or _is_indexing_worker():
            self._go_on_at(index, state, resumed)
        else:
            self._start_from(state)
        if not get_worker_info():
            self._shared[_Flag.OUTDATED] = True
            self._shared = _SharedFlags()

    def _go_on_at(self, index: int, state: Mapping[str, Any], resumed: Steps) -> None:
        """A StatefulDataLoader goes on at that index by itself, so the steps must keep their numbers."""
        if (
            index > len(self.steps)
            or state.get("sizes") != self._sizes
            or self.steps.state(index) != resumed.state(0)
        ):
            raise UserError(
                "The state counts the batches of a loader whose Windows had another batch size, world size, "
                f"state= or last step. Use the same ones. {_RESUME_WITHOUT_LOADER}"
            )
        self._taken, self._is_indexed = index, True
        if not _is_indexing_worker():
            self._steps_to_skip = index
        elif index and state["steps"] < len(self.steps):
            self._shared[_Flag.HAS_NEW_STEPS] = True


def _is_indexing_worker() -> bool:
    """Whether this is a worker of a loader that asks for batches by index, and so counts them itself."""
    worker = get_worker_info()
    return worker is not None and not isinstance(worker.dataset, IterableDataset)

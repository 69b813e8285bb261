"""A torch dataset of fixed-length windows: one rank's batches of a `WindowStream`."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s
from prep.errors import UserError
from prep.loader.output import checked_index
from prep.loader.steps import STATE_KEYS, Steps
from prep.loader.stream import Folder, WindowStarts, WindowStream, positive
from prep.loader.training_tokens import TrainingTokens
from prep.recipe import SplitName

try:
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("prep.Windows needs torch. Install shardmill[torch].", name="torch") from error

WINDOWS_ORDERED_AT_ONCE = 1 << 13
"""Computing the order for a single batch would take longer than reading its tokens."""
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


class Windows(Dataset):  # type: ignore[misc]
    """This rank's batches, by step: int64 tensors of shape (batch_size, length).

    Use it as `DataLoader(windows, batch_size=None, num_workers=...)`. A split is cut into windows end to
    end, across documents and shards; the tokens after the last whole window are left out.

    - `output`: one, or a list of outputs to train on one after another.
    - `source`: use only this source of a mixture.
    - `boundaries`: make each batch a dict of `input_ids`, `position_ids`, `cu_seqlens` and `max_seqlen`.
    - `seed`: None keeps the windows in order.
    - `epochs`: for every output, or a list with a number for each. Each epoch has its own order, and runs
      into the next, so only the very last step can be short.
    - `drop_last`: leave out that step. Otherwise its batches are smaller, and may be empty, since every
      rank has the same number of steps.
    - `rank`, `world_size`: by default those of `torch.distributed`, if it has been started.
    - `state`: resume from where `state_dict` or `state` was called, with any batch size and world size.
    """

    def __init__(
        self,
        output: Folder | Sequence[Folder],
        split: SplitName = "train",
        *,
        length: int,
        batch_size: int,
        seed: int | None = 0,
        epochs: int | Sequence[int] = 1,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        state: Mapping[str, Any] | None = None,
        source: str | None = None,
        boundaries: bool = False,
    ) -> None:
        self._stream = WindowStream(output, split, source, length, seed, epochs)
        self._batch_size, self._boundaries = positive("batch_size", batch_size), boundaries
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        self._steps_from = partial(Steps, self._stream, batch_size, world_size, drop_last)
        self._sizes = [self._batch_size, world_size]
        self._shared, self._open_loops = _SharedFlags(), 0
        self._start_from(state)

    def _start_from(self, state: Mapping[str, Any] | None) -> None:
        self._steps = self._steps_from(state)
        self._ordered: tuple[int, WindowStarts] | None = None
        self._taken, self._is_indexed = 0, False
        """One more than the latest step that was read, and whether by its index, as a DataLoader does."""
        self._steps_to_skip = 0
        """After `load_state_dict`, the steps that a StatefulDataLoader is about to pass over by itself."""

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: SupportsIndex) -> Any:
        index = checked_index(step, len(self), "step")
        if get_worker_info():
            self._check_worker(index)
        if not index and 0 < self._steps_to_skip < len(self):
            raise UserError(_STARTS_AGAIN)
        self._taken, self._is_indexed, self._steps_to_skip = index + 1, True, 0
        return self._read(index)

    def _check_worker(self, index: int) -> None:
        if self._shared[_Flag.OUTDATED]:
            raise UserError(
                "This DataLoader's workers started before load_state_dict, so they do not have that state. "
                "Make a new DataLoader after it."
            )
        # A loader that had finished begins a new pass, and does not go on with the steps that were added.
        if not index and self._shared[_Flag.HAS_NEW_STEPS]:
            raise UserError(_STARTS_AGAIN)
        if index == len(self) - 1:
            self._shared[_Flag.HAS_NEW_STEPS] = False
        self._shared[_Flag.READ_BY_WORKERS] = True

    def __iter__(self) -> Iterator[Any]:
        if self._steps_to_skip:  # No loader counts these steps, so they can be numbered from the resume.
            self._start_from(self._steps.state(self._steps_to_skip))
        steps, is_under_loader = self._steps, self._is_indexed and self._taken > 1
        self._open_loops += 1
        try:
            for step in range(len(steps)):
                batch = self[step]  # A subclass may change the batches there.
                self._is_indexed = False
                yield batch
                if self._steps is not steps or self._steps_to_skip:
                    raise UserError("load_state_dict was called during this loop. Start a new loop after it.")
        finally:
            self._open_loops -= 1
            if is_under_loader and self._steps is steps:  # That loader still has its own count.
                self._is_indexed = True

    def __getitems__(self, steps: object) -> NoReturn:
        # A DataLoader calls this only if it is about to make batches of our batches.
        raise UserError("Windows gives whole batches. Use DataLoader(windows, batch_size=None).")

    def starts(self, step: SupportsIndex) -> Int64s:
        """Return where in the split each window of `self[step]` begins: the positions that `locate` takes.

        After a resume, this counts the steps from there. For a trainer's step, use `global_starts`.
        """
        return self._for_each_output(
            self._batch(checked_index(step, len(self), "step")), TrainingTokens.in_split
        )

    def global_starts(self, step: SupportsIndex) -> Int64s:
        """Like `starts`, for a step that counts from the start of the run, through every resume."""
        by_rank = self._steps.global_places(operator.index(step))
        places = by_rank[self._rank] if self._rank < len(by_rank) else np.empty(0, np.int64)
        return self._for_each_output(self._stream.windows_at(places), TrainingTokens.in_split)

    def state(self, steps: int) -> dict[str, Any]:
        """Return `state_dict(steps)` as just four values, without what `global_starts` needs."""
        state = self._steps.state(steps)
        return {key: state[key] for key in STATE_KEYS}

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return what a checkpoint needs after `steps` batches of this object. It is the same on every rank.

        By default, that is the batches that it has given. It cannot count those of a plain DataLoader's
        workers, which read ahead of what has been trained on.
        """
        if steps is not None:
            return self._state_at(steps, is_indexed=False)
        if get_worker_info():  # Only a StatefulDataLoader asks there.
            return self._state_at(self._taken, self._is_indexed or _is_indexing_worker())
        remedy = "Call state_dict(steps) with the number of batches that you have trained on."
        if self._shared[_Flag.READ_BY_WORKERS]:
            raise UserError(f"A DataLoader's workers have read batches that are not counted here. {remedy}")
        if self._is_indexed and self._open_loops:
            raise UserError(f"Batches are being read both by a loop and by their index. {remedy}")
        return self._state_at(self._taken, self._is_indexed)

    def _state_at(self, steps: int, is_indexed: bool) -> dict[str, Any]:
        """Add what decides whether a loader's own count of steps still means the same after a resume."""
        counted = {"index": steps if is_indexed else 0, "sizes": list(self._sizes), "steps": len(self)}
        return self._steps.state(steps) | counted

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from where `state_dict` or `state` was called."""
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
            index > len(self)
            or state.get("sizes") != self._sizes
            or self._steps.state(index) != resumed.state(0)
        ):
            raise UserError(
                "The state counts the batches of a loader whose Windows had another batch size, world size, "
                f"state= or last step. Use the same ones. {_RESUME_WITHOUT_LOADER}"
            )
        self._taken, self._is_indexed = index, True
        if not _is_indexing_worker():
            self._steps_to_skip = index
        elif index and state["steps"] < len(self):
            self._shared[_Flag.HAS_NEW_STEPS] = True

    def _read(self, step: int) -> torch.Tensor | dict[str, Any]:
        batch, length = self._batch(step), self._stream.length
        ids = torch.from_numpy(self._for_each_output(batch, TrainingTokens.gather, length))
        if not self._boundaries:
            return ids
        return {
            "input_ids": ids,
            **_boundaries(self._for_each_output(batch, TrainingTokens.document_starts, length)),
        }

    def _batch(self, step: int) -> WindowStarts:
        steps = max(1, WINDOWS_ORDERED_AT_ONCE // self._batch_size)
        group, within = divmod(step, steps)
        if not self._ordered or self._ordered[0] != group:
            places = self._steps.places(range(group * steps, (group + 1) * steps), self._rank)
            self._ordered = group, self._stream.windows_at(places)
        ordered, rows = self._ordered[1], slice(within * self._batch_size, (within + 1) * self._batch_size)
        return WindowStarts(ordered.outputs[rows], ordered.starts[rows])

    def _for_each_output(
        self, batch: WindowStarts, read: Callable[..., NDArray[Any]], *more: int
    ) -> NDArray[Any]:
        arrays = [read(tokens, starts, *more) for tokens, starts in self._stream.by_output(batch)]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _is_indexing_worker() -> bool:
    """Whether this is a worker of a loader that asks for batches by index, and so counts them itself."""
    worker = get_worker_info()
    return worker is not None and not isinstance(worker.dataset, IterableDataset)


def _boundaries(is_start: Flags) -> dict[str, Any]:
    """Describe the documents of a batch in the two ways that attention kernels take."""
    ends = np.append(np.flatnonzero(is_start), is_start.size)
    lengths = np.diff(ends)
    positions = np.arange(is_start.size) - np.repeat(ends[:-1], lengths)
    return {
        "position_ids": torch.from_numpy(positions.reshape(is_start.shape)),
        "cu_seqlens": torch.from_numpy(ends.astype(np.int32)),
        "max_seqlen": int(lengths.max(initial=0)),
    }


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise UserError(
                "WORLD_SIZE is set, but torch.distributed has not been started, so every rank would get the "
                "same windows. Call init_process_group first, or pass rank and world_size."
            )
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UserError(f"rank={rank}, world_size={world_size}: pass both, with 0 <= rank < world_size.")
    return operator.index(rank), operator.index(world_size)

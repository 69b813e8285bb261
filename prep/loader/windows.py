"""A torch dataset of fixed-length windows: one rank's batches of a `WindowStream`."""

import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s
from prep.errors import UserError
from prep.extras import missing_library
from prep.formats.parquet import IGNORED_LABEL
from prep.loader.output import checked_index
from prep.loader.steps import STATE_KEYS, Steps
from prep.loader.stream import Folder, WindowStarts, WindowStream, positive
from prep.loader.training_tokens import TrainingTokens
from prep.recipe import SplitName

try:
    import torch
    from torch.utils.data import Dataset

    from prep.loader.cursor import Cursor
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(missing_library("torch", "shardmill.Windows"), name="torch") from error

WINDOWS_ORDERED_AT_ONCE = 1 << 13
"""Computing the order for a single batch would take longer than reading its tokens."""


class Windows(Dataset):  # type: ignore[misc]
    """This rank's batches, by step: int64 tensors of shape (batch_size, length).

    Use it as `DataLoader(windows, batch_size=None, num_workers=...)`. A split is cut into windows end to
    end, across documents and shards; the tokens after the last whole window are left out.

    - `output`: one, or a list of outputs to train on one after another.
    - `source`: use only this source of a mixture.
    - `boundaries`: make each batch a dict of `input_ids`, `position_ids`, `cu_seqlens` and `max_seqlen`.
    - `labels`: make each batch a dict with `input_ids` and `labels`, which are the ids, not shifted, and -100
      where there is no loss. By default that is done if any output has loss masks.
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
        labels: bool | None = None,
    ) -> None:
        self._stream = WindowStream(output, split, source, length, seed, epochs)
        self._batch_size, self._boundaries = positive("batch_size", batch_size), boundaries
        self._labels = _gives_labels(labels, boundaries, self._stream.with_loss_masks)
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        steps_from = partial(Steps, self._stream, batch_size, world_size, drop_last)
        self._cursor = Cursor(steps_from, [self._batch_size, world_size], state)
        self._ordered: tuple[tuple[Steps, int], WindowStarts] | None = None

    def __len__(self) -> int:
        return len(self._cursor.steps)

    def __getitem__(self, step: SupportsIndex) -> Any:
        index = checked_index(step, len(self), "step")
        self._cursor.note_index(index)
        return self._read(index)

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.loop(self.__getitem__)  # A subclass may change the batches there.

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
        by_rank = self._cursor.steps.global_places(operator.index(step))
        places = by_rank[self._rank] if self._rank < len(by_rank) else np.empty(0, np.int64)
        return self._for_each_output(self._stream.windows_at(places), TrainingTokens.in_split)

    def state(self, steps: int) -> dict[str, Any]:
        """Return `state_dict(steps)` as just four values, without what `global_starts` needs."""
        state = self._cursor.steps.state(steps)
        return {key: state[key] for key in STATE_KEYS}

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return what a checkpoint needs after `steps` batches of this object. It is the same on every rank.

        By default, that is the batches that it has given. It cannot count those of a plain DataLoader's
        workers, which read ahead of what has been trained on.
        """
        return self._cursor.state() if steps is None else self._cursor.state_at(steps, is_indexed=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from where `state_dict` or `state` was called."""
        self._cursor.load(state)

    def _read(self, step: int) -> torch.Tensor | dict[str, Any]:
        batch, length = self._batch(step), self._stream.length
        ids = self._for_each_output(batch, TrainingTokens.gather, length)
        if not self._boundaries and not self._labels:
            return torch.from_numpy(ids)
        result: dict[str, Any] = {"input_ids": torch.from_numpy(ids)}
        if self._boundaries:
            is_start = self._for_each_output(batch, TrainingTokens.document_starts, length)
            result |= _boundaries(is_start)
        if self._labels:
            is_trained = self._for_each_output(batch, TrainingTokens.gather_loss_mask, length)
            if self._boundaries:  # Only another document's last token could predict a document's first.
                is_trained &= ~is_start
            result["labels"] = torch.from_numpy(np.where(is_trained, ids, IGNORED_LABEL))
        return result

    def _batch(self, step: int) -> WindowStarts:
        steps = max(1, WINDOWS_ORDERED_AT_ONCE // self._batch_size)
        group, within = divmod(step, steps)
        key = self._cursor.steps, group
        if not self._ordered or self._ordered[0] != key:
            places = self._cursor.steps.places(range(group * steps, (group + 1) * steps), self._rank)
            self._ordered = key, self._stream.windows_at(places)
        ordered, rows = self._ordered[1], slice(within * self._batch_size, (within + 1) * self._batch_size)
        return WindowStarts(ordered.outputs[rows], ordered.starts[rows])

    def _for_each_output(
        self, batch: WindowStarts, read: Callable[..., NDArray[Any]], *more: int
    ) -> NDArray[Any]:
        arrays = [read(tokens, starts, *more) for tokens, starts in self._stream.by_output(batch)]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _gives_labels(labels: bool | None, boundaries: bool, with_loss_masks: Sequence[TrainingTokens]) -> bool:
    """A loop that expects a tensor fails on a dict. One that expects a dict could overlook the labels."""
    if labels is None and boundaries and with_loss_masks:
        warnings.warn(
            f'{with_loss_masks[0]} has loss masks. Take the targets from batch["labels"]: with those of '
            "input_ids you would train on the prompts. Pass labels=True to confirm that you do.",
            stacklevel=3,
        )
    if labels is False and (padded := next((each for each in with_loss_masks if each.is_padded), None)):
        raise UserError(f"{padded} holds padding, which windows would train on. Leave out labels=False.")
    return bool(with_loss_masks) if labels is None else labels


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

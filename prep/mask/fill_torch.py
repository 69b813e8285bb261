"""Fill rows of the mask with torch, on any device.

A run of columns is a +1 where it starts and a -1 where it stops, so a cumulative sum paints all of a row's
runs at once. All arithmetic is on integers: the order in which a card adds cannot change a bit.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from prep.errors import UserError
from prep.mask.clashes import Clashes
from prep.mask.plan import MaskPlan
from prep.tokenizer.forgebpe.model import NONE

BYTES_TO_BITS = 0x0102040810204080
"""Multiplying by this moves the low bits of eight little-endian bytes into the top byte, with no carry."""


class TorchFiller:
    """Holds the plan on the device. Filling takes about 6 bytes there for each bit of the rows."""

    def __init__(self, plan: MaskPlan, device: str) -> None:
        try:
            torch.empty(1, device=device)
        except (AssertionError, RuntimeError) as error:  # A build of torch that lacks CUDA asserts.
            raise UserError(
                f"torch cannot build the mask on {device} ({error}). Install a build of torch that suits the "
                "card and its driver, or set mask.device=cpu."
            ) from error
        self._device = device
        self._clashes = Clashes(*(torch.tensor(array, device=device).long() for array in plan.clashes))
        self._place = torch.argsort(self._clashes.columns)
        self._row_kind = torch.tensor(plan.row_kind, device=device).long()
        self._same_word = torch.tensor(plan.same_word, device=device)
        self._impossible = torch.tensor(plan.impossible, device=device)

    def fill_rows(self, first_row: int, rows: NDArray[np.uint8]) -> None:
        """Overwrite `rows` with those of the mask from `first_row` on."""
        tokens = torch.arange(first_row, first_row + len(rows), device=self._device)
        row, rule = self._rules_of(tokens)

        edges = torch.zeros((len(rows), len(self._place) + 1), dtype=torch.int32, device=self._device)
        ones = torch.ones_like(row, dtype=torch.int32)
        edges.index_put_((row, self._clashes.run_start[rule]), ones, accumulate=True)
        edges.index_put_((row, self._clashes.run_stop[rule]), -ones, accumulate=True)
        bits = edges.cumsum_(1).bool().gather(1, self._place.expand(len(rows), -1))

        packed = bits.view(torch.int64).mul_(BYTES_TO_BITS).bitwise_right_shift_(56).to(torch.uint8)
        kind = self._row_kind[tokens]
        torch.from_numpy(rows).copy_(packed & self._same_word[kind] | self._impossible[kind])

    def _rules_of(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Walk down all right edges in step. Return each (index into `tokens`, rule) that is met."""
        first_rule, right = (
            torch.as_tensor(part) for part in (self._clashes.first_rule, self._clashes.right)
        )
        row, piece = torch.arange(len(tokens), device=self._device), tokens
        steps = [(row, first_rule[piece], first_rule[piece + 1])]
        while (has_parts := right[piece] != NONE).any():
            row, piece = row[has_parts], piece[has_parts]
            steps.append((row, first_rule[right[piece]], self._clashes.inherited_stop[piece]))
            piece = right[piece]

        row, start, stop = (torch.cat(column) for column in zip(*steps, strict=True))
        step = torch.repeat_interleave(stop - start)
        shift = stop - torch.cumsum(stop - start, 0)
        return row[step], torch.arange(len(step), device=self._device) + shift[step]

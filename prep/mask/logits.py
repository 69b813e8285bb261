"""Take the forbidden tokens out of a model's logits."""

import math
from typing import TYPE_CHECKING

import numpy as np

from prep.mask.build import Mask

if TYPE_CHECKING:
    import torch


def apply_mask(
    logits: "torch.Tensor", previous: "torch.Tensor", mask: "Mask | torch.Tensor", *, fill: float = -math.inf
) -> "torch.Tensor":
    """Return `logits` of shape (..., W), with `fill` for each token that cannot follow `previous` (...).

    `previous` is the model's input: `logits[i]` predicts what follows `previous[i]`. Where it is negative,
    nothing is forbidden. W may differ from the mask's V; columns beyond V are left as they are. A mask on
    the device of the logits is the fastest; of one that lies elsewhere, only the rows in use are copied.
    """
    import torch

    if previous.shape != logits.shape[:-1]:
        raise ValueError(
            f"previous has shape {tuple(previous.shape)}, but logits of shape {tuple(logits.shape)} need "
            f"{tuple(logits.shape[:-1])}: one token for each prediction."
        )
    previous = previous.long()
    row = previous.clamp(min=0)
    if isinstance(mask, np.ndarray):
        rows = torch.from_numpy(mask.take(row.cpu().numpy(), axis=0))
    else:
        rows = mask[row.to(mask.device)]
    rows = rows.to(logits.device) * (previous >= 0).to(logits.device).unsqueeze(-1)

    width = logits.shape[-1]
    rows = torch.nn.functional.pad(rows, (0, -(-width // 8) - rows.shape[-1]))  # A negative pad cuts.
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (rows.unsqueeze(-1) & bit_values).flatten(-2)[..., :width] != 0
    return logits.masked_fill(forbidden, fill)

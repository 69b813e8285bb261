"""Build a mask, band by band: into a file that may be larger than memory, or into an array."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from prep.errors import UserError
from prep.mask.families import plan_mask, recognise_family
from prep.mask.fill_cpu import fill_rows
from prep.mask.inputs import AnyTokenizer, as_spec
from prep.storage import Sink
from prep.tokenizer.spec import TokenizerSpec

Mask: TypeAlias = NDArray[np.uint8]

SIZE_STEP = 128
MAX_SIZE = 1 << 20
"""A mask of 128 GiB. Anything larger is a slip of the keyboard."""
BAND_BITS = {"cpu": 1 << 22, "card": 1 << 26}
"""On a CPU a band should stay in the cache; on a card it should outweigh the launches, and takes 450 MB."""


def check_mask(tokenizer: TokenizerSpec, size: int | None) -> int:
    """Return V, the number of rows, or raise the `UserError` that building the mask would."""
    recognise_family(tokenizer.definition)
    return _checked_size(tokenizer, size)


def write_mask(sink: Sink, tokenizer: TokenizerSpec, size: int | None, torch_device: str | None) -> None:
    """Stream the mask as a `.npy` file. With no `torch_device`, it is built on one core, without torch."""
    size = _checked_size(tokenizer, size)
    fill = _filler(tokenizer, size, torch_device)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (size, size // 8)}
    )
    sink.write(header.getvalue())
    for start, stop in _bands(size, torch_device):
        rows = np.empty((stop - start, size // 8), np.uint8)  # A sink may keep what it is given.
        fill(start, rows)
        sink.write(rows.reshape(-1).data)


def build_mask(tokenizer: AnyTokenizer, size: int | None = None, *, torch_device: str | None = None) -> Mask:
    """Return the mask of a tokenizer: a Hub id, a path, `tiktoken:NAME`, or one that is already loaded.

    It is uint8 of shape (V, V / 8). Bit `x % 8` of `mask[p, x // 8]` is set if x never follows p. V is
    `size`, by default the vocabulary padded to a multiple of 128. It is on the host, wherever it was built.
    """
    spec = as_spec(tokenizer)
    size = _checked_size(spec, size)
    mask = np.empty((size, size // 8), np.uint8)
    fill_mask(mask, spec, torch_device)
    return mask


def fill_mask(mask: Mask, tokenizer: TokenizerSpec, torch_device: str | None = None) -> None:
    """Overwrite every byte of `mask`."""
    fill = _filler(tokenizer, len(mask), torch_device)
    for start, stop in _bands(len(mask), torch_device):
        fill(start, mask[start:stop])


def _checked_size(tokenizer: TokenizerSpec, size: int | None) -> int:
    padded = -(-tokenizer.id_limit // SIZE_STEP) * SIZE_STEP
    if size is None:
        size = padded
    if size > MAX_SIZE:
        raise UserError(
            f"A mask of {size:,} rows would take {size * size / 8 / 2**30:,.0f} GiB. Set mask.size to "
            f"at most {MAX_SIZE:,}, or set mask.enabled=false."
        )
    if size < tokenizer.id_limit or size % 8:
        raise UserError(
            f"mask.size is {size:,}, but must be a multiple of 8 that holds the tokenizer's "
            f"{tokenizer.id_limit:,} ids. Set it to null for {padded:,}."
        )
    return size


def _filler(tokenizer: TokenizerSpec, size: int, torch_device: str | None) -> Callable[[int, Mask], None]:
    plan = plan_mask(tokenizer, size)
    if torch_device is None:
        return partial(fill_rows, plan)
    try:
        from prep.mask.fill_torch import TorchFiller
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UserError(
            f"A mask built on {torch_device} needs torch. Install shardmill[torch], or set mask.device=cpu."
        ) from None
    return TorchFiller(plan, torch_device).fill_rows


def _bands(size: int, torch_device: str | None) -> Iterator[tuple[int, int]]:
    height = BAND_BITS["cpu" if torch_device in (None, "cpu") else "card"] // size
    return ((start, min(start + height, size)) for start in range(0, size, height))

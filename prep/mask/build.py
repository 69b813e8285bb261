"""Build a canonical mask in batches of rows: into an array, or into a file that may be larger than memory."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prep.compiled import compiled
from prep.errors import UserError
from prep.extras import missing_library
from prep.mask.plan import MaskPlan, plan_mask, recognise_family
from prep.storage import Sink
from prep.tokenizer.forgebpe.model import NONE
from prep.tokenizer.spec import TokenizerSpec

if TYPE_CHECKING:
    from tiktoken import Encoding
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

AnyTokenizer: TypeAlias = (
    "str | os.PathLike[str] | TokenizerSpec | Encoding | Tokenizer | PreTrainedTokenizerBase"
)

Mask: TypeAlias = NDArray[np.uint8]

SIZE_STEP = 128
MAX_SIZE = 1 << 20
"""A mask of 128 GiB. Anything larger is surely a typing mistake."""
BATCH_BITS = {"cpu": 1 << 22, "gpu": 1 << 26}
"""A batch should fit a CPU's cache. On a GPU it should outweigh the cost of launches, and takes 450 MB."""


def as_spec(tokenizer: AnyTokenizer) -> TokenizerSpec:
    """Accept any of the forms in which a trainer may pass its tokenizer."""
    # Workers pass a spec, and so avoid the imports below.
    if isinstance(tokenizer, TokenizerSpec):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        return _from_name(os.fspath(tokenizer))

    from tiktoken import Encoding
    from tokenizers import Tokenizer

    if isinstance(tokenizer, Encoding):
        return _from_ranks(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise TypeError(
            f"A canonical mask cannot be built from a {type(tokenizer).__name__}. Give a name, a "
            "path, a tokenizer of transformers or tokenizers, or ranks and a pattern as a tiktoken.Encoding."
        )
    with tempfile.TemporaryDirectory() as folder:
        backend.save(str(Path(folder) / "tokenizer.json"), pretty=False)
        return _from_name(folder)


def _from_name(name: str) -> TokenizerSpec:
    from prep.recipe import TokenizerSettings
    from prep.tokenizer.resolve import resolve_tokenizer

    return resolve_tokenizer(TokenizerSettings(name, frame="none"))


def _from_ranks(encoding: "Encoding") -> TokenizerSpec:
    from prep.tokenizer.origin.conversion import TiktokenEncoding

    specials = encoding._special_tokens
    stated = TiktokenEncoding(encoding.name, encoding._pat_str, encoding._mergeable_ranks, specials)
    return TokenizerSpec(
        definition=stated.definition({}),
        name=None,
        id_limit=encoding.n_vocab,
        before=(),
        after=(),
        special_tokens=specials,
        special_text="text",
        max_length=None,
        files={},
    )


def check_mask(tokenizer: TokenizerSpec, size: int | None) -> int:
    """Return V, the number of rows, or raise the `UserError` that building the mask would."""
    recognise_family(tokenizer.definition)
    return _checked_size(tokenizer, size)


def write_mask(sink: Sink, tokenizer: TokenizerSpec, size: int | None, torch_device: str | None) -> None:
    """Stream the mask as a `.npy` file. With no `torch_device`, it is built on one core, without torch."""
    size = _checked_size(tokenizer, size)
    fill = _filler(tokenizer, size, torch_device)
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (size, size // 8)}
    np.lib.format.write_array_header_1_0(header, fields)
    sink.write(header.getvalue())
    for start, stop in _batches(size, torch_device):
        rows = np.empty((stop - start, size // 8), np.uint8)  # A sink may keep what it is given.
        fill(start, rows)
        sink.write(rows.reshape(-1).data)


def build_mask(tokenizer: AnyTokenizer, size: int | None = None, *, torch_device: str | None = None) -> Mask:
    """Return the canonical mask of a tokenizer: a Hub id, a path, `tiktoken:NAME`, or a loaded tokenizer.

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
    for start, stop in _batches(len(mask), torch_device):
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
            missing_library("torch", f"A mask built on {torch_device}", "mask.device=cpu")
        ) from None
    return TorchFiller(plan, torch_device).fill_rows


def _batches(size: int, torch_device: str | None) -> Iterator[tuple[int, int]]:
    height = BATCH_BITS["cpu" if torch_device in (None, "cpu") else "gpu"] // size
    return ((start, min(start + height, size)) for start in range(0, size, height))


@compiled
def fill_rows(plan: MaskPlan, first_row: int, rows: NDArray[np.uint8]) -> None:
    """Overwrite `rows` with those of the mask from `first_row` on, using one core."""
    clashes = plan.clashes
    for token in range(first_row, first_row + len(rows)):
        row = rows[token - first_row]
        row[:] = 0
        piece, rule_stop = token, clashes.first_rule[token + 1]
        while piece != NONE:
            for rule in range(clashes.first_rule[piece], rule_stop):
                # Unsigned indices avoid numba's test for negative ones.
                for place in range(np.uint64(clashes.run_start[rule]), np.uint64(clashes.run_stop[rule])):
                    column = np.uint32(clashes.columns[place])
                    row[column >> np.uint32(3)] |= 1 << (column & 7)
            piece, rule_stop = clashes.right[piece], clashes.inherited_stop[piece]

        same_word, impossible = plan.same_word[plan.row_kind[token]], plan.impossible[plan.row_kind[token]]
        for at in range(len(row)):
            row[at] = row[at] & same_word[at] | impossible[at]

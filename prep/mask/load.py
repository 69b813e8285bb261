"""Open a mask that a job has written."""

import io
import os
from pathlib import Path

import numpy as np

from prep import storage
from prep.errors import UserError
from prep.filenames import CANONICAL_MASK
from prep.mask.build import Mask

HEADER_BYTES = 4096


def load_mask(location: str | os.PathLike[str]) -> Mask:
    """Open a `.npy` file, or the mask of an output folder: mapped if it is on disk, else read into memory.

    The array is read-only.
    """
    uri = storage.absolute(os.fspath(location))
    if not storage.shown(uri).endswith(".npy"):
        uri = storage.join(uri, CANONICAL_MASK)
    try:
        mask = _download(uri) if storage.scheme_of(uri) else np.lib.format.open_memmap(Path(uri), mode="r")
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"There is no {storage.shown(uri)}. Run the job with mask.enabled=true.") from None
    except ValueError as error:
        raise UserError(f"{storage.shown(uri)} is no whole .npy file: {error}. Build it again.") from None
    if mask.dtype != np.uint8 or mask.ndim != 2 or mask.shape[0] != mask.shape[1] * 8:
        raise UserError(
            f"{storage.shown(uri)} holds {mask.dtype} of shape {mask.shape}; a mask is uint8 of shape "
            f"(V, V / 8). Name a {CANONICAL_MASK}."
        )
    return mask


def _download(uri: str) -> Mask:
    """Unlike `np.load`, make no second copy of what may be gigabytes."""
    data = memoryview(storage.read(uri)).toreadonly()
    header = io.BytesIO(data[:HEADER_BYTES])
    np.lib.format.read_magic(header)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(data, dtype, offset=header.tell()).reshape(
        shape, order="F" if fortran_order else "C"
    )

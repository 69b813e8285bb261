"""Arrays that are slow to make, kept in the cache folder under a hash of all that decides them."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.compiled import cache_folder, source_hash

Arrays = dict[str, NDArray[Any]]


def stored(module: str, library: str, subject: str, make: Callable[[], Arrays]) -> Arrays:
    """Return what `make` does. That may depend on a module's source, a library's version and the subject.

    Several processes may make it at once, since the file appears whole. A damaged one is made again.
    """
    key = f"{source_hash(module)} {library} {version(library)} {subject}"
    file = cache_folder() / "tables" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    # Damage raises anything from EOFError to NotImplementedError, by where it lies.
    with contextlib.suppress(Exception), file.open("rb") as stream:
        return dict(np.load(stream))
    arrays = make()
    with contextlib.suppress(OSError):  # With a full disk we lose only time.
        file.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            np.savez(Path(folder) / file.name, allow_pickle=False, **arrays)
            (Path(folder) / file.name).replace(file)
    return arrays

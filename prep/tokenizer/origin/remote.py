"""A tokenizer in object storage, such as one that a job on a cluster has trained."""

import posixpath
from pathlib import Path

from prep import storage
from prep.errors import UserError
from prep.filenames import SAVED_SENTENCEPIECE
from prep.tokenizer.origin.folder import CONFIG_FILES, TOKENIZER_JSON

SCHEMES = ("s3", "gs", "az")
_BESIDE_IT = [name for name in (*CONFIG_FILES, posixpath.basename(SAVED_SENTENCEPIECE)) if "*" not in name]


def download(uri: str, folder: Path) -> None:
    """Copy a `tokenizer.json`, which is named by itself or by its folder, and the config files beside it."""
    file = uri if uri.endswith(".json") else storage.join(uri.rstrip("/"), TOKENIZER_JSON)
    if (data := storage.read_if_present(file)) is None:
        raise UserError(
            f"tokenizer.name: there is no {storage.shown(file)}. Check the URI. A tokenizer in any other "
            "form must be copied to this machine first."
        )
    (folder / TOKENIZER_JSON).write_bytes(data)
    for name in _BESIDE_IT:
        if (data := storage.read_if_present(storage.join(posixpath.dirname(file), name))) is not None:
            (folder / name).write_bytes(data)

"""A tokenizer in object storage, such as one that a job on a cluster has trained.

Its files are copied to this machine, and then read by the same code as any file or folder.
"""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from prep import storage
from prep.errors import UserError
from prep.filenames import SAVED_SENTENCEPIECE, SAVED_TOKENIZER
from prep.tokenizer.origin.folder import CODE_FILES, CONFIG_FILES, TOKENIZER_JSON, VOCABULARY_FILES

SCHEMES = ("s3", "gs", "az")


@contextmanager
def local_copy(uri: str, *, with_code: bool) -> Iterator[Path]:
    """Yield a copy of the file or folder, without a model's weights. Errors then name the original."""
    uri = storage.absolute(uri)
    folder, file = posixpath.split(uri) if _is_file(uri) else (uri, "")
    with TemporaryDirectory() as temporary:
        copy = Path(temporary)
        other_forms = VOCABULARY_FILES + (CODE_FILES if with_code else ())
        if not (_copy(folder, [file or TOKENIZER_JSON], copy) or _copy_matching(folder, other_forms, copy)):
            raise _not_found(uri)
        _copy(folder, [name for name in CONFIG_FILES if "*" not in name], copy)
        _copy(folder, [posixpath.basename(SAVED_SENTENCEPIECE)], copy)
        _copy_matching(folder, [pattern for pattern in CONFIG_FILES if "*" in pattern], copy)
        try:
            yield copy / file
        except UserError as error:
            raise UserError(str(error).replace(temporary, folder)) from None


def _is_file(uri: str) -> bool:
    is_bucket = "/" not in uri.partition("://")[2]
    try:
        return not is_bucket and storage.stat(uri) is not None
    except storage.RefusedError:  # Credentials may be limited to what lies within the folder.
        return False


def _copy(folder: str, names: Sequence[str], copy: Path) -> bool:
    """Return whether any of these files exists."""
    found = False
    for name in names:
        if (data := storage.read_if_present(storage.join(folder, name))) is not None:
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_bytes(data)
            found = True
    return found


def _copy_matching(folder: str, patterns: Sequence[str], copy: Path) -> bool:
    names = [
        posixpath.join(subfolder, posixpath.basename(entry.uri))
        for subfolder in {posixpath.dirname(pattern) for pattern in patterns}
        for entry in storage.list_files(storage.join(folder, subfolder).rstrip("/"), recursive=False)
    ]
    return _copy(folder, [name for name in names if any(fnmatchcase(name, each) for each in patterns)], copy)


def _not_found(uri: str) -> UserError:
    of_output = storage.join(uri, SAVED_TOKENIZER)
    remedy = f"Did you mean {posixpath.dirname(of_output)}?" if storage.stat(of_output) else "Check the URI."
    return UserError(f"tokenizer.name: there is no tokenizer at {uri}. {remedy}")

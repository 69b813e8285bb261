"""A model or a list that a transform needs: pinned by its hash on the driver, and checked in each worker.

A remote file is downloaded once for each machine, into the cache folder. A local file is read where it is.
If it is small it also travels with the job, so that it reaches nodes that do not see the driver's disk.
"""

import fcntl
import hashlib
import logging
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from prep import storage
from prep.cache import cache_folder
from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.numerals import size
from prep.storage import Entry

MOST_BYTES_SENT = 8 << 20
CHUNK_BYTES = 32 << 20
UNFINISHED = ".unfinished"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PinnedFile:
    entry: Entry
    sha256: str
    """Only this belongs in a transform's `identity`, so that the file may move."""
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def find(cls, name: str, suffixes: Sequence[str] = ()) -> "PinnedFile":
        """`name` is a path or a URI. With `suffixes` it may also be a Hub model that has one such file."""
        uri = storage.absolute(name)
        if suffixes and not Path(uri).exists():
            uri = _file_of_hub_model(name, tuple(suffixes)) or uri
        if not (entry := storage.stat(uri)):
            raise UserError(f"there is no file {storage.shown(uri)}. Check the name.")
        return cls.of(entry)

    @classmethod
    def of(cls, entry: Entry) -> "PinnedFile":
        if storage.scheme_of(entry.uri):
            return cls(entry, _recall_or_download(entry))
        try:
            if entry.size > MOST_BYTES_SENT:
                return cls(entry, _sha256(Path(entry.uri)))
            content = Path(entry.uri).read_bytes()
        except OSError as error:
            raise UserError(
                f"cannot read {entry.uri}: {error.strerror}. Fix that, or name another."
            ) from None
        return cls(entry, hashlib.sha256(content).hexdigest(), content)

    @property
    def shown(self) -> str:
        return storage.shown(self.entry.uri)

    def path(self) -> Path:
        """Return a file on this machine that has just been checked against the hash."""
        local, cached = Path(self.entry.uri), _folder() / self.sha256
        is_remote = bool(storage.scheme_of(self.entry.uri))
        if not is_remote and _holds(local, self.sha256):
            return local
        if _holds(cached, self.sha256):
            return cached
        if self.content is not None:
            storage.write(str(cached), self.content, durable=False)
            return cached
        if is_remote:
            with _one_at_a_time(self.entry):
                if _holds(cached, self.sha256) or _download(self.entry) == self.sha256:
                    return cached
        elif not local.exists():
            raise UserError(
                f"the driver sees {local}, and the node {platform.node()} does not. Put it in object storage "
                "or on the Hub, or on a file system that every node mounts at the same path."
            )
        raise UserError(
            f"on the node {platform.node()}, {self.shown} is not the file that the driver read when the job "
            "began. Make sure that every node sees the same file, and run the job again."
        )


def _file_of_hub_model(name: str, suffixes: tuple[str, ...]) -> str | None:
    """Return the URI, at a fixed commit, of the file that OWNER/NAME[@REVISION] stands for."""
    from prep.storage.hub import HubPath  # The Hub's client is slow to import.

    repository, _, revision = name.removeprefix("hf://").partition("@")
    is_mistyped_path = repository.endswith(suffixes) or Path(name).parent.is_dir()
    if not HubPath.is_repository(repository) or "/" in revision or is_mistyped_path:
        return None
    model = HubPath("model", repository, revision or None)
    files = [each.uri for each in replace(model, revision=model.commit()).listing(recursive=True)]
    fitting = sorted(uri for uri in files if uri.endswith(suffixes))
    # GlotLID, for one, keeps its older versions beside model.bin.
    chosen = [uri for uri in fitting if HubPath.parse(uri).path == f"model{suffixes[0]}"] or fitting
    if len(chosen) != 1:
        found = ", ".join(HubPath.parse(uri).path for uri in fitting) or "none"
        raise UserError(
            f"{repository} should have one {' or '.join(suffixes)} file, and has {found}. "
            f"Name the file, as hf://{repository}/FILE."
        )
    return chosen[0]


def _recall_or_download(entry: Entry) -> str:
    """Return a remote file's hash. A note in the cache remembers it for this version of the file."""
    note = _folder() / f"{_name_of(entry)}.sha256"
    with _one_at_a_time(entry):
        with suppress(OSError, ValueError):
            if entry.version and _holds(_folder() / (sha256 := note.read_text()), sha256):
                return sha256
        log.info("Downloading %s (%s).", storage.shown(entry.uri), size(entry.size))
        note.write_text(sha256 := _download(entry))
        return sha256


@storage.retry_broken_transfers
def _download(entry: Entry) -> str:
    """Store the file in the cache under its hash, and return that."""
    with NamedTemporaryFile(dir=_folder(), prefix=_name_of(entry), suffix=UNFINISHED, delete=False) as copy:
        try:
            with storage.open_file(entry) as remote:
                shutil.copyfileobj(remote, copy, CHUNK_BYTES)
            copy.flush()
            sha256 = _sha256(Path(copy.name))
            Path(copy.name).replace(_folder() / sha256)
        finally:
            Path(copy.name).unlink(missing_ok=True)
    return sha256


@contextmanager
def _one_at_a_time(entry: Entry) -> Iterator[None]:
    """A machine's other workers wait for the first one's download."""
    with (_folder() / f"{_name_of(entry)}.lock").open("w") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks. Then each worker downloads.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for left_by_a_kill in _folder().glob(f"{_name_of(entry)}*{UNFINISHED}"):
                left_by_a_kill.unlink()
        yield


def _name_of(entry: Entry) -> str:
    """Return a name for this version of a remote file."""
    return fingerprint(entry.version if entry.pinned else entry)


def _folder() -> Path:
    (folder := cache_folder() / "files").mkdir(exist_ok=True)
    return folder


def _holds(path: Path, sha256: str) -> bool:
    return path.is_file() and _sha256(path) == sha256


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""The folder in which each machine keeps compiled code and tables.

Damaged machine code crashes the process, and a damaged table gives wrong ids. So each entry is one file that
begins with a checksum of its name and its content. An entry that fails the check is made again.
"""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from xxhash import xxh3_128

Content = TypeVar("Content")
Result = TypeVar("Result")

MOST_BYTES_SENT = 64 << 20

_used: dict[str, None] = {}
"""The entries that this process has loaded or stored. The latest is the last."""


@functools.cache
def cache_folder() -> Path:
    """Return SHARDMILL_CACHE, or `shardmill` in the user's cache folder, or else a temporary folder."""
    try:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("SHARDMILL_CACHE") or Path(base) / "shardmill").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        # Not a fixed name under /tmp: another user could put code there for us to run.
        folder = Path(tempfile.mkdtemp(prefix="shardmill-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def load(entry: str, parse: Callable[[BinaryIO], Content]) -> Content | None:
    """Return None if the entry is missing or damaged. Nothing is parsed until all of it has been checked."""
    checksum = xxh3_128(entry.encode())
    with contextlib.suppress(OSError), (cache_folder() / entry).open("rb") as stream:
        stored = stream.read(checksum.digest_size)
        while chunk := stream.read(1 << 18):
            checksum.update(chunk)
        if stored == checksum.digest():
            stream.seek(checksum.digest_size)
            _used[entry] = _used.pop(entry, None)
            return parse(stream)
    return None


def store(entry: str, content: bytes) -> None:
    """Several processes may do this at once, since the file appears atomically."""
    checksum, file = xxh3_128(entry.encode()), cache_folder() / entry
    checksum.update(content)
    with contextlib.suppress(OSError):  # With a full disk we lose only time.
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            with (whole := Path(folder) / file.name).open("wb") as stream:
                stream.writelines([checksum.digest(), content])
            whole.replace(file)
        _used[entry] = _used.pop(entry, None)


def with_cache(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a function, so that its pickle also carries the entries that this process has used.

    Unpickling stores them. So a new node need not compile what the driver has, unless its CPU is another.
    """
    return _WithEntries(function, tuple(_used))


@dataclass(frozen=True)
class _WithEntries(Generic[Result]):
    function: Callable[..., Result]
    entries: tuple[str, ...]

    def __call__(self, *arguments: object) -> Result:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[object, ...]:
        contents, room = {}, MOST_BYTES_SENT
        for entry in reversed(self.entries):  # A long-lived process may have used many tokenizers before.
            if (content := load(entry, lambda stream: stream.read())) and len(content) <= room:
                contents[entry], room = content, room - len(content)
        return _receive, (self.function, contents)


def _receive(function: Callable[..., Result], contents: Mapping[str, bytes]) -> _WithEntries[Result]:
    for entry, content in contents.items():
        if not (cache_folder() / entry).exists():
            store(entry, content)
    return _WithEntries(function, tuple(reversed([*contents])))

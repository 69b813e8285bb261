"""Counts what a job in this process reads from and writes to a scratch on the local disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from prep.parts.scratch import DEFAULT_FOLDER
from prep.storage.local import LocalStore


@dataclass
class Traffic:
    """The size of each read and each write. In object storage, each would be a request."""

    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)

    @property
    def read(self) -> int:
        return sum(self.reads)

    @property
    def written(self) -> int:
        return sum(self.writes)

    @property
    def requests(self) -> int:
        return len(self.reads) + len(self.writes)


@contextmanager
def scratch_traffic() -> Iterator[Traffic]:
    traffic, read, create = Traffic(), LocalStore.read, LocalStore.create

    def counting_read(store, uri, start, stop):
        data = b""
        try:
            return (data := read(store, uri, start, stop))
        finally:
            if DEFAULT_FOLDER in uri:
                traffic.reads.append(len(data))

    @contextmanager
    def counting_create(store, uri, durable):
        with create(store, uri, durable) as sink:
            yield sink
        if DEFAULT_FOLDER in uri:
            traffic.writes.append(Path(uri).stat().st_size)

    with patch.object(LocalStore, "read", counting_read), patch.object(LocalStore, "create", counting_create):
        yield traffic

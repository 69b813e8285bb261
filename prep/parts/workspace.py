"""The workspace that all tasks of a job share."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from prep import storage
from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.parts.part import Part, Reading
from prep.parts.payload import DamagedPartError
from prep.parts.scratch import Scratch
from prep.progress import Progress
from prep.runner import Item, Result, Runner

REMOVALS_IN_A_TASK = 250


class NotSharedError(UserError):
    """A node does not see a file that the driver has seen."""


@dataclass(frozen=True)
class SharedStorageCheck:
    """Confirms that a node sees the driver's files. If a path means another disk there, work is lost."""

    files: Mapping[str, str]
    """For each config key that names a folder, a file that the driver sees in it."""

    def __call__(self, *keys: str) -> None:
        """Look for the files of these keys; by default, for all. Object storage is always shared."""
        for key, uri in self.files.items():
            if key in (keys or self.files) and not storage.scheme_of(uri) and not storage.stat(uri):
                raise NotSharedError(
                    f"{key} is not shared: the driver sees {uri}, and the node {platform.node()} does not. "
                    "Use object storage, or a file system that every node mounts at the same path."
                )


@dataclass(frozen=True)
class Workspace:
    job: str
    """The fingerprint of the whole recipe and input."""
    scratch: Scratch
    check_shared_storage: SharedStorageCheck
    dtype: str
    """The type of the tokens in parts."""
    runner: Runner
    progress: Progress
    """These two exist only on the driver."""
    trusts_stored: bool = True
    """False once a damaged file has been found. Earlier work is then checked in full, or done again."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("runner", "progress")}

    def map(
        self, step: str, task: Callable[["Workspace", Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Run a task for each item, as a named step of the job. Yield the results in the items' order."""
        self.progress.begin(step)
        for done, result in enumerate(self.runner.map(_run_task, (task, self), items), start=1):
            self.progress.step.share = done / len(items)
            yield result

    def name(self, *inputs: object) -> str:
        """Name a task's result in scratch after everything that it is made from.

        The same job for another output gets other names, since it removes its files at other times.
        """
        return f"{self.job}-{fingerprint(self.scratch.user, *inputs)}"

    def save(self, name: str, value: object) -> None:
        """Store what a task returned, as JSON, so that a later run need not repeat the task."""
        data = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        storage.write(self.scratch.file(name, "json"), b"%s\n%s" % (_checksum(data), data), durable=False)

    def saved(self, name: str) -> Any:
        """Return what `save` stored, or None if that is missing or damaged."""
        checksum, _, data = (storage.read_if_present(self.scratch.file(name, "json")) or b"").partition(b"\n")
        return orjson.loads(data) if checksum == _checksum(data) else None

    def save_once(self, name: str, make: Callable[[], Result]) -> Result:
        """Return what an earlier run has saved under this name. If none has, make it and save it."""
        value: Result | None = self.saved(name) if self.trusts_stored else None
        if value is None:
            self.save(name, value := make())
        return value

    def remove(self, names: Sequence[str], suffix: str) -> None:
        """Remove files of this job that no task needs any more. If there are many, tasks do it."""
        shares = [names[at : at + REMOVALS_IN_A_TASK] for at in range(0, len(names), REMOVALS_IN_A_TASK)]
        if len(shares) > 1:
            list(self.runner.map(_remove, (self.scratch, suffix), shares))
        else:
            _remove((self.scratch, suffix), names)

    def open(self, part: str) -> Part:
        return Part.open(self.scratch.part(part))

    def records(self, part: str) -> pa.Table:
        return self.open(part).records

    def store_once(self, part: str, make: Callable[[], pa.Table]) -> pa.Table:
        """Store a part unless an earlier run has, and return its records. `make` adds their payloads."""
        if self.trusts_stored:
            with suppress(DamagedPartError):
                return self.records(part)
        return Part.store(self.scratch.part(part), make(), Reading()).records


def _remove(shared: tuple[Scratch, str], names: Sequence[str]) -> None:
    scratch, suffix = shared
    storage.delete([scratch.file(name, suffix) for name in names])


def _checksum(data: bytes) -> bytes:
    return xxh3_64_hexdigest(data).encode()


def _run_task(shared: tuple[Callable[[Workspace, Item], Result], Workspace], item: Item) -> Result:
    task, work = shared
    work.check_shared_storage("output.uri", "scratch.uri")  # The node may have joined after the start.
    return task(work, item)

"""Scratch: the folder that holds all the state of an unfinished job, and the parts that a job has kept.

Every file's name begins with a fingerprint, of a block or of a whole job. Jobs that share a scratch may use
the same blocks. So each lists the fingerprints that it is using, and those that it keeps, and no job removes
a file that is on another's list.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from prep import storage
from prep.fingerprint import FINGERPRINT_LENGTH, fingerprint
from prep.runner import Runner, ThreadRunner
from prep.storage.local import UNFINISHED_SUFFIX

DEFAULT_FOLDER = ".scratch"
OWN_FOLDER = "shardmill-scratch"
LISTS = "jobs"
IN_USE, KEPT = ".in-use", ".kept"
FOLDERS_AT_ONCE = 16
_OUR_FILES = re.compile(rf"[0-9a-f]{{{FINGERPRINT_LENGTH}}}[^/]+|[^/]+{re.escape(UNFINISHED_SUFFIX)}")
"""Only these are ever removed: a user may have a `.scratch` of their own, or have linked it elsewhere."""


@dataclass(frozen=True)
class Scratch:
    uri: str
    is_shared: bool
    """Whether the jobs of other outputs may keep their work here too."""
    user: str = ""
    """Identifies the output. Its lease lets only one run use it at a time."""

    @classmethod
    def locate(cls, scratch_uri: str | None, output_uri: str) -> "Scratch":
        if scratch_uri is None:
            return cls(storage.join(output_uri, DEFAULT_FOLDER), is_shared=False)
        # A folder of our own, so that nothing of the user's is ever removed.
        folder = storage.join(storage.absolute(scratch_uri), OWN_FOLDER)
        return cls(folder, is_shared=True, user=fingerprint(output_uri))

    def part(self, name: str) -> str:
        return self.file(name, "part")

    def file(self, name: str, suffix: str) -> str:
        """`name` begins with a fingerprint. Its last one chooses a subfolder, so that none grows huge."""
        last = name.rpartition("-")[2]
        return storage.join(
            self.uri, (last if len(last) == FINGERPRINT_LENGTH else name)[:2], f"{name}.{suffix}"
        )

    def begin(self, job: str, reusable: Callable[[], Iterable[str]], keep: bool) -> None:
        """List what this run uses. `reusable` gives the fingerprints of work that other jobs can share."""
        if not self.is_shared:
            return
        fingerprints = set(reusable())
        if keep:
            self._add_to_list(self.user + KEPT, fingerprints)
        # A stopped run for the same output stays on the list, so that its files are removed too.
        self._add_to_list(self.user + IN_USE, {job, *fingerprints})

    def discard(self, fingerprints: Collection[str]) -> None:
        """Remove all the work that is stored under these fingerprints, whoever has kept it."""
        self._sweep(_Unwanted(fingerprints, fingerprints), ThreadRunner(FOLDERS_AT_ONCE))

    def sweep(self, job: str, keep: bool, runner: Runner) -> None:
        """Remove what the run has stored, except for kept parts, and what its killed writers have left."""
        if not self.is_shared:
            self._sweep(_Unwanted({job} if keep else None, None), runner)
            return
        lists = self._lists()
        free = self._unlisted(self._read_list(self.user + IN_USE), self._of_other_runs(lists))
        unwanted = self._unlisted(free, [name for name in lists if name.endswith(KEPT)])
        self._sweep(_Unwanted(unwanted, free), runner)

    def end(self, job: str, keep: bool) -> None:
        """Sweep on the driver, and then remove the run's list and the empty folders."""
        self.sweep(job, keep, ThreadRunner(FOLDERS_AT_ONCE))
        lists = self._lists() if self.is_shared else []
        storage.delete(
            [self._list_uri(name) for name in lists if self.user in name and not name.endswith(KEPT)]
        )
        if not self._of_other_runs(lists):  # One may be about to write to a folder that it has just made.
            folder_of_lists = [self._list_uri()] if self.is_shared else []
            storage.remove_if_empty([*self._subfolders(), *folder_of_lists, self.uri])

    def _sweep(self, unwanted: "_Unwanted", runner: Runner) -> None:
        """Each task lists one subfolder, so that no process holds the names of all files."""
        list(runner.map(_Unwanted.remove_from, unwanted, self._subfolders()))

    def _subfolders(self) -> list[str]:
        """A disk tells which of the 256 exist. In a bucket, each has to be listed to find that out."""
        if storage.scheme_of(self.uri):
            return [storage.join(self.uri, f"{at:02x}") for at in range(256)]
        return [storage.join(self.uri, each.name) for each in Path(self.uri).glob("[0-9a-f][0-9a-f]")]

    def _lists(self) -> list[str]:
        return [posixpath.basename(entry.uri) for entry in storage.list_files(self._list_uri())]

    def _of_other_runs(self, lists: Iterable[str]) -> list[str]:
        return [name for name in lists if name.endswith(IN_USE) and self.user not in name]

    def _list_uri(self, *name: str) -> str:
        return storage.join(self.uri, LISTS, *name)

    def _read_list(self, name: str) -> set[str]:
        return set((storage.read_if_present(self._list_uri(name)) or b"").decode(errors="replace").split())

    def _add_to_list(self, name: str, fingerprints: set[str]) -> None:
        storage.write(self._list_uri(name), "\n".join(sorted(fingerprints | self._read_list(name))).encode())

    def _unlisted(self, fingerprints: set[str], lists: Iterable[str]) -> set[str]:
        for name in lists:
            fingerprints = fingerprints - self._read_list(name)
        return fingerprints


@dataclass(frozen=True)
class _Unwanted:
    """The files to remove, whole and unfinished ones, by their fingerprints. None means all."""

    whole: Collection[str] | None
    unfinished: Collection[str] | None

    def remove_from(self, folder: str) -> None:
        uris = (entry.uri for entry in storage.list_files(folder))
        storage.delete([uri for uri in uris if self._includes(uri.removeprefix(f"{folder}/"))])

    def _includes(self, name: str) -> bool:
        owners = self.unfinished if name.endswith(UNFINISHED_SUFFIX) else self.whole
        is_owned = owners is None or name.lstrip(".")[:FINGERPRINT_LENGTH] in owners
        return is_owned and bool(_OUR_FILES.fullmatch(name))

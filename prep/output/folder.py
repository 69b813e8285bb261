"""The output folder: which files are ours, and the order in which they appear and are removed.

A file is ours if the manifest lists it, or the claim file of an unfinished run does. No other file is ever
changed or deleted.

A run that replaces a finished output stages its files in a hidden folder, with the manifest last. Only then
does the swap begin: the old manifest goes, then all old files, then the new files move in, and the new
manifest last. So old and new shards never stand together, and any later run can finish a swap.
"""

import posixpath
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prep import storage
from prep.errors import JobError, UserError
from prep.filenames import CLAIM, MANIFEST, REPORT, RUN
from prep.formats import FORMATS
from prep.formats.text import TextFormat
from prep.output.files import STAGED_SUFFIX, STAGING, Destination
from prep.output.lease import LEASE, Lease
from prep.output.manifest import Json, Manifest, is_inside, read_json, to_json
from prep.recipe import SPLITS
from prep.sources.outputs import FoundOutput
from prep.storage.local import UNFINISHED_SUFFIX
from prep.threads import map_ahead

UNLISTED = (MANIFEST, RUN, REPORT)
"""Ours, though the manifest does not list them."""
SUBFOLDERS = ("index", "tokenizer")
MOVES_AT_ONCE = 16


@dataclass(frozen=True)
class Claim:
    job: str | None = None
    """The fingerprint of the unfinished job."""
    files: Sequence[str] = field(default_factory=list)
    """The final names that are ours. While the job's files are staged, these are the old output's."""
    is_staged: bool = False
    staged_folders: Sequence[str] = field(default_factory=list)
    """The subfolders that the staged files are in. No listing shows one that a stopped writer left empty."""


@dataclass(frozen=True)
class OutputFolder:
    uri: str

    def sizes(self, names: Iterable[str] = ()) -> dict[str, int]:
        """List the files at the top, in the fixed subfolders, and in the folders that these names are in."""
        folders = {"", *SUBFOLDERS, *map(posixpath.dirname, names)}
        listings = (
            storage.list_files(self._uri_of(each) if each else self.uri, recursive=False) for each in folders
        )
        return {entry.uri[len(self.uri) :].lstrip("/"): entry.size for each in listings for entry in each}

    def owned(self) -> set[str]:
        return {*self._claim().files, *self._finished_files()}

    def missing(self, manifest: Manifest) -> list[str]:
        """Name the files that are gone, or have another size than the manifest says."""
        sizes = self.sizes(file.name for file in manifest.files)
        return [file.name for file in manifest.files if sizes.get(file.name) != file.bytes]

    def as_input(self) -> FoundOutput | None:
        """Describe the output in this folder, if there is one, for a job that may read it."""
        if not storage.stat(self._uri_of(MANIFEST)) and storage.stat(self._uri_of(CLAIM)):
            return FoundOutput("unfinished")
        if not (manifest := Manifest.find(self.uri)):
            return None
        # The reader of token shards says what is wrong with a damaged manifest.
        if manifest.damage() or not isinstance(FORMATS.get(manifest.format), TextFormat):
            return FoundOutput("tokens")
        shards = {shard.name: split for split in SPLITS for shard in manifest.shards(split)}
        if lost := [name for name in self.missing(manifest) if name in shards]:
            raise UserError(
                f"{self._uri_of(lost[0])} is missing, or is not of the size that {MANIFEST} gives. "
                "Copy that output again, or name the shards that you want with a pattern."
            )
        return FoundOutput("text", shards)

    def refuse_foreign_files(self, could_write: Callable[[str], bool], folders: Iterable[str]) -> None:
        """Raise if a file that is not ours has a name that the job might need, here or in these folders."""
        if storage.stat(self.uri):
            raise UserError(f"output.uri: {self.uri} is a file. Name a folder.")
        needed = _with_parents(folders)
        for name in sorted(self.sizes(f"{folder}/" for folder in needed).keys() - self.owned()):
            if name in UNLISTED or name in needed or could_write(name):
                raise UserError(
                    f"{self._uri_of(name)} is not known to be shardmill's, and this job needs such names. "
                    "Move it away, or choose another output.uri."
                )

    def is_tidy(self) -> bool:
        """Whether the last run here got as far as cleaning up."""
        return not any(storage.stat(self._uri_of(name)) for name in (CLAIM, LEASE))

    def is_being_replaced_by(self, job: str) -> bool:
        claim = self._claim()
        return claim.is_staged and claim.job == job

    def claim(self, lease: Lease, job: str, names: Collection[str]) -> Destination:
        """Prepare to write these files. Of an unfinished run's files, only this job's of these names stay.

        Even the same job may now need fewer shards, if the user's code gives other text than it did.
        """
        lease.check()
        previous, old = self._claim(), self._finished_files()
        self._refuse_folders_named(
            set(names) - _with_parents(map(posixpath.dirname, [*old, *previous.files]))
        )
        resumed = {*names} if (previous.job, previous.is_staged) == (job, bool(old)) else set()
        self._remove_leftovers(except_staged=resumed)
        if old:
            self._write_claim(Claim(job, sorted(old), True, sorted({*map(posixpath.dirname, names)})))
        else:
            self._delete([name for name in previous.files if name not in resumed])
            self._write_claim(Claim(job, sorted({*names, *UNLISTED})))
        return Destination(lease, is_staged=bool(old))

    def publish(self, destination: Destination, manifest: Manifest, run: Json) -> None:
        if missing := self._missing_staged(manifest) if destination.is_staged else self.missing(manifest):
            uri = destination.uri_of(missing[0])
            raise JobError(f"{uri} was written, but is now missing or of another size.")
        destination.lease.check()
        storage.write(destination.uri_of(RUN), to_json(run))
        storage.write(destination.uri_of(MANIFEST), manifest.serialise())
        if destination.is_staged:
            self.finish_swap(destination.lease)

    def has_unfinished_swap(self) -> bool:
        return storage.stat(self._uri_of(STAGING, MANIFEST + STAGED_SUFFIX)) is not None

    def finish_swap(self, lease: Lease) -> None:
        """Each step can be repeated, so this also finishes a swap that a stopped run has begun."""
        staged, claim = Destination(lease, is_staged=True), self._claim()
        if not (manifest := Manifest.read(staged.uri_of(MANIFEST))):
            return
        names = [name for name in self._staged_sizes() if name != MANIFEST]
        if claim.is_staged or not claim.job:
            if not claim.job or self._missing_staged(manifest):  # Somebody has removed files since.
                storage.delete([staged.uri_of(MANIFEST)])
                return
            lease.check()
            self._delete([MANIFEST])
            self._delete(claim.files)
            self._write_claim(Claim(claim.job, sorted({*names, *UNLISTED})))

        def move(name: str) -> None:
            lease.check()
            storage.move(staged.uri_of(name), self._uri_of(name))

        for _ in map_ahead(move, names, MOVES_AT_ONCE):
            pass
        move(MANIFEST)

    def tidy(self) -> None:
        self._remove_leftovers()
        self._delete([CLAIM])

    def _refuse_folders_named(self, names: Iterable[str]) -> None:
        """On a disk, no file can be moved onto a folder. The swap must not be the first to find that out."""
        for uri in map(self._uri_of, sorted(names)):
            if not storage.scheme_of(uri) and Path(uri).is_dir():
                raise UserError(
                    f"{uri} is a folder, and this job writes a file of that name. "
                    "Move it away, or choose another output.uri."
                )

    def _claim(self) -> Claim:
        stored = read_json(self._uri_of(CLAIM))
        files, folders = ([*filter(is_inside, stored.get(key, ()))] for key in ("files", "staged_folders"))
        return Claim(stored.get("job"), files, stored.get("is_staged", False), folders)

    def _write_claim(self, claim: Claim) -> None:
        storage.write(self._uri_of(CLAIM), to_json(claim))

    def _finished_files(self) -> list[str]:
        manifest = Manifest.find(self.uri)
        return [*UNLISTED, *(file.name for file in manifest.files)] if manifest else []

    def _staged_sizes(self) -> dict[str, int]:
        folder = self._uri_of(STAGING)
        entries = (entry for entry in storage.list_files(folder) if entry.uri.endswith(STAGED_SUFFIX))
        return {entry.uri[len(folder) + 1 : -len(STAGED_SUFFIX)]: entry.size for entry in entries}

    def _missing_staged(self, manifest: Manifest) -> list[str]:
        sizes = self._staged_sizes()
        return [file.name for file in manifest.files if sizes.get(file.name) != file.bytes]

    def _remove_leftovers(self, except_staged: Collection[str] = ()) -> None:
        """Remove the claiming run's staged files, and the temporary files of its killed writers."""
        claim = self._claim()
        kept = {self._uri_of(STAGING, name + STAGED_SUFFIX) for name in except_staged}
        staged = (entry.uri for entry in storage.list_files(self._uri_of(STAGING)))
        left = [uri[len(self.uri) :].lstrip("/") for uri in staged if uri not in kept]
        left += [name for name in self.sizes(claim.files) if name.endswith(UNFINISHED_SUFFIX)]
        folders = {"", *claim.staged_folders, *map(posixpath.dirname, claim.files)}
        self._delete(left, also_emptied=[posixpath.join(STAGING, folder, "") for folder in folders])

    def _delete(self, names: Sequence[str], also_emptied: Sequence[str] = ()) -> None:
        """Delete files, and then their folders if those are empty."""
        storage.delete([self._uri_of(name) for name in names])
        if folders := _with_parents(map(posixpath.dirname, [*names, *also_emptied])):
            storage.remove_if_empty([self._uri_of(folder) for folder in sorted(folders, reverse=True)])

    def _uri_of(self, *names: str) -> str:
        return storage.join(self.uri, *names)


def _with_parents(folders: Iterable[str]) -> set[str]:
    paths = [folder.split("/") for folder in set(folders) if folder]
    return {"/".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}


def outputs_among(entries: Sequence[storage.Entry]) -> set[str]:
    """Return the URIs of a listing that belong to any job's output."""
    markers = (posixpath.split(entry.uri) for entry in entries)
    folders = {OutputFolder(folder) for folder, name in markers if name in (MANIFEST, CLAIM)}
    staged = {entry.uri for entry in entries if f"/{STAGING}/" in entry.uri}
    return staged | {storage.join(folder.uri, name) for folder in folders for name in folder.owned()}

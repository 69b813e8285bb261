"""Checking files against the manifest: which ones exist, their sizes and their hashes."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prep.filenames import DROPPED_NAMES, INDEX_NAMES, MANIFEST
from prep.loader.files import BadFileError, HashedFile, ListedFiles
from prep.output.folder import OutputFolder
from prep.output.manifest import DamagedManifestError
from prep.output.names import ShardNames


@dataclass
class Findings:
    """What a verification found."""

    faults: dict[str, str] = field(default_factory=dict)
    """The first thing that is wrong with each bad file, by its name."""
    warnings: list[str] = field(default_factory=list)
    coverage: dict[str, str] = field(default_factory=dict)
    """For each check that is not always possible, how much of it was done."""

    def blame(self, name: str, fault: str) -> None:
        self.faults.setdefault(name, fault)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """If the block finds a bad file, record that and continue after the block."""
        try:
            yield
        except BadFileError as error:
            self.blame(error.name, error.fault)
        except DamagedManifestError as error:
            self.blame(MANIFEST, error.fault)

    def add(self, other: "Findings") -> None:
        self.faults = other.faults | self.faults
        self.warnings += other.warnings
        self.coverage |= other.coverage


@contextmanager
def open_checked(files: ListedFiles, name: str) -> Iterator[HashedFile]:
    """Check a file's size, open it, and check its hash after the block.

    A wrong hash explains any other fault that the block finds, so it is raised instead.
    """
    with files[name].hashing() as file:
        if file.size != file.record.bytes:
            cut_off = "it is cut off: " if file.size < file.record.bytes else ""
            wrong_size = f"{cut_off}it has {file.size:,} bytes, not {file.record.bytes:,}"
            raise file.damaged(_swapped(files, file) or wrong_size)
        fault = None
        try:
            yield file
        except BadFileError as error:
            fault = error
        if file.sha256() != file.record.sha256:
            raise file.damaged(_swapped(files, file) or "its sha256 is not the manifest's")
    if fault:
        raise fault


def check_file(files: ListedFiles, name: str) -> Findings:
    findings = Findings()
    with findings.catching(), open_checked(files, name):
        pass
    return findings


def check_listings(files: ListedFiles) -> Findings:
    """Compare the manifest's hash of each listing with that of one which is made from the manifest."""
    findings, manifest, listing = Findings(), files.manifest, files.format().listing
    for name, data in (listing.files(manifest.dtype, manifest.shards()) if listing else {}).items():
        with findings.catching():
            if files[name].record.sha256 != hashlib.sha256(data).hexdigest():
                findings.blame(name, "it does not list its folder's shards as the manifest does")
    return findings


def _swapped(files: ListedFiles, file: HashedFile) -> str | None:
    """Describe the fault, if the file holds the bytes of another listed file."""
    for other in files.records.values():
        if other.bytes == file.size and other.sha256 == file.sha256():
            return f"it holds what {other.name} should"
    return None


def find_strays(files: ListedFiles) -> Findings:
    """Find unlisted files that a trainer's glob would match as part of the output."""
    names = ShardNames.of(files.manifest.recipe)
    unlisted = OutputFolder(files.output_uri).sizes(files.records).keys() - files.records.keys()
    globs = {_glob(shard.name, names) for shard in files.manifest.shards()}
    pattern = re.compile("|".join([INDEX_NAMES, DROPPED_NAMES, *globs]))
    strays = (name for name in unlisted if names.could_name(name) or pattern.fullmatch(name))
    fault = "it is named like part of the output, but the manifest does not list it"
    return Findings(dict.fromkeys(strays, fault))


def _glob(shard_name: str, names: ShardNames) -> str:
    """Return the regular expression for a glob like `c4_train_*.bin`, which matches `c4_train_0 copy.bin`."""
    for digits in re.finditer(r"\d+", shard_name):
        before, after = shard_name[: digits.start()], shard_name[digits.end() :]
        if names.could_name(f"{before}{digits[0]}0{after}"):  # Only the shard's number can grow.
            return f"{re.escape(before)}[^/]*{re.escape(after)}"
    return re.escape(shard_name)

"""Scratch: the parts, and the receipts of finished shards. It is all the state that a job has."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from prep import storage
from prep.fingerprint import FINGERPRINT_LENGTH
from prep.storage.local import UNFINISHED_SUFFIX

DEFAULT_FOLDER = ".scratch"
OWN_FOLDER = "shardmill-scratch"
_OURS = re.compile(
    rf"/[0-9a-f]{{2}}/([0-9a-f]{{{FINGERPRINT_LENGTH}}}[^/]+|[^/]+{re.escape(UNFINISHED_SUFFIX)})"
)
"""A user may have a `.scratch` of their own, or have linked it to another disk."""


@dataclass(frozen=True)
class Scratch:
    uri: str
    is_shared: bool
    """Whether other jobs may keep their work here too."""

    @classmethod
    def locate(cls, scratch_uri: str | None, output_uri: str) -> "Scratch":
        if scratch_uri is None:
            return cls(storage.join(output_uri, DEFAULT_FOLDER), is_shared=False)
        # A folder of our own, so that nothing of the user's is ever removed.
        return cls(storage.join(storage.absolute(scratch_uri), OWN_FOLDER), is_shared=True)

    def part(self, name: str) -> str:
        return self.file(name, "part")

    def file(self, key: str, kind: str) -> str:
        """`key` begins with a fingerprint. Its first digits name a folder, so that none grows huge."""
        return storage.join(self.uri, key[:2], f"{key}.{kind}")

    def remove_under(self, fingerprint: str) -> None:
        stem = self.file(fingerprint, "").removesuffix(".")
        folder = stem.rpartition("/")[0]
        storage.delete([entry.uri for entry in storage.list_files(folder) if entry.uri.startswith(stem)])

    def remove(self, own_fingerprints: Callable[[], Collection[str]]) -> None:
        """Remove what is stored under a job's fingerprints; if the scratch is the job's own, any job's."""
        listed = (entry.uri for entry in storage.list_files(self.uri))
        uris = [uri for uri in listed if _OURS.fullmatch(uri.removeprefix(self.uri))]
        if uris and self.is_shared:
            fingerprints = own_fingerprints()
            uris = [uri for uri in uris if uri.rpartition("/")[2][:FINGERPRINT_LENGTH] in fingerprints]
        storage.delete(uris)
        storage.remove_if_empty([*(storage.join(self.uri, f"{at:02x}") for at in range(256)), self.uri])

"""Whether a node sees the driver's folders. A path that means another disk there would lose the work."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field

from prep import storage
from prep.errors import UserError


@dataclass(frozen=True)
class Landmarks:
    files: Mapping[str, str] = field(default_factory=dict)
    """By the key of each setting that names a place on a disk, a file that the driver sees there."""

    @classmethod
    def among(cls, files: Mapping[str, str]) -> "Landmarks":
        return cls({key: uri for key, uri in files.items() if not storage.scheme_of(uri)})

    def check(self, *keys: str) -> None:
        """Look for the files of these keys; by default, for all."""
        for key, uri in self.files.items():
            if key in (keys or self.files) and not storage.stat(uri):
                raise UserError(
                    f"{key} is not shared: the driver sees {uri}, and the node {platform.node()} does not. "
                    "Use object storage, or a file system that every node mounts at the same path."
                )

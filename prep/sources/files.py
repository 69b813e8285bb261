"""An input file, and the slices of it that blocks are made of."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import pyarrow as pa

from prep import storage
from prep.errors import UserError
from prep.recipe import SplitName
from prep.sources.compression import DECOMPRESSORS

_DAMAGE = (
    OSError,
    EOFError,
    OverflowError,
    UnicodeDecodeError,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)


@dataclass(frozen=True, slots=True)
class SourceFile:
    entry: storage.Entry
    name: str
    """Its path below the input's root. Unlike its URI, this is the same wherever the input lies."""
    format: str
    compression: str | None = None
    split: SplitName = "train"
    """`val` for a file of `source.val_path`; other files' documents go where `split.mode` sends them."""
    limit: int | None = None
    """Only so many bytes of its content are read."""
    dataset: bytes | None = field(default=None, repr=False)
    """For a shard that only the `datasets` library can read, that library's pickled description of it."""
    encoding: str = "utf-8"
    """Of a file of text that has no byte-order mark."""

    @property
    def shown(self) -> str:
        return storage.shown(self.entry.uri)

    @property
    def identity(self) -> tuple[object, ...]:
        """All about the file that decides its records."""
        # A time of modification says nothing without the place. A hash does, and outlives a new commit.
        place = None if self.entry.pinned else ascii(self.shown)
        return self.name, place, self.entry.size, self.entry.version, self.format, self.limit

    @property
    def stored_size(self) -> int:
        """How much of the file, as it is stored, is input."""
        return self.entry.size if self.limit is None or self.compression else self.limit

    def decompress(self, stored: BinaryIO) -> BinaryIO:
        return DECOMPRESSORS[self.compression](stored) if self.compression and self.entry.size else stored

    def check_unchanged(self) -> None:
        if not self.entry.pinned and storage.stat(self.entry.uri) != self.entry:
            raise UserError(f"{self.shown} changed while it was read. Run again once the input is at rest.")

    @contextmanager
    def explaining_damage(self) -> Iterator[None]:
        """Turn what decoders raise over a broken file into an error that names it."""
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"{self.shown} is gone, or is a broken link. Restore or remove it.") from None
        except PermissionError:
            raise UserError(f"{self.shown} may not be read. Check its permissions.") from None
        except MemoryError:
            raise UserError(
                f"{self.shown} is corrupt, or needs more memory at once than there is. "
                "Fetch it again, or write it in smaller batches."
            ) from None
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # The system's failure, not the file's.
                raise
            self.check_unchanged()
            if "Frame requires too much memory" in str(error):
                raise UserError(
                    f"{self.shown} needs a zstd window over 128 MiB, or is corrupt. "
                    "Compress it again: zstd -dc --long=31 FILE | zstd -o NEW_FILE"
                ) from None
            raise UserError(
                f"{self.shown} is cut off, corrupt, or not {self.format}{self.compression or ''}: "
                f"{' '.join(str(error).split()).rstrip('.')}. "
                "Fetch it again, or leave it out with source.exclude."
            ) from None


@dataclass(frozen=True, slots=True)
class Slice:
    """The records of a file that begin within a range of its stored bytes."""

    file: SourceFile
    start: int
    stop: int

    @classmethod
    def whole(cls, file: SourceFile) -> "Slice":
        return cls(file, 0, file.stored_size)

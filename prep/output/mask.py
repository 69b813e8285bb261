"""The mask as one of a job's files. It is built into scratch, so that an older output stays whole."""

from dataclasses import dataclass
from importlib.util import find_spec

from prep import storage
from prep.errors import UserError
from prep.filenames import CANONICAL_MASK
from prep.fingerprint import fingerprint
from prep.landmarks import Landmarks
from prep.output.files import Measured, OutputFiles
from prep.output.writer import Writing, Written, write_once
from prep.parts.part import DamagedPartError
from prep.scratch import Scratch
from prep.tokenizer.spec import TokenizerSpec

VERSION = 1
"""Raise it when the same tokenizer would give another mask."""
COPY_BYTES = 8 << 20
NO_GPU_HERE = "mask.device=gpu, but this machine has no GPU. Set mask.device=cpu."


@dataclass(frozen=True)
class Masking:
    """All that a task needs in order to build a job's mask."""

    tokenizer: TokenizerSpec
    size: int
    scratch: Scratch
    landmarks: Landmarks

    @property
    def key(self) -> str:
        ids = self.tokenizer
        cleared = sorted({*ids.before, *ids.after, *ids.special_tokens.values()})
        return fingerprint(VERSION, ids.definition.sha256, cleared, self.size)

    @property
    def uri(self) -> str:
        return self.scratch.file(self.key, "npy")

    @property
    def hash_uri(self) -> str:
        """Written last, so it also says that the mask is built."""
        return self.scratch.file(self.key, "sha256")

    def is_built(self) -> bool:
        return storage.stat(self.hash_uri) is not None


def has_cuda() -> bool:
    if not find_spec("torch"):
        raise UserError("mask.device=gpu needs torch. Install shardmill[torch], or set mask.device=cpu.")
    import torch

    return bool(torch.cuda.is_available())


@storage.redone_if_broken
def build(masking: Masking, torch_device: str | None) -> None:
    from prep.mask import write_mask

    masking.landmarks.check("output.uri", "scratch.uri")
    with storage.create(masking.uri, durable=False) as sink:
        measured = Measured(sink.write)
        write_mask(measured, masking.tokenizer, masking.size, torch_device)
    storage.write(masking.hash_uri, measured.hash.digest(), durable=False)


def place(writing: Writing, built: tuple[str, str]) -> Written:
    """Copy a mask into the output, given its URI and that of its hash."""
    return write_once(writing, CANONICAL_MASK, lambda: _copy(writing, *built))


def _copy(writing: Writing, uri: str, hash_uri: str) -> Written:
    files, entry = OutputFiles(writing.lease), storage.stat(uri)
    with files.create(CANONICAL_MASK) as sink:
        for start in range(0, entry.size if entry else 0, COPY_BYTES):
            sink.write(storage.read(uri, start, start + COPY_BYTES))
        if sink.hash.digest() != storage.read_if_present(hash_uri):
            storage.delete([hash_uri])
            raise DamagedPartError(f"{uri} is damaged.")
    return Written(files.records)

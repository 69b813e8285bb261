"""The tasks that build a job's canonical mask in scratch, and copy it into the output."""

from dataclasses import dataclass
from importlib.util import find_spec

from prep import storage
from prep.filenames import CANONICAL_MASK
from prep.fingerprint import fingerprint
from prep.output.files import Destination, HashingSink, OutputFiles
from prep.parts.payload import DamagedPartError
from prep.parts.workspace import Workspace
from prep.recipe import Device
from prep.runner import has_cuda
from prep.tokenizer.spec import TokenizerSpec
from prep.write.shard import Written, write_once

VERSION = 1
"""Raise it when the same tokenizer would give another mask."""
COPY_BYTES = 8 << 20


@dataclass(frozen=True)
class MaskTask:
    tokenizer: TokenizerSpec
    size: int

    @property
    def key(self) -> str:
        ids = self.tokenizer
        always_allowed = sorted({*ids.before, *ids.after, *ids.special_tokens.values()})
        return fingerprint(VERSION, ids.definition.sha256, always_allowed, self.size)

    def hash_uri(self, work: Workspace) -> str:
        """This file is written last, so it also shows that the mask is built."""
        return work.scratch.file(self.key, "sha256")

    @storage.retry_broken_transfers
    def build(self, work: Workspace, device: Device) -> str | None:
        """Return a warning, if there is one."""
        from prep.mask import write_mask  # It loads the compiler.

        work.check_shared_storage("output.uri", "scratch.uri")
        torch_device = warning = None
        if (device == "gpu" or (device == "auto" and find_spec("torch"))) and has_cuda("mask"):
            torch_device = "cuda"
        elif device == "gpu":  # Ray counts the GPUs that a node claims, whether or not they are there.
            torch_device = "cpu"
            warning = "The mask's node has no GPU that torch can use, so torch builds it on the CPU."
        with storage.create(work.scratch.file(self.key, "npy"), durable=False) as sink:
            hashing = HashingSink(sink.write)
            write_mask(hashing, self.tokenizer, self.size, torch_device)
        storage.write(self.hash_uri(work), hashing.hash.digest(), durable=False)
        return warning

    def copy_into_output(self, work: Workspace, destination: Destination) -> Written:
        def copy() -> Written:
            files, uri = OutputFiles(destination), work.scratch.file(self.key, "npy")
            entry = storage.stat(uri)
            with files.create(CANONICAL_MASK) as sink:
                for start in range(0, entry.size if entry else 0, COPY_BYTES):
                    sink.write(storage.read(uri, start, start + COPY_BYTES))
                if sink.hash.digest() != storage.read_if_present(self.hash_uri(work)):
                    storage.delete([self.hash_uri(work)])
                    raise DamagedPartError(f"{uri} is damaged.")
            return Written(files.records)

        return write_once(work, destination, CANONICAL_MASK, copy)

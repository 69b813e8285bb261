"""Blocks: the numbered units of work. They depend on the files' sizes, and never on the cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from prep.fingerprint import permutation
from prep.recipe import Shuffle, SplitName
from prep.sources.files import OUTPUT_FORMAT, Slice, SourceFile
from prep.sources.readers import reader_of

SMALL_FILE_SHARE = 16
"""Files under 1/16 of a block share blocks. Larger ones do not, so their parts survive added input."""
MOST_FILES_IN_A_BLOCK = 512
SCANNED_FILE_SHARE = 64
"""A file that must be scanned from its start is sliced only if it is over 1/64 of the input.
If the files are smaller, there are enough of them to keep the workers busy."""
GZIP_FILE_SHARE = 1024
"""The same for a .warc.gz. It needs no scan, but the slices of a whole crawl would be millions of blocks."""


@dataclass(frozen=True, slots=True)
class Block:
    index: int
    slices: tuple[Slice, ...]
    """One slice of a large file, or several small files whole."""

    @property
    def split(self) -> SplitName:
        return self.slices[0].file.split

    def slice_of(self, file_name: str) -> Slice:
        """Return the slice of the file of this name, or of the archive that has a member of this name."""
        if self.slices[0].file.format == OUTPUT_FORMAT:  # Its records name the files that it was made from.
            return self.slices[0]
        holders = (piece for piece in self.slices if f"{file_name}/".startswith(f"{piece.file.name}/"))
        return max(holders, key=lambda piece: len(piece.file.name))

    @property
    def stored_bytes(self) -> int:
        return sum(piece.stop - piece.start for piece in self.slices)


def cut_blocks(files: Sequence[SourceFile], block_bytes: int, shuffle: Shuffle) -> list[Block]:
    """Return the blocks in stream order. Train and validation blocks are shuffled separately."""
    ordered: list[tuple[Slice, ...]] = []
    for split, its_files in groupby(files, key=lambda file: file.split):
        groups = list(_group(list(its_files), block_bytes))
        if shuffle.mode == "block":
            groups = [groups[at] for at in permutation(len(groups), shuffle.seed, split).tolist()]
        ordered += groups
    return [Block(index, slices) for index, slices in enumerate(ordered)]


def _group(files: Sequence[SourceFile], block_bytes: int) -> Iterator[tuple[Slice, ...]]:
    # A `datasets` shard has no known size, and is likely to be large.
    def is_small(file: SourceFile) -> bool:
        return file.stored_size * SMALL_FILE_SHARE < block_bytes and not (file.dataset or file.estimated_size)

    total = sum(file.stored_size for file in files if not file.estimated_size)
    for small, run in groupby(files, key=is_small):
        if small:
            yield from _share_blocks(list(run), block_bytes)
        else:
            yield from ((piece,) for file in run for piece in _slices(file, block_bytes, total))


def _share_blocks(files: Sequence[SourceFile], block_bytes: int) -> Iterator[tuple[Slice, ...]]:
    first = size = 0
    for stop, file in enumerate(files, start=1):
        size += file.stored_size
        if size >= block_bytes or stop - first == MOST_FILES_IN_A_BLOCK or stop == len(files):
            yield tuple(map(Slice.whole, files[first:stop]))
            first, size = stop, 0


def _slices(file: SourceFile, block_bytes: int, input_bytes: int) -> list[Slice]:
    size, reader = file.stored_size, reader_of(file)
    if file.compression:
        should_slice = reader.enters_gzip and file.is_gzip and size * GZIP_FILE_SHARE > input_bytes
    elif reader.entry == "by_scanning":
        should_slice = size * SCANNED_FILE_SHARE > input_bytes
    else:
        should_slice = reader.entry == "anywhere"
    if not should_slice or not file.entry.seekable or file.estimated_size:
        return [Slice.whole(file)]
    return [Slice(file, start, min(start + block_bytes, size)) for start in range(0, size, block_bytes)]

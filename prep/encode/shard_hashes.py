"""Checks the hashes of an earlier output's shards, so that a new output does not hide damage in them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prep.loader.files import ListedFile
from prep.parts.workspace import Workspace
from prep.resolve.stored_outputs import TokenShards
from prep.sources.blocks import Block

SHARE_WORTH_A_CHECK = 0.5
"""A hash needs all of a shard. A budget with a block shuffle may take a little of each of thousands."""


def shards_to_check(shards: TokenShards, blocks_read: Sequence[Block]) -> Iterator[ListedFile]:
    read = Counter[str]()
    for piece in (piece for block in blocks_read for piece in block.slices):
        read[piece.file.entry.uri] += piece.stop - piece.start
    for output in shards.outputs:
        files = (ListedFile(output.uri, shard) for shard in output.manifest.shards())
        yield from (file for file in files if read[file.uri] >= SHARE_WORTH_A_CHECK * file.record.bytes)


def check_hash(work: Workspace, file: ListedFile) -> None:
    file.check_hash()

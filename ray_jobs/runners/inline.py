"""`execution.mode=inline`: the same steps in this one process."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from prep.errors import UserError
from prep.execution import Execution
from prep.landmarks import Landmarks
from prep.layout.ledger import in_stream_order
from prep.output.mask import NO_GPU_HERE, Masking, build, has_cuda
from prep.parts.encoder import BlockEncoder, Encoding
from prep.parts.receipt import BlockReceipt
from prep.sources.blocks import Block
from ray_jobs.runners import Done, Item, Pending, Result, Shared


@dataclass(frozen=True)
class InlineRunner:
    execution: Execution

    def check_nodes(self, landmarks: Landmarks) -> None:
        """There are no others."""

    def start_mask(self, masking: Masking) -> Pending:
        wants_gpu = self.execution.mask_device == "gpu"
        if wants_gpu and not has_cuda():
            raise UserError(NO_GPU_HERE)
        build(masking, "cuda" if wants_gpu else None)
        return Done()

    def encode(
        self, encoding: Encoding, blocks: Sequence[Block], first: int, may_stop_early: bool
    ) -> Generator[BlockReceipt]:
        encoder = BlockEncoder(encoding)
        yield from in_stream_order((receipt for block in blocks[first:] for receipt in encoder(block)), first)

    def map(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        return (function(shared, item) for item in items)

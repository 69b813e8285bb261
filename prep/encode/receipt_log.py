"""Receipts that the encode step has made before the plan step asked for them."""

import io
import pickle
from collections.abc import Iterator

from backports import zstd

from prep.parts.receipt import BlockReceipt


class ReceiptLog:
    """The start of one source's stream. It is compressed, since there may be a million receipts."""

    def __init__(self) -> None:
        self.last: BlockReceipt | None = None
        self.error: Exception | None = None
        """What followed the last receipt. It matters only if the plan gets that far."""
        self._data, self._compressor = bytearray(), zstd.ZstdCompressor(level=1)
        self._count = 0

    def append(self, receipt: BlockReceipt) -> None:
        self._data += self._compressor.compress(pickle.dumps(receipt))
        self.last, self._count = receipt, self._count + 1

    def close(self) -> None:
        self._data += self._compressor.flush()
        del self._compressor

    def replay(self, after: BlockReceipt | None) -> Iterator[BlockReceipt]:
        if self.last and _follows(self.last, after):
            with zstd.open(io.BytesIO(self._data)) as stream:
                receipts = (pickle.load(stream) for _ in range(self._count))
                yield from (receipt for receipt in receipts if _follows(receipt, after))
        if self.error:
            raise self.error


def _follows(receipt: BlockReceipt, other: BlockReceipt | None) -> bool:
    return not other or (receipt.block, receipt.number) > (other.block, other.number)

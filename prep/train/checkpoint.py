"""The words that have been counted so far, in scratch. A run that was stopped goes on from there."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import orjson
from xxhash import xxh3_128_digest

from prep import storage
from prep.parts.receipt import Counts
from prep.tokenizer.bpe.counting import WordCounter, WordCounts
from prep.train.sample import EvenSample

CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class Checkpoint:
    samples: Sequence[EvenSample]
    counts: Sequence[Counts]
    """These two are by source."""
    tasks_done: int
    words: WordCounts

    @classmethod
    def at_start(cls, samples: Sequence[EvenSample]) -> "Checkpoint":
        return cls(samples, [Counts() for _ in samples], 0, WordCounter().counts())

    def save(self, uri: str) -> None:
        sources = [
            (sample.block_count, sample.rate, counts.documents, counts.text_bytes, counts.dropped)
            for sample, counts in zip(self.samples, self.counts, strict=True)
        ]
        content = io.BytesIO()
        content.write(orjson.dumps([self.tasks_done, sources], option=orjson.OPT_APPEND_NEWLINE))
        for array in vars(self.words).values():
            np.save(content, array)
        content.write(xxh3_128_digest(content.getbuffer()))
        storage.write(uri, content.getbuffer(), durable=False)

    @classmethod
    def load(cls, uri: str) -> "Checkpoint | None":
        """Return None if the file is missing or damaged."""
        data = storage.read_if_present(uri) or b""
        if data[-CHECKSUM_BYTES:] != xxh3_128_digest(memoryview(data)[:-CHECKSUM_BYTES]):
            return None
        content = io.BytesIO(data)
        tasks_done, sources = orjson.loads(content.readline())
        samples = [EvenSample(block_count, rate) for block_count, rate, *_ in sources]
        counts = [
            Counts(kept, text_bytes=size, dropped=Counter(dropped)) for *_, kept, size, dropped in sources
        ]
        return cls(
            samples, counts, tasks_done, WordCounts(np.load(content), np.load(content), np.load(content))
        )

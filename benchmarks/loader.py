"""The loader on local shards, against bare `numpy.memmap` slicing. Prints a Markdown table.

    python -m benchmarks.loader

The output is made here, of seeded random bytes, and lies in the page cache. Both sides run in this process,
by turns, and give int64 tensors of windows from all over the split. The bare side is given its shards and
offsets ready made, and never crosses a shard's end; the loader works out its own order. Times are CPU time.
"""

import argparse
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import prep
from prep.job import steps
from prep.progress import Progress
from ray_jobs.config.compose import compose
from ray_jobs.runners import start_runner

SHARDS, SHARD_TOKENS = 8, 25_000_000
TOKENS_IN_A_ROUND = 50_000_000
BATCHES = [(8, 256), (32, 1024), (16, 8192)]


def write_output(folder):
    """With a tokenizer that has no merges, so that each letter is a token."""
    (folder / "bytes.model").write_text("forgebpe v1\n256\n")
    (folder / "in").mkdir()
    for number in range(SHARDS):
        letters = np.random.default_rng(number).integers(97, 123, (SHARD_TOKENS // 2500, 2500), np.uint8)
        letters[:, ::6] = ord(" ")
        (folder / f"in/{number}.txt").write_bytes(b"<|endoftext|>".join(row[1:].tobytes() for row in letters))
    settings = [
        f"source.path={folder}/in",
        f"tokenizer.name={folder}/bytes.model",
        f"output.uri={folder}/out",
    ]
    job = compose([*settings, f"output.shard_tokens={SHARD_TOKENS}", "execution.mode=inline"])[0]
    steps.run(job.recipe, job.execution, start_runner, Progress())
    return folder / "out"


def bare(maps, places, length):
    for batch in places:
        rows = np.empty((len(batch), length), np.int64)
        for row, (shard, offset) in enumerate(batch):
            rows[row] = maps[shard][offset : offset + length]
        yield torch.from_numpy(rows)


def rate(batches):
    started = time.process_time()
    return sum(batch.numel() for batch in batches) / (time.process_time() - started)


def measure(output, batch_size, length, rounds):
    count = TOKENS_IN_A_ROUND // (batch_size * length)
    maps = [np.memmap(path, np.uint16, "r") for path in sorted(output.glob("train_*.bin"))]
    places = (
        np.random.default_rng(0).integers(0, [SHARDS, SHARD_TOKENS - length], (count, batch_size, 2)).tolist()
    )
    windows = prep.Windows(output, length=length, batch_size=batch_size)
    with_boundaries = prep.Windows(output, length=length, batch_size=batch_size, boundaries=True)
    sides = [
        lambda: bare(maps, places, length),
        lambda: islice(windows, count),
        lambda: islice(DataLoader(windows, batch_size=None), count),
        lambda: (batch["input_ids"] for batch in islice(with_boundaries, count // 10)),
    ]
    rates = [[rate(side()) for side in sides] for _ in range(rounds + 1)][1:]
    theirs, *ours = (statistics.median(each) for each in zip(*rates, strict=True))
    cells = " | ".join(f"{each / 1e6:,.0f} ({each / theirs:.2f}x)" for each in ours)
    print(f"| {batch_size} x {length:,} | {theirs / 1e6:,.0f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        output = write_output(Path(folder))
        print("| Batch | `numpy.memmap`, M tokens/s | `Windows` | In a `DataLoader` | With boundaries |")
        print("|---|--:|--:|--:|--:|")
        for batch_size, length in BATCHES:
            measure(output, batch_size, length, rounds)


if __name__ == "__main__":
    main()

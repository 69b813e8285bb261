"""Remixing stored tokens, against copying and hashing their shards, and against the same job from text.

python -m benchmarks.remix CORPUS [--copies 10] [--rounds 3]
"""

import argparse
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import PEERS, Command, copies, keep_to_this_machine, measure, shardmill
from tests.support.material import GPT2

INLINE = "execution.mode=inline"
BASELINE = "copy and hash"


def jobs(text: Path, stored: Path, tokens: int) -> dict[str, Command]:
    source = f"source.path={stored}"
    mixture = [f"+mixture.{name}.{key}" for name in "ab" for key in (f"path={stored}", "weight=1")]
    return {
        BASELINE: lambda output: [sys.executable, PEERS / "copy_and_hash.py", stored, output],
        "convert to megatron": shardmill(INLINE, source, "output.format=megatron"),
        "the same, unchecked": shardmill(
            INLINE, source, "output.format=megatron", "execution.check_shards=false"
        ),
        "mix two halves": shardmill(INLINE, *mixture, f"budget.tokens={tokens}"),
        "another tool's raw shards": shardmill(INLINE, f"{source}/*.bin", "source.format=raw"),
        "global shuffle": shardmill(INLINE, source, "shuffle.mode=global"),
        "hash split, which decodes": shardmill(INLINE, source, "split.mode=hash", "split.fraction=0.01"),
        "from text": shardmill(INLINE, f"source.path={text}", "output.format=megatron"),
    }


def timed(command: Command) -> tuple[float, float, float]:
    """Return the seconds by the clock, those of CPU time, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run = measure(command(Path(folder, "out")))
        return run.seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, run.driver_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        text = copies(sorted(options.corpus.glob("web/*.parquet")), options.copies, Path(folder, "text"))
        measure(
            shardmill(INLINE, f"source.path={text}", f"tokenizer.name={GPT2}")(
                stored := Path(folder, "stored")
            )
        )
        size = sum(shard.stat().st_size for shard in stored.glob("*.bin"))
        print(f"{size / 1e6:,.0f} MB of shards", flush=True)
        commands = jobs(text, stored, size // 2)
        rounds = [{name: timed(command) for name, command in commands.items()} for _ in range(options.rounds)]
    medians = {
        name: [*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))]
        for name in commands
    }
    for name, (seconds, cpu, peak) in medians.items():
        by_clock = f"{seconds:5.1f} s ({seconds / medians[BASELINE][0]:.2f}x)"
        print(f"{name:<28} {by_clock}, CPU {cpu:5.1f} s ({cpu / medians[BASELINE][1]:.2f}x), {peak:4.0f} MB")


if __name__ == "__main__":
    main()

"""Text output against datatrove's reader and writer, and against the codec alone. In CPU time.

python -m benchmarks.text_output CORPUS --datatrove PYTHON [--rounds N] [--counting]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import PEERS, copies, keep_to_this_machine
from benchmarks.encode_step import new_worker, resolved
from prep.formats.text import ZSTD_LEVEL
from tests.support.jobs import prepare
from tests.support.material import GPT2, hub_file

FILES = 3
CASES = [
    *(("text_jsonl", compression) for compression in ("zstd", "gzip", "none")),
    *(("text_parquet", compression) for compression in ("zstd", "none")),
]
LEVELS = {("text_jsonl", "zstd"): ZSTD_LEVEL, ("text_jsonl", "gzip"): 9, ("text_parquet", "zstd"): 1}
"""Both tools use these."""


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def ours(source: Path, name: str, compression: str) -> float:
    """The whole job, from checking its settings to its manifest, in a process that has done its imports."""
    settings = f"output.format={name}", f"output.compression={compression}", "execution.workers=1"
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: prepare(source, folder, f"tokenizer.name={GPT2}", *settings))


def theirs(python: Path, source: Path, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, PEERS / "datatrove_text.py", source, folder, *arguments]
        return float(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)


def counting(source: Path, texts: list[pa.Array]) -> float:
    """A new worker's tokenizer on text that is in memory."""
    with tempfile.TemporaryDirectory() as folder:
        job = resolved(f"source.path={source}", f"output.uri={folder}", f"tokenizer.name={GPT2}")
        engine = new_worker(job)._encode_documents.engine
        return seconds(lambda: [len(engine.encode(each).tokens) for each in texts])


def compressing(texts: list[pa.Array], compression: str, level: int | None) -> float:
    """The codec on nothing but the text."""
    codec = level and pa.Codec(compression, level)
    return seconds(lambda: [len(codec.compress(each.buffers()[2])) for each in texts]) if codec else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", required=True, help="it has datatrove")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--counting", action="store_true", help="datatrove counts too: needs tokenizers<1")
    options = parser.parse_args()
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        files = sorted((options.corpus / "web").glob("*.parquet"))[:FILES]
        source = copies(files, 1, Path(folder, "in"))
        batches = (
            batch for file in files for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"])
        )
        texts = [batch["text"].cast(pa.large_string()) for batch in batches]
        print(
            f"{sum(map(len, texts)):,} documents, {sum(each.nbytes for each in texts) / 1e6:.0f} MB of text"
        )
        ours(source, "text_jsonl", "none")  # This loads the compiled code.

        def medians(*ways: Callable[[], float]) -> list[float]:
            rounds = [[way() for way in ways] for _ in range(options.rounds)]
            return [statistics.median(each) for each in zip(*rounds, strict=True)]

        read, counted = medians(
            lambda: seconds(lambda: [pq.read_table(file, use_threads=False) for file in files]),
            partial(counting, source, texts),
        )
        print(
            f"Reading the input alone: {read:.2f} s. Counting the tokens alone: {counted:.2f} s", flush=True
        )
        for case in CASES:
            mine, peer, codec = medians(
                partial(ours, source, *case),
                partial(theirs, options.datatrove, source, *case, ZSTD_LEVEL),
                partial(compressing, texts, case[1], LEVELS.get(case)),
            )
            print(
                f"{' '.join(case):<18} shardmill {mine:5.2f} s, datatrove {peer:5.2f} s, "
                f"codec {codec:5.2f} s: {peer / mine:.2f} times. "
                f"The reading and the codec alone would be {peer / (read + codec):.2f} times",
                flush=True,
            )
        mine, peer = medians(
            partial(ours, source, *CASES[0]), partial(theirs, options.datatrove, source, *CASES[0], 0)
        )
        print(f"With fsspec's own level of zstd: {peer:.1f} s against {mine:.2f} s, {peer / mine:.1f} times")
        if options.counting:
            peer = theirs(options.datatrove, source, *CASES[0], ZSTD_LEVEL, hub_file(GPT2))
            print(f"With its TokensCounter: {peer:.1f} s against {mine:.2f} s, {peer / mine:.1f} times")


if __name__ == "__main__":
    main()

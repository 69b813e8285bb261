"""Text output against datatrove's reader and writer, and against each of its steps alone. In CPU time.

python -m benchmarks.text_output CORPUS --datatrove PYTHON [--files N] [--rounds N] [--defaults] [--counting]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng import zlib_ng

from benchmarks.commands import PEERS, copies, keep_to_this_machine
from benchmarks.encode_step import new_worker, resolved
from prep.formats.text import GZIP_LEVEL, ZSTD_LEVEL
from prep.output.files import HashingSink
from tests.support.jobs import prepare
from tests.support.material import GPT2, hub_file

CASES = [
    *(("text_jsonl", compression) for compression in ("zstd", "gzip", "none")),
    *(("text_parquet", compression) for compression in ("zstd", "none")),
]
LEVELS = {"zstd": ZSTD_LEVEL, "gzip": GZIP_LEVEL}
"""Both tools use these for JSON Lines, and Arrow's default for parquet."""
CODECS = {
    ("text_jsonl", "zstd"): pa.Codec("zstd", ZSTD_LEVEL).compress,
    ("text_jsonl", "gzip"): partial(zlib_ng.compress, level=GZIP_LEVEL),
    ("text_parquet", "zstd"): pa.Codec("zstd").compress,
}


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


def storing(texts: list[pa.Array], case: tuple[str, str]) -> tuple[float, float]:
    """Return the time of the codec on nothing but the text, and that of hashing and writing what it gives."""
    data = [each.buffers()[2] for each in texts]
    began = time.process_time()
    data = list(map(CODECS[case], data)) if case in CODECS else data
    codec = time.process_time() - began
    with tempfile.TemporaryFile() as file:
        sink = HashingSink(file.write)
        return codec, seconds(lambda: [list(map(sink.write, data)), os.fsync(file.fileno())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", required=True, help="it has datatrove")
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--defaults", action="store_true", help="also datatrove at its own levels")
    parser.add_argument("--counting", action="store_true", help="datatrove counts too: needs tokenizers<1")
    options = parser.parse_args()
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        files = sorted((options.corpus / "web").glob("*.parquet"))[: options.files]
        source, tiny = copies(files, 1, Path(folder, "in")), Path(folder, "tiny.parquet")
        pq.write_table(pq.read_table(files[0]).slice(0, 10), tiny)
        batches = (
            batch for file in files for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"])
        )
        texts = [batch["text"].cast(pa.large_string()) for batch in batches]
        print(
            f"{sum(map(len, texts)):,} documents, {sum(each.nbytes for each in texts) / 1e6:.0f} MB of text"
        )
        ours(tiny, "text_jsonl", "none")  # This loads the compiled code.

        def medians(measure: Callable[[], tuple[float, ...]]) -> list[float]:
            rounds = [measure() for _ in range(options.rounds)]
            return [statistics.median(each) for each in zip(*rounds, strict=True)]

        def reading() -> float:
            return seconds(lambda: [len(pq.read_table(file, use_threads=False)) for file in files])

        def race(case: tuple[str, str], level: int) -> tuple[float, ...]:
            return ours(source, *case), theirs(options.datatrove, source, *case, level), *storing(texts, case)

        start, read, counted = medians(lambda: (ours(tiny, *CASES[0]), reading(), counting(source, texts)))
        print(f"Alone: a job of 10 documents {start:.2f} s, reading {read:.2f} s, counting {counted:.2f} s")
        for case in CASES:
            mine, peer, codec, stored = medians(partial(race, case, LEVELS.get(case[1], 0)))
            print(
                f"{' '.join(case):<18} shardmill {mine:5.2f} s, datatrove {peer:5.2f} s: {peer / mine:.2f} "
                f"times. Alone: the codec {codec:.2f} s, hashing and writing {stored:.2f} s; with the three "
                f"above, {(start + read + counted + codec + stored) / mine:.0%} of the job. "
                f"Reading and the codec alone would be {peer / (read + codec):.2f} times",
                flush=True,
            )
        for case in CASES[:2] if options.defaults else ():
            mine, peer, *_ = medians(partial(race, case, 0))
            print(
                f"At its own level of {case[1]}: {peer:.1f} s against {mine:.2f} s, {peer / mine:.1f} times"
            )
        if options.counting:
            mine = ours(source, *CASES[0])
            peer = theirs(options.datatrove, source, *CASES[0], ZSTD_LEVEL, hub_file(GPT2))
            print(f"With its TokensCounter: {peer:.1f} s against {mine:.2f} s, {peer / mine:.1f} times")


if __name__ == "__main__":
    main()

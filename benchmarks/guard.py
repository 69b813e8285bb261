"""What the guard costs a short job with a large tokenizer, in CPU time.

python -m benchmarks.guard PARQUET TOKENIZER
"""

import resource
import statistics
import subprocess
import sys
import tempfile

import pyarrow.parquet as pq

DOCUMENTS, ROUNDS = 200, 5
VARIANTS = {
    "no check": "guard.GuardedEngine._check_first_batch = lambda *_: None",
    "abridged reference": "",
    "whole reference": "guard._LOADED_AT_ONCE_BYTES = 1e12",
}


def cpu_seconds(change: str, folder: str, tokenizer: str) -> float:
    code = f"from prep.tokenizer import guard\n{change}\nfrom ray_jobs.cli import run\nrun('prepare')"
    settings = [f"source.path={folder}/in.parquet", f"output.uri={folder}/out", f"tokenizer.name={tokenizer}"]
    command = [sys.executable, "-c", code, *settings, "execution.mode=inline", "execution.force=true"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(parquet: str, tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pq.read_table(parquet).slice(0, DOCUMENTS), f"{folder}/in.parquet")
        cpu_seconds("", folder, tokenizer)  # It fills the compile cache.
        rounds = [[cpu_seconds(each, folder, tokenizer) for each in VARIANTS.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(VARIANTS, zip(*rounds, strict=True), strict=True):
        print(f"{name:20} {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])

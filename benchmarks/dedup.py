"""MinHash against datatrove, gaoya and rensa, in CPU time, on text in which no document is repeated.

python -m benchmarks.dedup CORPUS [--datatrove PYTHON] [--peer-python PYTHON] [--megabytes N]
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.commands import PEERS, keep_to_this_machine
from prep.transforms.minhash import sign

ROUNDS = 3


def distinct_texts(folder: Path, megabytes: float) -> list[str]:
    texts = list(dict.fromkeys(pq.read_table(folder, columns=["text"])["text"].to_pylist()))
    return texts[: np.searchsorted(np.cumsum([len(text.encode()) for text in texts]), megabytes * 1e6)]


def least_seconds(function: Callable[[int], object]) -> float:
    """The first run, which loads the compiled code, does not count. Nor do the peers' imports."""
    seconds = []
    for number in range(1 + ROUNDS):
        started = time.process_time()
        function(number)
        seconds.append(time.process_time() - started)
    return min(seconds[1:])


def signing_seconds(texts: list[str]) -> float:
    array = pa.array(texts, pa.large_string())
    return least_seconds(lambda _: sign(array, 5, 14, 8))


def job_seconds(source: Path, mode: str) -> float:
    """A whole job, which also tokenizes with GPT-2 and writes the shards, the index and the report."""
    settings = {"source": {"path": str(source)}, "execution": {"mode": "inline", "workers": 1}}
    with tempfile.TemporaryDirectory() as folder:
        return least_seconds(
            lambda at: shardmill.prepare(
                "text", **settings, dedup={"mode": mode}, output={"uri": f"{folder}/{at}"}
            )
        )


def peer_seconds(python: Path, peer: str, source: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, PEERS / "minhash_script.py", peer, source, folder]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet and multilingual/*.parquet")
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", help="an interpreter that has datatrove")
    parser.add_argument("--peer-python", type=Path, help="an interpreter that has gaoya and rensa")
    parser.add_argument("--megabytes", type=float, default=40, help="how much of the web text")
    arguments = parser.parse_args()
    keep_to_this_machine()
    others = distinct_texts(arguments.corpus / "multilingual", arguments.megabytes)
    print(
        f"signing multilingual text: {len(''.join(others).encode()) / 1e6 / signing_seconds(others):.0f} MB/s"
    )
    texts = distinct_texts(arguments.corpus / "web", arguments.megabytes)
    size, ours = len("".join(texts).encode()) / 1e6, signing_seconds(texts)
    print(f"signing {size:.0f} MB of web text, {len(texts):,} documents: {size / ours:.0f} MB/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "web.jsonl")
        source.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts))
        jobs = {mode: job_seconds(source, mode) for mode in ("none", "exact", "minhash")}
        print(
            "whole jobs:",
            ", ".join(f"dedup.mode={mode} {took:.2f} s" for mode, took in jobs.items()),
            flush=True,
        )
        peers = {
            "gaoya": arguments.peer_python,
            "rensa": arguments.peer_python,
            "datatrove": arguments.datatrove,
        }
        for peer, python in peers.items():
            if python:
                stages = peer_seconds(python, peer, source)
                print(f"{peer} signs {size / stages[0]:.2f} MB/s, {stages[0] / ours:.1f} times slower")
        if arguments.datatrove:
            print(
                f"datatrove's four stages take {' + '.join(f'{each:.2f}' for each in stages)} s: "
                f"{sum(stages) / jobs['minhash']:.0f} times shardmill's whole job"
            )


if __name__ == "__main__":
    main()

"""What `after` adds to a job, in CPU time. The earlier output is as large as the input, and holds half of it.

python -m benchmarks.after CORPUS [--megabytes N] [--copies N]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.commands import keep_to_this_machine
from benchmarks.dedup import distinct_texts, least_seconds

EARLIER: dict[str, dict[str, Any]] = {
    "the same tokenizer": {},
    "another tokenizer": {"tokenizer": {"add_tokens": ["<|other|>"]}},
    "text": {"output": {"format": "text_parquet"}},
}


def job(source: Path, uri: Path, **keys: Any) -> None:
    keys["output"] = {"uri": uri, **keys.get("output", {})}
    shardmill.prepare(source={"path": source}, execution={"mode": "inline", "workers": 1}, **keys)


def job_seconds(source: Path, **keys: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return least_seconds(lambda number: job(source, Path(folder, str(number)), **keys))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--megabytes", type=float, default=40, help="how much of the web text")
    parser.add_argument("--copies", type=int, default=1, help="each copy's documents get another first line")
    parser.add_argument("--only-same", action="store_true", help="leave out all but the same tokenizer")
    arguments = parser.parse_args()
    keep_to_this_machine()
    texts = distinct_texts(arguments.corpus / "web", arguments.megabytes)
    texts = [f"{copy}\n{text}" for copy in range(arguments.copies) for text in texts]
    with tempfile.TemporaryDirectory() as name:
        old, new = Path(name, "old.parquet"), Path(name, "new.parquet")
        pq.write_table(pa.table({"text": texts}), new, row_group_size=1000)
        half_other = [" ".join(text.split(" ")[::-1]) if at % 2 else text for at, text in enumerate(texts)]
        pq.write_table(pa.table({"text": half_other}), old, row_group_size=1000)
        plain = job_seconds(new)
        print(f"{len(texts):,} documents; without after: {plain:.2f} s", flush=True)
        for kind, keys in list(EARLIER.items())[: 1 if arguments.only_same else None]:
            job(old, Path(name, kind), **keys)
            seconds = job_seconds(new, after=[Path(name, kind)])
            print(f"after {kind}: {seconds:.2f} s, {seconds / plain:.2f} times", flush=True)
        if not arguments.only_same:
            minhash = {"mode": "minhash"}
            alone = job_seconds(new, dedup=minhash)
            seconds = job_seconds(new, dedup=minhash, after=[Path(name, "the same tokenizer")])
            print(f"minhash: {alone:.2f} s; with after: {seconds:.2f} s, {seconds / alone:.2f} times")


if __name__ == "__main__":
    main()

"""`recipe=tokenizer` against other BPE trainers: CPU seconds on one thread, and peak memory. Prints a table.

    python -m benchmarks.train CORPUS

CORPUS holds web/ as parquet. docs/performance.md says how to install the other trainers. They take turns, so
a busy machine slows all alike. All split as GPT-2 does, and have no special token.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.commands import PEERS, copies, keep_to_this_machine
from tests.support.material import CACHE

TRAINERS = ["shardmill", "tokenizers", "gigatoken", "rustbpe", "gigabpe"]
IN_OUR_ENVIRONMENT = {"shardmill", "tokenizers"}
TARGETS = {"tokenizers": 10, "gigatoken": 1}
ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def write_text(corpus, megabytes, target):
    """Write the corpus's first documents as JSON Lines."""
    room = megabytes * 1e6
    with target.open("w", encoding="utf-8") as lines:
        for file in sorted((corpus / "web").glob("*.parquet")):
            for text in filter(str.strip, pq.read_table(file, columns=["text"])["text"].to_pylist()):
                if (room := room - len(text.encode())) < 0:
                    return
                lines.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")


def run(trainer, folder, size):
    python = sys.executable if trainer in IN_OUR_ENVIRONMENT else CACHE / "peers/bin/python"
    command = [python, PEERS / "bpe_trainers.py", trainer, folder, str(size)]
    done = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{trainer} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def whole_command(folder, size, output):
    """Return the CPU seconds of the command, with Python's start and its imports."""
    settings = [f"source.path={folder}", f"output.uri={output}", f"train_tokenizer.vocabulary_size={size}"]
    command = [Path(sys.executable).with_name("shardmill"), "prepare", "recipe=tokenizer", *settings]
    inline = ["execution.mode=inline", "execution.workers=1"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*command, *inline], env=os.environ | ONE_THREAD, capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def agreement(merges, reference):
    if merges == reference:
        return "the same"
    tokens, expected = (["".join(merge) for merge in each] for each in (merges, reference))
    differing = len({*expected} - {*tokens})
    return f"{differing} of the tokens differ" if differing else "the same tokens, in another order"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--size", type=int, default=32768, help="of the vocabulary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=int, default=10, help="for shardmill's memory")
    arguments = parser.parse_args()
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as scratch:
        write_text(arguments.corpus, arguments.megabytes, text := Path(scratch, "web.jsonl"))
        one, many = (
            copies([text], n, Path(scratch, name)) for name, n in (("a", 1), ("b", arguments.copies))
        )
        run("shardmill", one, arguments.size)  # A small text would not compile all of its code.
        rounds = [
            {name: run(name, one, arguments.size) for name in TRAINERS} for _ in range(arguments.rounds)
        ]
        repeated = run("shardmill", many, arguments.size)
        command_seconds = whole_command(one, arguments.size, Path(scratch, "out"))

    seconds = {name: statistics.median(each[name]["seconds"] for each in rounds) for name in TRAINERS}
    last, reference = rounds[-1], rounds[-1]["tokenizers"]["merges"]
    print("| Trainer | CPU seconds | Times as long | Peak MB | Merges, against `tokenizers` |")
    print("|---|--:|--:|--:|---|")
    for name in TRAINERS:
        ratio = "" if name == "shardmill" else f"{seconds[name] / seconds['shardmill']:.1f}"
        same = "" if name == "tokenizers" else agreement(last[name]["merges"], reference)
        print(f"| {name} | {seconds[name]:.2f} | {ratio} | {last[name]['peak_mb']:.0f} | {same} |")
    label, same = f"shardmill, on {arguments.copies} copies", agreement(repeated["merges"], reference)
    print(f"| {label} | {repeated['seconds']:.2f} | | {repeated['peak_mb']:.0f} | {same} |")
    print(f"\nThe whole command takes {command_seconds:.2f} CPU seconds.")
    is_exact = last["shardmill"]["merges"] == repeated["merges"] == reference
    is_fast = all(seconds[name] / seconds["shardmill"] >= times for name, times in TARGETS.items())
    return 0 if is_exact and is_fast else 1


if __name__ == "__main__":
    sys.exit(main())

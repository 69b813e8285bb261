"""The four quality filters, chained, beside datatrove's and dolma's. Prints a Markdown table, in CPU time.

python -m benchmarks.quality CORPUS [--datatrove PYTHON] [--dolma PYTHON] [--every N] [--source NAME]
python -m benchmarks.quality --huge      each filter on one document of 10 MB

CORPUS is parquet with a `text` column. The peers are slow, so they get every Nth document, and shardmill is
timed on that sample too. Each of its passes starts with an empty word cache.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.arrays import regroup
from prep.recipe import TransformSettings
from prep.sources.records import BATCH_BYTES
from prep.transforms.built_in import BuiltInEntry
from prep.transforms.quality.guard import shared_guard
from tests.support.quality import CHAIN, as_records, loaded

SCRIPT = Path(__file__).parent / "peers/quality_script.py"


def sizes_of(table):
    return pc.binary_length(table["text"]).to_numpy()


def cold_pass(texts, keep):
    """Return the seconds, and with `keep` the filtered batches. A new thread has a new word cache."""
    entries = [BuiltInEntry.find(TransformSettings(kind, kind, {})) for kind in CHAIN]
    batches = [each.combine_chunks() for each in regroup([as_records(texts)], sizes_of, BATCH_BYTES)]

    def run():
        shared_guard.cache_clear()
        began = time.process_time()
        functions, results = [entry.load() for entry in entries], []
        for batch in batches:
            for function in functions:
                batch = function(batch)
            if keep:
                results.append(batch)
        return time.process_time() - began, results

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def peer(name, python, texts):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "texts.json").write_text(json.dumps(texts.to_pylist()))
        (Path(folder) / "tokenizers/punkt").mkdir(parents=True)  # Or else dolma downloads it, unused.
        printed = subprocess.check_output(
            [python, SCRIPT, name, file], env=os.environ | {"NLTK_DATA": folder}
        )
    return json.loads(printed.splitlines()[-1])


def huge_documents():
    """In order of memory, since only the peak so far can be read."""

    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    filters, before = [loaded(kind) for kind in CHAIN], peak()
    print("| 10 MB of | CPU seconds | More memory |\n|---|--:|--:|")
    for unit in ("a", ".", "The mill wheel turns. ", "(", ":)"):
        records, began = as_records([unit * (10**7 // len(unit))]), time.process_time()
        for function in filters:
            function(records)
        print(f"| `{unit}` | {time.process_time() - began:.1f} | {peak() - before:.0f} MB |", flush=True)


def compare(options):
    table = pq.read_table(options.corpus, filters=options.source and [("source", "=", options.source)])
    texts = table["text"].drop_null().cast(pa.large_string()).combine_chunks()
    sample = texts[:: options.every]
    all_mb, sample_mb = (pc.sum(pc.binary_length(each)).as_py() / 1e6 for each in (texts, sample))

    whole_rate = all_mb / cold_pass(texts, keep=False)[0]
    seconds, results = cold_pass(sample, keep=True)
    sample_rate = sample_mb / seconds
    print("| Filters | MB | MB/s | shardmill on all is faster by | On the sample |\n|---|--:|--:|--:|--:|")
    print(f"| shardmill | {all_mb:.1f} | {whole_rate:.1f} | | |")
    print(f"| shardmill, the sample | {sample_mb:.1f} | {sample_rate:.1f} | | |", flush=True)
    answers = {
        name: peer(name, python, sample) for name in ("datatrove", "dolma") if (python := vars(options)[name])
    }
    for name, answer in answers.items():
        rate = sample_mb / answer["seconds"]
        print(
            f"| {name} | {sample_mb:.1f} | {rate:.3f} | {whole_rate / rate:.0f} | {sample_rate / rate:.0f} |"
        )
    if "datatrove" in answers:
        rows = [row for batch in results for row in batch.to_pylist()]
        ours = [[row["reason"], None if row["reason"] else row["text"]] for row in rows]
        same = sum(one == other for one, other in zip(ours, answers["datatrove"]["verdicts"], strict=True))
        print(f"\nThe same reason and text as datatrove: {same:,} of {len(ours):,} documents.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("--huge", action="store_true")
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", help="an interpreter that has datatrove")
    parser.add_argument("--dolma", type=Path, metavar="PYTHON", help="an interpreter that has dolma")
    parser.add_argument("--every", type=int, default=40)
    parser.add_argument("--source", help="use only the rows with this value in the column `source`")
    options = parser.parse_args()
    if options.huge:
        huge_documents()
    else:
        compare(options)


if __name__ == "__main__":
    main()

"""The kernel against its peers: MB/s of CPU time on one core, over one cold pass. Prints a Markdown table.

    python -m benchmarks.encode CORPUS

CORPUS holds web/, multilingual/ and ir/ as parquet. docs/performance.md says how to install the other
engines; `make vocabularies` gets the gated tokenizers. Engines take turns, so a busy machine slows all alike.

The last column compares shardmill with the fastest peer whose ids are exact, on the text that both encoded.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.encode_engines import ENGINES, by_lengths, checksum
from prep.arrays import string_buffers
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.spec import Definition
from tests.support.material import CACHE, GPT2, ROOT, hub_file

TOKENIZERS = {
    "GPT-2": GPT2,
    "Llama 3": "llama3",
    "Qwen 3": "qwen3",
    "o200k": "gpt4o",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Gemma 3": "gemma3",
    "Llama 2": "llama2",
    "DeepSeek V3": "deepseek_v3",
    "Tekken": "mistral_nemo",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
    "BERT uncased": "google-bert/bert-base-uncased",
    "BERT cased": "google-bert/bert-base-cased",
}
TEXTS = ["web", "fineweb", "multilingual", "ir"]
BATCH_BYTES = 8 << 20
CHECKED_DOCUMENTS = 20
"""The reference encodes this many from all over the text, and as many on which each peer is not shardmill."""
SAMPLE_BYTES = {"tiktoken": 2 << 20, "tokenizers": 1 << 19}
"""The engines that do not speed up as they go, and the bytes that each is timed on."""
OWN_ENVIRONMENT = {"gigatoken", "fastokens", "splintr-rs", "tokie", "nanotoken", "tokenizers 1"}
"""The engines that have an environment of their own, since tokenizers 1 cannot share ours."""
ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}


def tokenizer_file(label):
    if label not in TOKENIZERS:
        return Path(label)
    source = TOKENIZERS[label]
    return hub_file(source) if "/" in source else CACHE / "vocabularies" / source / "tokenizer.json"


def write_plain(label, target):
    """Copy a tokenizer.json without the steps that add or remove tokens, which some peers cannot turn off."""
    stated = json.loads(tokenizer_file(label).read_bytes())
    stated |= dict.fromkeys(["post_processor", "truncation", "padding"])
    target.write_text(json.dumps(stated, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")
    return target


def read_texts(corpus, name):
    table = pq.read_table(corpus / ("web" if name == "fineweb" else name))
    if name == "fineweb":
        table = table.filter(pc.field("source") == name)
    columns = ["source_code", "llvm_ir"] if name == "ir" else ["text"]
    chunks = [chunk.cast(pa.large_string()) for column in columns for chunk in table[column].chunks]
    return pa.concat_arrays(chunks).drop_null()


def first_megabytes(texts, megabytes):
    offsets = string_buffers(texts)[0]
    return texts[: max(1, np.searchsorted(offsets, megabytes * 1e6, "right") - 1)]


def start(python):
    command = [python, "-m", "benchmarks.encode_engines"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | ONE_THREAD, **pipes)


def race(processes, tokenizer, texts, rounds, most_seconds, judge):
    """Return each engine's passes, and the inexact engines. Only peers near the fastest run again."""
    passes = {engine: [] for engine in processes}
    running, inexact = list(processes), set()
    for turn in range(rounds):
        for engine in running:
            request = {"engine": engine, "tokenizer": str(tokenizer), "texts": str(texts)}
            request["batch_bytes"] = SAMPLE_BYTES.get(engine, BATCH_BYTES)
            request["most_seconds"] = 0 if engine in SAMPLE_BYTES else most_seconds
            request["compare"] = turn == 0
            print(json.dumps(request), file=processes[engine].stdin, flush=True)
            result = json.loads(processes[engine].stdout.readline())
            if "refusal" in result:
                print(f"{engine} refuses: {result['refusal'][:100]}", file=sys.stderr)
            else:
                passes[engine].append(result)
        if not passes["shardmill"]:
            sys.exit(1)
        if turn == 0:
            inexact = judge({engine: each[0]["checksums"] for engine, each in passes.items() if each})
        best = speed(passes.get(fastest_peer(passes, inexact)))
        running = [
            e for e in running if e == "shardmill" or (e not in inexact and speed(passes[e]) > 0.75 * best)
        ]
    return passes, inexact


def find_inexact(reference, texts, checksums):
    """Return the engines that differ from the reference, which is too slow to encode all of the text."""
    ours = checksums["shardmill"]
    chosen = set(range(0, len(ours), len(ours) // CHECKED_DOCUMENTS + 1))
    for theirs in checksums.values():
        shared = min(len(ours), len(theirs))
        chosen.update(np.flatnonzero(np.not_equal(ours[:shared], theirs[:shared]))[:CHECKED_DOCUMENTS])
    encoded = reference.encode(texts.take(sorted(chosen)), control=True)
    right = dict(zip(sorted(chosen), map(checksum, by_lengths(encoded.tokens, encoded.lengths)), strict=True))
    return {
        engine
        for engine, found in checksums.items()
        if any(found[document] != right[document] for document in right if document < len(found))
    }


def speed(passes, batches=None):
    if not passes:
        return 0
    return statistics.median(sum(p["bytes"][:batches]) / sum(p["seconds"][:batches]) / 1e6 for p in passes)


def fastest_peer(passes, inexact):
    exact = [
        engine for engine in passes if engine != "shardmill" and passes[engine] and engine not in inexact
    ]
    return min(exact, key=lambda engine: lead(engine, passes), default=None)


def lead(peer, passes):
    """A cache is slowest at first, so a peer that was stopped is compared with the same batches of ours."""
    batches = None if peer in SAMPLE_BYTES else min(len(each["bytes"]) for each in passes[peer])
    return speed(passes["shardmill"], batches) / speed(passes[peer], batches)


def cell(engine, passes, inexact):
    if not passes[engine]:
        return "n/a"
    figure, stopped = speed(passes[engine]), engine not in SAMPLE_BYTES and not passes[engine][0]["whole"]
    digits = 1 if figure < 10 else 0
    return f"{figure:.{digits}f}{'†' if stopped else ''}{'≠' if engine in inexact else ''}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    known = f"{', '.join(TOKENIZERS)}, or the path of a tokenizer.json"
    parser.add_argument("--tokenizers", nargs="+", default=list(TOKENIZERS), help=known)
    parser.add_argument("--texts", nargs="+", default=TEXTS, help="folders of parquet in CORPUS, or fineweb")
    parser.add_argument("--peers", nargs="*", choices=list(ENGINES)[1:], default=list(ENGINES)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=np.inf, help="of each text, for all engines alike")
    parser.add_argument("--most-seconds", type=float, default=7, help="after which a pass begins no batch")
    parser.add_argument("--peer-python", type=Path, default=CACHE / "peers/bin/python")
    options = parser.parse_args()
    if unknown := [
        each for each in options.tokenizers if each not in TOKENIZERS and not Path(each).is_file()
    ]:
        parser.error(f"{unknown[0]} is not one of {known}")
    pythons = {
        engine: options.peer_python.absolute() if engine in OWN_ENVIRONMENT else Path(sys.executable)
        for engine in ["shardmill", *options.peers]
    }
    if not all(python.exists() for python in pythons.values()):
        parser.error(f"{options.peer_python} is absent: see docs/performance.md")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        texts = {n: first_megabytes(read_texts(options.corpus, n), options.megabytes) for n in options.texts}
        for name in texts:
            offsets, text = string_buffers(texts[name])
            np.save(f"{folder}/{name}.text.npy", text[: offsets[-1]])
            np.save(f"{folder}/{name}.offsets.npy", offsets)
        processes = {engine: stack.enter_context(start(python)) for engine, python in pythons.items()}
        print("| Tokenizer | Text | " + " | ".join(processes) + " | Against the fastest exact peer |")
        print("|---|---|" + "--:|" * (len(processes) + 1))
        for number, label in enumerate(options.tokenizers):
            file = write_plain(label, Path(folder) / f"{number}.json")
            reference = ReferenceEngine(Definition("tokenizers", file.read_bytes()))
            for name in texts:
                judge = functools.partial(find_inexact, reference, texts[name])
                limits = options.rounds, options.most_seconds
                passes, inexact = race(processes, file, Path(folder) / name, *limits, judge)
                cells = " | ".join(cell(engine, passes, inexact) for engine in passes)
                peer = fastest_peer(passes, inexact)
                ratio = f"{lead(peer, passes):.2f}" if peer else "n/a"
                print(f"| {label} | {name} | {cells} | {ratio} |", flush=True)
    print(f"\n† Stopped after {options.most_seconds:g} s. ≠ Some of its ids are not the reference's.")


if __name__ == "__main__":
    main()

"""Running the product as its users do, and reading what it wrote without its help."""

import contextlib
import copy
import hashlib
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_jobs import cli
from tests.support.material import CACHE, write_whole
from tests.support.quick_config import skipping_hydra

END = 256
"""With `byte_tokenizer`, a document's tokens are its bytes and then this id."""
COMMAND = [str(Path(sys.executable).with_name("shardmill"))]


@cache
def byte_tokenizer():
    """A tokenizer with no merges, so that a test can work out the right tokens by itself."""
    path = CACHE / "bytes.model"
    if not path.exists():
        write_whole(path, b"forgebpe v1\n256\n")
    return path


def byte_tokens(documents):
    return [token for document in documents for token in (*document.encode(), END)]


@dataclass
class Result:
    code: int
    out: str
    err: str


def shardmill(*arguments):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    with skipping_hydra(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    signal.signal(signal.SIGTERM, handler)
    return Result(code, out.getvalue(), err.getvalue())


def shardmill_process(*arguments, env=(), command=COMMAND, **options):
    """Run the command in a process of its own."""
    options = {"capture_output": True, "text": True, "timeout": 900, **options}
    done = subprocess.run([*command, *map(str, arguments)], env={**os.environ, **dict(env)}, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def job_arguments(source, output, *overrides):
    """Inline and with the byte tokenizer, unless the overrides say otherwise."""
    defaults = ["execution.mode=inline", f"tokenizer.name={byte_tokenizer()}"]
    return ["prepare", f"source.path={source}", f"output.uri={output}", *defaults, *overrides]


def prepare(source, output, *overrides):
    result = shardmill(*job_arguments(source, output, *overrides))
    assert result.code == 0, result.err
    return Output(Path(output), result)


def refusal(source, output, *overrides):
    """Return the message of a job that must exit 2, with no traceback and no new manifest."""
    manifest = Path(output) / "manifest.json"
    before = manifest.is_file() and manifest.read_bytes()
    result = shardmill(*job_arguments(source, output, *overrides))
    assert result.code == 2, result
    assert "Traceback" not in result.err
    assert (manifest.is_file() and manifest.read_bytes()) == before
    return result.err


@dataclass
class Output:
    folder: Path
    result: Result | None = None

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_bytes())

    @property
    def run(self):
        return json.loads((self.folder / "run.json").read_bytes())

    def names(self, split):
        return [file["name"] for file in self.manifest["files"] if file["split"] == split]

    def shard(self, name):
        kind, path = self.manifest["recipe"]["output"]["format"], self.folder / name
        if kind in ("parquet", "trl", "megatron_bridge"):
            return [token for row in pq.read_table(path)["input_ids"].to_pylist() for token in row]
        if kind == "npy":
            return np.load(path).tolist()
        return np.fromfile(
            path, self.manifest["dtype"], offset={"llmc": 1024, "litdata": 12}.get(kind, 0)
        ).tolist()

    def tokens(self, split="train"):
        return [token for name in self.names(split) for token in self.shard(name)]

    def documents(self, split="train"):
        """Decode an output that was made with the byte tokenizer."""
        tokens = np.array(self.tokens(split), np.int64)
        pieces = np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1]
        return [piece[:-1].astype(np.uint8).tobytes().decode() for piece in pieces]

    def index(self):
        return pq.read_table(self.folder / "index").to_pylist()

    def hashes(self):
        """Of every file but the two that hold times, from the disk."""
        timed = ("run.json", "report.html")
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.name not in timed)
        return {str(path.relative_to(self.folder)): sha256(path.read_bytes()) for path in files}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def write_jsonl(path, records):
    """Write records; a string stands for a record with that text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(record if isinstance(record, dict) else {"text": record}) for record in records)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns if isinstance(columns, dict) else {"text": columns}), path, **options)
    return path


def prose(count, seed=0, words=60):
    """Return distinct documents of made-up words, of varied lengths."""
    vocabulary, random = _made_up_words(seed)
    random = copy.deepcopy(random)
    picks = (random.integers(0, len(vocabulary), random.integers(1, 2 * words)) for _ in range(count))
    return [f"{number}. " + " ".join(vocabulary[at] for at in pick) for number, pick in enumerate(picks)]


@cache
def _made_up_words(seed):
    """They take as long as a small job does. Also return the generator, for a caller to go on with a copy."""
    random, letters = np.random.default_rng(seed), np.array(list("etaoinshrdlué"))
    return ["".join(random.choice(letters, random.integers(1, 9))) for _ in range(2000)], random

"""The whole command, from start to exit, beside its peers. Run it on a quiet machine with two cores.

python -m benchmarks.whole CORPUS [--rounds N] [--only NAME ...] [--datatrove PYTHON] [--earlier CHECKOUT]
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import PEERS, Command, copies, keep_to_this_machine, measure, race, shardmill
from prep.recipe import TokenizerSettings
from prep.tokenizer.kernel.engine import KernelEngine
from prep.tokenizer.kernel.tables import load_tables
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.resolve import resolve_tokenizer
from tests.support.material import CACHE, GPT2, ROOT, hub_file
from tests.support.s3 import running_s3

SHARD_TOKENS = 10_000_000
ON_RAY = "execution.mode=ray"
SPEEDRUN = ("recipe=speedrun", "mask.enabled=false", f"output.shard_tokens={SHARD_TOKENS}")


def decode_and_encode_seconds(files: list[Path], tokenizer: str) -> float:
    """Time nine passes with a warm word cache. Two processes do so at once, since cores slow each other."""
    definition = resolve_tokenizer(TokenizerSettings(tokenizer)).definition
    engine = KernelEngine(load_tables(definition), lambda: ReferenceEngine(definition))
    for number in range(10):
        if number == 1:
            started = time.perf_counter()
        for path in files:
            for batch in pq.ParquetFile(path).iter_batches(1024, columns=["text"], use_threads=False):
                engine.encode(batch["text"].drop_null().cast(pa.large_string()))
    return time.perf_counter() - started


def disk_seconds(size: int, folder: Path) -> float:
    """Time only writing so many bytes to the disk, as a job must before it is done."""
    chunk, started = os.urandom(1 << 23), time.perf_counter()
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(size // len(chunk)):
            file.write(chunk)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # This starts the disk's work.
        os.fsync(file.fileno())
        return time.perf_counter() - started


class Benchmark:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.corpus, self.folder, self.rounds = options.corpus, folder, options.rounds
        self.datatrove, self.earlier = options.datatrove, options.earlier
        self.files = sorted((self.corpus / "web").glob("*.parquet"))
        self.one, self.ten = (copies(self.files, count, folder / str(count)) for count in (1, 10))

    def script(self) -> None:
        """Against the tiktoken script, which must write the same shards."""
        digests: dict[str, set[str]] = {"1": set(), "10": set()}

        def note(name: str, output: Path) -> None:
            shards = (hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(output.glob("*.bin")))
            digests[name.split()[-1]].add(" ".join(shards))

        def script(source: Path) -> Command:
            return lambda output: [sys.executable, PEERS / "tiktoken_script.py", source, output, SHARD_TOKENS]

        commands = {}
        for source in (self.one, self.ten):
            for mode in ("ray", "auto"):
                settings = f"source.path={source}", f"execution.mode={mode}"
                commands[f"{mode} {source.name}"] = shardmill(*SPEEDRUN, *settings)
            commands[f"script {source.name}"] = script(source)
        seconds = {name: run.seconds for name, run in race(commands, self.rounds, note).items()}
        assert all(len(found) == 1 for found in digests.values()), "the shards differ"
        for name in ("ray 10", "ray 1", "auto 10", "auto 1"):
            print(f"{name}: {seconds[f'script {name.split()[1]}'] / seconds[name]:.2f} times the script")

    def marginal(self) -> None:
        """What nine more copies cost, against only decoding them and running the kernel on two cores."""
        sizes: dict[str, int] = {}

        def note_size(name: str, output: Path) -> None:
            sizes[name] = sum(path.stat().st_size for path in output.glob("*.bin"))

        for tokenizer in (GPT2, str(CACHE / "vocabularies/llama3")):
            commands = {
                f"{mode} {source.name}": shardmill(
                    f"source.path={source}", f"tokenizer.name={tokenizer}", f"execution.mode={mode}"
                )
                for mode in ("inline", "ray")
                for source in (self.one, self.ten)
            }
            race({"warming the caches": commands["inline 1"]}, 1)
            runs = race(commands, self.rounds, note_size)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                both = [(self.files, tokenizer)] * 2
                floors = [pool.starmap(decode_and_encode_seconds, both) for _ in range(self.rounds)]
            floor = statistics.median(map(statistics.mean, floors)) / 2
            for mode in ("inline", "ray"):
                ours = runs[f"{mode} 10"].seconds - runs[f"{mode} 1"].seconds
                print(f"{Path(tokenizer).name}, {mode}: {ours:.1f} s, {ours / floor:.2f} times {floor:.1f} s")
            size = sizes["ray 10"] - sizes["ray 1"]
            disk = statistics.median(disk_seconds(size, self.folder) for _ in range(self.rounds))
            print(f"the disk alone takes {disk:.1f} s for those {size / 1e6:,.0f} MB of shards")

    def bucket(self) -> None:
        """What it would save on an S3 server to write the tokens only once, and not to scratch first."""
        (data := self.folder / "s3").mkdir()
        with running_s3(data) as s3:
            os.environ["AWS_ENDPOINT_URL"] = s3.endpoint
            job = shardmill(f"source.path={self.ten}")
            commands: dict[str, Command] = {
                "scratch in the bucket": lambda _: job(s3.new_folder()),
                "local scratch": lambda local: [*job(s3.new_folder()), f"scratch.uri={local}"],
            }
            twice, once = race(commands, self.rounds).values()
        print(f"sending the tokens once takes {once.seconds / twice.seconds:.2f} of the time")

    def rows(self) -> None:
        """Parquet rows against raw shards, on ten copies."""
        for mode in ("ray", "inline"):
            plain = [f"source.path={self.ten}", f"execution.mode={mode}"]
            packed = ["output.format=parquet", "pack.length=2048"]
            commands = {
                "plain": shardmill(*plain),
                "parquet": shardmill(*plain, "output.format=parquet"),
                "concat": shardmill(*plain, *packed, "pack.mode=concat"),
                "best_fit": shardmill(*plain, *packed, "pack.mode=best_fit"),
            }
            runs = race(commands, self.rounds)
            print(mode, *(f"{name}: {run.seconds / runs['plain'].seconds:.2f}" for name, run in runs.items()))

    def compressed(self) -> None:
        """How many cores one large compressed file keeps busy, from the command's start to its exit."""
        texts = (text for file in self.files for text in pq.read_table(file)["text"].to_pylist())
        lines = b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts)
        for suffix, codec in (("gz", "gzip"), ("zst", "zstd")):
            (path := self.folder / f"ten.jsonl.{suffix}").write_bytes(10 * pa.compress(lines, codec, True))
            before = sum(os.times()[2:4])
            run = measure(shardmill(f"source.path={path}")(self.folder / suffix))
            print(f"{path.name}: {run}, {(sum(os.times()[2:4]) - before) / run.seconds:.2f} cores")
            shutil.rmtree(self.folder / suffix)

    def cold(self) -> None:
        """What a first run costs more, with an empty compile cache."""
        for mode in ("ray", "inline"):
            warm = shardmill(f"source.path={self.files[0]}", f"execution.mode={mode}")
            commands: dict[str, Command] = {
                "warm": warm,
                "cold": lambda output, warm=warm: ["env", f"SHARDMILL_CACHE={output}.cache", *warm(output)],
            }
            runs = race(commands, self.rounds)
            print(f"{mode}: a first run takes {runs['cold'].seconds - runs['warm'].seconds:.1f} s longer")

    def start(self) -> None:
        """On a tiny input, against a program that only starts Ray and a pool."""
        tiny = self.folder / "tiny.jsonl"
        tiny.write_text("".join(json.dumps({"text": f"Document {number}."}) + "\n" for number in range(100)))
        commands = {
            "tiny input": shardmill(f"source.path={tiny}", "source.block_bytes=2000", ON_RAY),
            "bare Ray": lambda _: [sys.executable, PEERS / "bare_ray.py"],
        }
        ours, bare = race(commands, self.rounds).values()
        print(f"tiny input: {ours.seconds / bare.seconds:.2f} times bare Ray")

    def shaping(self) -> None:
        """Ways of shaping ten copies, against the plain run. `benchmarks.shaping` has mixing and packing."""
        plain = f"source.path={self.ten}"
        settings = {
            "plain": [plain],
            "global shuffle": [plain, "shuffle.mode=global"],
            "hash split": [plain, "split.mode=hash", "split.fraction=0.01"],
            "de-duplication": [plain, "dedup.mode=exact"],
        }
        runs = race({name: shardmill(*each, ON_RAY) for name, each in settings.items()}, self.rounds)
        for name, run in runs.items():
            print(f"{name}: {run.seconds / runs['plain'].seconds:.2f} times plain")

    def trove(self) -> None:
        """Against datatrove, on one copy. Ten would take it a quarter of an hour."""
        if not self.datatrove:
            return
        peer = [self.datatrove, PEERS / "datatrove_script.py", self.one]
        commands: dict[str, Command] = {
            "plain 1": shardmill(f"source.path={self.one}"),
            "datatrove 1": lambda output: [*peer, output, hub_file(GPT2)],
            "global shuffle 1": shardmill(f"source.path={self.one}", "shuffle.mode=global"),
            "datatrove and merge 1": lambda output: [*peer, output, hub_file(GPT2), "merge"],
        }
        plain, trove, shuffled, merged = (run.seconds for run in race(commands, 1).values())
        print(f"plain: {trove / plain:.1f} times datatrove; shuffled: {merged / shuffled:.1f} times")

    def release(self) -> None:
        """Against an earlier checkout of shardmill, in the same environment."""
        if not self.earlier:
            return

        def from_checkout(root: Path, command: Command) -> Command:
            return lambda output: ["env", f"PYTHONPATH={root.resolve()}", *command(output)]

        jobs = {
            "ray 10": [f"source.path={self.ten}", ON_RAY],
            "inline 10": [f"source.path={self.ten}", "execution.mode=inline"],
            "inline 1": [f"source.path={self.one}", "execution.mode=inline"],
        }
        commands = {
            f"{name}, {age}": from_checkout(root, shardmill(*settings))
            for name, settings in jobs.items()
            for age, root in (("now", ROOT), ("earlier", self.earlier))
        }
        race({"warming the earlier caches": commands["inline 1, earlier"]}, 1)
        runs = race(commands, self.rounds)
        for name in jobs:
            ratio = runs[f"{name}, now"].seconds / runs[f"{name}, earlier"].seconds
            print(f"{name}: {ratio:.2f} of the earlier time")

    def ircoder(self) -> None:
        source = f"source.path={self.corpus}/ir/ir_dataset.parquet"
        settings = [
            "recipe=ircoder",
            source,
            f"tokenizer.name={GPT2}",
            "pack.length=1024",
            "split.fraction=0.05",
        ]
        race(
            {
                "ircoder": shardmill(*settings, ON_RAY),
                "ircoder inline": shardmill(*settings, "execution.mode=inline"),
            },
            1,
        )


def main() -> None:
    parts = [
        "script",
        "marginal",
        "bucket",
        "rows",
        "compressed",
        "cold",
        "start",
        "shaping",
        "trove",
        "release",
        "ircoder",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet and ir/ir_dataset.parquet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", help="an interpreter that has datatrove")
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="an earlier version of shardmill")
    options = parser.parse_args()
    keep_to_this_machine()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, Path(folder))
        race(
            {"warming the caches": shardmill(f"source.path={benchmark.files[0]}", "execution.mode=inline")}, 1
        )
        for part in options.only:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()

"""The whole command, from start to exit, beside its peers. Run it on a quiet machine with two cores.

python -m benchmarks.whole CORPUS [--rounds N] [--only NAME ...] [--datatrove PYTHON] [--earlier CHECKOUT]
"""

import argparse
import hashlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import PEERS, Command, copies, keep_to_this_machine, race, shardmill
from prep.recipe import TokenizerSettings
from prep.tokenizer.kernel.engine import KernelEngine
from prep.tokenizer.kernel.tables import load_tables
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.resolve import resolve_tokenizer
from tests.support.material import GPT2, ROOT, hub_file

SHARD_TOKENS = 10_000_000
SPEEDRUN = ("recipe=speedrun", "mask.enabled=false", f"output.shard_tokens={SHARD_TOKENS}")


def decode_and_encode_seconds(files: list[Path]) -> float:
    """Time nine passes with a warm word cache. Two processes do so at once, since cores slow each other."""
    definition = resolve_tokenizer(TokenizerSettings(GPT2)).definition
    engine = KernelEngine(load_tables(definition), lambda: ReferenceEngine(definition))
    for number in range(10):
        if number == 1:
            started = time.perf_counter()
        for path in files:
            for batch in pq.ParquetFile(path).iter_batches(1024, columns=["text"], use_threads=False):
                engine.encode(batch["text"].drop_null().cast(pa.large_string()))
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
            for mode in ("ray", "inline"):
                settings = f"source.path={source}", f"execution.mode={mode}"
                commands[f"{mode} {source.name}"] = shardmill(*SPEEDRUN, *settings)
            commands[f"script {source.name}"] = script(source)
        seconds = {name: run.seconds for name, run in race(commands, self.rounds, note).items()}
        assert all(len(found) == 1 for found in digests.values()), "the shards differ"
        for name in ("ray 10", "ray 1", "inline 10", "inline 1"):
            print(f"{name}: {seconds[f'script {name.split()[1]}'] / seconds[name]:.2f} times the script")
        ours, theirs = (seconds[f"{name} 10"] - seconds[f"{name} 1"] for name in ("ray", "script"))
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            floor = statistics.mean(pool.map(decode_and_encode_seconds, [self.files] * 2)) / 2
        print(f"nine more copies: {ours:.1f} s, {ours / theirs:.3f} of the script's cost")
        print(
            f"  {ours / floor:.2f} times parquet decoding plus the bare kernel, on two cores ({floor:.1f} s)"
        )

    def start(self) -> None:
        """On a tiny input, against a program that only starts Ray and a pool."""
        tiny = self.folder / "tiny.jsonl"
        tiny.write_text("".join(json.dumps({"text": f"Document {number}."}) + "\n" for number in range(100)))
        commands = {
            "tiny input": shardmill(f"source.path={tiny}", "source.block_bytes=2000"),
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
        runs = race({name: shardmill(*each) for name, each in settings.items()}, self.rounds)
        for name, run in runs.items():
            print(f"{name}: {run.seconds / runs['plain'].seconds:.2f} times plain")

    def trove(self) -> None:
        """datatrove is timed on one copy and multiplied by ten: it keeps no cache that copies would warm."""
        if not self.datatrove:
            return
        peer = [self.datatrove, PEERS / "datatrove_script.py", self.one]
        commands: dict[str, Command] = {
            "plain 10": shardmill(f"source.path={self.ten}"),
            "datatrove 1": lambda output: [*peer, output, hub_file(GPT2)],
            "global shuffle 10": shardmill(f"source.path={self.ten}", "shuffle.mode=global"),
            "datatrove and merge 1": lambda output: [*peer, output, hub_file(GPT2), "merge"],
        }
        plain, trove, shuffled, merged = (run.seconds for run in race(commands, 1).values())
        print(
            f"plain: {10 * trove / plain:.1f} times datatrove; shuffled: {10 * merged / shuffled:.1f} times"
        )

    def release(self) -> None:
        """Against an earlier checkout of shardmill, in the same environment."""
        if not self.earlier:
            return

        def from_checkout(root: Path, command: Command) -> Command:
            return lambda output: ["env", f"PYTHONPATH={root.resolve()}", *command(output)]

        jobs = {
            "ray 10": [f"source.path={self.ten}"],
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
                "ircoder": shardmill(*settings),
                "ircoder inline": shardmill(*settings, "execution.mode=inline"),
            },
            1,
        )


def main() -> None:
    parts = ["script", "start", "shaping", "trove", "release", "ircoder"]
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

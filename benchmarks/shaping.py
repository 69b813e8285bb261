"""What a mixture and `best_fit` cost, on long, ordinary and tiny documents, in time and in scratch's traffic.

python -m benchmarks.shaping CORPUS [--documents KIND ...] [--copies N ...] [--rounds N] [--ray]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import copies, keep_to_this_machine, race, shardmill
from prep.job.steps import run
from prep.progress import Progress
from ray_jobs.config.compose import compose
from ray_jobs.runners import start_runner
from tests.support.material import GPT2
from tests.support.traffic import Traffic, scratch_traffic

SOURCES = 4
ROWS = ("output.format=parquet", "pack.length=2048")
BASELINES = {"mixture": "plain", "best_fit": "concat"}


def _cut(texts: list[str], characters: int) -> list[str]:
    whole = "\n".join(texts)
    return [whole[at : at + characters] for at in range(0, len(whole), characters)]


DOCUMENTS: dict[str, Callable[[list[str]], list[str]]] = {
    "long": lambda texts: _cut(texts, 400_000),
    "web": lambda texts: texts,
    "tiny": lambda texts: _cut(texts[: len(texts) // 2], 50),
}


def one_copy(corpus: Path, kind: str, folder: Path) -> list[Path]:
    """Store the web text as documents of this kind, in a file for each source."""
    texts = DOCUMENTS[kind](pq.read_table(corpus / "web", columns=["text"])["text"].to_pylist())
    files = [folder / f"{kind}_{number}.parquet" for number in range(SOURCES)]
    for number, file in enumerate(files):
        table = pa.table({"text": texts[number::SOURCES]})
        pq.write_table(table, file, compression="zstd", row_group_size=max(1, len(table) // 16))
    return files


def jobs(folder: Path, tokens: int) -> dict[str, list[str]]:
    """All read the same files, and write as many tokens."""
    keys = (f"path={folder}/*_{{}}.parquet", "weight=1", "max_passes=2")
    mixture = [f"mixture.s{number}.{key.format(number)}" for number in range(SOURCES) for key in keys]
    return {
        "plain": [f"source.path={folder}"],
        "mixture": [*mixture, f"budget.tokens={tokens}"],
        "concat": [f"source.path={folder}", *ROWS, "pack.mode=concat"],
        "best_fit": [f"source.path={folder}", *ROWS, "pack.mode=best_fit"],
    }


def measure(settings: list[str]) -> tuple[float, Traffic, int]:
    """Return an inline job's CPU seconds, its traffic, and its tokens."""
    with tempfile.TemporaryDirectory() as folder, scratch_traffic() as traffic:
        (job,) = compose(
            [*settings, f"tokenizer.name={GPT2}", "execution.mode=inline", f"output.uri={folder}"]
        )
        began = time.process_time()
        manifest = run(job.recipe, job.execution, start_runner, Progress())
        return time.process_time() - began, traffic, manifest.tokens("train")


def inline(settings: dict[str, list[str]], rounds: int) -> dict[str, float]:
    runs = [{name: measure(each) for name, each in settings.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(each[name][0] for each in runs) for name in settings}
    for name, (_, traffic, _) in runs[0].items():
        print(
            f"{name:<9}{seconds[name]:6.1f} s of CPU; scratch: {traffic.written / 1e6:6,.0f} MB written, "
            f"{traffic.read / 1e6:6,.0f} MB read, {traffic.requests:5,} requests",
            flush=True,
        )
    print(f"padding: {1 - runs[0]['plain'][2] / runs[0]['best_fit'][2]:.2%} of best_fit's output")
    return seconds


def on_ray(settings: dict[str, list[str]], rounds: int) -> dict[str, float]:
    common = f"tokenizer.name={GPT2}", "execution.mode=ray"
    runs = race({name: shardmill(*each, *common) for name, each in settings.items()}, rounds)
    return {name: each.seconds for name, each in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet")
    parser.add_argument("--documents", nargs="+", choices=DOCUMENTS, default=list(DOCUMENTS))
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--ray", action="store_true", help="time the whole command on Ray, by the clock")
    options = parser.parse_args()
    keep_to_this_machine()
    for kind in options.documents:
        with tempfile.TemporaryDirectory() as folder:
            files = one_copy(options.corpus, kind, Path(folder))
            *_, tokens = measure([f"source.path={folder}"])  # This also loads the compiled code.
            for count in options.copies:
                print(f"{kind} documents, {count * tokens / 1e6:,.0f}M tokens", flush=True)
                settings = jobs(copies(files, count, Path(folder, str(count))), count * tokens)
                seconds = (on_ray if options.ray else inline)(settings, options.rounds)
                for name, base in BASELINES.items():
                    print(f"{name}: {seconds[name] / seconds[base]:.2f} times {base}", flush=True)


if __name__ == "__main__":
    main()

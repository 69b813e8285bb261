"""WARC to shards with recipe=crawl, beside FineWeb's pipeline in datatrove, in CPU time. Also its memory.

python -m benchmarks.crawl CORPUS --datatrove PYTHON --language-model lid.176.ftz [--only speed|memory]
"""

import argparse
import gzip
import json
import resource
import tempfile
from pathlib import Path

from benchmarks.commands import PEERS, Command, copies, keep_to_this_machine, measure, shardmill
from tests.support.material import GPT2, hub_file

COPIES = 10


def cpu_seconds(command: Command) -> tuple[float, int]:
    """Of the whole command and its child processes, from start to exit. Also return the documents kept."""
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        measure(command(output := Path(folder, "out")))
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if (manifest := output / "manifest.json").exists():
            kept = json.loads(manifest.read_bytes())["documents"]["kept"]
        else:
            kept = sum(index.stat().st_size // 8 for index in output.glob("tokens/*.index"))
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, kept


def ours(source: Path, *settings: str) -> Command:
    """Without MinHash, which in datatrove is a pipeline of its own."""
    recipe = "recipe=crawl", "dedup.mode=none", "execution.mode=inline"
    return shardmill(*recipe, f"source.path={source}", *settings)


def speed(files: list[Path], folder: Path, python: Path, model: Path) -> None:
    one, many = copies(files, 1, folder / "one"), copies(files, COPIES, folder / "many")
    megabytes = sum(len(gzip.decompress(file.read_bytes())) for file in files) / 1e6
    theirs = "source.transforms.extract.engine=trafilatura", f"source.transforms.language.model={model}"
    cpu_seconds(ours(files[0]))  # It fills the compile cache.
    commands: dict[str, tuple[Command, int]] = {
        "datatrove": (lambda out: [python, PEERS / "datatrove_crawl.py", one, out, hub_file(GPT2), model], 1),
        "shardmill, one copy": (ours(one), 1),
        f"shardmill, {COPIES} copies": (ours(many), COPIES),
        "with trafilatura and fastText": (ours(one, *theirs), 1),
    }
    rates = {}
    for name, (command, count) in commands.items():
        seconds, kept = cpu_seconds(command)
        rates[name] = count * megabytes / seconds
        print(
            f"{name:<30} {seconds:6.1f} s, {rates[name]:5.1f} MB/s, "
            f"{rates[name] / rates['datatrove']:4.1f} times datatrove, {kept:,} kept",
            flush=True,
        )


def memory(files: list[Path], folder: Path) -> None:
    """On Ray, with all the input in one file, which the workers share."""
    data = b"".join(file.read_bytes() for file in files)
    for count in (1, COPIES):
        (source := folder / f"{count}.warc.gz").write_bytes(data * count)
        run = measure(ours(source, "execution.mode=ray")(folder / f"out{count}"))
        print(f"one file of {source.stat().st_size / 1e6:4.0f} MB: {run}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with crawl/pages/*.warc.gz")
    parser.add_argument("--datatrove", type=Path, help="a Python that has datatrove[processing]")
    parser.add_argument("--language-model", type=Path, help="fastText's lid.176.ftz or lid.176.bin")
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    if options.only != "memory" and not (options.datatrove and options.language_model):
        parser.error("the speed is measured beside datatrove: give --datatrove and --language-model")
    keep_to_this_machine()
    files = sorted((options.corpus / "crawl/pages").glob("*.warc.gz"))
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "memory":
            speed(files, Path(folder), options.datatrove, options.language_model.resolve())
        if options.only != "speed":
            memory(files, Path(folder))


if __name__ == "__main__":
    main()

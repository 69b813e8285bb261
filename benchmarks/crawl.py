"""WARC to shards with recipe=crawl, beside FineWeb's pipeline in datatrove, in CPU time. Also its memory.

python -m benchmarks.crawl CORPUS --datatrove PYTHON --language-model lid.176.ftz [--copies 1 3]
python -m benchmarks.crawl CORPUS --memory
"""

import argparse
import gzip
import json
import resource
import tempfile
from pathlib import Path

from benchmarks.commands import PEERS, Command, copies, keep_to_this_machine, measure, shardmill
from tests.support.material import GPT2, hub_file

COPIES_FOR_SPEED = (1, 3)
COPIES_FOR_MEMORY = (1, 4, 40)
"""The last is a file of 1 GB, as large as one of Common Crawl's."""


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


def speed(files: list[Path], count: int, folder: Path, python: Path, model: Path) -> None:
    source = copies(files, count, folder / f"copies{count}")
    megabytes = count * sum(len(gzip.decompress(file.read_bytes())) for file in files) / 1e6
    commands: dict[str, Command] = {
        "datatrove": lambda out: [python, PEERS / "datatrove_crawl.py", source, out, hub_file(GPT2), model],
        "shardmill": ours(source),
    }
    if count == 1:  # It is nearly as slow as datatrove, so its start hardly counts.
        commands["with trafilatura and fastText"] = ours(
            source,
            "source.transforms.extract.engine=trafilatura",
            f"source.transforms.language.model={model}",
        )
    print(f"{megabytes:.0f} MB of HTML")
    seconds = {}
    for name, command in commands.items():
        seconds[name], kept = cpu_seconds(command)
        print(
            f"  {name:<30} {seconds[name]:6.1f} s, {megabytes / seconds[name]:5.1f} MB/s, "
            f"{seconds['datatrove'] / seconds[name]:4.1f} times datatrove, {kept:,} kept",
            flush=True,
        )


def memory(files: list[Path], count: int, folder: Path) -> None:
    """On Ray, with all the input in one file, which the workers share."""
    with (source := folder / "all.warc.gz").open("wb") as stream:
        stream.writelines(file.read_bytes() for file in files * count)
    run = measure(ours(source, "execution.mode=ray")(folder / f"out{count}"))
    print(f"one file of {source.stat().st_size / 1e6:5.0f} MB: {run}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with crawl/pages/*.warc.gz")
    parser.add_argument("--datatrove", type=Path, help="a Python that has datatrove[processing]")
    parser.add_argument("--language-model", type=Path, help="fastText's lid.176.ftz or lid.176.bin")
    parser.add_argument("--memory", action="store_true", help="measure the memory, and not the speed")
    parser.add_argument(
        "--copies", type=int, nargs="+", help="the sizes of the input, in copies of the pages"
    )
    options = parser.parse_args()
    if not (options.memory or (options.datatrove and options.language_model)):
        parser.error("the speed is measured beside datatrove: give --datatrove and --language-model")
    keep_to_this_machine()
    files = sorted((options.corpus / "crawl/pages").glob("*.warc.gz"))
    cpu_seconds(ours(min(files, key=lambda file: file.stat().st_size)))  # It fills the compile cache.
    with tempfile.TemporaryDirectory() as folder:
        for count in options.copies or (COPIES_FOR_MEMORY if options.memory else COPIES_FOR_SPEED):
            if options.memory:
                memory(files, count, Path(folder))
            else:
                speed(files, count, Path(folder), options.datatrove, options.language_model.resolve())


if __name__ == "__main__":
    main()

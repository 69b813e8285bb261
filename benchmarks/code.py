"""What `fim` and repositories cost an inline job on one thread, in CPU time, beside the plain job.

python -m benchmarks.code
"""

import argparse
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.job.steps import run
from prep.progress import Progress
from ray_jobs.config.compose import compose
from ray_jobs.runners import start_runner
from tests.support.material import vocabulary

ROUNDS = 3
FIM = "source.transforms.fim"
PLAIN = [f"{FIM}=null", "source.text_column=content"]
JOBS = {
    "plain": PLAIN,
    "fim": [],
    "plain, with a global shuffle": [*PLAIN, "shuffle.mode=global"],
    "repositories without holes": [f"{FIM}.repositories=true", f"{FIM}.rate=0"],
    "repositories with holes": [f"{FIM}.repositories=true"],
}


def write_installed_code(target: Path, most_bytes: int) -> None:
    """Take the installed packages' Python files, in random order. Each folder stands for a repository."""
    root, files, size = Path(sysconfig.get_path("purelib")), [], 0
    paths = sorted(root.rglob("*.py"))
    for path in (paths[at] for at in np.random.default_rng(0).permutation(len(paths))):
        content = path.read_text(errors="replace")
        files.append({"repo_name": str(path.parent.relative_to(root)), "path": path.name, "content": content})
        if (size := size + len(content)) >= most_bytes:
            break
    pq.write_table(pa.Table.from_pylist(files), target, row_group_size=500)
    print(f"{len(files):,} files, {size / 1e6:.0f} MB")


def measure(settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (job,) = compose([*settings, f"output.uri={folder}"])
        began = time.process_time()
        run(job.recipe, job.execution, start_runner, Progress())
        return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    most_bytes = parser.parse_args().megabytes * 10**6
    with tempfile.TemporaryDirectory() as folder:
        write_installed_code(source := Path(folder, "code.parquet"), most_bytes)
        common = ["recipe=code", f"source.path={source}", "execution.mode=inline", "execution.workers=1"]
        common += [f"tokenizer.name={vocabulary('qwen3')}", "tokenizer.eos=<|endoftext|>"]
        measure(common)  # The first job also imports and loads the compiled code.
        rounds = [[measure([*common, *settings]) for settings in JOBS.values()] for _ in range(ROUNDS)]
    seconds = np.median(rounds, axis=0)
    for name, each in zip(JOBS, seconds, strict=True):
        print(f"{name}: {each:.2f} s, {each / seconds[0]:.2f} times the plain job")


if __name__ == "__main__":
    main()

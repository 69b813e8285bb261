"""The scratch that `shardmill plan` estimates, against the peak that real jobs reach."""

import gzip
import re

import pytest

from prep.parts.workspace import Scratch, Workspace
from prep.shape import dedup, exchange, shuffle
from tests.support.inputs import COMPRESSORS, exhaustive, write
from tests.support.jobs import job_arguments, prepare, prose, shardmill, write_jsonl, write_parquet
from tests.support.material import GPT2

pytestmark = pytest.mark.slow

UNITS = {"B": 1, "bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
GLOBAL, DEDUP, MINHASH = "shuffle.mode=global", "dedup.mode=exact", "dedup.mode=minhash"
BEST_FIT = ("pack.mode=best_fit", "pack.length=512", "output.format=parquet")
MIXTURE = ("mixture.a.weight=1", "mixture.a.max_passes=9", "mixture.b.weight=2", "mixture.b.max_passes=9")
SMALL_BLOCKS = "source.block_bytes=40k"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("inputs"), prose(2000)
    tiny = [f"{number:x}" for number in range(8000)]
    lines = write_jsonl(folder / "prose.jsonl", texts).read_bytes()
    write(folder / "prose.jsonl.gz", gzip.compress(lines, 1))
    write(folder / "prose.jsonl.xz", COMPRESSORS["xz"](lines))
    write_parquet(folder / "prose.parquet", texts, row_group_size=100)
    write_parquet(folder / "one-group.parquet", texts)
    write_jsonl(folder / "one.jsonl", ["Only one."])
    write_jsonl(folder / "tiny.jsonl", tiny)
    write_jsonl(folder / "copies.jsonl", [text for text in texts[:200] for _ in range(10)])
    write_jsonl(folder / "halves.jsonl", [f"{number:0260}" for number in range(2000)])
    write_jsonl(folder / "ids.jsonl", [{"text": text, "id": text * 100} for text in tiny[:2000]])
    write_jsonl(folder / "names" / ("long" * 50) / f"{'name' * 50}.jsonl", tiny)
    write_jsonl(folder / "scores.jsonl", [{"text": text, "score": at % 50} for at, text in enumerate(texts)])
    return folder


@pytest.fixture
def ratio(inputs, tmp_path, monkeypatch):
    """Plan a job and run it. Scratch is measured before each removal."""
    peaks = []

    def measuring(remove):
        def measure(*arguments):
            files = (path for path in (tmp_path / "out/.scratch").rglob("[!.]*") if path.is_file())
            peaks.append(sum(path.stat().st_size for path in files))
            remove(*arguments)

        return measure

    def run(name, *overrides):
        arguments = job_arguments(inputs / name, tmp_path / "out", *overrides)[1:]
        if MIXTURE[0] in overrides:
            arguments[:1] = [f"mixture.{each}.path={inputs / name}" for each in "ab"]
        planned, made = shardmill("plan", *arguments), shardmill("prepare", *arguments)
        assert (planned.code, made.code) == (0, 0), made.err
        number, unit = re.search(r"([\d.]+) (\w+) of scratch", planned.out).groups()
        print(f"Estimated {number} {unit}, and stored {max(peaks):,} bytes:", name, *overrides)
        return float(number) * UNITS[unit] / max(peaks)

    monkeypatch.setattr(Scratch, "end", measuring(Scratch.end))
    monkeypatch.setattr(Workspace, "remove", measuring(Workspace.remove))
    return run


@pytest.mark.parametrize(
    "job",
    [
        ("prose.jsonl",),
        ("prose.jsonl", GLOBAL, "budget.tokens=1k"),
        ("prose.jsonl", "budget.tokens=1k"),
        ("prose.jsonl", SMALL_BLOCKS, "budget.tokens=100k", "execution.workers=1"),
        ("prose.jsonl.gz", SMALL_BLOCKS, "budget.tokens=1k", "execution.workers=1"),
        ("prose.jsonl", *MIXTURE, "budget.tokens=3M"),
        ("tiny.jsonl", GLOBAL, DEDUP, *BEST_FIT),
        ("ids.jsonl", DEDUP),
        ("prose.jsonl", MINHASH, "dedup.bands=100", "dedup.rows=2"),
        ("names", GLOBAL),
        ("scores.jsonl", GLOBAL, DEDUP, "output.format=text_parquet"),
        ("scores.jsonl", "source.filter.min.score=49", SMALL_BLOCKS, "budget.tokens=5k"),
        ("copies.jsonl", DEDUP, SMALL_BLOCKS, "budget.tokens=30k"),
        ("halves.jsonl", *BEST_FIT),
        ("scores.jsonl", "source.filter.min.score=49", "output.dropped=all"),
        ("one-group.parquet", "source.block_bytes=100k", "budget.tokens=1k", "execution.workers=4"),
        *(
            exhaustive(job)
            for job in [
                ("one.jsonl",),
                ("one.jsonl", GLOBAL, DEDUP, *BEST_FIT),
                ("one.jsonl", *BEST_FIT, "pack.length=1M"),
                ("prose.jsonl.xz",),
                ("tiny.jsonl", "output.format=text_jsonl", f"tokenizer.name={GPT2}"),
                ("prose.jsonl", *MIXTURE, "budget.tokens=1M", "output.format=text_jsonl"),
                ("prose.parquet", SMALL_BLOCKS, "shuffle.mode=block", "budget.train_tokens=200k"),
                ("prose.jsonl", SMALL_BLOCKS, "budget.tokens=1k"),
                ("prose.jsonl", "source.block_bytes=1k"),
                ("prose.jsonl", *BEST_FIT, "pack.length=8"),
                (
                    "prose.jsonl",
                    "pack.mode=concat",
                    "pack.length=64",
                    "split.mode=rows",
                    "split.fraction=0.2",
                ),
                ("prose.jsonl", *MIXTURE, GLOBAL, *BEST_FIT, "budget.tokens=1M", "split.mode=every_nth"),
                ("prose.jsonl", f"tokenizer.name={GPT2}", "output.shard_tokens=20k"),
                ("prose.jsonl", f"tokenizer.name={GPT2}", "unigram_counts.enabled=true"),
                ("prose.jsonl", GLOBAL, DEDUP, "output.dropped=sample"),
                ("scores.jsonl", "source.filter.min.score=25", GLOBAL, DEDUP, "output.dropped=all"),
                ("prose.jsonl", *MIXTURE, DEDUP, *BEST_FIT, "budget.tokens=1M", "output.dropped=all"),
                ("tiny.jsonl",),
                ("tiny.jsonl", DEDUP),
                ("tiny.jsonl", MINHASH),
                ("copies.jsonl", MINHASH, GLOBAL),
                ("prose.jsonl", MINHASH, *MIXTURE, "budget.tokens=600k", SMALL_BLOCKS),
                ("tiny.jsonl", *MIXTURE, "budget.tokens=200k"),
                ("ids.jsonl", GLOBAL, *BEST_FIT),
                ("copies.jsonl", DEDUP, *BEST_FIT),
                ("copies.jsonl", DEDUP, GLOBAL, "budget.tokens=1k"),
                ("scores.jsonl", "source.filter.min.score=49", GLOBAL, DEDUP),
            ]
        ),
    ],
    ids=" ".join,
)
def test_the_estimate_is_within_a_factor_of_two(ratio, job):
    assert 0.5 < ratio(*job) < 2


def test_several_rounds_of_the_exchange(ratio, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_PARTITIONS_IN_A_FILE", 2)
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_BUCKET", 50_000)
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 300)
    # Closer than a factor of two, which an estimate of a single round might meet.
    assert 0.8 < ratio("prose.jsonl", GLOBAL, DEDUP) < 1.25


def test_an_overwrite_needs_room_for_both_outputs(inputs, tmp_path):
    def plan(*overrides):
        arguments = job_arguments(
            inputs / "prose.jsonl", tmp_path / "out", "output.overwrite=true", *overrides
        )
        return shardmill("plan", *arguments[1:]).out

    assert "replaces" not in plan()
    prepare(inputs / "prose.jsonl", tmp_path / "out", "budget.tokens=500k")
    assert re.search(r"replaces +an output of 1(\.0\d)? MB, .* allow room for both", plan())
    assert "replaces" not in plan("budget.tokens=500k")

"""Text output in the hands of `datasets` and datatrove, on Ray, and after a kill."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import dying
from tests.support.jobs import (
    Output,
    job_arguments,
    prepare,
    prose,
    shardmill,
    shardmill_process,
    write_jsonl,
)
from tests.support.material import CACHE
from tests.support.text import TEXT_FORMATS, rows

TEXTS = [*prose(200), 'A "quoted"\\ line,\r\n\x1c\x85 and\u2028三.']
KINDS = [("text_jsonl", "zstd"), ("text_jsonl", "gzip"), ("text_jsonl", "none"), ("text_parquet", "zstd")]
DATATROVE = """
import json, sys
from datatrove.pipeline.readers import JsonlReader, ParquetReader

for folder in sys.argv[1:]:
    reader = (ParquetReader if "text_parquet" in folder else JsonlReader)(folder, glob_pattern="train_*")
    print(json.dumps([{"text": each.text, "id": each.id, **each.metadata} for each in reader()]))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    records = [{"text": text, "meta": {"score": at / 2}, "tags": ["a"] * at} for at, text in enumerate(TEXTS)]
    return write_jsonl(tmp_path_factory.mktemp("source") / "a.jsonl", records)


@pytest.fixture(scope="module")
def outputs(source, tmp_path_factory):
    settings = "split.mode=every_nth", "split.every=7", "output.shard_tokens=30k", "output.dropped=all"
    return [
        prepare(
            source,
            tmp_path_factory.mktemp(name),
            *settings,
            f"output.format={name}",
            f"output.compression={codec}",
        )
        for name, codec in KINDS
    ]


def test_datasets_reads_the_folder(outputs, tmp_path):
    import datasets

    for output in outputs:
        loaded = datasets.load_dataset(str(output.folder), cache_dir=tmp_path)
        assert {name: split.to_list() for name, split in loaded.items()} == {
            "train": rows(output),
            "validation": rows(output, "val"),
        }


def test_datatrove_reads_the_shards(outputs):
    if not (CACHE / "readers").exists():
        pytest.skip("the trainers' readers are absent: run `make test-tools`")
    command = [sys.executable, "-P", "-c", DATATROVE, *(output.folder for output in outputs)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(CACHE / "readers")}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    for output, line in zip(outputs, done.stdout.splitlines(), strict=True):
        read = json.loads(line)
        assert all(each.pop("file_path").startswith(str(output.folder)) for each in read)
        assert read == rows(output)


@pytest.fixture(params=TEXT_FORMATS)
def job(request, source, tmp_path):
    other = write_jsonl(
        tmp_path / "b.jsonl", [{"text": text, "meta": "other"} for text in prose(40, seed=1) * 2]
    )
    settings = (
        f"mixture.a.path={source} mixture.a.weight=2 mixture.b.path={other} mixture.b.weight=1 "
        "mixture.b.max_passes=9 shuffle.mode=global dedup.mode=exact split.mode=head split.val_tokens=3k "
        "budget.train_tokens=90k output.shard_tokens=30k source.block_bytes=20k"
    )
    return job_arguments("null", tmp_path / "out", f"output.format={request.param}", *settings.split())


@pytest.fixture
def inline(job, tmp_path):
    assert (result := shardmill(*job, f"output.uri={tmp_path}/inline")).code == 0, result.err
    return Output(tmp_path / "inline")


def test_ray_gives_the_inline_bytes(job, inline, tmp_path, cluster):
    for workers in (1, 2):
        folder = tmp_path / f"on-{workers}"
        result = cluster.shardmill(
            *job, "execution.mode=ray", f"execution.workers={workers}", f"output.uri={folder}"
        )
        assert result.code == 0, result.err
        assert Output(folder).hashes() == inline.hashes()
    assert shardmill("verify", folder).code == 0


def test_a_rerun_after_a_kill_and_damage_gives_the_same_bytes(job, inline, tmp_path):
    assert shardmill_process("plan", *job, command=dying.COMMAND).code < 0
    for part in sorted((tmp_path / "out").rglob("*.part"))[::2]:
        part.write_bytes(part.read_bytes()[:-9])
    assert shardmill(*job).code == 0
    assert Output(tmp_path / "out").hashes() == inline.hashes()

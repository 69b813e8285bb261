"""The exchange against a serial grouping."""

from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.parts.scratch import Scratch
from prep.parts.workspace import SharedStorageCheck, Workspace
from prep.progress import Progress
from prep.runner import ThreadRunner
from prep.shape.exchange import BUCKET, Exchange
from tests.support.jobs import job_arguments, prepare, prose, shardmill, write_jsonl


def load(work, rows):
    return pa.table({BUCKET: [row[0] for row in rows], "n": [row[1] for row in rows]}, SCHEMA)


SCHEMA = pa.schema({BUCKET: pa.int64(), "n": pa.int64()})


@settings(max_examples=40)
@given(st.integers(1, 30), st.lists(st.lists(st.integers(0, 99), max_size=12), max_size=5))
def test_each_bucket_gets_its_rows_in_order(tmp_path_factory, count, drawn):
    scratch = Scratch(str(tmp_path_factory.mktemp("scratch")), is_shared=False)
    work = Workspace("0" * 32, scratch, SharedStorageCheck({}), "uint16", ThreadRunner(1), Progress())
    items = [[(value % count, 100 * at + n) for n, value in enumerate(each)] for at, each in enumerate(drawn)]
    exchange = Exchange(work, "shuffle", "key", count)
    exchange.scatter(load, items[:2])
    exchange.scatter(load, items[2:])
    found = [
        (number, [n for table in bucket.read(work) for n in table["n"].to_pylist()])
        for buckets in exchange.buckets()
        for number, bucket in buckets.items()
    ]
    assert found == [(at, [n for rows in items for to, n in rows if to == at]) for at in range(count)]
    assert not list(Path(scratch.uri).rglob("*.rows"))


@pytest.mark.parametrize("setting", ["shuffle.mode=global", "dedup.mode=exact"])
def test_a_flipped_bit_in_its_files_is_noticed_and_they_are_made_again(tmp_path, monkeypatch, setting):
    def stop(*_):
        raise KeyboardInterrupt

    source = write_jsonl(tmp_path / "a.jsonl", prose(20, words=5) * 2)
    settings = [setting, "source.block_bytes=300", "execution.workers=1"]
    with monkeypatch.context() as patch:
        patch.setattr("prep.shape.shuffle.sort_bucket", stop)
        patch.setattr("prep.shape.matches.drop_copies", stop)
        assert shardmill(*job_arguments(source, tmp_path / "out", *settings)).code == 130
    for path in (tmp_path / "out").rglob("*.rows"):
        if data := bytearray(path.read_bytes()):
            data[-20] ^= 1
            path.write_bytes(data)
    resumed = prepare(source, tmp_path / "out", *settings)
    assert ".rows is damaged" in resumed.result.err
    assert resumed.hashes() == prepare(source, tmp_path / "fresh", *settings).hashes()

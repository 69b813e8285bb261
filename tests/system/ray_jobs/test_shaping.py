"""All ways of shaping at once: on Ray, after a kill, and after damage."""

import pytest

from tests.support import dying
from tests.support.jobs import Output, byte_tokenizer, prose, shardmill, shardmill_process, write_jsonl

MOMENTS = ("shuffle", "send keys", "match keys", "name originals", "drop copies", "shape", "pack", "plan")


@pytest.fixture
def job(tmp_path):
    texts = prose(300)
    sources = {"a": texts[:200] + texts[:20], "b": texts[180:] + [f"{text} more" for text in texts[:50]]}
    entries = [
        f"mixture.{name}.{key}"
        for name in sources
        for key in (
            f"path={write_jsonl(tmp_path / f'{name}.jsonl', sources[name])}",
            "weight=1",
            "max_passes=3",
        )
    ]
    settings = (
        "shuffle.mode=global dedup.mode=minhash split.mode=hash split.fraction=0.1 budget.train_tokens=90k "
        "pack.mode=best_fit pack.length=512 output.format=parquet output.shard_tokens=30k "
        "source.block_bytes=20k output.dropped=all"
    )
    return ["prepare", f"tokenizer.name={byte_tokenizer()}", *entries, *settings.split()]


@pytest.fixture
def inline(job, tmp_path):
    assert shardmill(*job, "execution.mode=inline", f"output.uri={tmp_path}/inline").code == 0
    return Output(tmp_path / "inline")


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_any_number_of_workers_gives_the_inline_bytes(job, inline, tmp_path, cluster, workers):
    result = cluster.shardmill(*job, f"execution.workers={workers}", f"output.uri={tmp_path}/out")
    assert result.code == 0, result.err
    assert Output(tmp_path / "out").hashes() == inline.hashes()
    assert inline.manifest["sources"]["b"]["documents"]["dropped"].keys() >= {"duplicate", "near_duplicate"}
    assert shardmill("verify", tmp_path / "out").code == 0


@pytest.mark.parametrize(
    ("moment", "is_damaged"),
    [*((moment, False) for moment in MOMENTS), ("drop copies", True), ("plan", True)],
)
def test_a_rerun_after_a_kill_gives_the_same_bytes(job, inline, tmp_path, moment, is_damaged):
    job += ["execution.mode=inline", f"output.uri={tmp_path}/out"]
    assert shardmill_process(moment, *job, command=dying.COMMAND).code < 0
    for part in (tmp_path / "out").rglob("*.part") if is_damaged else ():
        part.write_bytes(part.read_bytes()[:-9])
    assert shardmill(*job).code == 0
    assert Output(tmp_path / "out").hashes() == inline.hashes()
    assert Output(tmp_path / "out").run["parts_reused"]

"""One pool encodes all sources of a mixture."""

from unittest.mock import patch

import pytest

from prep.encode import step
from prep.runner import ThreadRunner
from tests.support.jobs import Output, byte_tokenizer, prose, shardmill, write_jsonl
from tests.support.skipping import check_skipping


@pytest.fixture
def mix(tmp_path):
    def run(folder, *settings, **texts):
        texts = {name: prose(25, seed, words=9) for seed, name in enumerate("abc")} | texts
        entries = [
            f"mixture.{name}.{key}"
            for name, each in texts.items()
            for key in (f"path={write_jsonl(tmp_path / f'{name}.jsonl', each)}", "weight=1")
        ]
        common = f"tokenizer.name={byte_tokenizer()} execution.mode=inline source.block_bytes=300"
        arguments = [*common.split(), "budget.tokens=1500", *entries, *settings]
        with patch.object(ThreadRunner, "pool", autospec=True, side_effect=ThreadRunner.pool) as pool:
            result = shardmill("prepare", *arguments, f"output.uri={tmp_path / folder}")
        return Output(tmp_path / folder, result), pool.call_count

    return run


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_skip_items(tmp_path, threads):
    check_skipping(ThreadRunner(threads), tmp_path, threads)


@pytest.mark.parametrize("setting", ["shuffle.mode=block", "shuffle.mode=global", "dedup.mode=exact"])
def test_one_pool_gives_the_bytes_of_a_pool_for_each_source(mix, setting):
    with patch.object(step, "load_engine", side_effect=step.load_engine) as load_engine:
        shared, pools = mix("shared", setting, "execution.workers=1")
    assert (shared.result.code, pools, load_engine.call_count) == (0, 1, 1)
    with patch.object(step.Encoder, "_sharing_a_pool_with", return_value=[]):
        apart, pools = mix("apart", setting, "execution.workers=1")
    assert (apart.hashes(), pools) == (shared.hashes(), 3)
    assert shared.run["parts_encoded"] == apart.run["parts_encoded"]


def test_a_source_that_needs_more_than_expected_goes_on_in_a_new_pool(mix):
    texts = ["the same text"] * 60 + prose(30, 7, words=9)
    output, pools = mix("out", "dedup.mode=exact", b=texts)
    counts = output.manifest["sources"]["b"]
    assert (counts["tokens"]["train"], counts["documents"]["dropped"]) == (500, {"duplicate": 59})
    assert pools > 1


def test_a_bad_record_beyond_a_budget_does_not_matter(mix):
    output, _ = mix("out", "dedup.mode=exact", a=[*(f"{n:099}" for n in range(5)), {"text": 5}, "more"])
    assert output.result.code == 0, output.result.err


@pytest.mark.parametrize(
    ("texts", "said"),
    [(["one", {"text": 5}, *prose(60, words=9)], "a.jsonl, line 2"), (["short"], "its share")],
)
def test_a_source_that_fails_the_job_does_so_before_the_later_ones_are_encoded(mix, texts, said):
    output, _ = mix("out", "execution.workers=1", a=texts)
    assert (output.result.code, said in output.result.err) == (2, True), output.result.err
    assert len(list(output.folder.rglob("*.part"))) == 1

"""`shardmill plan` against what the job then does."""

import json
import re

import pytest

from tests.support.jobs import job_arguments, prepare, prose, shardmill, write_jsonl


def plan(source, output, *overrides):
    result = shardmill("plan", *job_arguments(source, output, *overrides)[1:])
    assert result.code == 0, result.err
    return result


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", prose(500))


@pytest.mark.parametrize("name", ["raw", "parquet"])
def test_storage_is_that_of_the_format(source, tmp_path, name):
    planned = plan(source, tmp_path / "out", f"output.format={name}")
    kilobytes = float(re.search(r"storage +about ([\d.]+) kB", planned.out)[1])
    made = prepare(source, tmp_path / "out", f"output.format={name}")
    assert kilobytes * 1000 == pytest.approx((made.folder / made.names("train")[0]).stat().st_size, rel=0.1)


def test_storage_includes_the_mask(source, tmp_path):
    planned = plan(source, tmp_path / "out", "mask.enabled=true", "mask.size=8000", "budget.tokens=50k")
    # The only block is stored whole, with 181K tokens.
    assert "about 100 kB as uint16, 8 MB for the mask, and 8.39 MB of scratch" in planned.out


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["source.filter.min_characters=9k"], "No document of the sample is kept"),
        (["split.mode=head"], "left for train"),
        (["pack.mode=concat", "pack.length=1M"], "a row of 1,000,000"),
        (["budget.tokens=1B", "budget.on_short=fail"], "budget.tokens asks of it, which fails the job"),
        (["source.filter.min.text=1"], "500 records that cannot be read"),
    ],
)
def test_a_job_that_will_fail_gets_a_warning(source, tmp_path, overrides, said):
    assert said in plan(source, tmp_path / "out", *overrides).err
    assert shardmill(*job_arguments(source, tmp_path / "out", *overrides)).code == 2


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["pack.mode=best_fit", "pack.length=1024", "output.format=trl"],
        ["budget.tokens=1B", "budget.train_tokens=10k", "split.mode=every_nth", "split.every=7"],
        ["budget.tokens=10k", "budget.train_tokens=1B", "split.mode=hash", "split.fraction=0.3"],
        [
            "budget.tokens=10k",
            "split.mode=rows",
            "split.fraction=0.3",
            "pack.mode=concat",
            "pack.length=9",
        ],
    ],
)
def test_a_sound_job_gets_none(source, tmp_path, overrides):
    assert not plan(source, tmp_path / "out", *overrides).err


def test_a_padded_row_may_be_longer_than_the_input(source, tmp_path):
    planned = plan(source, tmp_path / "out", "pack.mode=best_fit", "pack.length=1M", "output.format=parquet")
    (warning,) = planned.err.splitlines()
    assert "attend to each other" in warning


def test_the_name_of_the_push_is_checked(source, tmp_path):
    result = shardmill("plan", *job_arguments(source, tmp_path / "out", "push.dataset=packed")[1:])
    assert (result.code, "OWNER/NAME" in result.err) == (2, True)


@pytest.mark.parametrize(
    "settings",
    [
        ("output.dropped=all", "source.filter.min_characters=350"),
        ("output.dropped=all", "source.filter.min_characters=350", "budget.tokens=80k"),
        ("output.dropped=all", "shuffle.mode=global", "budget.tokens=20k"),
        ("output.dropped=sample", "source.filter.max_tokens=300"),
    ],
    ids=" ".join,
)
def test_the_outputs_size_includes_the_dropped_records(source, tmp_path, settings):
    planned, without = (
        json.loads(plan(source, tmp_path / "out", "--json", *each).out)["output_bytes"]
        for each in (settings, settings[1:])
    )
    (file,) = (prepare(source, tmp_path / "out", *settings).folder / "dropped").iterdir()
    assert planned - without == pytest.approx(file.stat().st_size, rel=0.25)

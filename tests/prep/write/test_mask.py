"""The mask as part of a job."""

import numpy as np
import pytest

from prep.mask import build_mask
from tests.support import dying
from tests.support.jobs import (
    Output,
    job_arguments,
    prepare,
    prose,
    refusal,
    shardmill,
    shardmill_process,
    write_jsonl,
)
from tests.support.tiny_mask import mask_settings

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path):
    return mask_settings(tmp_path)


@pytest.fixture
def tokenizer(settings, tmp_path):
    return tmp_path / "tiny.model"


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", prose(100))


def test_the_mask_is_listed_and_is_the_same_alone_or_beside_shards(source, tokenizer, settings, tmp_path):
    beside = prepare(source, tmp_path / "beside", *settings)
    alone = ["prepare", "recipe=mask", *settings, f"output.uri={tmp_path}/alone", "execution.mode=inline"]
    assert shardmill("plan", *alone[1:]).code == shardmill(*alone).code == 0
    listed = {file["name"]: file for file in beside.manifest["files"]}["canonical_mask.npy"]
    assert (listed["split"], listed["tokens"]) == (None, None)
    assert listed in Output(tmp_path / "alone").manifest["files"]
    mask = np.load(tmp_path / "alone/canonical_mask.npy")
    assert mask.any()
    assert np.array_equal(mask, build_mask(tokenizer))
    assert shardmill("verify", tmp_path / "alone").code == 0
    assert "already done" in shardmill(*alone).err


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_built_mask_outlives_a_kill_unless_it_is_damaged(source, settings, tokenizer, tmp_path, is_damaged):
    job = job_arguments(source, tmp_path / "out", *settings)
    assert shardmill_process("write", *job, command=dying.COMMAND).code < 0
    (built,) = (tmp_path / "out/.scratch").rglob("*.npy")
    if is_damaged:
        built.write_bytes(built.read_bytes()[:-1] + b"\xff")
    before = built.stat().st_mtime_ns
    output = prepare(source, tmp_path / "out", *settings, "scratch.keep=true")
    assert (built.stat().st_mtime_ns != before) == ("is damaged" in output.result.err) == is_damaged
    assert np.array_equal(np.load(output.folder / "canonical_mask.npy"), build_mask(tokenizer))


def test_one_run_makes_both_a_damaged_part_and_a_damaged_mask_again(source, settings, tmp_path):
    job = [source, tmp_path / "out", *settings, "scratch.keep=true"]
    right = prepare(*job).manifest
    for path in [*tmp_path.rglob(".scratch/*/*.npy"), *tmp_path.rglob("*.part")]:
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    (tmp_path / "out/train_000.bin").unlink()
    output = prepare(*job)
    assert ".part is damaged" in output.result.err
    assert output.manifest == right


def test_a_tokenizer_without_a_mask_is_refused_before_any_work(source, tmp_path):
    said = refusal(
        source, tmp_path / "out", "tokenizer.name=FacebookAI/xlm-roberta-base", "mask.enabled=true"
    )
    assert "mask.enabled=false" in said
    assert not (tmp_path / "out").exists()

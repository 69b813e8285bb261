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


@pytest.fixture
def tokenizer(tmp_path):
    (path := tmp_path / "tiny.model").write_text("forgebpe v1\n259\n256 101 116\n257 256 97\n258 32 115\n")
    return path


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", prose(100))


@pytest.fixture
def settings(tokenizer):
    return [f"tokenizer.name={tokenizer}", "mask.enabled=true"]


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


def test_a_tokenizer_without_a_mask_is_refused_before_any_work(source, tmp_path):
    said = refusal(
        source, tmp_path / "out", "tokenizer.name=FacebookAI/xlm-roberta-base", "mask.enabled=true"
    )
    assert "mask.enabled=false" in said
    assert not (tmp_path / "out").exists()


def test_waiting_for_a_gpu_ends_and_fails_the_job(source, settings, tmp_path, cluster):
    job = job_arguments(source, tmp_path / "out", *settings, "execution.mode=ray", "mask.gpu_wait_seconds=1")
    result = cluster.shardmill(*job, "mask.device=gpu")
    assert (result.code, "No GPU came free for the mask in 1 s" in result.err) == (1, True)
    assert not (tmp_path / "out/manifest.json").exists()
    assert cluster.shardmill(*job, "mask.device=auto").code == 0


@pytest.mark.parametrize("mode", ["inline", "ray"])
def test_a_machine_without_a_gpu_says_so_at_once(source, settings, tmp_path, mode):
    job = job_arguments(source, tmp_path / "out", *settings, f"execution.mode={mode}", "mask.device=gpu")
    result = shardmill_process(*job, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.code, "mask.device=cpu" in result.err) == (2, True)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["inline", "ray"])
def test_a_machine_with_a_card_builds_on_it(source, settings, tokenizer, tmp_path, mode):
    job = job_arguments(source, tmp_path / "out", *settings, f"execution.mode={mode}", "mask.device=gpu")
    result = shardmill_process(*job)
    assert (result.code, "on the CPU" in result.err) == (0, False), result.err
    assert np.array_equal(np.load(tmp_path / "out/canonical_mask.npy"), build_mask(tokenizer))

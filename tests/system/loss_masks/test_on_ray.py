"""Conversations and plain text through every step at once, on Ray."""

from tests.support.jobs import Output, byte_tokenizer, shardmill
from tests.support.loss_masks import TOKENS, as_chat
from tests.system.loss_masks.test_travel import check, mixture_of, write_inputs

SHAPING = (
    "shuffle.mode=global dedup.mode=exact split.mode=hash split.fraction=0.1 pack.mode=best_fit "
    "pack.length=150 output.format=megatron_bridge output.shard_tokens=3000 source.block_bytes=5000"
)


def test_ray_gives_the_inline_bytes(tmp_path, cluster):
    sources = [*mixture_of(*write_inputs(tmp_path), 9000), *as_chat("mixture.talk")]
    job = ["prepare", f"tokenizer.name={byte_tokenizer()}", TOKENS, *sources, *SHAPING.split()]
    assert shardmill(*job, "execution.mode=inline", f"output.uri={tmp_path}/inline").code == 0
    result = cluster.shardmill(*job, "execution.workers=2", f"output.uri={tmp_path}/ray")
    assert result.code == 0, result.err
    assert Output(tmp_path / "ray").hashes() == Output(tmp_path / "inline").hashes()
    assert check(Output(tmp_path / "ray"))

"""Token shards as a source, with real parts: real vocabularies, Ray and S3."""

import json

import pytest

from tests.prep.encode.test_remix import BEST_FIT, assert_leads_to_the_text, content, with_own_tokenizer
from tests.support.jobs import Output, job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.material import vocabulary

TEXTS = [*prose(200), "  Spaces,\n\ttabs and 日本語 🦙 </s> ", " <|endoftext|>"]


@pytest.mark.parametrize("name", ["llama2", "tiktoken"])
def test_real_vocabularies_are_taken_over_and_decode_to_the_text(name, tiktoken_gpt2, tmp_path):
    tokenizer = f"tokenizer.name={tiktoken_gpt2 if name == 'tiktoken' else vocabulary(name)}"
    first = prepare(write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "first", tokenizer)
    assert content(with_own_tokenizer(first.folder, tmp_path / "copy")) == content(first)
    assert prepare(first.folder, tmp_path / "bytes", "source.decode=true").documents() == TEXTS


def test_a_remix_on_ray_gives_the_bytes_of_one_inline(cluster, tmp_path):
    packed = prepare(write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "packed", *BEST_FIT).folder
    flat = prepare(tmp_path / "in.jsonl", tmp_path / "flat", "output.shard_tokens=9000").folder
    sources = {"a.path": packed, "a.weight": 1, "b.path": f"{flat}/*.bin", "b.format": "raw", "b.weight": 1}
    job = (
        *(f"+mixture.{key}={value}" for key, value in sources.items()),
        "budget.tokens=90000",
        "source.block_bytes=20000",
    )
    result = cluster.shardmill(*job_arguments("null", tmp_path / "ray", *job, "execution.mode=ray"))
    assert result.code == 0, result.err
    assert Output(tmp_path / "ray").hashes() == prepare("null", tmp_path / "inline", *job).hashes()
    assert_leads_to_the_text(tmp_path / "ray")


def test_shards_in_a_bucket(s3, tmp_path):
    text, stored = write_jsonl(tmp_path / "in.jsonl", TEXTS), s3.new_folder()
    result = shardmill(
        *job_arguments(text, stored, "output.format=megatron", "output.shard_tokens=30000", "--json")
    )
    assert json.loads(result.out)["uri"] == stored
    assert prepare(stored, tmp_path / "ours").documents() == TEXTS
    assert prepare(f"{stored}/*.bin", tmp_path / "theirs", "source.format=megatron").documents() == TEXTS

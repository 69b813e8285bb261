"""What a newcomer types before reading the manual. Each gets the command that was meant."""

import pydoc

import pytest

import shardmill as package
from tests.support.jobs import byte_tokenizer, shardmill, write_jsonl


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("demo", "write recipe=demo."),
        ("corpus/", "write source.path=corpus/,"),
        ("source.path = a.jsonl", "Write source.path=VALUE, with no spaces."),
        ("source.path=a.jsonl b.jsonl", "'source.path=[A,B]'"),
        ("source.path=a.jsonl,b.jsonl", "put them in brackets"),
        ("source.path=HuggingFaceFW/fineweb", "set source.dataset instead"),
        ("source=a.jsonl", "such as source.path."),
        ("source.path=a.jsonl output=out", "such as output.uri."),
        ("source.path=a.jsonl tokenizer=gpt2", "such as tokenizer.name."),
        ("source.path=a.jsonl dedup=minhash", "such as dedup.mode."),
        ("source.path=a.jsonl train_tokenizer=bpe", "such as train_tokenizer.kind."),
        ("mixture.a.weight=1 mixture.a.filter=5", "such as mixture.a.filter."),
        ("source.path=a.jsonl output.path=out", "Did you mean output.uri?"),
        ("--config-dir mine recipe=blend", "DIR/recipe/NAME.yaml"),
    ],
)
def test_the_error_says_what_to_type(typed, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = shardmill("plan", *typed.split())
    assert result.code == 2
    assert remedy in result.err


def test_a_path_that_a_later_one_replaces_is_not_lost_in_silence(tmp_path):
    paths = [f"source.path={write_jsonl(tmp_path / name, ['Some text.'])}" for name in ("a.jsonl", "b.jsonl")]
    result = shardmill("plan", *paths, f"tokenizer.name={byte_tokenizer()}", "tokenizer.engine=reference")
    assert result.code == 0
    assert result.err.count("Only the last source.path applies") == 1


def test_help_works_without_torch(monkeypatch):
    monkeypatch.setattr(package, "_find_spec", lambda name: None)
    assert "Windows" not in dir(package)
    assert "prepare" in pydoc.render_doc(package)

"""The bytes per token that a job records. With the byte tokenizer, every true figure is 1."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.jobs import Output, byte_tokenizer, prepare, prose, shardmill, write_jsonl
from tests.support.material import GPT2, hub_file

SHORT = [f"{number:04}" for number in range(200)]
"""With a token before and after, a third of their tokens are frames."""


@pytest.fixture(autouse=True)
def _in_a_folder_with_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", SHORT * 2)
    write_jsonl(tmp_path / "b.jsonl", [f"b{text[1:]}" for text in SHORT[:20]])


def mix(tmp_path, *settings, a="a.jsonl"):
    sources = [f"mixture.a.path={a}", "mixture.a.weight=1", "mixture.b.path=b.jsonl", "mixture.b.weight=1"]
    common = [f"tokenizer.name={byte_tokenizer()}", "execution.mode=inline", "output.uri=mixed"]
    result = shardmill("prepare", *sources, *common, "mixture.b.max_passes=99", *settings)
    assert result.code == 0, result.err
    return Output(tmp_path / "mixed", result)


def figures(output):
    return {name: each["bytes_per_token"] for name, each in output.manifest["sources"].items()}


@pytest.mark.parametrize(
    "settings",
    [
        "dedup.mode=exact split.mode=hash split.fraction=0.2",
        "shuffle.mode=global pack.mode=concat pack.length=500",
        "pack.mode=best_fit pack.length=17 output.format=parquet",
        "output.format=text_jsonl",
    ],
)
def test_frames_repeats_duplicates_and_padding_do_not_count(tmp_path, settings):
    output = mix(tmp_path, "tokenizer.frame=both", "tokenizer.bos=2", "budget.tokens=1200", *settings.split())
    assert output.manifest["sources"]["b"]["repeated_tokens"]
    assert figures(output) == {"a": 1, "b": 1}
    assert output.manifest["tokenizer"]["bytes_per_token"] == 1


@pytest.mark.parametrize("decode", ["false", "true"])
def test_tokens_that_get_another_frame(tmp_path, decode):
    prepare("a.jsonl", "first")
    output = mix(
        tmp_path,
        "tokenizer.frame=both",
        "tokenizer.bos=2",
        "budget.tokens=1200",
        f"mixture.a.decode={decode}",
        a="first",
    )
    assert figures(output) == {"a": 1, "b": 1}


def test_conversations_have_no_frame(tmp_path):
    turns = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in SHORT]
    write_jsonl(tmp_path / "c.jsonl", [{"messages": each} for each in turns])
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    chat = "mixture.a.transforms.chat.template=t.jinja", "output.format=parquet"
    output = mix(tmp_path, *chat, "budget.tokens=1000", a="c.jsonl")
    plain = len("user:0000assistant:0000")
    assert figures(output) == {"a": round((plain + 2 * len("<|endoftext|>")) / (plain + 2), 4), "b": 1}


def test_every_job_shows_the_figure_of_the_library(tmp_path):
    texts, library = prose(20, words=3), Tokenizer.from_file(str(hub_file(GPT2)))
    write_jsonl(tmp_path / "b.jsonl", texts)
    right = round(len("".join(texts).encode()) / sum(len(library.encode(text)) for text in texts), 4)
    output = mix(tmp_path, f"tokenizer.name={GPT2}", "budget.tokens=800")
    assert output.manifest["sources"]["b"]["bytes_per_token"] == right
    assert json.loads(shardmill("inspect", "mixed", "--json").out)["sources"][1] == {
        "name": "b",
        "bytes_per_token": right,
    }
    assert f"{right:.2f} bytes per token" in output.result.out
    assert f">{right:.2f}<" in (output.folder / "report.html").read_text()


def test_the_output_verifies_and_is_found_done_and_needs_no_run_json():
    output = prepare("a.jsonl", "out")
    assert shardmill("verify", "out").code == 0
    assert "already done" in prepare("a.jsonl", "out").result.err
    (output.folder / "run.json").unlink()
    assert "1.00 bytes per token" in shardmill("inspect", "out").out

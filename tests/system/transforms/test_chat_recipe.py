"""`recipe=chat` on real conversations with a real tokenizer, against transformers, and on Ray."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from tests.support.chat_templates import reference_tokenizer, tokenizer_folder
from tests.support.jobs import Output, prepare, refusal
from tests.support.material import material

ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}


def records_of(path):
    text = gzip.decompress(path.read_bytes())
    return json.loads(text) if path.name.endswith(".json.gz") else list(map(json.loads, text.splitlines()))


def called(function):
    arguments = function["arguments"]
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"type": "function", "function": function | {"arguments": parsed}}


def for_transformers(record):
    """What a user would write for these files before calling `apply_chat_template`."""
    tools = record.get("tools") or []
    tools = json.loads(tools) if isinstance(tools, str) else tools
    tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    messages = record.get("messages") or record.get("traj") or []
    for each in record.get("conversations", ()):
        if each["from"] == "function_call":
            messages.append({"role": "assistant", "tool_calls": [{"function": json.loads(each["value"])}]})
        else:
            messages.append({"role": ROLES[each["from"]], "content": each["value"]})
    if not messages:
        prompt = record.get("prompt") or "\n".join(filter(None, [record["instruction"], record["input"]]))
        reply = record.get("output") or record.get("response") or record["completion"]
        for asked, answered in [*record.get("history", ()), (prompt, reply)]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            by_type = {kind: [] for kind in ("text", "reasoning", "tool_call")}
            for part in parts:
                by_type[part["type"]].append(part["value"])
            message["content"], message["reasoning_content"] = map("".join, list(by_type.values())[:2])
            message["tool_calls"] = [{"function": json.loads(each)} for each in by_type["tool_call"]]
        message["content"] = message.get("content") or ""
        message["tool_calls"] = [called(each["function"]) for each in message.get("tool_calls") or ()]
    return messages, tools or None


def test_every_shape_of_the_corpus_gives_the_ids_of_transformers(tmp_path):
    folder, reference = material("corpus/chat"), reference_tokenizer("qwen3")
    settings = "recipe=chat", f"tokenizer.name={tokenizer_folder('qwen3')}"
    assert "preference_orca.jsonl.gz, line 1: it is a preference pair" in refusal(
        folder, tmp_path / "out", *settings
    )
    output = prepare(folder, tmp_path / "out", *settings, "source.exclude=[preference_*]")
    assert output.manifest["documents"]["dropped"] == {"has_media": 5}

    records = {path.name: records_of(path) for path in folder.glob("*.gz")}
    rows, index = pq.read_table(output.folder / "train_000.parquet")["input_ids"], output.index()
    assert (
        len(rows)
        == len(index)
        == sum(map(len, records.values())) - len(records["preference_orca.jsonl.gz"]) - 5
    )
    for place, row in zip(index, rows, strict=True):
        if place["row"] % 4 and "reasoning" not in place["file"]:
            continue
        messages, tools = for_transformers(records[place["file"]][place["row"]])
        text = reference.apply_chat_template(messages, tools=tools, tokenize=False)
        if place["file"].startswith("prompt_completion"):  # Its replies end in control text.
            assert reference.convert_tokens_to_ids("<|endoftext|>") not in row.as_py()
            assert reference.backend_tokenizer.decode(row.as_py(), skip_special_tokens=False) == text
        else:
            assert row.as_py() == reference(text, add_special_tokens=False).input_ids, place


@pytest.mark.exhaustive
def test_ray_gives_the_inline_bytes(tmp_path, cluster):
    source = material("corpus/chat/sharegpt_glaive_en.json.gz")
    settings = "recipe=chat", f"tokenizer.name={tokenizer_folder('smollm2')}", "dedup.mode=minhash"
    settings += "source.transforms=[pii,chat]", "shuffle.mode=global", "output.dropped=all"
    inline = prepare(source, tmp_path / "inline", *settings)
    result = cluster.shardmill("prepare", f"source.path={source}", f"output.uri={tmp_path}/ray", *settings)
    assert result.code == 0, result.err
    assert Output(tmp_path / "ray").hashes() == inline.hashes()

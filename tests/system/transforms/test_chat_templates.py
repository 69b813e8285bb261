"""Every template that TRL ships, against transformers' text and the tags of TRL's copy for training."""

import copy
import re
from collections import Counter

import pytest

from prep.errors import UserError
from prep.transforms.chat.template import ChatTemplate, Unrenderable
from tests.support.chat_templates import (
    conversations,
    guessed_control_tokens,
    parts_of,
    pin_transformers_date,
    trl_templates,
    with_text_arguments,
)

VARIABLES = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
REFUSED = re.compile(r"(glm.*|deepseekv4_1.*|mistral_large_4|mistral_medium_3_5)(?<!_training)")
SAMPLE = [
    *("deepseekv3_v5", "gemma4_v5", "gemma4_v6", "glm4moe", "glm4moe_training", "laguna", "mistral_large_4"),
    *("mistral_large_4_training", "olmo3_instruct", "phi3", "qwen2_5_training", "qwen3_5_think", "smolvlm"),
]
CORPUS = {
    "messages_oasst_en.jsonl": 50,
    "messages_mtbench_5lang.jsonl": 50,
    "messages_gsm8k.jsonl": 100,
    "tools_retail.jsonl": 20,
    "tools_tau_airline.json": 40,
    "reasoning_cases.jsonl": 1,
}
"""Every so many conversations of each file."""

MADE_UP = [
    {
        "messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": text}] * 2,
        "tools": None,
    }
    for text in ("<think>\nHmm.\n</think>\n\nBecause.", "\n\nassistant\n", "Not <EOS> or <|user|>, but <")
]

# The known differences from TRL's tags, besides white space at the edges of a reply.
ONLY_THEIRS = {
    # The generation prompt ends with these, so the model never writes them.
    "nemotron": "<think>",
    "gemma4_v10": "<|channel>thought",
    # It follows the last reply's own end-of-turn token.
    "phi": "<EOS>",
}
THEIRS_LACK_REASONING = ("laguna", "laguna_v2", "qwen3_5_nothink")


def by_transformers(source, messages, tools):
    from transformers.utils.chat_template_utils import render_jinja_template

    pin_transformers_date(source)
    messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
    (text,), (spans,) = render_jinja_template(
        [messages], tools, chat_template=source, return_assistant_tokens_mask=True, **VARIABLES
    )
    return text, spans


def forms(messages):
    """Yield the messages as they are, and then as some templates need them."""
    filled = [{**each, "content": each.get("content") or ""} for each in messages]
    yield from (messages, filled, with_text_arguments(messages), with_text_arguments(filled))
    yield [each | {"content": [{"type": "text", "text": each["content"]}]} for each in filled]


def same_text(source, messages, tools, text):
    """Return the spans of the template's tags, if it gives this text."""
    for form in forms(copy.deepcopy(messages)):
        try:
            theirs, spans = by_transformers(source, form, tools)
        except Exception:
            continue
        if theirs == text:
            return spans
    return None


def runs(text, positions):
    marked = "".join(("" if at - 1 in positions else "\0") + text[at] for at in sorted(positions))
    return {run.strip() for run in marked.split("\0")} - {""}


def check_against_tags(name, result, spans, messages):
    data = result.text.encode()
    edges = [len(data[:offset].decode()) for offset in result.trained]
    ours = {at for start, stop in zip(edges[::2], edges[1::2], strict=True) for at in range(start, stop)}
    theirs = {at for start, stop in spans for at in range(start, stop)}
    known = {text for family, text in ONLY_THEIRS.items() if name.startswith(family)}
    assert runs(result.text, theirs - ours) <= known
    for run in runs(result.text, ours - theirs):
        assert name in THEIRS_LACK_REASONING, run
        reasoning = run.removeprefix("<think>").removesuffix("</think>").strip()
        assert reasoning in ["Hmm.", *(message.get("reasoning_content", "").strip() for message in messages)]


def check_by_content(result, messages):
    """This needs no tags, so it also covers the conversations for which TRL's copy gives another text."""
    parts = parts_of(result.text, result.trained)
    said = "\0".join(f"{m.get('content')}{m.get('tool_calls')}" for m in messages if m["role"] == "assistant")
    for message in messages:
        content = (message.get("content") or "").strip()
        is_trained = any(content in part for part in parts)
        if message["role"] != "assistant":
            assert not is_trained or len(content) < 30 or content in said
        elif not message.get("tool_calls") and "</think>" not in content:
            assert is_trained
    for part in parts:
        # Gemma 4 writes the text of a call after its result, and the next reply goes on in the same turn.
        assert re.search(r"[>\]]\Z", part) or "<|tool_response>" in result.text, part
        assert not re.match(
            r"(<\|im_start\|>|<\|start\|>|<\|turn>|<\|start_header_id\|>|<｜Assistant｜>)", part
        )


def outcome(name, thinning):
    """Return "refused" or "right", and how many conversations were compared with tags."""
    source = (trl_templates() / f"{name}.jinja").read_text()
    try:
        template = ChatTemplate(source, VARIABLES, guessed_control_tokens(source))
    except UserError as error:
        message = str(error)
    else:
        message = None
    assert bool(message) == bool(REFUSED.fullmatch(name)), message
    twin = trl_templates() / f"{name}_training.jinja"
    if message:
        assert "{% generation %}" in message
        assert twin.exists()
        return "refused", 0

    tagged = twin.read_text() if twin.exists() else source
    rendered = compared = 0
    records = [each for file, every in CORPUS.items() for each in conversations(file, every * thinning)]
    for record in [*records, *MADE_UP]:
        messages = [
            {key: value for key, value in each.items() if key != "loss"} for each in record["messages"]
        ]
        result = template.render(messages, record["tools"])
        if isinstance(result, Unrenderable):
            if result.reason == "control_text_changes_turns" and name.startswith("muse_spark"):
                continue  # It escapes some control text by itself, and leaves the rest.
            assert (
                {each["role"] for each in messages} != {"user", "assistant"}
                or any(each.keys() != {"role", "content"} for each in messages)
                or record["tools"]
            ), result
            continue
        rendered += 1
        assert same_text(source, messages, record["tools"], result.text) is not None
        check_by_content(result, messages)
        if spans := same_text(tagged, messages, record["tools"], result.text):
            check_against_tags(name, result, spans, messages)
            compared += 1
    assert rendered
    return "right", compared


@pytest.mark.parametrize("name", SAMPLE)
def test_a_template_is_right_or_refused(name):
    _, compared = outcome(name, thinning=3)
    assert compared or REFUSED.fullmatch(name) or name == "gemma4_v6"


@pytest.mark.exhaustive
def test_all_templates_are_right_or_refused():
    counts = Counter()
    for file in sorted(trl_templates().glob("*.jinja")):
        print(file.stem)
        verdict, compared = outcome(file.stem, thinning=1)
        counts["training" if file.stem.endswith("_training") else "stock", verdict, bool(compared)] += 1
    # The last of each key tells whether there were tags to compare with.
    assert counts == {
        ("stock", "right", True): 92,
        ("stock", "right", False): 2,
        ("stock", "refused", False): 14,
        ("training", "right", True): 94,
    }

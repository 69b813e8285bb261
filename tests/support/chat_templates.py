"""Real chat templates and conversations for tests and for benchmarks/chat.py."""

import copy
import gzip
import itertools
import json
import re
from functools import cache

import pytest

from prep.tokenizer.control import ControlTokens
from prep.transforms.chat.template import DEFAULT_DATE
from tests.support.material import CACHE, hub_file, material, vocabulary

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = {
    "smollm2": (SMOLLM2, None),
    "llama3": ("llama3", "llama3_2"),
    "qwen2.5": ("qwen2_5", None),
    "qwen3": ("qwen3", None),
    "gemma3": ("gemma3", None),
    "mistral": ("mistral_nemo", None),
    "deepseek": ("deepseek_v3", "deepseekv3_v4"),
    "gpt-oss": ("gptoss", "gptoss"),
}
"""The vocabulary, and TRL's copy of a template where its own is absent or writes no tool calls."""
WITH_TOOLS = ("llama3", "qwen2.5", "qwen3", "mistral", "deepseek", "gpt-oss")


def trl_templates():
    folder = CACHE / "readers/trl/chat_templates"
    if not folder.exists():
        pytest.skip("TRL is absent: run `make test-tools`")
    return folder


def tokenizer_folder(family):
    name = FAMILIES[family][0]
    if name != SMOLLM2:
        return vocabulary(name)
    hub_file(SMOLLM2, "tokenizer_config.json")
    return hub_file(SMOLLM2).parent


def template_file(family):
    name = FAMILIES[family][1]
    return name and trl_templates() / f"{name}.jinja"


def reference_tokenizer(family):
    """Read tokenizer.json as it is: the class that a config names may build another pipeline."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder(family))
    if file := template_file(family):
        tokenizer.chat_template = file.read_text()
    return tokenizer


def pin_transformers_date(source):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    _compile_jinja_template(source).environment.globals["strftime_now"] = DEFAULT_DATE.strftime


def control_tokens(special, other=()):
    return ControlTokens({text: id_ for id_, text in enumerate([*special, *other])}, frozenset(special))


def guessed_control_tokens(source):
    """Stand in for the vocabulary of a template, by what looks like a token in its text."""
    shapes = r"""<[|｜][^<>\s'"]+?[|｜]>|<\|\w+>|<\w+\|>"""
    shapes += r"""|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</?s>|</?assistant>"""
    roles = ["<|system|>", "<|user|>", "<|assistant|>"]
    special = sorted({"<BOS>", "<EOS>", *roles, *re.findall(shapes, source)})
    return control_tokens(special, [f"<{end}{name}>" for name in ("think", "tool_call") for end in ("", "/")])


@cache
def _records(name):
    with gzip.open(material(f"corpus/chat/{name}.gz"), "rt") as file:
        return json.load(file) if name.endswith(".json") else [json.loads(line) for line in file]


def conversations(name, every=1):
    """Return records of the corpus with `messages` and `tools`, in the form that transformers documents."""
    records = []
    for record in copy.deepcopy(_records(name)[::every]):
        messages = record.get("messages") or record["traj"]
        ids = {}
        for message in messages:
            for call in message.get("tool_calls") or ():
                if isinstance(arguments := call["function"]["arguments"], str):
                    call["function"]["arguments"] = json.loads(arguments)
                # Mistral takes only ids of nine characters.
                call["id"] = ids.setdefault(call.get("id"), f"call{len(ids):05}")
            if "tool_call_id" in message:
                message["tool_call_id"] = ids.get(message["tool_call_id"], "call99999")
        if all(isinstance(message.get("content") or "", str) for message in messages):
            records.append({"messages": messages, "tools": record.get("tools")})
    return records


def with_text_arguments(messages):
    """DeepSeek's templates fail on arguments that are not a string."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls") or ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages


def parts_of(text, offsets):
    data = text.encode()
    return [data[start:stop].decode() for start, stop in zip(offsets[::2], offsets[1::2], strict=True)]


def fit_for(family, records):
    """Leave out what a family's template rejects or omits, and give arguments as text where it needs that."""
    fitted = []
    for record in records:
        messages = record["messages"]
        if family == "mistral":
            messages = [message for message in messages if message["role"] != "system"]
        if family == "deepseek":
            record, messages = record | {"tools": None}, with_text_arguments(messages)
        if family in ("deepseek", "qwen3"):  # In transformers, these fail on a call that has no content.
            messages = [message | {"content": message.get("content") or ""} for message in messages]
        if family == "gemma3" and any(a["role"] == b["role"] for a, b in itertools.pairwise(messages)):
            continue
        if family in ("llama3", "gpt-oss") and any(
            len(each.get("tool_calls") or ()) > 1 for each in messages
        ):
            continue
        fitted.append(record | {"messages": messages})
    return fitted

"""With real templates: the messages of a stored conversation, and the frames that OLMo-core can read."""

import re
from dataclasses import replace

import numpy as np
import orjson
import pyarrow as pa
import pytest

from prep.recipe import TokenizerSettings
from prep.tokenizer.resolve import resolve_tokenizer
from prep.transforms.chat.origin import CONFIG
from prep.transforms.chat.stored import StoredTemplate
from tests.support.chat_templates import FAMILIES, template_file, tokenizer_folder
from tests.support.jobs import prepare, refusal
from tests.support.loss_masks import write_conversations

SAID = ["Where is Lima", "It is in Peru", "And Quito", "That is in Ecuador"]
MESSAGES = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(SAID)]


def families(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.exhaustive) for name in FAMILIES]


@pytest.mark.parametrize("family", families("smollm2", "deepseek"))
def test_the_messages_are_found_again_in_the_rendered_text(family):
    tokenizer = resolve_tokenizer(TokenizerSettings(str(tokenizer_folder(family))))
    if file := template_file(family):
        config = orjson.loads(tokenizer.files[CONFIG]) | {"chat_template": file.read_text()}
        tokenizer = replace(tokenizer, files={CONFIG: orjson.dumps(config)})
    stored = StoredTemplate.of(tokenizer)
    headers = stored.headers()
    assert (headers.keeps_system, headers.keeps_tools) == (
        family == "gemma3",
        family in ("llama3", "mistral"),
    )
    system = [] if family in ("gemma3", "mistral") else [{"role": "system", "content": "Be brief"}]
    texts = pa.array([stored.template.render(system + MESSAGES).text] * 2, pa.large_string())
    said, plain_text = headers.said_in(texts, np.array([True, False])).to_pylist()
    assert re.findall(r"\w+", said) == " ".join(SAID).split()
    assert plain_text == texts[1].as_py()


@pytest.mark.parametrize(
    ("family", "remedy"),
    [
        ("smollm2", "tokenizer.frame=both"),
        pytest.param("mistral", "tokenizer.frame=both", marks=pytest.mark.exhaustive),
        pytest.param("qwen3", "tokenizer.eos='<|endoftext|>'", marks=pytest.mark.exhaustive),
    ],
)
def test_olmo_is_refused_at_once_with_a_remedy_that_works(family, remedy, tmp_path):
    talks = write_conversations(tmp_path / "talks.jsonl", [MESSAGES[:2]] * 3)
    job = talks, tmp_path / "out", "recipe=chat", f"tokenizer.name={tokenizer_folder(family)}"
    assert f"Set {remedy}" in refusal(*job, "output.format=olmo")
    assert not (tmp_path / "out").exists()
    assert prepare(*job, "output.format=olmo", remedy).manifest["documents"]["kept"] == 3

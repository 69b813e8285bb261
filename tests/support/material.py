"""Test material that a clone does not hold: a corpus of real text, and real vocabularies."""

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
GPT2 = "openai-community/gpt2"

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="there is no torch: run `make test-tools`")


def material(name):
    """Return a path in the folder that SHARDMILL_TEST_DATA names, or skip the test."""
    folder = os.environ.get("SHARDMILL_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"SHARDMILL_TEST_DATA names no folder that holds {name}")
    return Path(folder).resolve() / name


def vocabulary(name):
    """Return the folder of a gated tokenizer (gemma3, llama2, llama3, qwen3, gpt4o), or skip the test."""
    folder = CACHE / "vocabularies" / name
    if not (folder / "tokenizer.json").exists():
        pytest.skip(f"the {name} vocabulary is absent: run `make vocabularies`")
    return folder


def hub_file(repository, name="tokenizer.json"):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def write_whole(path, data):
    """Another process of the tests may be reading the same path."""
    (unfinished := path.with_name(f"{path.name}.{os.getpid()}")).write_bytes(data)
    unfinished.replace(path)


def seed_tiktoken_cache():
    """Give tiktoken GPT-2's files from the Hub, which are byte for byte those that it would download."""
    folder = CACHE / "tiktoken"
    folder.mkdir(parents=True, exist_ok=True)
    for theirs, ours in {"vocab.bpe": "merges.txt", "encoder.json": "vocab.json"}.items():
        url = f"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/{theirs}"
        target = folder / hashlib.sha1(url.encode()).hexdigest()
        if not target.exists():
            write_whole(target, hub_file(GPT2, ours).read_bytes())
    os.environ["TIKTOKEN_CACHE_DIR"] = str(folder)

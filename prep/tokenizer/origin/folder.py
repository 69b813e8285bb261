"""A tokenizer in Hugging Face's files: read as it is if it has a `tokenizer.json`, else converted first."""

import tempfile
from pathlib import Path
from typing import Any

from prep.errors import UserError
from prep.tokenizer.origin.config import Config
from prep.tokenizer.origin.json_file import read_bytes
from prep.tokenizer.origin.tokenizer_json import TokenizerJson

TOKENIZER_JSON = "tokenizer.json"
VOCABULARY_FILES = ("*vocab*.json", "*vocab*.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken")
CODE_FILES = ("*.py",)


def read_file(path: Path) -> tuple[TokenizerJson, Config]:
    config = Config.read(path.parent)
    return TokenizerJson.read(path).with_tokens(config.declared_tokens()), config


def read_folder(folder: Path, name: str, *, trust_remote_code: bool) -> tuple[TokenizerJson, Config]:
    if (folder / TOKENIZER_JSON).is_file():
        return read_file(folder / TOKENIZER_JSON)
    converted = _load_with_transformers(folder, name, trust_remote_code)
    if not getattr(converted, "is_fast", False):
        raise UserError(
            f"tokenizer.name: {name} loads as {type(converted).__name__}, which is written in Python and "
            "yields no tokenizer.json. Name a version of it that has one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        converted.save_pretrained(scratch)
        tokenizer, config = read_file(Path(scratch) / TOKENIZER_JSON)
    if tokenizer.id_limit <= len(tokenizer.added_ids):  # What transformers makes of files that it misses.
        raise UserError(
            f"tokenizer.name: {type(converted).__name__} finds no vocabulary in {name}. "
            "Add the missing files, or name a version that has a tokenizer.json."
        )
    return tokenizer, Config(config.options, Config.read(folder).model)


def _load_with_transformers(folder: Path, name: str, trust_remote_code: bool) -> Any:
    for model in sorted(folder.glob("*.model")):
        if model.is_file() and read_bytes(model).startswith(b"forgebpe"):
            raise UserError(f"tokenizer.name: a forgebpe model is named by its file. Did you mean {model}?")
    config = Config.read(folder)
    if config.needs_own_code and not trust_remote_code:
        raise UserError(
            f"tokenizer.name: {name} has no tokenizer.json, and needs its own Python code to make one. "
            "If you have read that code and trust it, set tokenizer.trust_remote_code=true."
        )
    if not config.needs_own_code and not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        inside = [path.parent for path in sorted(folder.glob(f"*/{TOKENIZER_JSON}"))]
        raise UserError(
            f"tokenizer.name: {name} holds no tokenizer.json and no vocabulary to make one from. "
            + (f"Did you mean {inside[0]}?" if inside else "Name a folder or repository that does.")
        )

    from transformers import AutoTokenizer  # Takes seconds, so an ordinary run does without.

    names_no_class = not (config.options.get("tokenizer_class") or config.model or config.needs_own_code)
    bare_gpt2 = names_no_class and (folder / "merges.txt").is_file()
    try:
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, tokenizer_type="gpt2" if bare_gpt2 else None
        )
    except Exception as error:  # Converters and remote code raise what they like.
        advice = "pip install sentencepiece" if any(folder.glob("*.model")) else "Check its files"
        raise UserError(
            f"tokenizer.name: {name} has no tokenizer.json, and transformers could not make one: "
            f"{' '.join(str(error).split())}\n{advice}, or name a version that has a tokenizer.json."
        ) from error

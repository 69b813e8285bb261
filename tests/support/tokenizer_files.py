"""A tokenizer of a few words, written as the files that a model's repository holds."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ("[UNK]", "one", "two", "three")


def small_tokenizer(*special, words=WORDS):
    """The words have the ids 0 to 3, and the special tokens those after."""
    ids = words if isinstance(words, dict) else {word: id_ for id_, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(ids, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def tokenizer_files(tokenizer, **configs):
    """Return the files by name; `config={...}` becomes `config.json`."""
    files = {f"{name}.json": json.dumps(content).encode() for name, content in configs.items()}
    return files | {"tokenizer.json": tokenizer.to_str(pretty=True).encode()}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder

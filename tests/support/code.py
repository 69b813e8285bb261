"""Real code to test on, and what a job with `fim` must make of it, worked out without the product."""

import json
import sysconfig
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
DEEPSEEK = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")
ADD_STARCODERS = f"tokenizer.add_tokens=[{','.join(STARCODER)},<repo_name>,<file_sep>]"
PACKAGES = ("asyncio", "email", "json", "logging", "urllib", "xml")


@cache
def library_files(characters=600):
    """The starts of files of Python's own library. Each package stands for a repository."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [
        {
            "repo_name": name,
            "path": str(path.relative_to(root / name)),
            "content": path.read_text()[:characters],
        }
        for name in PACKAGES
        for path in sorted((root / name).rglob("*.py"))
    ]
    return [*{each["content"]: each for each in files if each["content"].strip()}.values()]


def documents_of(output, split="train"):
    """Return the ids of each document, by the index's row for it."""
    tokens, rows = output.tokens(split), [row for row in output.index() if row["split"] == split]
    return [(row, tokens[row["offset"] : row["offset"] + row["tokens"]]) for row in rows]


class Oracle:
    """The output's own tokenizer, in the `tokenizers` library, and a copy of it that has no added tokens."""

    def __init__(self, folder):
        definition = json.loads((folder / "tokenizer/tokenizer.json").read_bytes())
        self.control = {each["content"]: each["id"] for each in definition["added_tokens"]}
        self.plain = Tokenizer.from_str(json.dumps(definition | {"added_tokens": []}))

    def encode(self, *pieces):
        """A piece in a tuple is a control token. Any other is plain text, and is tokenized by itself."""
        return [
            id_
            for piece in pieces
            for id_ in (
                [self.control[piece[0]]]
                if isinstance(piece, tuple)
                else self.plain.encode(piece, add_special_tokens=False).ids
            )
        ]

    def between(self, ids, start, stop=None):
        """Decode the ids from after one control token up to another, or to the end."""
        ids = ids[ids.index(self.control[start]) + 1 :]
        return self.plain.decode(ids[: ids.index(self.control[stop])] if stop else ids)

    def order_of(self, ids, text, tokens):
        """Say how the ids arrange the text: whole, psm or spm. Fail if they are no arrangement of it."""
        pre, suf, mid = tokens
        if ids == self.encode(text):
            return "whole"
        prefix, suffix = self.between(ids, pre, suf), self.between(ids, suf, mid)
        rest = text[len(prefix) : len(text) - len(suffix)]
        assert prefix + rest + suffix == text
        if ids == self.encode((pre,), prefix, (suf,), suffix, (mid,), rest):
            return "psm"
        head = self.encode((pre,), (suf,), suffix, (mid,))
        assert ids[: len(head)] == head
        tail = ids[len(head) :]
        prefixes = {self.plain.decode(tail[:count]) for count in range(len(tail) + 1)}
        assert any(tail == self.encode(each, rest[len(each) :]) for each in prefixes if rest.startswith(each))
        return "spm"

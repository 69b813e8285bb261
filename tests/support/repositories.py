"""Jobs that join repositories with the byte tokenizer, and the documents that they must give."""

import random
from itertools import groupby

import numpy as np

from tests.support.code import ADD_STARCODERS, STARCODER, library_files
from tests.support.jobs import END, write_jsonl

FIM = "source.transforms.fim"
WITH_HOLES = ("recipe=code", ADD_STARCODERS, f"{FIM}.repositories=true")
REPOSITORIES = (*WITH_HOLES, f"{FIM}.rate=0")
CONTROL = dict(enumerate(["", *STARCODER, "<repo_name>", "<file_sep>"], start=END))
FILES = library_files(200)


def documents_of(output, split="train"):
    """Decode the byte tokenizer's ids. A control token stands in braces, so that its text differs from it."""
    tokens = np.array(output.tokens(split), np.int64)
    return [
        b"".join(bytes([id_]) if id_ < END else b"{%s}" % CONTROL[id_].encode() for id_ in ids[:-1]).decode()
        for ids in (each.tolist() for each in np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1])
    ]


def expected(files):
    in_order = sorted(files, key=lambda file: (file["repo_name"], file["path"]))
    return [
        f"{{<repo_name>}}{name}" + "".join(f"{{<file_sep>}}{each['path']}\n{each['content']}" for each in its)
        for name, its in groupby(in_order, key=lambda file: file["repo_name"])
    ]


def scattered(folder, files, seed=0):
    files = random.Random(seed).sample(files, len(files))
    for number in range(3):
        write_jsonl(folder / f"{number}.jsonl", files[number::3])
    return folder

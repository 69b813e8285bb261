"""Conversations whose ids and loss masks a test can work out by itself, and a reader of every format of them.

A document is a tuple of (id, is trained) pairs.
"""

import csv
import gzip
import random
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq

from tests.support.jobs import END, sha256, write_jsonl
from tests.support.material import CACHE, write_whole

FORMATS = ("parquet", "trl", "olmo", "megatron_bridge")
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ROLES, END_OF_TURN = {"user": END + 1, "assistant": END + 2}, END + 3
TOKENS = "tokenizer.add_tokens=['<|user|>','<|assistant|>','<|end|>']"


def as_chat(group="source", template=TEMPLATE):
    """Return the settings that make a source's records conversations."""
    path = CACHE / f"template-{sha256(template.encode())[:12]}.jinja"
    if not path.exists() or path.read_text() != template:
        write_whole(path, template.encode())
    recipe = ["recipe=chat"] if group == "source" else []
    return [*recipe, f"{group}.transforms.chat.template={path}"]


def conversations(count, seed=0, longest=12):
    chance = random.Random(seed)

    def message(role, start=""):
        return {
            "role": role,
            "content": start + "".join(chance.choices("abcdé", k=chance.randint(1, longest))),
        }

    return [
        [
            each
            for _ in range(chance.randint(1, 3))
            for each in (message("user", f"{seed}.{number}:"), message("assistant"))
        ]
        for number in range(count)
    ]


def write_conversations(path, talks):
    return write_jsonl(path, [{"messages": messages} for messages in talks])


def of_conversation(messages):
    pairs = []
    for message in messages:
        is_reply = message["role"] == "assistant"
        pairs.append((ROLES[message["role"]], False))
        pairs += [(id_, is_reply) for id_ in (*message["content"].encode(), END_OF_TURN)]
        pairs.append((ord("\n"), False))
    return tuple(pairs)


def of_text(text):
    return tuple((id_, True) for id_ in (*text.encode(), END))


def is_conversation(document):
    return document[0][0] == ROLES["user"]


def as_stored(document, format_name):
    """Apply the two changes that formats make."""
    if format_name == "olmo" and is_conversation(document) and document[-1][0] != END:
        return (*document, (END, False))
    return ((document[0][0], False), *document[1:]) if format_name == "megatron_bridge" else document


def stored_rows(output, split="train"):
    """Return each row as a list of its documents, read without shardmill's help."""
    read = {"parquet": _parquet, "trl": _trl, "olmo": _olmo, "megatron_bridge": _bridge}
    name = output.manifest["recipe"]["output"]["format"]
    rows = (row for shard in output.names(split) for row in read[name](output.folder / shard))
    return [[tuple(pairs[a:b]) for a, b in pairwise([*starts, len(pairs)])] for pairs, starts in rows]


def stored_documents(output, split="train"):
    return [document for row in stored_rows(output, split) for document in row]


def _labelled(row):
    assert all(label in (id_, -100) for id_, label in zip(row["input_ids"], row["labels"], strict=True))
    return [(id_, label != -100) for id_, label in zip(row["input_ids"], row["labels"], strict=True)]


def _parquet(path):
    for row in pq.read_table(path).to_pylist():
        pairs, length = _labelled(row), sum(row["attention_mask"])
        assert not any(is_trained for _, is_trained in pairs[length:])
        yield pairs[:length], [at for at, n in enumerate(row.get("position_ids", [0])[:length]) if n == 0]


def _trl(path):
    for row in pq.read_table(path).to_pylist():
        yield _labelled(row), np.cumsum([0, *row.get("seq_lengths", [])[:-1]]).tolist()


def _bridge(path):
    for row in pq.read_table(path).to_pylist():
        assert not any(row["loss_mask"][start - 1] for start in row["seq_start_id"])
        loss_mask = map(bool, [0, *row["loss_mask"][:-1]])
        yield list(zip(row["input_ids"], loss_mask, strict=True)), row["seq_start_id"]


def _olmo(path):
    ids = np.fromfile(path, np.uint16).tolist()
    loss_mask = np.fromfile(path.with_name(path.name.replace("token_ids", "labels_mask")), np.bool_).tolist()
    pairs = list(zip(ids, loss_mask, strict=True))
    with gzip.open(path.with_suffix(".csv.gz"), "rt") as table:
        for start, stop, *_ in csv.reader(table):
            yield pairs[int(start) : int(stop)], [0]

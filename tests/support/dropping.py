"""A corpus and transforms that drop records at every step, with what must become of each record."""

import json

import pyarrow.parquet as pq

import shardmill
from tests.support.api import job_keys
from tests.support.jobs import Output, prose

UNREADABLE = '{"text": "cut off'
STEPS = {
    "filter": {"min": {"score": 1}, "min_characters": 8, "max_tokens": 150},
    "normalize": {"white_space": True},
    "on_error": "skip",
    "block_bytes": 3000,
}


def unwrap(record):
    text = record["text"].removeprefix("<p>")
    return shardmill.Drop("empty") if "hollow" in text else text


def sign(record):
    return shardmill.Drop("empty") if "void" in record["text"] else record["text"] + "  é"


def write_source(path, count=160, seed=0):
    """Return a source's keys, and for each row its id, its fate before de-duplication, and its texts.

    A fate is a step and a reason, or None. The texts are those that enter each step that the record reaches.
    """
    texts, lines, rows = prose(count, seed=seed, words=12), [], {}
    special = {1: "hollow", 3: "void", 5: "ab", 7: "long " * 40, 9: f"A  copy of {seed}.", 10: "  x      "}
    for row in range(count):
        text, score = special.get(row % 17, texts[row]), int(row % 17 != 12)
        record = {"id": f"{path.stem}-{row}", "text": f"<p>{text}", "score": score}
        lines.append({14: UNREADABLE, 15: ""}.get(row % 17, json.dumps(record)))
        if lines[-1] == UNREADABLE:
            rows[row] = None, ("read", "invalid_json"), {"read": None}
        elif lines[-1]:
            rows[row] = record["id"], *_serially(text, score)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return {"path": path, "transforms": {"unwrap": unwrap, "sign": sign}, **STEPS}, rows


def _serially(text, score):
    normal = " ".join(f"{text} é".split())
    steps = [
        ("read", f"<p>{text}", None),
        ("filter.columns", f"<p>{text}", not score and "score_too_low"),
        ("unwrap", f"<p>{text}", "hollow" in text and "empty"),
        ("sign", text, "void" in text and "empty"),
        ("filter.text", f"{text}  é", len(text) + 3 < 8 and "too_short"),
        ("normalize", f"{text}  é", None),
        ("filter.normalized", normal, len(normal) < 8 and "too_short"),
        ("tokenize", normal, len(normal.encode()) + 1 > 150 and "too_many_tokens"),
    ]
    entered = {}
    for step, its_text, reason in steps:
        entered[step] = its_text
        if reason:
            return (step, reason), entered
    return None, entered | dict.fromkeys(("dedup", "budget", "pack"), normal)


def run(folder, **keys):
    shardmill.prepare(**job_keys(folder, **keys))
    return Output(folder)


def listed(output):
    return pq.read_table(output.folder / "dropped").to_pylist()

"""Fuzz the readers. Not part of the test suite: keep what it finds in tests/prep/sources/test_fuzz_finds.py.

    python -m tests.fuzz.readers [--seconds 60] [--seed 0] [--forms a.csv ...]

Each case is a valid file, mutated. It must give records or a `UserError`, the same for any size of block
and of read, and where Python's own parser takes the file, the same texts as that.
"""

import argparse
import contextlib
import csv
import gzip
import json
import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from prep.errors import UserError
from tests.support import serial_readers, warcs
from tests.support.inputs import (
    COMPRESSORS,
    FORMS,
    TEXT_FORMS,
    read_records,
    small_reads,
    table_of,
    write_anew,
)

WORDS = ["a", "text", "é", "😀", " ", "\n", "\r", "\r\n", '"', "\\", ",", "\t", ";", "]", "{", "\0", "NaN"]
INSERTS = [
    word.encode() for word in [*WORDS, '""', "}", "[", "\\ud800", "\\udc00", "\ufeff", "<|endoftext|>"]
]
INSERTS += [b"\xff", b"\xff\xfe", b"\xc3", b"\xff\xff\xff\x7f", b"null"]

PAGE_FORMS = {
    "a.warc": lambda texts: b"".join(responses(texts)),
    "a.warc.gz": lambda texts: warcs.by_record(responses(texts)),
    "a.html": lambda texts: warcs.page("<p>".join(texts)).encode(),
}
"""These hold pages, and no table of texts."""


def responses(texts):
    bodies = [warcs.page(text).encode() for text in texts]
    yield from map(warcs.response, bodies[::3])
    for body in bodies[1::3]:
        yield warcs.response(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), "Transfer-Encoding: chunked")
    for body in bodies[2::3]:
        yield warcs.response(gzip.compress(body, mtime=0), "Content-Encoding: gzip")


def mutated(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([0, 1, 1, 1, 2, 5])):
        at, other = dice.randint(0, len(data)), dice.randint(0, len(data))
        piece = dice.choice([dice.choice(INSERTS)] * 3 + [b"", dice.randbytes(1), data[other : other + 12]])
        data[at : at + dice.choice([0, len(piece), len(piece), 1, 1, len(data)])] = piece
    return bytes(data)


def new_case(dice, forms):
    """Return a file's name, its bytes, and the keys of `source` to read it with."""
    name = dice.choice(forms)
    texts = ["".join(dice.choices(WORDS, k=dice.randrange(6))) for _ in range(dice.randrange(6))]
    data = mutated(FORMS[name](table_of(texts)) if name in FORMS else PAGE_FORMS[name](texts), dice)
    keys = {"format": "html"} if name == "a.html" else {}
    if name == "a.txt":
        keys["separator"] = dice.choice(["<|endoftext|>", "\n", "\n\n", "\r\n", "a\n", '""'])
    if name.endswith("sv"):
        keys["csv_quotes"] = dice.choice(["doubled", "doubled", "backslash", "none"])
    if dice.random() < 0.1:
        keys["max_document_bytes"] = dice.randint(1, 60)
    if dice.random() < 0.1:
        suffix, cut = dice.choice(list(COMPRESSORS)), dice.randint(0, len(data))
        members = COMPRESSORS[suffix](data[:cut]) + COMPRESSORS[suffix](data[cut:])
        return f"{name}.{suffix}", mutated(members, dice), keys
    return name, data, keys


def expected_texts(name, data, keys):
    """Return what Python's parsers find, or None if they refuse the file or are not comparable."""
    if "max_document_bytes" in keys or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, csv.Error):
        if name == "a.txt":
            documents = serial_readers.split_text(data, keys["separator"].encode())
            return list(map(serial_readers.text_or_reason, documents))
        if name == "a.jsonl":
            return [serial_readers.json_text(line) for line in data.split(b"\n") if line.strip()]
        if name == "array.json" and data.startswith(b"["):
            return [serial_readers.json_text(json.dumps(each).encode()) for each in json.loads(data.decode())]
        if name == "a.csv" and keys["csv_quotes"] == "doubled" and data.startswith(b"number,text\r\n"):
            rows = serial_readers.csv_rows(data, ",")
            return [text for _, text in rows] if all(row and row[0] for row in rows) else None
    return None


def outcome(folder, name, data, **keys):
    try:
        return read_records(write_anew(folder, name, data), **keys)
    except UserError:
        return "refused"


def try_case(folder, name, data, keys, dice):
    whole = outcome(folder, name, data, **keys)
    block_bytes = dice.randint(1, 30) * (1 if name in TEXT_FORMS else 20)
    with small_reads(dice.choice([1, 2, 5, 64])):
        sliced = outcome(folder, name, data, block_bytes=block_bytes, order=reversed, **keys)
    assert sliced == whole, f"blocks of {block_bytes} give {sliced}, and one block {whole}"
    if name == "a.warc.gz" and whole != "refused":
        assert whole == outcome(folder, "a.warc", gzip.decompress(data), **keys), "Python's gzip differs"
    if (expected := expected_texts(name, data, keys)) is not None:
        assert [record[1] or "" for record in whole] == expected, f"got {whole}, and Python {expected}"
    return "refused" if whole == "refused" else "read" if expected is None else "read as Python does"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--forms", nargs="+", choices=FORMS | PAGE_FORMS, default=[*FORMS, *PAGE_FORMS])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    dice, counts, end = random.Random(options.seed), Counter(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory(prefix="fuzz-readers-") as top:
        print(f"If the process dies, the case is in {top}.", flush=True)
        while time.monotonic() < end and counts["failed"] < 20:
            case = new_case(dice, options.forms)
            try:
                counts[try_case(Path(top, "case"), *case, dice)] += 1
            except Exception as error:
                counts["failed"] += 1
                print(f"{case}\n    {error!r}", flush=True)
            shutil.rmtree(Path(top, "case"))
    print(f"{counts.total():,} cases: {dict(counts)}")
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()

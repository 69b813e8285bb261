"""Arrow's JSON parser must give the records that orjson gives, or leave the lines to it."""

import random
from unittest.mock import patch

import pytest

from prep.recipe import Source
from prep.records import Column
from prep.sources.files import Slice
from prep.sources.pin import pin_input
from prep.sources.readers import json, json_bulk
from prep.sources.records import Request
from tests.support.inputs import exhaustive, small_reads, write, write_anew

COLUMNS = (
    Column("text", "text"),
    *(Column("id", kind, required=False) for kind in ("label", "labels", "printed")),
    Column("score", "number", required=False),
    Column("absent", "label", required=False),
)
USUAL = {
    "text": [b'"one"', b'"caf\\u00e9 \\ud83d\\ude00\\n"', '"é"'.encode(), b'""', b"null"],
    "id": [b"7", b"-9223372036854775808", b"null"],
    "score": [b"0.1", b"3", b"1e-7", b"9007199254740993", b"0.30000000000000004441", b"null"],
    "meta": [b'{"tags": ["a"], "x": 1.5}', b'{"tags": [], "x": null}', b'{"none": [], "in": [[0.5]]}'],
}
ODD_VALUES = [
    *(b"NaN", b"-NaN", b"Inf", b"-Inf", b"Infinity", b"1e999", b"1e-999", b"-0", b"01", b"1.", b"+1", b"1.0"),
    *(b"9223372036854775808", b"1" + 400 * b"0", b"true", b"[]", b"{}", b"[null]", b'"7"', b'"2020-01-01"'),
    *(b'"\\ud83d"', b'"\\ude00"', b'"\\u0000"', b'"\xff"', b'"\xed\xa0\x80"', b'"\t"', b'"\\x"', b'"\0"'),
    *(b'{"x": Inf}', b'{"in": [[Inf]]}', b'{"none": [null, null]}', b'{"x": 1, "x": 2}'),
]
ODD_KEYS = ["Text", " id", "ID", "text", "te\\u0078t", "absent", "Absent", "new", ""]
ODD_LINES = [
    *(b"", b"  ", b"\x0c", b"null", b"{}", b"{}{}", b"{} null {}", b"{}\0}", b"{}\0{}", b"{},{}", b"{}}"),
    *(b'{"meta":\n{}}', b'{"meta": {}\n}\n{}{}', b'{"meta": {"in": [{}\n{}]}}', b"\xef\xbb\xbf{}", b"{} "),
    *(b"{}\r{}", b'{"id": 1,}', b"{/**/}", b'{"text": "}\n{"}'),
]


def random_line(chance, odd):
    if chance.random() < odd:
        return chance.choice(ODD_LINES)
    fields = [
        (name, chance.choice(ODD_VALUES if chance.random() < odd else each)) for name, each in USUAL.items()
    ]
    if chance.random() < odd:
        fields.append((chance.choice(ODD_KEYS), chance.choice([b'"other"', b"8"])))
    return b"{%s}" % b", ".join(b'"%s": %s' % (name.encode(), value) for name, value in fields)


def records_and_bulk_runs(path):
    source = Source(path=(str(path),))
    (file,) = pin_input(source, lambda _: set()).files
    tables, read = [], json_bulk._read

    def noted(*arguments):
        tables.append(read(*arguments))
        return tables[-1]

    with small_reads(1000), patch.object(json_bulk, "_read", noted):
        batches = json.read(Slice.whole(file), Request(source, COLUMNS))
        records = [(each.records.schema, repr(row)) for each in batches for row in each.records.to_pylist()]
    return records, sum(each is not None for each in tables)


@pytest.mark.parametrize("files", [20, exhaustive(400)])
def test_both_parsers_give_the_same_records(tmp_path, files):
    chance, in_bulk = random.Random(0), 0
    for _ in range(files):
        lines = [random_line(chance, odd=0.015 * (number > 0)) for number in range(400)]
        path = write_anew(tmp_path, "a.jsonl", chance.choice([b"\n", b"\r\n"]).join(lines))
        with patch.object(json_bulk, "FREE_MISSES", 1000):
            records, runs = records_and_bulk_runs(path)
        with patch.object(json_bulk, "FREE_MISSES", 0):
            expected, no_runs = records_and_bulk_runs(path)
        assert no_runs == 0
        for record, right in zip(records, expected, strict=True):
            assert record == right
        in_bulk += runs
    assert in_bulk > 5 * files


def test_a_bad_line_sends_only_its_own_run_to_orjson(tmp_path):
    lines = 500 * ['{"text": "one"}\n']
    clean = records_and_bulk_runs(write(tmp_path / "a.jsonl", "".join(lines)))
    lines[250] = '{"text": "one" \n'
    assert records_and_bulk_runs(write(tmp_path / "b.jsonl", "".join(lines)))[1] == clean[1] - 1 > 0


def many_fields(count):
    return ", ".join(f'"{number}": 1' for number in range(count))


@pytest.mark.parametrize(
    "content",
    [
        50 * f'{{"text": "one", "map": {{{many_fields(json_bulk.MOST_FIELDS)}}}}}\n',
        200 * '{"text": "one", "list": [{"a": 1}, {}, {}]}\n',
        20 * (f'{{"text": "one", {many_fields(50)}}}\n' + 100 * "{}\n"),
    ],
    ids=["a map", "a list of objects", "empty objects"],
)
def test_what_arrow_would_fill_with_nulls_is_left_to_orjson(tmp_path, content):
    assert records_and_bulk_runs(write(tmp_path / "a.jsonl", content))[1] == 0

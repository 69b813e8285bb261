"""JSON as people and their tools write it."""

import json
from unittest.mock import patch

import pytest

from prep.errors import UserError
from tests.support.inputs import COMPRESSORS, read_records, read_texts, small_reads, with_calls_counted, write
from tests.support.jobs import prepare, refusal, shardmill

LINES = '{"text": "one"}\n{"text": "two"}\n'
ARRAY = '[{"text": "one"}, {"text": "two"}]'


@pytest.mark.parametrize("name", ["a.JSONL", "a.ndjson", "a.json", "a.json.gz", "a.jsonl.zstd"])
@pytest.mark.parametrize("content", [LINES, ARRAY])
def test_the_content_and_not_the_name_tells_lines_from_an_array(tmp_path, name, content):
    compress = {"gz": COMPRESSORS["gz"], "zstd": COMPRESSORS["zst"]}.get(name.rpartition(".")[2], bytes)
    assert read_texts(write(tmp_path / name, compress(content.encode())), block_bytes=5) == ["one", "two"]


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{"text": "one"}\n\ufeff{"text": "two"}',
        '{"text": "one", "x": NaN, "y": [Infinity, -Infinity]}\n{"text": "two"}',
        '{"text": "one", "id": 340282366920938463463374607431768211456}\n{"text": "two", "id": {"a": 1}}',
        '{"text": "one"}\r{"text": "two"}\r',
        '{\r "text": "one"\r}\r{\r "text": "two"\r}',
        '{"Text": "one"}\n{"text": "two", "TEXT": "no"}',
        '\r\n [\r\n{"text": "one"},\r\n{"text": "two"},\r\n]\r\n',
    ],
)
def test_other_spellings(tmp_path, content):
    assert read_texts(write(tmp_path / "a.json", content)) == ["one", "two"]


def test_nan_is_a_missing_value_but_text_within_a_string(tmp_path):
    source = write(tmp_path / "a.jsonl", '{"text": NaN}\n{"x": NaN, "text": "\\" NaN Infinity"}')
    assert read_texts(source) == [None, '" NaN Infinity']


def test_a_writer_may_leave_null_fields_out(tmp_path):
    source = write(tmp_path / "a.jsonl", '{"id": 1}\n' * 5000 + LINES)
    assert read_records(source)[-3:] == [(4999, None), (5000, "one"), (5001, "two")]


def test_a_missing_column_is_soon_found_where_each_line_has_another_key(tmp_path):
    source = write(tmp_path / "a.jsonl", "".join(f'{{"{number}": "text"}}\n' for number in range(1000)))

    def refuse():
        with pytest.raises(UserError, match=r"no column 'text'\. Its columns are '0', '1'"):
            read_records(source)

    assert with_calls_counted(refuse)[1] < 200 * 1000  # A search of all keys for each line takes more.


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_lone_surrogate_is_replaced_and_counted_only_in_the_text(tmp_path, name):
    records = [
        {"text": "a\ud800b", "url": "\udfff"},
        {"text": "\udc00\ud83d😀 \ufffd \\ud800"},
        {"text": "clean"},
    ]
    content = json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
    output = prepare(write(tmp_path / name, content), tmp_path / "out", "source.block_bytes=40")
    assert output.documents() == ["a\ufffdb", "\ufffd\ufffd😀 \ufffd \\ud800", "clean"]
    assert output.manifest["notes"] == {"lone_surrogates": 3}
    assert "3 halves of surrogate pairs" in output.result.err


def test_every_engine_gets_the_same_replacement(tmp_path):
    source = write(tmp_path / "a.jsonl", '{"text": "a\\ud800b"}')
    settings = [
        ["tokenizer.name=openai-community/gpt2", f"tokenizer.engine={e}"] for e in ("auto", "reference")
    ]
    tokens = [prepare(source, tmp_path / str(at), *each).tokens() for at, each in enumerate(settings)]
    assert tokens == [[64, 4210, 65, 50256]] * 2  # a, U+FFFD, b and the end token.


@pytest.mark.parametrize(
    ("line", "reason", "said"),
    [
        (b'{"text": "a\xffb"}', "invalid_utf8", "byte 0xFF at offset 11"),
        (b'{"text": "cut', "invalid_json", "it is not JSON"),
        (b'{"text": "a"}{"text": "b"}', "invalid_json", "it is not JSON"),
        (b'["text"]', "invalid_json", 'not a JSON object but ["text"]'),
        (b"null", "invalid_json", "not a JSON object but null"),
        (b'{"text": 7}', "not_text", "text is not text but 7"),
        (b'{"text": ["a"]}', "not_text", 'text is not text but ["a"]'),
        (b'{"text": ' + b"[" * 1000 + b"]" * 1000 + b"}", "not_text", "text is not text but [[["),
        (b'{"text": "a", "x": [NaN, ' + b"[" * 10_000 + b"]" * 10_001 + b"}", "invalid_json", "depth"),
    ],
    ids=range(9),
)
def test_a_bad_line_spoils_no_other(tmp_path, line, reason, said):
    one, two, three = read_records(write(tmp_path / "a.jsonl", b'{"text": "1"}\n%b\n{"text": "3"}' % line))
    assert (one, two[:2], three) == ((0, "1"), (1, reason), (2, "3"))
    assert said in two[2]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('[{"text": "one"},\n', "object 2: at line 2, the file is cut off"),
        ('[{"text": "one"},', "object 2: at line 1, the file is cut off"),
        ('[{"text": "one"},\n{"text": "tw', "object 2: at line 2, the file is cut off"),
        ('[{"text": "one"},\n{"text": "two"}', "object 2: at line 2, the file is cut off"),
        ('[{"text": "one"}] more', "object 1: at line 1, the file is cut off, or has more"),
        ('[{"text": "one"}]\n[{"text": "two"}]', "object 1: at line 1, it is not JSON"),
        (
            '[{"text": "1"},\n\n{"text": "2},\n{"text": "3},\n{"text": "4"}]',
            "object 2: at line 3, it is not JSON",
        ),
        ('{\n"text": "one"}\n{\n"text": "two"', "object 2: at line 3, it is not JSON"),
    ],
)
def test_a_broken_array_is_a_broken_file(tmp_path, content, said):
    row, reason, detail = read_records(write(tmp_path / "a.json", content), block_bytes=7)[-1]
    assert reason == "broken_file"
    assert f"object {row + 1}: {detail}".startswith(said)


def test_a_broken_array_is_never_skipped(tmp_path):
    job = write(tmp_path / "a.json", '[{"text": "one"},\n'), tmp_path / "out", "source.block_bytes=7"
    assert "a.json, object 2: at line 2, the file is cut off" in refusal(*job, "source.on_error=skip")


def test_an_element_that_is_no_object_spoils_no_other(tmp_path):
    source = write(tmp_path / "a.json", '[{"text": "one"}, null, "two", {"text": "four"}]')
    assert read_texts(source) == ["one", "invalid_json", "invalid_json", "four"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"text": {"0": "one", "1": "two"}}', "orient='records'"),
        (f'{{"data": {ARRAY}}}', "columns are 'data'.*source.field=data"),
    ],
)
def test_a_table_within_one_object_is_refused(tmp_path, content, said):
    with pytest.raises(UserError, match=said):
        read_records(write(tmp_path / "a.json", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[null, "one, {", "\\"]\\ud800"]'),
        ("a.jsonl", '[\n null,\n "one, {",\n "\\"]\\ud800"\n]'),
        ("a.jsonl", 'null\n"one, {"\n"\\"]\\ud800"\n'),
    ],
)
def test_plain_strings_are_documents(tmp_path, name, content):
    assert read_texts(write(tmp_path / name, content), block_bytes=4) == [None, "one, {", '"]\ufffd']


def test_a_string_before_objects_is_no_document(tmp_path):
    assert read_texts(write(tmp_path / "a.jsonl", f'"export"\n{LINES}')) == ["invalid_json", "one", "two"]


OTHERS = [{"text": "no", "data": [{"text": "no"}]}, '"data": [']


@pytest.mark.parametrize(
    ("field", "content"),
    [
        ("data", {"version": 1, "before": OTHERS, "data": json.loads(ARRAY), "after": OTHERS}),
        ("data", {"about": {"data": OTHERS}, "name": "data", "data": ["one", "two"]}),
        ("hits.é", {"é": OTHERS, "hits": {"total": {"n": 2}, "é": json.loads(ARRAY)}, "z": {"é": OTHERS}}),
        ("a.b", {"a": {"c": []}, "a.b": json.loads(ARRAY)}),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_records_under_a_key(tmp_path, field, content, indent):
    text = json.dumps(content, indent=indent)
    files = {"a.json": text.encode(), "b.json": text.encode("utf-16")}
    for name, data in (files | {"a.jsonl.gz": COMPRESSORS["gz"](text.encode())}).items():
        with small_reads(5), patch("prep.sources.readers.json_layout.SCAN_BYTES", 3 if indent else 1000):
            records = read_records(write(tmp_path / name, data), field=field, block_bytes=11, order=reversed)
        assert records == [(0, "one"), (1, "two")]


def test_records_under_a_key_are_streamed_and_verified(tmp_path):
    texts = [f"text {number}" for number in range(500)]
    source = write(tmp_path / "a.json", json.dumps({"a": texts, "data": texts, "empty": [], "z": texts}))
    output = prepare(source, tmp_path / "out", "source.field=data", "source.max_document_bytes=50")
    assert output.documents() == texts
    assert shardmill("verify", output.folder).code == 0
    assert read_texts(source, field="empty") == []


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            '{"rows": [], "data": {"text": "a"}}',
            "no list under the key 'data'. Set source.field to one of 'rows'",
        ),
        ('{"data": ["a"], "data": ["b"]}', "more than one list"),
        ('{"data": ["a"]}\n{"data": ["b"]}', "is not one JSON object"),
        (ARRAY, "is not one JSON object"),
        ('{"data": ["a"], "more": [', "is cut off"),
    ],
)
def test_a_key_that_does_not_lead_to_all_the_records_is_refused(tmp_path, content, said):
    with pytest.raises(UserError, match=said):
        read_records(write(tmp_path / "a.json", content), field="data")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_integers_of_any_width_keep_their_digits(tmp_path, name):
    ids = [2**100 + 1, 2**100 + 2, -(2**63) - 1, 2**64, 7]
    records = [{"text": "a", "id": n, "x": float("nan"), "meta": {"seen": [n + 1]}} for n in ids]
    content = json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
    overrides = f"source.filter.none_of.meta.seen=[{2**100 + 3}]", "source.template.default={id}"
    output = prepare(write(tmp_path / name, content), tmp_path / "out", *overrides)
    kept = [str(n) for n in ids if n != 2**100 + 2]
    assert [entry["id"] for entry in output.index()] == output.documents() == kept

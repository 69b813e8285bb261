"""Blank rows are passed over in bulk. They still count as rows and lines."""

import pytest

from tests.support.inputs import read_records, with_calls_counted, write

COUNT = 20_000
FILES = {
    "a.jsonl": ("", '{"text": "a"}\n', "{\n", ["\n", "\r\n", " \t\n"]),
    "a.json": ("[", '{"text": "a"},\n', "7]", [",\n", " ,\r\n"]),
    "a.csv": ("id,text\n", "1,a\n", "1\n", ["\n", "\r\n", " \t\n", ",\n", ",,,\r\n", '" "\n']),
    "a.tsv": ("id\ttext\n", "1\ta\n", "1\n", ["\t\n", " \n"]),
}
"""A file's start, a record, an unreadable record, and each kind of blank row."""
CASES = [(name, blank) for name in FILES for blank in FILES[name][-1]]


@pytest.mark.parametrize(("name", "blank"), CASES)
def test_a_blank_row_costs_no_python_and_keeps_its_number(tmp_path, name, blank):
    start, good, bad, _ = FILES[name]
    source = write(tmp_path / name, start + good + blank * COUNT + good + blank * COUNT + bad)
    (*records, (row, _, detail)), calls = with_calls_counted(lambda: read_records(source))
    assert (records, row) == ([(0, "a"), (COUNT + 1, "a")], 2 * COUNT + 2)
    if name != "a.jsonl":
        assert detail.startswith(f"at line {2 * COUNT + 3 + start.count(chr(10))}, ")
    assert calls < COUNT
    assert read_records(source, block_bytes=9973) == [*records, (row, _, detail)]


@pytest.mark.parametrize(("separator", "written"), [("<>", "<>"), ("\n", "\r\n"), ("\n\n", "\n\n")])
def test_empty_documents_between_separators_stay_records(tmp_path, monkeypatch, separator, written):
    monkeypatch.setattr("prep.sources.readers.text.MOST_RECORDS_IN_A_BATCH", 300)
    source = write(tmp_path / "a.txt", "a" + written * 1000 + "b")
    assert read_records(source, separator=separator) == list(enumerate(["a", *[""] * 999, "b"]))

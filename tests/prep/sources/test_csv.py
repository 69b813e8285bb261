"""CSV as spreadsheets, databases and Spark write it."""

import pytest

from prep.errors import UserError
from tests.support.inputs import read_records, read_texts, write
from tests.support.jobs import prepare, refusal

TEXTS = ["one, two", "3;4"]


@pytest.mark.parametrize(
    "content",
    [
        'id;text\r\n1;one, two\r\n2;"3;4"\r\n',
        "id\ttext\n1\tone, two\n2\t3;4",
        "id|text\r1|one, two\r2|3;4\r",
        '"id","text"\n"1","one, two"\n"2","3;4"\n',
        'sep=;\nid;text\n1;one, two\n2;"3;4"\n',
        'Reviews, 2024\n\nid;text\n1;one, two\n2;"3;4"\n',
        'Reviews,,\nExported:,today,\n,,\nid,text,score\n1,"one, two",5\n2,3;4,5\n',
        'Text,\nid,text\n1,"one, two"\n2,3;4\n',
        'id,text\n\n,\n1,"one, two"\n  \n,\n2,3;4\n\n\n',
        ',id,text,,\n0,1,"one, two"\n1,2,3;4,,,,\n',
        "text\none, two\n3;4\n",
        'text\n"one, two"\n\n"3;4"\n',
    ],
)
@pytest.mark.parametrize("block_bytes", [6, 1000])
def test_delimiters_titles_and_empty_rows(tmp_path, content, block_bytes):
    assert read_texts(write(tmp_path / "a.csv", content), block_bytes=block_bytes) == TEXTS


def test_rows_count_from_the_header_and_an_empty_cell_is_null_unless_quoted(tmp_path):
    source = write(tmp_path / "a.csv", 'Title\nid,text\n1,\n\n3,""\n4,5" disk\n')
    assert read_records(source) == [(0, None), (2, ""), (3, '5" disk')]


def test_a_cell_that_spells_the_columns_name_is_no_header(tmp_path):
    assert read_texts(write(tmp_path / "a.csv", "text\nplain,text\nmore\n")) == ["plain,text", "more"]
    with pytest.raises(UserError, match="Its columns are 'kind', 'body'"):
        read_texts(write(tmp_path / "b.csv", "kind,body\ncode,one\ntext,two\ntext,three\n"))


def test_a_column_that_is_named_twice_is_refused(tmp_path):
    with pytest.raises(UserError, match="more than one column 'text'"):
        read_texts(write(tmp_path / "a.csv", "text,text\none,two\n"))


def test_ids_stay_text_and_a_number_may_be_missing(tmp_path):
    source = write(tmp_path / "a.csv", "id,text,score\n007,a,3\n008,b,NA\n009,c,\\N\n1e3,d,4.0\n")
    output = prepare(source, tmp_path / "out", "source.filter.min.score=3")
    assert [entry["id"] for entry in output.index()] == ["007", "1e3"]
    assert output.manifest["documents"]["dropped"] == {"score_missing": 2}


def test_between_semicolons_a_number_may_have_a_decimal_comma(tmp_path):
    source = write(tmp_path / "a.csv", 'text;score\n1,5;3,5\nb;3,49\nc;"4,0"\nd;-4,5\ne;3.6\nf;0,4E1\ng;\n')
    output = prepare(source, tmp_path / "out", "source.filter.min.score=3.5")
    assert output.documents() == ["1,5", "c", "e", "f"]


@pytest.mark.parametrize(
    "content", ['text,score\na,"3,5"\n', "text\tscore\na\t3,5\n", "text;score\na;1.003,5"]
)
def test_other_commas_in_numbers_are_not_guessed_at(tmp_path, content):
    message = refusal(write(tmp_path / "a.csv", content), tmp_path / "out", "source.filter.min.score=3")
    assert "a.csv, row 0: at line 2, score is not a number but" in message


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            'id, text\n1, one\n2, "a, ""b""\n c"\n3,  in\n4,no\n5, \n',
            ["one", 'a, "b"\n c', " in", "no", None],
        ),
        ('Title\r\n"id"; "text"; \r\n"1"; " one"; \r\n', [" one"]),
        ("id,   text, n\n1,    one,  5\n1000, two,  6\n", ["one", "two"]),
        ("text, id\n one, 1\n", [" one"]),
        ("id,text\n1, one\n", [" one"]),
        ("id,text, n\n1, one, 5\n", [" one"]),
        ('id," text"\n1, one\n', [" one"]),
    ],
)
def test_a_space_after_the_delimiter_is_dropped_only_if_the_header_has_it_throughout(
    tmp_path, content, texts
):
    source = write(tmp_path / "a.csv", content)
    assert read_texts(source) == read_texts(source, block_bytes=3) == texts


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        ("id\ttext\n" + "0\tfiller\n" * 9000 + '1\t"We left.\n2\tIt was dry.\n3\tWe came."\n', True),
        ('text|id\r\n"We left.|1\r\n\r\nWe came."|2', True),
        ('text\n"We left.\nWe came."\n', True),
        ('id\ttext\n1\t"We left.\nWe came."\n2\t"a\tb"\n', False),
        ('id,text\n1,"We left.\nLater, we came."\n', False),
    ],
    ids=range(5),
)
def test_a_quotation_that_may_join_unquoted_rows_gets_a_warning(tmp_path, content, warns):
    output = prepare(write(tmp_path / "a.tsv", content), tmp_path / "out")
    assert output.manifest["notes"] == ({"joined_rows": 1} if warns else {})
    assert ("source.csv_quotes=none" in output.result.err) == warns


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ('id\ttext\n1\t"We left."\n2\tplain\n"3"\t"Yes, we did."', 2),
        ('id\ttext\n1\t""\n2\t"say ""go"""\n3\t"a\tb"\n4\t"a\nb"\n', 0),
        ('"id"\t"text"\n1\t"We left."\n', 0),
    ],
)
def test_a_quotation_that_loses_its_marks_gets_a_warning(tmp_path, content, count):
    output = prepare(write(tmp_path / "a.tsv", content), tmp_path / "out")
    assert output.manifest["notes"].get("needless_quotes", 0) == count
    assert ("source.csv_quotes=none" in output.result.err) == bool(count)


@pytest.mark.parametrize(
    ("content", "column", "cell"),
    [
        ("1,Good film\n0,Bad film\n", "1", "1"),
        ("7,text,one\n8,code,two\n", "text", "7"),
        ("text,one\ncode,two\ntext,three\n", "text", "text"),
        (",0,1\n0,5,Good film\n1,4,Bad film\n", "1", None),
        ("text,2024\none,good\n", "text", None),
        ("id,text\n", "text", None),
    ],
)
def test_a_first_record_that_passes_for_the_header_gets_a_warning(tmp_path, caplog, content, column, cell):
    read_texts(write(tmp_path / "a.csv", content), text_column=column)
    assert f"its cell {cell!r} looks like those below it" in caplog.text if cell else not caplog.text


def test_a_file_without_a_header_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(UserError, match="If it has no header, add a first line"):
        read_texts(write(tmp_path / "a.csv", "1,one\n2,two\n"))


def test_joined_rows_are_not_skipped_as_one(tmp_path):
    source = write(tmp_path / "a.tsv", 'text\tnote\nok\ta\n"We left.\tb\nWe came.\t5"\n')
    assert "source.csv_quotes=none" in refusal(source, tmp_path / "out", "source.on_error=skip")


@pytest.mark.parametrize(
    ("quotes", "content", "texts"),
    [
        (
            "backslash",
            'id,text\n1,"say \\"a, b\\" \\\\"\n2,C:\\new\n3,"\\n"\n',
            ['say "a, b" \\', "C:\\new", "\\n"],
        ),
        ("none", 'id\ttext\n1\t"Hi," he said\n2\t"Go\n3\ton"\n', ['"Hi," he said', '"Go', 'on"']),
    ],
)
def test_other_ways_of_quoting_are_a_setting_that_the_error_names(tmp_path, quotes, content, texts):
    source = write(tmp_path / "a.csv", content)
    assert read_texts(source, csv_quotes=quotes, block_bytes=3) == texts
    assert "source.csv_quotes=" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("row", "reason", "said"),
    [
        (b"2,one, two", "invalid_csv", "it has 3 cells, and the header 2"),
        (b"Total", "invalid_csv", "it has 1 cell, and the header 2"),
        (b"id,text", "invalid_csv", "it repeats the header"),
        (b'\xef\xbb\xbfid,"text"', "invalid_csv", "it repeats the header"),
        (b'2,"Hi" he said', "invalid_csv", "text follows a closing quote"),
        (b"2,caf\xe9", "invalid_utf8", "text is not UTF-8: byte 0xE9"),
    ],
)
def test_a_bad_row_spoils_no_other(tmp_path, row, reason, said):
    one, two, three = read_records(write(tmp_path / "a.csv", b'id,text\n1,"a\nb"\n%b\n3,c\n' % row))
    assert (one, two[:2], three) == ((0, "a\nb"), (1, reason), (2, "c"))
    assert two[2].startswith(f"at line 4, {said}")


@pytest.mark.parametrize("rest", ['2,"open\n3,c\n4,d\n', '2,"open\n3,c\n4,"d"\n5,e\n', '2,"'])
def test_a_quote_that_may_have_swallowed_rows_is_never_skipped(tmp_path, rest):
    source = write(tmp_path / "a.csv", f"id,text\n1,a\n{rest}")
    assert "a.csv, row 1: at line 3" in refusal(source, tmp_path / "out", "source.on_error=skip")


def test_a_file_with_no_header_in_reach_is_refused(tmp_path):
    with pytest.raises(UserError, match="no whole header"):
        read_texts(write(tmp_path / "a.csv", "\n" * 30 + "text\none\n"))


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        ("body\none\ntext\ntwo\n", True),
        ("text\none\nimage,text\na,two\n", True),
        ("text\none\ntext\ntwo\n", False),
        ("Reviews\n\nid,text\n1,two\n", False),
    ],
)
def test_a_title_that_could_be_documents_is_not_passed_over_in_silence(tmp_path, content, warns):
    (tmp_path / "a.csv").write_text(content)
    output = prepare(tmp_path / "a.csv", tmp_path / "out")
    assert output.documents()[-1] == "two"
    assert ("row 3 is read as the header" in output.result.err) == warns

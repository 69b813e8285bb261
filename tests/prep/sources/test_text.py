"""Plain text and its separator."""

import pytest

from prep.errors import UserError
from tests.support.inputs import read_texts, write
from tests.support.jobs import prepare, refusal


@pytest.mark.parametrize(
    ("typed", "content"),
    [
        (r"\n\n", "a\r\nb\r\n\r\nc\n\nd"),
        (r"\n---\n", "a\r\nb\r\n---\r\nc\n---\nd"),
        (r"\newpage", r"a{}b\newpagec\newpaged".format("\r\n")),
    ],
)
def test_a_separator_as_a_shell_passes_it(tmp_path, typed, content):
    output = prepare(write(tmp_path / "a.txt", content), tmp_path / "out", f"source.separator={typed}")
    assert (output.documents(), output.result.err) == (["a\r\nb", "c", "d"], "")


def test_a_separator_whose_backslash_stays_gets_a_warning(tmp_path):
    output = prepare(write(tmp_path / "a.txt", "a\n---b"), tmp_path / "out", r"source.separator=\n---")
    assert output.documents() == ["a\n---b"]
    assert "source.separator holds a backslash" in output.result.err


def test_a_lone_surrogate_in_another_encoding_spoils_no_other_document(tmp_path):
    source = write(tmp_path / "a.txt", "one\n+2AA-\nthree")
    assert read_texts(source, encoding="utf-7", separator="\n") == ["one", "invalid_utf8", "three"]


def test_only_a_line_feed_ends_a_line(tmp_path):
    line = "a\u2028b\u2029c\x85d\fe\0f\rg\vh"
    assert read_texts(write(tmp_path / "a.txt", f"{line}\r\n{line}\n"), separator="\n") == [line, line]


def test_a_web_page_is_a_document_in_a_tree_or_if_the_format_is_set(tmp_path):
    page = "<!doctype html><p>Hello"
    assert read_texts(write(tmp_path / "a.html", page)) == [page]
    assert read_texts(write(tmp_path / "a.txt", page), format="text") == [page]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train", b'{"id": 1, "text": "one"}\n', "jsonl"),
        ("a.txt", b'{"text":"one"}', "jsonl"),
        ("a.txt", "id\ttext\r\n1\tone\r\n".encode("utf-16"), "csv"),  # A spreadsheet's "Unicode text".
        ("a.tab", b'"text"\t"id"\n"one"\t1\n', "csv"),
    ],
)
def test_records_under_another_name_do_not_pass_for_one_document(tmp_path, name, content, kind):
    source = write(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name} seems to hold records .* source.format={kind}"):
        read_texts(source)
    assert read_texts(source, format=kind) == ["one"]
    assert len(read_texts(source, format="text")) == 1


@pytest.mark.parametrize("text", ["text\nof a page", "\ttext\n", "a\ttext of\n", '{"a": 1}\n{"text": "b"}'])
def test_text_that_only_resembles_records_is_text(tmp_path, text):
    assert read_texts(write(tmp_path / "a.txt", text)) == [text]


def test_plain_text_has_no_other_column(tmp_path):
    message = refusal(write(tmp_path / "a.txt", "a"), tmp_path / "out", "source.filter.min.score=1")
    assert "a.txt is plain text, with no column 'score'" in message


@pytest.mark.parametrize(
    ("name", "said"), [("latin", None), ("cp-1252x", "Did you mean cp1252?"), ("hex", "")]
)
def test_an_encoding_must_be_one_of_text(tmp_path, name, said):
    job = write(tmp_path / "a.txt", b"caf\xe9"), tmp_path / "out", f"source.encoding={name}"
    if said is None:
        assert prepare(*job).documents() == ["café"]
    else:
        assert f"source.encoding={name} is not an encoding" in (message := refusal(*job))
        assert said in message

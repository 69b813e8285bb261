"""What every reader promises. A new one needs only a row in `FORMS`."""

import codecs
from collections import Counter
from itertools import pairwise

import pyarrow as pa
import pytest

from prep.errors import UserError
from prep.sources.readers import READERS
from prep.sources.selection import source_file
from prep.storage import Entry
from tests.support.hub import Hub
from tests.support.inputs import (
    COMPRESSORS,
    FORMS,
    TABLE_FORMS,
    TEXT_FORMS,
    read_records,
    read_texts,
    table_of,
    write,
)
from tests.support.jobs import byte_tokens, prepare, prose, refusal

AWKWARD = [
    "007",
    "NA",
    "2024-01-02",
    "",
    'commas, "quotes"; tabs\tand | bars',
    "line ends\nof\r\nevery\rkind\n",
    "\u2028 \u2029 \x85 \f \0 end no record",
    " \t\n",
    '\\ and \\" and \\ud800 and }], {"text": "',
    "  é, 中文, 😀 and \ufeff  ",
]
TEXTS = [*AWKWARD, *prose(30, words=10)]
KEPT = [(row, text) for row, text in enumerate(TEXTS) if text.strip(" \t\n")]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
WEB_PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n"


def with_text(records):
    """A format may not distinguish a null text from an empty one."""
    return [record for record in records if (record[1] or "").strip(" \t\n")]


def test_every_reader_has_a_form():
    covered = {source_file(Entry(name, 0, ""), name, "auto").format for name in FORMS}
    covered.add("archive")  # It has no records of its own: test_archives.py packs each form.
    assert covered == {name for name, reader in READERS.items() if reader.suffixes}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_documents_give_the_same_shards_and_all_are_counted(tmp_path, name):
    data = FORMS[name](table_of([*TEXTS, None]))
    output = prepare(write(tmp_path / name, data), tmp_path / "out", f"source.block_bytes={len(data) // 4}")
    assert output.tokens() == byte_tokens(text for _, text in KEPT)
    assert [entry["row"] for entry in output.index()] == [row for row, _ in KEPT]
    counts = output.manifest["documents"]
    assert (counts["read"], counts["kept"], Counter(counts["dropped"]).total()) == (41, 38, 3)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("block_bytes", [37, 512])
def test_blocks_may_be_read_in_any_order(tmp_path, name, block_bytes):
    source = write(tmp_path / name, FORMS[name](table_of(TEXTS)))
    assert with_text(read_records(source, block_bytes=block_bytes, order=reversed)) == KEPT


@pytest.mark.parametrize("name", FORMS)
def test_one_large_file_is_shared_among_blocks_that_keep_true_rows_in_a_shuffle(tmp_path, name):
    texts = prose(90)
    source = write(tmp_path / name, FORMS[name](table_of(texts)))
    shuffled = ["source.block_bytes=3000", "shuffle.mode=block", "tokenizer.frame=eos"]
    output = prepare(source, tmp_path / "out", *shuffled, "budget.tokens=9000")
    assert output.run["text_bytes_in_parts"] < len("".join(texts)) / 2
    documents = output.documents()
    assert [texts[entry["row"]] for entry in output.index()][: len(documents)] == documents != []


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_member_of_a_compressed_file_is_read(tmp_path, name, compression):
    data = FORMS[name](table_of(TEXTS))
    members = (data[start:stop] for start, stop in pairwise([0, 2, 700, 700, len(data)]))
    source = write(
        tmp_path / f"{name}.{compression}".upper(), b"".join(map(COMPRESSORS[compression], members))
    )
    assert with_text(read_records(source, block_bytes=100)) == KEPT


@pytest.mark.parametrize("name", TEXT_FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, name, encoding):
    data = ("\ufeff" + FORMS[name](table_of(TEXTS)).decode()).encode(encoding)
    for source in write(tmp_path / name, data), write(tmp_path / f"{name}.gz", COMPRESSORS["gz"](data)):
        assert with_text(read_records(source, block_bytes=301, encoding="cp1252")) == KEPT


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.txt"])
@pytest.mark.parametrize(("encoding", "text"), [("latin-1", "café"), ("cp932", "表ソ"), ("utf-16-be", "é中")])
def test_a_setting_names_any_other_encoding(tmp_path, name, encoding, text):
    texts = ["the first one", text, "last"]
    source = write(tmp_path / name, FORMS[name](table_of(texts)).decode().encode(encoding))
    assert read_texts(source, encoding=encoding, block_bytes=9) == texts
    if encoding == "utf-16-be":
        with pytest.raises(UserError, match=r"Set source\.encoding=utf-16-be"):
            read_texts(source)
    else:
        assert read_texts(source)[1] == "invalid_utf8"


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.txt"])
def test_half_a_character_in_utf16_spoils_only_its_record(tmp_path, name):
    text = FORMS[name](table_of(["one", "a?b", "three"])).decode().replace("?", "\ud800")
    source = write(tmp_path / name, codecs.BOM_UTF16_LE + text.encode("utf-16-le", "surrogatepass"))
    one, (_, reason, detail), three = read_records(source)
    assert (one, reason, three) == ((0, "one"), "invalid_utf8", (2, "three"))
    assert "is not utf-16-le" in detail


@pytest.mark.parametrize("name", FORMS)
def test_an_empty_file_or_one_with_no_rows_or_no_text_changes_nothing(tmp_path, name):
    write(tmp_path / f"0{name}", b"")
    write(tmp_path / f"1{name}.gz", b"")
    write(tmp_path / f"2{name}.gz", COMPRESSORS["gz"](FORMS[name](table_of([]))))
    write(tmp_path / f"3{name}", FORMS[name](table_of([])))
    write(tmp_path / f"4{name}", FORMS[name](pa.table({"number": [1, 2], "text": pa.nulls(2)})))
    write(tmp_path / f"5{name}", FORMS[name](table_of(TEXTS)))
    assert with_text(read_records(tmp_path)) == KEPT


@pytest.mark.parametrize("name", TABLE_FORMS)
@pytest.mark.parametrize("column", ["Text", " text "])
def test_a_column_is_found_whatever_its_case_and_place(tmp_path, name, column):
    table = pa.table({column: ["one", "two"], "context": ["a", "b"], "TEXTS": [1, 2]})
    assert read_texts(write(tmp_path / name, FORMS[name](table))) == ["one", "two"]


@pytest.mark.parametrize("name", TABLE_FORMS)
@pytest.mark.parametrize("columns", [("kind", "content"), ("Text", "TEXT")])
def test_a_column_that_is_missing_or_ambiguous_is_refused(tmp_path, name, columns):
    with pytest.raises(UserError, match=f"no column 'text'. Its columns are {columns[0]!r}, {columns[1]!r}"):
        read_texts(write(tmp_path / name, FORMS[name](pa.table(dict.fromkeys(columns, ("text", "b"))))))


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "a.jsonl", "a.csv"])
def test_a_missing_column_is_refused_with_those_found_before_any_work(tmp_path, name):
    write(tmp_path / f"in/1{name}", FORMS[name](table_of(TEXTS)))
    write(tmp_path / f"in/2{name}", FORMS[name](pa.table(dict.fromkeys(("kind", "content"), ("text", "b")))))
    message = refusal(tmp_path / "in", tmp_path / "out", "source.on_error=skip")
    assert f"2{name} has no column 'text'. Its columns are 'kind', 'content'." in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", TABLE_FORMS)
def test_a_score_may_be_stored_as_any_kind_of_number(tmp_path, name):
    for at, scores in enumerate([[3, 2, None, 4], [3.0, 2.5, None, 4.0], ["3", "2", None, " 4e0"]]):
        write(tmp_path / f"in/{at}{name}", FORMS[name](pa.table({"text": list("abcd"), "score": scores})))
    output = prepare(tmp_path / "in", tmp_path / "out", "source.filter.min.score=3")
    assert output.documents() == ["a", "d"] * 3
    assert output.manifest["documents"]["dropped"] == {"score_missing": 3, "score_too_low": 3}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize(("stand_in", "said"), [(LFS_POINTER, "git lfs pull"), (WEB_PAGE, "is a web page")])
def test_what_a_failed_download_leaves_is_refused(tmp_path, name, suffix, stand_in, said):
    with pytest.raises(UserError, match=f"{name}{suffix}.*{said}"):
        read_records(write(tmp_path / f"{name}{suffix}", stand_in))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("block_bytes", [500, 1 << 20])
def test_a_document_over_the_limit_ends_the_reading(tmp_path, name, block_bytes):
    source = write(tmp_path / name, FORMS[name](table_of(["a" * 2900, "b" * 3001, "c"])))
    assert read_texts(source, max_document_bytes=3000, block_bytes=block_bytes) == ["a" * 2900, "too_large"]


@pytest.fixture(scope="module")
def server():
    hub = Hub()
    yield hub
    hub.close()


@pytest.mark.parametrize("name", FORMS)
def test_a_remote_file_is_read_in_few_requests(server, name):
    texts = [text * 30 for text in prose(200)]
    data = FORMS[name](table_of(texts))
    before = len(server.requests)
    assert read_texts(server.serve(name, data)) == texts
    assert len(server.requests) - before <= 12


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_a_small_remote_file_is_fetched_once(server, name):
    before = len(server.requests)
    assert with_text(read_records(server.serve(f"small-{name}", FORMS[name](table_of(TEXTS))))) == KEPT
    assert len(server.requests) - before == 2  # The other asks for its size.

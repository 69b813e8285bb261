"""No document is written twice or left out without a word, whatever else its folder holds."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.errors import UserError
from tests.support.inputs import COMPRESSORS, as_arrow, as_jsonl, read_texts, table_of, write
from tests.support.jobs import prepare, write_jsonl, write_parquet


def test_paths_that_overlap_read_a_file_once(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}.jsonl", [name])
    output = prepare(f"[{tmp_path}/in/b.jsonl,{tmp_path}/in/*.jsonl,{tmp_path}]", tmp_path / "out")
    assert output.documents() == ["b", "a"]
    assert "reaches 3 files again" in output.result.err


@pytest.mark.parametrize(("link", "target"), [("latest", "v2"), ("latest.jsonl", "v2/a.jsonl")])
@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_a_link_to_other_input_is_not_read(tmp_path, caplog, link, target, pattern):
    for version in ("v1", "v2"):
        write_jsonl(tmp_path / version / "a.jsonl", [version])
    (tmp_path / link).symlink_to(target)
    assert read_texts(tmp_path / pattern) == ["v1", "v2"]
    assert f"such as {tmp_path / link}" in caplog.text


def test_a_repeat_on_purpose_is_kept_with_a_warning(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", ["one"])
    (tmp_path / "links").mkdir()
    for number in range(2):
        (tmp_path / f"links/{number}.jsonl").symlink_to(file)
    for number, source in enumerate([f"[{file},{file}]", tmp_path / "links"]):
        output = prepare(source, tmp_path / f"out{number}")
        assert output.documents() == ["one", "one"]
        assert "written twice" in output.result.err


def test_a_validation_file_that_is_a_link_into_the_train_folder(tmp_path, caplog):
    (tmp_path / "val.jsonl").symlink_to(write_jsonl(tmp_path / "in/a.jsonl", ["one"]))
    read_texts(tmp_path / "in", val_path=(str(tmp_path / "val.jsonl"),))
    assert "a.jsonl is in both" in caplog.text


@pytest.mark.parametrize("other", ["", ".bz2"])
def test_a_file_beside_its_compressed_copy(tmp_path, caplog, other):
    lines = as_jsonl(table_of(["one"]))
    write(tmp_path / f"a.jsonl{other}", COMPRESSORS["bz2"](lines) if other else lines)
    write(tmp_path / "a.jsonl.gz", gzip.compress(lines))
    assert read_texts(tmp_path) == ["one"]
    pair = "a.jsonl.bz2 and a.jsonl.gz" if other else "a.jsonl.gz and a.jsonl,"
    assert f"holds both {pair}" in caplog.text
    write(tmp_path / "a.jsonl.xz", COMPRESSORS["xz"](as_jsonl(table_of(["two"]))))
    assert read_texts(tmp_path) == ["one", "two"]


def test_a_file_that_was_only_partly_unpacked_loses_no_document(tmp_path):
    texts = [f"document {number}" for number in range(900)]
    write(tmp_path / "a.jsonl", as_jsonl(table_of(texts[:500])))
    write(tmp_path / "a.jsonl.gz", gzip.compress(as_jsonl(table_of(texts))))
    assert read_texts(tmp_path) == texts


def test_the_cache_of_datasets_after_map(tmp_path, caplog):
    write(tmp_path / "json/0.0.0/json-train.arrow", as_arrow(table_of(["loaded"])))
    write(tmp_path / "json/0.0.0/cache-0123456789abcdef_00000_of_00001.arrow", as_arrow(table_of(["mapped"])))
    assert read_texts(tmp_path) == ["loaded"]
    assert "cache-0123456789abcdef_00000_of_00001.arrow is not read" in caplog.text
    assert read_texts(tmp_path / "**/cache-*.arrow") == ["mapped"]


def test_the_root_of_a_hub_cache(tmp_path, caplog):
    root = tmp_path / "datasets--someone--notes"

    def add_revision(digit, text):
        write(root / "refs/main", digit * 40)
        (folder := root / "snapshots" / (digit * 40)).mkdir(parents=True)
        (folder / "train.txt").symlink_to(write(root / "blobs" / (digit * 64), text))
        (folder / "README.md").symlink_to(write(root / "blobs" / ("f" * 40), "About"))

    add_revision("b", "one")
    assert read_texts(root) == read_texts(tmp_path) == read_texts(root / "**") == ["one"]
    assert not caplog.text
    add_revision("a", "two")
    with pytest.raises(UserError, match=f"several revisions of train.txt.* {root}/snapshots/a{{40}}"):
        read_texts(root)


def commit(table, version, *actions):
    write(table / f"_delta_log/{version:020}.json", "".join(json.dumps(each) + "\n" for each in actions))


@pytest.fixture
def delta_table(tmp_path):
    for name in ("old", "new", "never committed", "kept 1"):
        write_parquet(tmp_path / f"day=1/{name}.parquet", [name])
    commit(tmp_path, 0, {"add": {"path": "day=1/old.parquet"}}, {"add": {"path": "day=1/kept%201.parquet"}})
    commit(tmp_path, 1, {"add": {"path": "day=1/new.parquet"}}, {"remove": {"path": "day=1/old.parquet"}})
    return tmp_path


@pytest.mark.parametrize("below", ["", "day=1", "*/*.parquet"])
@pytest.mark.parametrize("exclude", [(), ("_delta_log",)])
def test_only_a_delta_tables_current_files_are_read(delta_table, below, exclude):
    assert read_texts(delta_table / below, exclude=exclude) == ["kept 1", "new"]


def test_a_delta_log_that_begins_with_a_checkpoint(delta_table):
    (delta_table / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(UserError, match="is a Delta table, and its log is incomplete"):
        read_texts(delta_table)
    rows = [None, {"path": "day=1/old.parquet", "size": 1}, {"path": "day=1/kept%201.parquet", "size": 1}]
    pq.write_table(pa.table({"add": rows}), delta_table / f"_delta_log/{0:020}.checkpoint.parquet")
    assert read_texts(delta_table) == ["kept 1", "new"]


def test_a_delta_table_with_deleted_rows_is_refused(delta_table):
    commit(delta_table, 2, {"add": {"path": "day=1/new.parquet", "deletionVector": {"cardinality": 1}}})
    with pytest.raises(UserError, match="marks single rows as deleted"):
        read_texts(delta_table)


def test_an_iceberg_table_is_warned_of(tmp_path, caplog):
    write(tmp_path / "metadata/v1.metadata.json", "{}")
    write_parquet(tmp_path / "data/a.parquet", ["one"])
    assert read_texts(tmp_path, exclude=("metadata",)) == ["one"]
    assert "is an Iceberg or Hudi table" in caplog.text


@pytest.mark.parametrize("name", ["b.jsonl.1", "b.jsonl.2.gz", "b.jsonl.bak", "part-00001", "b.7z"])
def test_an_ignored_file_that_may_hold_documents_is_warned_of(tmp_path, caplog, name):
    write_jsonl(tmp_path / "b.jsonl", ["a document that is longer than all of the rest"])
    for harmless in ("LICENSE", "README.md", "b.jsonl.md5", "get.sh", "logo.png"):
        write(tmp_path / harmless, "x")
    assert len(read_texts(tmp_path)) == 1
    assert not caplog.text
    write(tmp_path / name, "x")
    assert len(read_texts(tmp_path)) == 1
    assert f"will not be read: {name}. " in caplog.text


def test_json_lines_with_no_telling_suffix_are_refused(tmp_path):
    source = write(tmp_path / "RC_2008-01.zst", COMPRESSORS["zst"](b'{"body": "one"}\r\n{"body": "two"}\r\n'))
    with pytest.raises(UserError, match=r"Set source\.format=jsonl and source\.text_column"):
        read_texts(source)
    assert len(read_texts(source, format="text")) == 1


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("dump", '[\n  {"body": "one"},\n  {"body": "two"}\n]', "json"),
        ("dump.txt", '{\n  "body": "one"\n}\n', "json"),
        ("part-00000", 'id,text\n1,"one,\nand more"\n2,two\n', "csv"),
        ("a.dat", "id;body\r\n1;one\r\n", "csv"),
        ("a.tab", "id\tbody\n1\tone\n", "csv"),
        ("a.ipynb", '{\n "cells": []\n}', None),
        ("a.txt", "Well, then\nSo, now\n", None),
        ("a.txt", "{curly} prose\n", None),
    ],
)
def test_other_records_with_no_telling_suffix_are_warned_of(tmp_path, caplog, name, text, kind):
    assert read_texts(write(tmp_path / name, text)) == [text]
    assert f"Set source.format={kind} " in caplog.text if kind else not caplog.text


def test_parq(tmp_path):
    assert read_texts(write_parquet(tmp_path / "a.parq", ["one"]).parent) == ["one"]


def test_urls_that_differ_only_in_their_query(tmp_path):
    """The server gives no ETag, and both files have the same size."""

    class ByQuery(BaseHTTPRequestHandler):
        def do_GET(self):
            body = as_jsonl(table_of([parse_qs(urlsplit(self.path).query)["id"][0]]))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), ByQuery) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        one, two = (f"'http://127.0.0.1:{server.server_port}/a.jsonl?id={each}&key=hidden'" for each in "12")
        try:
            output = prepare(f"[{one},{two}]", tmp_path / "out")
            with_val = prepare(f"[{one}]", tmp_path / "val", f"source.val_path=[{two}]")
        finally:
            server.shutdown()
    assert output.documents() == ["1", "2"]
    assert [row["file"] for row in output.index()] == ["1/a.jsonl", "2/a.jsonl"]
    assert "hidden" not in json.dumps([output.manifest, output.run])
    assert (with_val.documents(), with_val.documents("val")) == (["1"], ["2"])


def test_a_hub_cache_with_its_markers_and_resharded_revisions(tmp_path, caplog):
    root = tmp_path / "datasets--someone--notes"
    for name in ("CACHEDIR.TAG", "version.txt", f"{root.name}/refs/main"):
        write(tmp_path / name, "a" * 40)
    write(root / f"snapshots/{'a' * 40}/notes.md", "notes")
    assert read_texts(tmp_path) == ["notes"]
    write(root / f"snapshots/{'a' * 40}/0-of-1.txt", "one")
    read_texts(root)
    assert not caplog.text
    write(root / f"snapshots/{'b' * 40}/0-of-2.txt", "one")
    read_texts(root)
    assert "several revisions, which may hold the same documents" in caplog.text


def test_a_missing_file_of_a_delta_table_is_warned_of(delta_table, caplog):
    assert read_texts(delta_table, exclude=("new.parquet",)) == ["kept 1"]
    assert not caplog.text
    (delta_table / "day=1/new.parquet").unlink()
    assert read_texts(delta_table) == ["kept 1"]
    assert "new.parquet, which is missing" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dump", '{"body": "one<|endoftext|>"}\n{"body": "two<|endoftext|>"}\n'),
        ("dump.bak", '[{"body": "one"}]'),
        ("export", "Review Id,Review Text\n1,good\n2,bad\n"),
    ],
)
def test_more_records_that_are_read_as_text_with_a_warning(tmp_path, caplog, name, text):
    read_texts(write(tmp_path / name, text))
    assert "seems to hold records" in caplog.text

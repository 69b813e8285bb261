"""WARC and WET files: what each record becomes, sharing a file among blocks, and damage."""

import gzip
import random
import zlib

import pyarrow as pa
import pytest

from prep.errors import UserError
from prep.recipe import Shuffle, Source
from prep.sources import pages
from prep.sources.blocks import cut_blocks
from prep.sources.pin import pin_input
from prep.sources.row_numbers import count_rows
from tests.support.inputs import read_records, read_texts, write, write_anew
from tests.support.jobs import prepare, prose, refusal, shardmill
from tests.support.warcs import by_record, crawl, page, record, response

HTML = page("Grüße, " * 40)
BODY = HTML.encode()
CHUNKED, GZIPPED = "Transfer-Encoding: chunked", "Content-Encoding: gzip"


def chunked(data):
    pieces = [data[at : at + 26] for at in range(0, len(data), 26)]
    return b"".join(b"%X;name=value\r\n%b\r\n" % (len(each), each) for each in pieces) + b"0\r\n\r\n"


def read_one(tmp_path, data, **settings):
    """The record after it must be read whatever this one holds."""
    source = write(tmp_path / "a.warc", data + response("next"))
    *records, last = read_records(source, **settings)
    assert last == (1, "next")
    return records[0][1:] if records else None


def test_a_page_has_its_id_its_columns_and_its_place_among_all_records(tmp_path):
    source = write(tmp_path / "a.warc.gz", crawl(["one", "two"]))
    output = prepare(source, tmp_path / "out", "source.filter.none_of.url=[http://site0.test/]")
    assert output.documents() == ["two"]
    assert [(row["id"], row["row"]) for row in output.index()] == [("<urn:test:http://site1.test/>", 5)]
    assert output.manifest["documents"] == {"read": 2, "kept": 1, "dropped": {"url_excluded": 1}}
    assert shardmill("verify", tmp_path / "out").code == 0
    dated = prepare(source, tmp_path / "dated", "source.id_column=date")
    assert dated.index()[0]["id"] == "2024-05-18T01:58:10Z"
    assert "no column 'score'" in refusal(source, tmp_path / "no", "source.filter.min.score=1")


@pytest.mark.parametrize(
    "data",
    [
        response(chunked(BODY), CHUNKED),
        response(gzip.compress(BODY), GZIPPED),
        response(chunked(gzip.compress(BODY)), "content-encoding: X-GZIP", "TRANSFER-ENCODING: Chunked"),
        response(zlib.compress(BODY), "Content-Encoding: deflate"),
        response(zlib.compress(BODY, wbits=-15), "Content-Encoding: deflate"),
        response(pa.compress(BODY, "brotli", asbytes=True), "Content-Encoding: br"),
        response(pa.compress(BODY, "zstd", asbytes=True), "Content-Encoding: zstd"),
        response(BODY, CHUNKED, GZIPPED),  # Decoded by the crawler, which kept the headers.
        response(BODY, "Content-Encoding: UTF-8"),
        response(BODY, "Set-Cookie: " + "é" * 5000),
        response(BODY, content_type=None),
        response(BODY, content_type="Application/XHTML+XML;charset=latin1"),
        response(BODY, content_type="text/plain", Identified_Payload_Type="text/html"),
        record("response", b"HTTP/1.0 200 OK\nContent-Type: text/html\n\n" + BODY),
        record("response", b"HTTP/2 200\r\ncontent-type: text/html\r\n\r\n" + BODY),
        record("resource", BODY, "text/html"),
    ],
    ids=lambda _: "",
)
def test_a_body_is_decoded_however_it_was_sent(tmp_path, data):
    assert read_one(tmp_path, data) == (HTML,)


@pytest.mark.parametrize(
    ("text", "encoding", "header"),
    [
        ("<p>Привет, мир", "cp1251", "text/html; charset=windows-1251"),
        ("<p>“café”", "cp1252", 'text/html; charset="ISO-8859-1"'),
        ("<meta charset=Shift_JIS><p>表ソ", "cp932", "text/html"),
        ("<meta charset=koi8-r><p>мир", "koi8-r", "text/html; charset=no-such-thing"),
        ("<p>" + "Съешь же ещё этих мягких французских булок, да выпей чаю. " * 5, "cp1251", "text/html"),
        ("<p>é中", "utf-16", "text/html"),
    ],
)
def test_a_page_is_decoded_by_its_header_its_meta_tag_or_its_bytes(tmp_path, text, encoding, header):
    assert read_one(tmp_path, response(text.encode(encoding), content_type=header)) == (text,)


@pytest.mark.parametrize(
    "charset", ["utf-8", "utf-16", "x-user-defined", "iso-2022-kr", "iso-8859-8-i", "x-mac-cyrillic", "hex"]
)
def test_no_charset_stops_a_job(charset):
    assert pages.as_utf8(b"<p>a\xff\xd8\x81", charset).decode()


def test_a_character_that_is_cut_in_two_spoils_nothing_else(tmp_path):
    data = response("<p>é é".encode()[:-1], content_type="text/html; charset=utf-8")
    assert read_one(tmp_path, data) == ("<p>é \ufffd",)


@pytest.mark.parametrize(
    ("data", "outcome"),
    [
        (response(BODY, status="404 Not Found"), ("http_error", "HTTP 404")),
        (response(BODY, status="301 Moved"), ("http_error", "HTTP 301")),
        (response("User-agent: *", content_type="text/plain"), ("not_html", "text/plain")),
        (response("%PDF", Identified_Payload_Type="application/pdf"), ("not_html", "application/pdf")),
        (response(b"\x89PNG\r\n", content_type=None), ("not_html", "no type is stated")),
        (record("response", "a.test. IN A 1.2.3.4", "text/dns"), ("not_html", "text/dns")),
        (record("continuation", "more"), ("not_html", "a record of the type 'continuation'")),
        (record("revisit", "HTTP/1.1 200 OK\r\n\r\n"), ("revisit", None)),
        (record("response", ""), ("broken_response", "it has no status line")),
        (
            response(b"\x1f\x8b\x08" + b"\xff" * 30, GZIPPED),
            ("broken_response", "its body is not valid gzip"),
        ),
        (response(b"\xff" * 30, "Content-Encoding: br"), ("broken_response", "its body is not valid br")),
        (record("resource", "a log", "text/plain", "<metadata://gnu.org/software/wget/warc/wget.log>"), None),
        (record("request", "GET / HTTP/1.1\r\n\r\n"), None),
    ],
    ids=lambda _: "",
)
def test_what_is_no_page_is_counted_under_its_reason(tmp_path, data, outcome):
    assert read_one(tmp_path, data) == outcome


@pytest.mark.parametrize("encoding", ["none", "gzip", "br", "zstd"])
def test_a_huge_page_is_dropped_and_the_job_goes_on(tmp_path, encoding):
    body = b"a" * (pages.MOST_PAGE_BYTES + (2 << 20))
    body = body if encoding == "none" else pa.compress(body, encoding.replace("br", "brotli"), asbytes=True)
    assert read_one(tmp_path, response(body, f"Content-Encoding: {encoding}"))[0] == "page_too_large"


def test_a_truncated_page_is_kept_and_counted_unless_it_is_filtered(tmp_path):
    records = [
        response("<p>whole"),
        response("<p>by the crawl", Truncated="length"),
        response(chunked(b"<p>in a chunk")[:-9], CHUNKED),
        response(gzip.compress(b"<p>in gzip")[:-8], GZIPPED),
    ]
    source = write(tmp_path / "a.warc", b"".join(records))
    output = prepare(source, tmp_path / "out")
    assert output.documents() == ["whole", "by the crawl", "in a chu", "in gzip"]
    assert output.manifest["notes"] == {"truncated_pages": 3}
    whole = prepare(source, tmp_path / "whole", "source.filter.none_of.truncated=[length,unspecified]")
    assert whole.documents() == ["whole"]


def test_wet_text_is_never_extracted(tmp_path):
    text = "How to write <b>bold</b>:\n\n  &lt;b&gt;"
    source = write(tmp_path / "a.warc.wet", record("conversion", text, "text/plain"))
    assert prepare(source, tmp_path / "out", "source.transforms=[extract]").documents() == [text]


def nested_records():
    """Crawlers also fetch WARC files. Deflate stores a compressed one as it is."""
    dice = random.Random(0)
    inner = [response(page(dice.randbytes(2000).hex())) for _ in range(70)]
    files = [by_record(inner), b"".join(inner), by_record(inner[:2])]
    records = [response(page(text)) for text in prose(40)]
    for at, data in zip((10, 20, 42), files, strict=True):
        records.insert(at, response(data, content_type="application/warc"))
    return records


@pytest.mark.parametrize("form", ["plain", "by record", "stored", "one stream", "cut anywhere"])
def test_any_blocks_give_the_same_records_though_a_record_holds_a_warc_file(tmp_path, form):
    records = nested_records()
    data = b"".join(records)
    name, stored = {
        "plain": ("a.warc", data),
        "by record": ("a.warc.gz", by_record(records)),
        "stored": ("a.warc.gz", by_record(records, level=0)),
        "one stream": ("a.warc.gz", gzip.compress(data)),
        "cut anywhere": ("a.warc.gz", by_record(data[at : at + 999] for at in range(0, len(data), 999))),
    }[form]
    source, texts = write(tmp_path / name, stored), iter(prose(40))
    expected = [
        (row, "not_html", "application/warc") if row in (10, 20, 42) else (row, page(next(texts)))
        for row in range(43)
    ]
    for block_bytes in (3001, 70_000):
        assert read_records(source, block_bytes=block_bytes, order=reversed) == expected


def test_the_slices_of_a_gzip_file_share_its_records(tmp_path):
    source = Source(path=(str(write(tmp_path / "a.warc.gz", crawl(prose(300)))),))
    blocks = cut_blocks(pin_input(source, lambda _: set()).files, 30_000, Shuffle())
    rows = [count_rows(source, block.slices[0])[1] for block in blocks]
    assert sum(rows) == 901
    assert max(rows) < 901 / 4


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "packed after the cut.warc.gz"])
def test_a_file_that_is_cut_within_any_record_is_refused(tmp_path, name):
    records = [response("one"), record("request", ""), response("two", status="404 No")]
    pack = by_record if name == "a.warc.gz" else b"".join
    data, ends = pack(records), {len(pack(records[:count])) for count in (1, 2)}
    ends.add(len(pack(records[:2])) - 4)  # An empty record's headers end just as a record does.
    for size in sorted({*range(1, len(data), 17), *range(len(data) - 9, len(data))} - ends):
        source = write_anew(tmp_path, name, gzip.compress(data[:size]) if " " in name else data[:size])
        with pytest.raises(UserError, match=r"cut off|does not begin as a WARC"):
            read_texts(source, block_bytes=300)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"Length: 47", b"Length: 45", 1),
        lambda data: data.replace(b"Length: 47", b"Length: 67", 1),
        lambda data: data.replace(b"Content-Length", b"Content-Lengthy"),
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data + b"junk\r\n\r\n",
    ],
)
def test_a_damaged_file_is_never_skipped(tmp_path, damage):
    source = write(tmp_path / "a.warc", damage(response("one") + response("two")))
    assert "a.warc " in refusal(source, tmp_path / "out", "source.on_error=skip")


def test_a_changed_byte_of_a_gzip_file_changes_no_text(tmp_path):
    data = crawl(texts := prose(6))
    for at in range(0, len(data), 97):
        source = write_anew(tmp_path, "a.warc.gz", data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        try:
            read = read_texts(source, block_bytes=1500)
        except UserError:
            continue
        assert read == list(map(page, texts))  # A member's header has bytes that no checksum covers.

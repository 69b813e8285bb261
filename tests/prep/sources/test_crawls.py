"""Finding a crawl's pages: in folders and archives, as HTML files, and through a dump's list."""

import gzip
import io
import json
import tarfile

import pytest

from prep.sources import common_crawl
from prep.storage import retries
from tests.support.hub import Hub
from tests.support.inputs import write
from tests.support.jobs import byte_tokenizer, job_arguments, prepare, refusal, shardmill
from tests.support.text import texts
from tests.support.warcs import by_record, crawl, page, record

pytestmark = pytest.mark.slow

WAT = by_record([record("metadata", "{}", "application/json")])
SITE = {"a.html": page("one"), "b/c.HTM": page("two"), "style.css": "p {}" * 999, "robots.txt": "Allow: /"}


def wet(text):
    return by_record([record("conversion", text, "text/plain")])


def folder(tmp_path, files):
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    return tmp_path / "in"


def archive(tmp_path, files, name="in.tar"):
    with tarfile.open(tmp_path / name, "w") as tar:
        for member, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            (info := tarfile.TarInfo(member)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return tmp_path / name


def test_of_a_dumps_three_formats_each_page_is_read_once(tmp_path):
    files = {"warc/1.warc.gz": crawl(["one"]), "wat/1.warc.wat.gz": WAT}
    source = folder(tmp_path, files | {"wet/1.warc.wet.gz": wet("ONE"), "wet/2.warc.wet.gz": wet("TWO")})
    output = prepare(source, tmp_path / "out")
    assert output.documents() == ["one", "TWO"]
    assert "1 WET file, such as wet/1.warc.wet.gz, will not be read" in output.result.err
    only_wet = prepare(source, tmp_path / "wet", "source.exclude=[*.warc,*.warc.gz]")
    assert only_wet.documents() == ["ONE", "TWO"]
    for path in source / "wat", source / "wat/1.warc.wat.gz":
        assert "is a WAT file" in refusal(path, tmp_path / "wat")


@pytest.mark.parametrize("holder", [folder, archive])
def test_what_wget_saves_beside_its_warc_file_is_not_read(tmp_path, holder):
    output = prepare(holder(tmp_path, SITE | {"z.warc.gz": crawl(["it"]), "z.cdx": "CDX"}), tmp_path / "out")
    assert output.documents() == ["it"]


@pytest.mark.parametrize("name", ["download", "a.txt", "a.warc.open", "a.gz"])
def test_a_warc_file_is_known_by_its_content(tmp_path, name):
    data = crawl(["one"])
    source = write(tmp_path / name, data if name.endswith(".gz") else gzip.decompress(data))
    assert prepare(source, tmp_path / "out").documents() == ["one"]
    assert prepare(source, tmp_path / "text", "source.format=text").documents()[0].startswith("WARC/1.0")


def test_a_warc_file_beside_other_data_is_ignored_as_it_always_was(tmp_path):
    source = folder(tmp_path, {"a.jsonl": '{"text": "row"}\n' * 99, "b.warc.gz": crawl(["one"])})
    output = prepare(source, tmp_path / "out")
    assert output.documents() == ["row"] * 99
    assert "will not be read: b.warc.gz" in output.result.err


def test_a_warc_file_in_a_tree_of_text_is_refused(tmp_path):
    source = folder(tmp_path, {"a.py": "pass\n" * 999, "b.warc.gz": crawl(["one"])})
    assert "Set source.format=warc" in refusal(source, tmp_path / "out")
    assert prepare(source, tmp_path / "out", "source.format=warc").documents() == ["one"]


def test_only_the_pages_of_a_mixed_input_are_extracted(tmp_path):
    source = folder(tmp_path, {"a.jsonl": '{"text": "<p>row</p>"}', "b.warc.gz": crawl(["one"])})
    output = prepare(f"[{source}/a.jsonl,{source}/b.warc.gz]", tmp_path / "out")
    assert output.documents() == ["<p>row</p>", "one"]


@pytest.mark.parametrize("name", ["text_jsonl", "text_parquet"])
def test_pages_become_a_text_output_though_the_job_does_not_list_extract(tmp_path, name):
    source = folder(tmp_path, {"a.warc.gz": crawl(["one", "two"])})
    assert texts(prepare(source, tmp_path / "out", f"output.format={name}")) == ["one", "two"]


def test_pages_that_only_a_later_archive_holds_are_not_written_as_html(tmp_path):
    paths = archive(tmp_path, {"a.txt": "text"}), archive(tmp_path, {"a.warc.gz": crawl(["one"])}, "2.tar")
    source = f"[{paths[0]},{paths[1]}]"
    assert "Put extract first" in refusal(source, tmp_path / "out")
    assert prepare(source, tmp_path / "out", "source.transforms=[extract]").documents() == ["text", "one"]


@pytest.mark.parametrize("holder", [folder, archive])
@pytest.mark.parametrize(
    "setting", ["source.format=html", "source.transforms=[extract]", "source.transforms=[pii]"]
)
def test_html_files_are_pages_if_the_job_says_so_or_curates_its_text(tmp_path, holder, setting):
    assert prepare(holder(tmp_path, SITE), tmp_path / "out", setting).documents() == ["one", "two"]
    assert "2 of 2 sampled" in shardmill("verify", tmp_path / "out").out


def test_html_files_stay_plain_text_in_a_job_of_the_first_release(tmp_path):
    output = prepare(folder(tmp_path, SITE), tmp_path / "out")
    assert output.documents() == [SITE[name] for name in sorted(SITE)]
    assert "set source.format=html" in output.result.err


def test_a_page_in_a_tree_of_code_is_code(tmp_path):
    files = {"a.py": "pass\n" * 99, "b.html": page("one")}
    output = prepare(folder(tmp_path, files), tmp_path / "out", "source.transforms=[pii]")
    assert output.documents() == list(files.values())
    assert "HTML" not in output.result.err


def test_an_html_file_is_read_however_it_was_saved(tmp_path):
    html = page("café “one”")
    files = {f"{name}.html": html.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")}
    files |= {
        "meta.html": f"<meta charset=cp1252>{html}".encode("cp1252"),
        "a.html.gz": gzip.compress(html.encode()),
    }
    source = folder(tmp_path, files | {"picture.html": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(99)})
    output = prepare(source, tmp_path / "out", "source.format=html")
    assert output.documents() == ["café “one”"] * 5
    assert output.manifest["documents"]["dropped"] == {"not_html": 1}
    dos = write(tmp_path / "dos.html", page("café").encode("cp850"))
    assert prepare(dos, tmp_path / "dos", "source.format=html", "source.encoding=cp850").documents() == [
        "café"
    ]


DUMP = "crawl-data/CC-MAIN-2024-22"
TEXTS = [f"page {number}" for number in range(30)]
PATHS = [f"{DUMP}/segments/1/warc/{30 - number}.warc.gz" for number in range(30)]


@pytest.fixture
def server(monkeypatch):
    server = Hub()
    server.list = server.serve(f"{DUMP}/warc.paths.gz", gzip.compress("\n".join(PATHS).encode()))
    for path, text in zip(PATHS, TEXTS, strict=True):
        server.serve(path, crawl([text]))
    monkeypatch.setenv(common_crawl.SERVER_VARIABLE, server.serve("", b""))
    monkeypatch.setattr(retries, "pause", lambda _: None)
    yield server
    server.close()


def by_name(tmp_path, *overrides):
    settings = ["execution.mode=inline", f"tokenizer.name={byte_tokenizer()}", f"output.uri={tmp_path}/named"]
    return shardmill("prepare", "source.dataset=CC-MAIN-2024-22", *settings, *overrides)


def test_a_dump_is_read_in_the_order_of_its_list_though_the_server_is_busy(tmp_path, server):
    server.fail(PATHS[-1], 503, times=retries.ATTEMPTS + 5)
    output = prepare(server.list, tmp_path / "out")
    assert output.documents() == TEXTS
    assert [row["file"] for row in output.index()] == PATHS
    assert "30 of 30 sampled" in shardmill("verify", tmp_path / "out", "--samples=100").out
    assert by_name(tmp_path).code == 0
    assert (tmp_path / "named/train_000.bin").read_bytes() == (tmp_path / "out/train_000.bin").read_bytes()


def test_a_dumps_wet_files_are_its_other_config(tmp_path, server):
    server.serve(f"{DUMP}/wet.paths.gz", gzip.compress(f"{DUMP}/a.warc.wet.gz\n".encode()))
    server.serve(f"{DUMP}/a.warc.wet.gz", wet("ONE"))
    assert by_name(tmp_path, "source.config=wet").code == 0
    assert (tmp_path / "named/train_000.bin").read_bytes()[:6:2] == b"ONE"
    assert "takes warc or wet" in by_name(tmp_path, "source.config=wat").err


def test_the_driver_asks_about_only_the_first_files_of_a_dump(tmp_path, server):
    absent = [f"{DUMP}/{number}.warc.gz" for number in range(300)]
    listing = server.serve(f"{DUMP}/warc.paths", "\n".join(PATHS + absent).encode())
    assert prepare(listing, tmp_path / "out", "budget.tokens=14").documents() == TEXTS[:2]
    assert len(server.requests) < 100
    whole = job_arguments(server.list, tmp_path / "planned")[1:]
    assert json.loads(shardmill("plan", *whole, "--json").out)["tokens"]["train"] == pytest.approx(
        230, rel=0.2
    )
    assert "0.warc.gz is in the crawl's list of files, but does not exist" in refusal(
        listing, tmp_path / "all"
    )


def test_a_list_may_be_cut_down_in_an_editor(tmp_path, server):
    listing = write(tmp_path / "my.warc.paths", f"\ufeff# Two\r\n{PATHS[3]} \r\n\r\n{PATHS[1]}\r\n{PATHS[0]}")
    assert prepare(listing, tmp_path / "out", "source.exclude=[30.*]").documents() == ["page 3", "page 1"]
    write(tmp_path / PATHS[3], crawl(["a local copy"]))
    local = prepare(write(tmp_path / "warc.paths", PATHS[3]), tmp_path / "local")
    assert local.documents() == ["a local copy"]
    assert "has the line '<html>'" in refusal(write(tmp_path / "wet.paths", "<html>"), tmp_path / "no")


def test_a_server_that_stays_busy_ends_the_job_and_the_next_run_resumes(tmp_path, server):
    server.fail(PATHS[-1], 503, times=retries.BUSY_ATTEMPTS)
    stopped = shardmill(*job_arguments(server.list, tmp_path / "out"))
    assert (stopped.code, "last with HTTP 503" in stopped.err) == (1, True)
    before = server.count(PATHS[20])
    assert prepare(server.list, tmp_path / "out").documents() == TEXTS
    assert server.count(PATHS[20]) == before

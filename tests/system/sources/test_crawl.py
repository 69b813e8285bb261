"""Real pages and real crawlers' files, through the readers, `extract` and recipe=crawl."""

import functools
import gzip
import re
import shutil
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import mean

import pyarrow.parquet as pq
import pytest

from prep.transforms.crawl.markup import NO_ICON, strip_and_count
from tests.support import dying
from tests.support.inputs import read_texts, write
from tests.support.jobs import Output, job_arguments, prepare, shardmill_process
from tests.support.material import material
from tests.support.warcs import page


def texts_by_id(output):
    return dict(zip((row["id"] for row in output.index()), output.documents(), strict=True))


def word_f1(found, wanted):
    found, wanted = (Counter(re.findall(r"\w+", text.lower())) for text in (found, wanted))
    return 2 * (found & wanted).total() / (found.total() + wanted.total())


@pytest.mark.parametrize(("name", "least"), [("articles", 0.91), ("wcxb", 0.82)])
def test_the_extracted_text_is_the_labelled_main_text(tmp_path, name, least):
    crawl = material("corpus/crawl")
    texts = texts_by_id(prepare(crawl / f"pages/{name}*", tmp_path / "out"))
    labels = pq.read_table(crawl / f"labels/{name}.parquet").to_pylist()
    assert mean(word_f1(texts.get(label["id"], ""), label["main_text"]) for label in labels) >= least


def test_stripping_real_pages_takes_nothing_that_resiliparse_reads():
    """Its rules count a script as text of the element around it, so scripts are emptied on both sides."""
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    main_text = functools.partial(extract_plain_text, main_content=True, alt_texts=False)
    for html in read_texts(material("corpus/crawl/pages/random.warc.gz")):
        tree = HTMLTree.parse(html)
        for element in tree.document.query_selector_all(
            "script,style,textarea,title,iframe,noembed,noframes"
        ):
            if element.first_child:
                element.first_child.value = ""
        stripped = strip_and_count(html.encode())[0].decode().replace(NO_ICON, "")
        assert main_text(stripped) == main_text(tree)


@pytest.mark.parametrize(
    "name", ["CC-MAIN-2016-50.warc.wet.gz", "CC-MAIN-2020-34.warc.gz", "heritrix-2008.warc.gz"]
)
def test_every_capture_of_a_real_crawler_is_counted_in_any_blocks(tmp_path, name):
    source = material("corpus/crawl/crawlers") / name
    (plain := tmp_path / name.removesuffix(".gz")).write_bytes(data := gzip.decompress(source.read_bytes()))
    whole = prepare(source, tmp_path / "whole")
    captures = len(re.findall(rb"\r\nWARC-Type: (?:response|conversion)\r\n", data))
    assert whole.manifest["documents"]["read"] == captures
    assert whole.manifest["documents"]["dropped"] == (
        {"not_html": 158, "http_error": 47, "no_text": 1} if "heritrix" in name else {}
    )
    for path in source, plain:
        shared = prepare(path, tmp_path / f"out-{path.name}", "source.block_bytes=50k")
        assert texts_by_id(shared) == texts_by_id(whole)
        assert [row["row"] for row in shared.index()] == [row["row"] for row in whole.index()]


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    LINKS = ("chunked", "gzip", "latin", "moved", "gone", "picture.png")

    def do_GET(self):
        name = self.path.strip("/")
        links = "" if name else "".join(f"<a href={each}></a>" for each in self.LINKS)
        body = page(f"café {name}{links}").encode("cp1252" if name == "latin" else "utf-8")
        headers = {"Content-Type": "image/png" if "png" in name else "text/html"}
        if name == "latin":
            headers["Content-Type"] += "; charset=iso-8859-1"
        if name == "gzip":
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if name == "chunked":
            body = b"9\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (body[:9], len(body) - 9, body[9:])
        headers |= {"Transfer-Encoding": "chunked"} if name == "chunked" else {"Content-Length": len(body)}
        self.send_response({"moved": 301, "gone": 404, "robots.txt": 404}.get(name, 200))
        for header in (headers | {"Location": "/target"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.skipif(not shutil.which("wget"), reason="there is no wget")
def test_what_wget_crawls_from_a_local_site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def crawl(name, *options):
            (tmp_path / name).mkdir()
            address = f"http://127.0.0.1:{server.server_port}/"
            wget = ["wget", "--no-config", "--no-proxy", "-qrE", "--warc-file=site", "--warc-cdx", *options]
            subprocess.run([*wget, address], cwd=tmp_path / name, timeout=60, check=False)
            return tmp_path / name, address

        packed, address = crawl("packed")
        plain, _ = crawl("plain", "--no-warc-compression")
        again, _ = crawl("again", f"--warc-dedup={packed}/site.cdx")
        server.shutdown()
    for source in packed / "site.warc.gz", plain / "site.warc":
        output = prepare(source, source.parent / "out", "source.id_column=url")
        names = ("", "chunked", "gzip", "latin", "target")
        assert texts_by_id(output) == {address + name: f"café {name}".strip() for name in names}
        assert output.manifest["documents"]["dropped"] == {"http_error": 3, "not_html": 1}
    both = prepare(f"[{packed},{again}]", tmp_path / "both").manifest["documents"]
    assert both["dropped"]["revisit"] >= 5


def test_the_recipe_gives_the_same_bytes_for_any_workers_and_after_a_kill(tmp_path):
    articles = material("corpus/crawl/pages/articles.warc.gz").read_bytes()
    source = write(tmp_path / "warcs/a.warc.gz", articles).parent
    # The first pages again, each with a word changed.
    records = re.split(rb"(?=WARC/1\.\d\r\n)", gzip.decompress(articles))[:30]
    write(source / "b.warc", b"".join(record.replace(b" would ", b" could ") for record in records))
    settings = ["recipe=crawl", "source.block_bytes=400k", "output.shard_tokens=100k"]
    expected = prepare(source, tmp_path / "inline", *settings)
    assert expected.manifest["documents"]["kept"] > 50
    assert expected.manifest["documents"]["dropped"]["near_duplicate"] >= 5
    assert {row["file"] for row in expected.index()} == {"a.warc.gz"}
    job = functools.partial(job_arguments, source)
    on_ray = shardmill_process(*job(tmp_path / "ray", *settings, "execution.mode=ray", "execution.workers=2"))
    assert on_ray.code == 0, on_ray.err
    assert Output(tmp_path / "ray").hashes() == expected.hashes()

    arguments = job(tmp_path / "killed", *settings, "execution.workers=1")
    assert shardmill_process("encode", *arguments, command=dying.COMMAND).code == -9
    resumed = prepare(source, tmp_path / "killed", *settings)
    assert 0 < resumed.run["parts_reused"] < 10
    assert resumed.hashes() == expected.hashes()

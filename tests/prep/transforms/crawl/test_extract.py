"""`extract`: its text, its place among the transforms, and the pages that it refuses to parse."""

import random

import pyarrow as pa
import pytest

from prep.sources.pages import IS_HTML, MOST_PAGE_BYTES
from prep.transforms.crawl.extract import DEEPEST
from prep.transforms.crawl.markup import strip_and_count
from tests.support.curation import pinned, table_of
from tests.support.inputs import write
from tests.support.jobs import prepare, refusal, write_parquet
from tests.support.warcs import ARTICLE, crawl, page

ENGINES = ["resiliparse", "trafilatura"]


def extracted(texts, **options):
    """Return each text after the transform, or else the reason why it was dropped."""
    records = table_of(texts).append_column(IS_HTML.field, pa.nulls(len(texts), pa.float64()))
    return [
        each["reason"] or each["text"] for each in pinned("extract", **options).load()(records).to_pylist()
    ]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_page_gives_its_main_text_however_often_it_was_seen(engine):
    texts = [*[page(ARTICLE)] * 6, "<html><script>a</script></html>", None]
    assert extracted(texts, engine=engine) == [*[ARTICLE] * 6, "no_text", None]


def test_a_page_that_is_all_inside_what_looks_like_a_menu_keeps_its_text():
    assert extracted([f"<body><nav>Home</nav><div class=sidebar role=navigation><p>{ARTICLE}"]) == [ARTICLE]


def test_a_lone_letter_or_currency_sign_is_text_and_an_icon_is_not():
    html = page(f"<i>\ue900</i><b>猫</b>は<a> 犬 </a><span>€</span>5<i>▶</i>. {ARTICLE}")
    assert extracted([html]) == [f"猫は 犬 €5. {ARTICLE}"]


def test_html_is_taken_from_any_column_and_plain_text_is_left_alone(tmp_path):
    plain = "if a<b and c>d:\n    write to <me@a.test>"
    source = write_parquet(tmp_path / "a.parquet", {"body": ["<p>Fish &amp; <i>chips</i></p>", plain]})
    output = prepare(source, tmp_path / "out", "source.text_column=body", "source.transforms=[extract]")
    assert output.documents() == ["Fish & chips", plain]


@pytest.mark.parametrize(
    ("html", "reason"),
    [
        ("<div>" * 190_000, "page_too_deep"),
        ("<div>" * DEEPEST, "page_too_deep"),
        ("<div>" * 100 + "word " * 200_000, "page_too_deep"),
        ("<div/>" * 50_000, "page_too_deep"),
        ("<svg><xmp>" + "<div>" * 190_000, "page_too_deep"),
        ("<span><div></span></div>" * 45_000, "page_too_deep"),  # The parser ignores each </span>.
        ("<br>" * 30_000 + "<div><object></div></object>" * 40_000, "page_too_deep"),
        ("<!-->" + "<div>" * 50_000, "page_too_deep"),
        ("<li><dd>" * 90_000, "page_too_deep"),
        ("<p>" + "".join(f"<b id={n}>" for n in range(200)) + "<p>x" * 50_000, "page_too_deep"),
        (f"<p><a id='{'a' * 1_000_000}'>" + "<p>x" * 50_000, "page_too_deep"),
        (f"<div><b id='{'a' * 1_000_000}'><table></b></table></div>" + "<p>x" * 50_000, "page_too_deep"),
        ("<p " + " ".join(f"a{n}=1" for n in range(100_000)) + ">", "page_too_large"),
        ("".join(f"<body a{n}=1>" for n in range(2000)), "page_too_large"),
        ("<select>" + "<option>x" * 100_000, "page_too_large"),
        ("<br>" * 1_000_000, "page_too_large"),
        ("".join(f"<x{n}></x{n}>" for n in range(95_000)), "page_too_large"),
        ("< " * 1_000_000, "page_too_large"),
        ("a" * MOST_PAGE_BYTES, "page_too_large"),
    ],
    ids=lambda value: value[:14],
)
def test_a_page_that_would_stall_the_parser_is_dropped(html, reason):
    assert extracted([f"<html>{html}text"]) == [reason]


@pytest.mark.parametrize(
    "html",
    [
        "<div>" * (DEEPEST - 3),
        "<table>" + "<tr><td><font size=2><a href=a>" * 1000 + "</table>",
        "<ul>" + "<li>" * 10_000 + "</ul>",
        "<svg>" + "<path d='M0 0'/>" * 10_000 + "</svg>",
        "<script>" + "a<b; '<div>';" * 10_000 + "</SCRIPT >",
        "<!-- " + "<div>" * 10_000 + " -->",
        "<img alt='" + "<div> " * 10_000 + "'>",
        "<template><template></template>" + "<div>" * 190_000 + "</template>",
    ],
    ids=lambda value: value[:14],
)
def test_a_page_that_is_only_untidy_is_kept(html):
    assert extracted([f"<html><body>{html}<p>{ARTICLE}"]) == [ARTICLE]


SNIPPETS = (
    "one| two |\n  |a < b|&amp;|<|<br/>|<p>|</p>|<li>|<b>|</b>|</>|<!doctype html>|<?x y?>|"
    "<div data-x='>' class=menu>a menu</div>|<P HIDDEN>no</P>|<i title=''style = 'display:none'id=a>no</i>|"
    "<a href=/a/>link</a>|<pre>  <b>a</b>\n\n  <b>b</b></pre>|<xmp><a href=a></xmp>|"
    "<!-- <p>no -->|<!-->|<!--a--!>|<style>a<b{}</style>|<textarea><p>no</textarea >|<iframe><p>no</iframe>|"
    "<script><!-- write('<script>no</script>no') //--></script>|<script><!-- --> '<script>'</script>|"
    "<script src=a />no</script>|<svg><title/><style>a</style><path d='a'/></svg>|"
    "<template><p>no<template>no</template>no</template>|<ng-template>yes</ng-template>"
)


def test_stripping_a_page_changes_none_of_its_text():
    from resiliparse.extract.html2text import extract_plain_text

    dice = random.Random(0)
    for _ in range(1000):
        html = (
            "<body>"
            + "".join(dice.choices(SNIPPETS.split("|"), k=8))
            + dice.choice(["", "<p class='a", "<plaintext><b>"])
        )
        stripped = strip_and_count(html.encode())[0].decode()
        assert extract_plain_text(stripped, main_content=True) == extract_plain_text(
            html, main_content=True
        ), html


def test_the_scan_counts_what_pythons_parser_finds_and_takes_any_soup():
    from html.parser import HTMLParser

    class Counting(HTMLParser):
        count = 0

        def handle_starttag(self, tag, attributes=()):
            self.count += 1 + len(attributes)

        handle_endtag = handle_starttag

    tags = ["<p>", "</p>", "<A href='a>b' c>", "</a>", '<i x = "1" y=2>', "a < b", "<script>'<p>'</script>"]
    scraps = [*tags, "<", "</", "<!", "<!--", "-->", ">", "'", "=", "<svg>", "<b", "<title>", "\0", "é", "/"]
    dice = random.Random(0)
    for _ in range(200):
        (parser := Counting()).feed(html := "".join(dice.choices(tags, k=20)))
        assert strip_and_count(html.encode())[1].tags_and_attributes == parser.count
    soups = ["<p>" + "".join(dice.choices(scraps, k=dice.randrange(12))) for _ in range(500)]
    assert extracted(soups) == extracted(soups[::-1])[::-1]


def test_pages_are_extracted_first_unless_the_list_places_it(tmp_path):
    source = write(tmp_path / "a.warc.gz", crawl(["Write to me&#64;mail.org"]))
    first = prepare(source, tmp_path / "first", "source.transforms=[pii]")
    assert "me@mail.org" not in first.documents()[0]
    last = prepare(source, tmp_path / "last", "source.transforms=[pii,extract]")
    assert last.documents() == ["Write to me@mail.org"]
    assert "source.transforms.pii comes before extract" in last.result.err


def test_the_engine_none_keeps_the_html(tmp_path):
    source = write(tmp_path / "a.warc.gz", crawl(["one"]))
    assert prepare(source, tmp_path / "out", "source.transforms.extract.engine=none").documents() == [
        page("one")
    ]
    assert "trafilatura" in refusal(source, tmp_path / "no", "source.transforms.extract.engine=lxml")

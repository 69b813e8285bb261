"""The report's section on duplicates."""

import re

import pytest

from tests.support.jobs import prepare, prose, write_jsonl
from tests.support.pages import HOSTILE, Page

ARTICLE = " ".join(prose(5, seed=3))


@pytest.fixture
def source(tmp_path):
    texts = [
        *prose(9),
        ARTICLE,
        *[HOSTILE] * 4,
        ARTICLE,
        f"Updated today: {ARTICLE}",
        *prose(30, seed=1),
        *[HOSTILE] * 9,
    ]
    return write_jsonl(
        tmp_path / "a.jsonl", [{"text": text, "id": f"<b>{row}"} for row, text in enumerate(texts)]
    )


def section_of(output):
    page = (output.folder / "report.html").read_text()
    return next(iter(re.findall(r"<section><h2>Duplicates.*?</section>", page, re.DOTALL)), None)


def test_it_shows_the_most_copied_documents_and_pairs_with_their_differences(source, tmp_path):
    html = section_of(prepare(source, tmp_path / "out", "dedup.mode=minhash", "source.block_bytes=900"))
    page = Page(html)
    assert "14 documents repeated an earlier one." in page.text
    assert re.findall(r"a.jsonl, row (\d+) · id <b>\1\|(\d+)\|(\d+)", page.text) == [
        ("10", "12", "0"),
        ("9", "1", "1"),
    ]
    assert re.findall(r"(Original|Dropped) a.jsonlrow (\d+)", page.text) == [
        ("Original", "9"),
        ("Dropped", "15"),
    ]
    assert re.findall("<mark>(.*?)</mark>", html) == ["Updated today: "]
    assert not page.tags & {"script", "img"}


def test_it_counts_only_what_the_budget_reaches(source, tmp_path):
    budget = sum(len(text.encode()) + 1 for text in (*prose(9), ARTICLE, HOSTILE)) + 5
    html = section_of(prepare(source, tmp_path / "out", "dedup.mode=exact", f"budget.tokens={budget}"))
    assert re.findall(r"row (\d+) · id <b>\1\|(\d+)", Page(html).text) == [("10", "3"), ("9", "1")]


def test_a_large_job_says_that_it_counts_a_sample(source, tmp_path, monkeypatch):
    monkeypatch.setattr("prep.publish.copies.MOST_PARTS_READ", 1)
    html = section_of(prepare(source, tmp_path / "out", "dedup.mode=exact", "source.block_bytes=900"))
    assert re.search(r"13 documents .* among a sample of \d of those", html)


def test_without_duplicates_there_is_no_section(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", prose(5))
    assert not section_of(prepare(source, tmp_path / "out", "dedup.mode=minhash"))

"""The transforms that choose documents, on real text with labels, on the Hub and on Ray."""

import gzip
import json
import re
from collections import Counter
from random import Random

import pyarrow.parquet as pq
import pytest

from prep.errors import UserError
from prep.transforms.crawl.language import code_of
from tests.support.curation import pinned, transformed
from tests.support.fasttext_models import train
from tests.support.hub import Hub
from tests.support.jobs import Output, job_arguments, prepare, prose, write_jsonl
from tests.support.material import material


def rows(name):
    return pq.read_table(material(f"corpus/{name}")).to_pylist()


def test_the_labelled_languages():
    # CLD2 does not know Asturian, and calls Bokmål Norwegian.
    labelled = [row for row in rows("crawl/text/languages.parquet") if row["language_correct"]]
    labelled = [row for row in labelled if row["language"] != "ast_Latn"]
    found = transformed(pinned("language"), [row["text"] for row in labelled])
    expected = [code_of(row["language"]).replace("nb", "no") for row in labelled]
    right = Counter(code for code, record in zip(expected, found, strict=True) if record["language"] == code)
    assert len(right) == 18
    assert all(right[code] >= 0.98 * count for code, count in Counter(expected).items())


def test_every_page_that_datatrove_finds_english_is_kept():
    pages = [row for row in rows("crawl/golden/pages.parquet") if row["extracted"]]
    found = transformed(pinned("language", keep="en"), [row["extracted"] for row in pages])
    pairs = Counter(
        (row["reason"] != "language", not record["reason"]) for row, record in zip(pages, found, strict=True)
    )
    assert pairs[True, False] == 0
    assert pairs[False, True] < 0.03 * len(pages)


def test_urls_get_datatroves_verdicts_from_a_list_of_the_domains_that_it_blocks():
    golden = rows("crawl/golden/urls.parquet")
    domains = [
        ".".join(row["url"].split("/")[2].split(".")[-2:]) for row in golden if row["reason"] == "domain"
    ]
    urls = [row["url"] for row in golden]
    found = transformed(pinned("url", domains=domains, words=["porn", "xxx"]), urls, url=urls)
    names = {"domain": "blocked_domain", "hard_blacklisted": "blocked_word"}
    assert [record["reason"] for record in found] == [names.get(row["reason"]) for row in golden]


def test_planted_items_are_found_and_no_other_web_document_is_dropped():
    folder, web = material("corpus/crawl/benchmarks"), [row["text"] for row in rows("web")]
    entry = pinned(
        "decontaminate", against=[str(folder / "gsm8k_test.jsonl.gz"), str(folder / "humaneval.jsonl.gz")]
    )
    assert [record["detail"] for record in transformed(entry, web) if record["reason"]] == []
    random, hosts = Random(0), [text for text in web if text]
    # The answers that are missed have under three telling words, like `return x + y`.
    for name, column, answer, missed in [
        ("gsm8k_test", "question", "answer", 1),
        ("humaneval", "prompt", "canonical_solution", 16),
    ]:
        items = list(
            map(json.loads, gzip.decompress((folder / f"{name}.jsonl.gz").read_bytes()).splitlines())
        )
        altered = [re.sub(r"[\s.,?]+", " \n", item[column]).swapcase() for item in items]
        planted = [f"{random.choice(hosts)} {text} {random.choice(hosts)}" for text in altered]
        expected = [f"{name}: {item.get('task_id', f'line {at}')}" for at, item in enumerate(items, start=1)]
        # These two differ only in the kind of their brackets.
        expected = [each.replace("HumanEval/61", "HumanEval/56") for each in expected]
        assert [record["detail"] for record in transformed(entry, planted)] == expected
        assert sum(not each["reason"] for each in transformed(entry, [it[answer] for it in items])) == missed


TRAIN, TEST, OTHER = (" ".join(prose(8, seed)) for seed in (1, 2, 3))


def as_line(text):
    return json.dumps({"question": text}).encode()


def test_a_hub_data_set_is_read_by_its_test_split(monkeypatch, tmp_path):
    hub = Hub()
    hub.serve_this_process(monkeypatch, tmp_path)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    hub.add("me/quiz", {"train.jsonl": as_line(TRAIN), "test.jsonl": as_line(TEST)})
    hub.add("me/single", {"data.jsonl": as_line(OTHER)})

    def details(*against):
        return [
            each["detail"]
            for each in transformed(pinned("decontaminate", against=against), [TRAIN, TEST, OTHER])
        ]

    assert details("me/quiz", "me/single") == [None, "me/quiz: line 1", "me/single: line 1"]
    assert details("me/quiz:default:train") == ["me/quiz:default:train: line 1", None, None]
    assert details("hf://datasets/me/quiz/train.jsonl") == ["train: line 1", None, None]
    with pytest.raises(UserError, match="me/quiz has no split 'dev', only train, test"):
        details("me/quiz::dev")
    with pytest.raises(UserError, match="check the config, as in OWNER/NAME:CONFIG:SPLIT"):
        details("me/quiz:main")
    hub.close()


def test_ray_gives_the_bytes_of_one_thread(cluster, tmp_path):
    texts = prose(300)
    records = [
        {"text": f"{text} me@x{at}.org", "url": f"http://site{at % 7}.com/"} for at, text in enumerate(texts)
    ]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    model = train(tmp_path / "lid.bin", zip(["en", "en", "de"] * 20, texts, strict=False))
    transforms = {
        "url": "{domains:site3.com}",
        "language": f"{{keep:en,min_score:0.5,model:'{model}'}}",
        "decontaminate": f"{{against:'{write_jsonl(tmp_path / 'quiz.jsonl', texts[::9])}'}}",
        "pii": "{}",
    }
    options = [
        "source.block_bytes=10k",
        *(f"source.transforms.{name}={each}" for name, each in transforms.items()),
    ]
    inline = prepare(source, tmp_path / "inline", *options)
    assert inline.manifest["documents"]["dropped"].keys() == {"blocked_domain", "language", "contaminated"}
    result = cluster.shardmill(*job_arguments(source, tmp_path / "ray", *options, "execution.mode=ray"))
    assert result.code == 0, result.err
    assert Output(tmp_path / "ray").hashes() == inline.hashes()

"""The compiled split against spaCy's, and the guard that compares them in a job."""

import itertools
import random
import re

import numpy as np
import pytest

from prep.errors import JobError
from prep.tokenizer.engine import as_texts
from prep.transforms.quality import guard, words
from prep.transforms.quality.chunks import MOST_CHUNK_BYTES
from prep.transforms.quality.splitter import Passages, Splitter, shared_splitter
from tests.support.jobs import job_arguments, shardmill, write_jsonl
from tests.support.quality import CHAIN, as_records, hard_texts, loaded, spacy_for, spacy_split, verdicts

pytestmark = pytest.mark.slow


def assert_splits_as_spacy(texts, language="en"):
    for text, ours in zip(texts, Splitter(language).words_and_sentences(texts), strict=True):
        assert ours == spacy_split(text, language), text


def test_hard_texts_get_spacys_words_and_sentences():
    assert_splits_as_spacy(hard_texts(800, 0, spacy_for("en").tokenizer.rules))


def test_every_special_case_with_affixes():
    shapes = ["{}", "({}", "{}),", '"{}"', "x-{}", "{}{}", "{} )"]
    cases = spacy_for("en").tokenizer.rules
    assert_splits_as_spacy([" ".join(shape.replace("{}", case) for shape in shapes) for case in cases])


def test_phrases_that_overlap_and_cross_spaces():
    assert_splits_as_spacy(["x" + "".join(marks) for marks in itertools.product(":-() ", repeat=5)])


def test_urls_are_whole_words_only_where_spacy_says_so():
    chance = random.Random(0)
    parts = [
        "http://",
        "a",
        "b-c",
        ".",
        ".org",
        ".Org",
        "@",
        ":",
        ":80",
        "/",
        "8.8",
        "10.0",
        "é",
        "x" * 31,
        "_",
    ]
    assert_splits_as_spacy(["".join(chance.choices(parts, k=chance.randint(2, 8))) for _ in range(3000)])


def test_neither_the_cache_nor_the_order_changes_a_split():
    texts = hard_texts(300, 1)
    expected, tiny = Splitter("en").words_and_sentences(texts), Splitter("en", cache_entries=2)
    assert tiny.words_and_sentences(texts) == expected
    assert tiny.words_and_sentences(texts[::-1]) == expected[::-1]


def test_a_chunk_over_the_limit_is_cut_between_characters():
    [(found, _)] = Splitter("en").words_and_sentences(["风" * MOST_CHUNK_BYTES])
    assert list(map(len, found)) == [MOST_CHUNK_BYTES // 3] * 3 + [1]


@pytest.mark.parametrize(
    "unit", ["a", ".", "(", ")", "a:", "a.", "a-", "a@", ":)", "[1", " ", "\n", "a ", "'s"]
)
def test_hostile_documents_finish(unit):
    """At this size, spaCy's own quadratic steps would take hours."""
    text = f"a-b{unit * 200_000}-c"
    [(found, _)] = shared_splitter("en").words_and_sentences([text])
    assert "".join(found) == re.sub(r"\s", "", text)
    assert all(len(verdicts([text], kind)) == 1 for kind in CHAIN)


def test_the_chain_splits_a_document_once(monkeypatch):
    chain, sizes, split = loaded(*CHAIN), [], Splitter.split
    monkeypatch.setattr(
        Splitter, "split", lambda self, each: sizes.append(each.sizes.sum()) or split(self, each)
    )
    good = "\n".join(
        f"The mill{n} and wheel{n} turn{n} with water{n} from river{n} today{n}." for n in range(9)
    )
    results = chain(as_records(["a a a a a a", good, good[:200], good]))
    assert results["reason"].to_pylist() == ["top_2_gram", None, "gopher_short_doc", None]
    assert sum(sizes) == len("a a a a a a" + good[:200] + 2 * good)


def test_the_probes_stop_a_splitter_that_differs():
    splitter = Splitter("en")
    splitter._rules.programs.array[:] = splitter._rules.programs[0]
    with pytest.raises(JobError, match=r"On the probe .* where spaCy finds"):
        guard.run_probes(splitter)


def test_the_guard_names_the_file_and_row_of_a_difference(tmp_path, monkeypatch):
    splitter = shared_splitter("en")
    splitter.split(Passages.of(as_texts(["millrace,"])))
    cache = splitter._cache.array.reshape(-1, words.ENTRY_SIZE)
    [entry] = np.flatnonzero(cache[:, 0] == ~np.frombuffer(b"millrace", np.int64)[0])
    cache[entry, 3:5] = cache[entry, 3:5][::-1].copy()
    monkeypatch.setattr(guard.shared_guard("en"), "_next_check", 0)
    source = write_jsonl(
        tmp_path / "a.jsonl", ["spaCy fails on IS_ALPHA.", None, "A millrace, too.", "Fine."]
    )
    settings = "source.transforms=[gopher_quality]", "execution.workers=1"
    result = shardmill(*job_arguments(source, tmp_path / "out", *settings))
    cache[entry] = 0
    assert result.code == 1
    assert re.search(r"a\.jsonl, (row 2|line 3).*'m' where spaCy finds 'millrace'", result.err), result.err
    assert not (tmp_path / "out/manifest.json").exists()


def test_the_guard_keeps_to_its_share_of_the_time(monkeypatch):
    now, checks = [0.0], []

    def slow_spacy(language, texts):
        checks.append(now[0])
        now[0] += 2
        return {"splits": list(map(spacy_split, texts))}

    monkeypatch.setattr(guard, "ask_spacy", slow_spacy)
    sampler, documents = guard.SplitterGuard(lambda: now[0]), Passages.of(as_texts(["é" * 3000, "(" * 9999]))
    while now[0] < 250:
        sampler.check_if_due(shared_splitter("en"), documents, [0, 1])
        now[0] += 1
    assert checks == [30, 130, 230]

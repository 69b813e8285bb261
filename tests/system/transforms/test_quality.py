"""The quality filters on real text and in other languages, and with every index checked."""

import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from prep.errors import UserError
from prep.transforms.quality.splitter import Splitter
from tests.support.material import ROOT, material
from tests.support.quality import CHAIN, entry, hard_texts, spacy_for, spacy_split, verdicts

USUAL_LANGUAGES = ["de", "es", "fr"]
"""Their rules have what English lacks: word boundaries, special cases with spaces, and empty infixes."""
OTHER_LANGUAGES = "ar bg ca cs da el fa fi grc he hi hu it lt nb nl pl pt ro ru sl sv tr uk xx".split()  # noqa: SIM905


def test_every_verdict_reason_and_text_is_datatroves():
    golden = pq.read_table(material("corpus/crawl/golden/verdicts.parquet")).to_pydict()
    for kind in CHAIN:
        assert [reason for reason, _ in verdicts(golden["text"], kind)] == golden[kind]
    assert [reason for reason, _ in verdicts(golden["text"], *CHAIN)] == golden["chain"]
    rewritten = [None if reason else text for reason, text in verdicts(golden["text"], "c4_quality")]
    assert rewritten == golden["c4_text"]
    splits = Splitter("en").words_and_sentences(golden["text"])
    assert [len(words) for words, _ in splits] == golden["spacy_words"]


def assert_splits_as_spacy(texts, language):
    for text, ours in zip(texts, Splitter(language).words_and_sentences(texts), strict=True):
        assert ours == spacy_split(text, language), text


@pytest.mark.parametrize("name", ["web/web_000", "multilingual/multilingual", "ir/ir_dataset"])
def test_real_text_gets_spacys_words(name):
    table = pq.read_table(material(f"corpus/{name}.parquet"))
    columns = [column for column in table.slice(0, 2000).to_pydict().values() if isinstance(column[0], str)]
    assert_splits_as_spacy([text[:2000] for column in columns for text in column[::20] if text], "en")


@pytest.mark.parametrize(
    "language",
    [*USUAL_LANGUAGES, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in OTHER_LANGUAGES)],
)
def test_another_language_gets_spacys_words(language):
    cases = spacy_for(language).tokenizer.rules
    real = pq.read_table(material("corpus/crawl/text/languages.parquet"))["text"].to_pylist()[::10]
    assert_splits_as_spacy([*hard_texts(400, 0, cases), *(f"({case})," for case in cases), *real], language)


def test_a_word_with_a_space_in_it_counts_once_in_the_list_ratio():
    options = {"language": "es", "line_punct_thr": None, "short_line_thr": None, "new_line_ratio": 0.4}
    assert verdicts(["EE. UU.\nEe. Uu."], "fineweb_quality", **options)[0][0] == "list_ratio"


@pytest.mark.parametrize("language", ["zh", "id", "qq"])
def test_a_language_that_cannot_be_split_as_spacy_does_is_refused(language):
    with pytest.raises(UserError, match=f"language={language} is not supported"):
        entry("c4_quality", language=language)


@pytest.mark.exhaustive
def test_the_property_tests_stay_within_bounds():
    command = [sys.executable, "-m", "pytest", "-x", "tests/prep/transforms/quality"]
    variables = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

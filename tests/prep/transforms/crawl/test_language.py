import pytest

from prep.errors import UserError
from prep.transforms.crawl.language import code_of
from tests.support.curation import pinned, transformed
from tests.support.fasttext_models import train
from tests.support.jobs import prepare, refusal, write_jsonl

ENGLISH = "The weather was fine, so we walked along the river and talked about what we would do next year. "
GERMAN = "Das Wetter war schön, also gingen wir am Fluss entlang und sprachen über das nächste Jahr. "
HEBREW = "מזג האוויר היה נעים, אז הלכנו לאורך הנהר ודיברנו על מה שנעשה בשנה הבאה. "
CHINESE = "天氣很好，我們沿著河邊散步，談論明年要做什麼，這對我們來說是很重要的問題。"


def test_a_job_keeps_the_wanted_languages_and_counts_the_others(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [ENGLISH, GERMAN, HEBREW, "12 34"])
    output = prepare(source, tmp_path / "out", "source.transforms.language.keep=[EN,he]")
    assert output.documents() == [ENGLISH, HEBREW]
    assert "Did you mean en?" in refusal(source, tmp_path / "x", "source.transforms.language.keep=[english]")


def test_without_keep_it_only_adds_its_columns():
    records = transformed(pinned("language"), [ENGLISH, HEBREW, CHINESE, "12 34", "", None])
    assert [each["language"] for each in records] == ["en", "he", "zh", "und", "und", None]
    assert [each["language_score"] and each["language_score"] > 0.9 for each in records] == [
        1,
        1,
        1,
        0,
        0,
        None,
    ]
    assert not any(each["reason"] for each in records)


def test_the_score_is_the_share_of_the_whole_text_however_long_it_is():
    mixed = "".join(f"{at} {ENGLISH}" for at in range(60)) + "".join(f"{at} {GERMAN}" for at in range(240))
    (record,) = transformed(pinned("language", keep=["en"]), [mixed])
    assert (record["reason"], record["language"]) == ("language", "de")
    assert record["language_score"] == pytest.approx(0.8, abs=0.12)
    assert record["detail"] == f"de, with a score of {record['language_score']:.2f}"
    assert transformed(pinned("language", min_score=0.95), [mixed])[0]["reason"] == "language"


def test_no_character_is_refused_and_markup_is_read_as_text():
    points = [*range(0xD800), *range(0xE000, 0x10000), 0x1FFFE, 0x10FFFF]
    texts = ["".join(map(chr, points[at : at + 2000])) for at in range(0, len(points), 2000)]
    records = transformed(pinned("language"), [f"\0<{ENGLISH}\x85", *texts])
    assert records[0]["language"] == "en"
    assert all(each["language"] for each in records)


@pytest.mark.parametrize(
    ("given", "meant"), [("eng", "en"), ("German", "de"), ("pt-BR", "pt"), ("jp", "ja"), ("fra_Latn", "fr")]
)
def test_an_unknown_code_is_refused_with_a_suggestion(given, meant):
    with pytest.raises(UserError, match=rf"keep has {given}, .* Did you mean {meant}\?"):
        pinned("language", keep=["de", given])


def test_labels_become_iso_639_1_where_it_has_a_code():
    expected = {"eng_Latn": "en", "cmn_Hani": "zh", "arb_Arab": "ar", "arz_Arab": "arz", "nob_Latn": "nb"}
    expected |= {"tgl_Latn": "tl", "pnb_Arab": "pnb", "en": "en", "iw": "he", "als": "als", "ceb": "ceb"}
    assert {label: code_of(label) for label in expected} == expected


@pytest.mark.parametrize(("english", "german"), [("en", "de"), ("eng_Latn", "deu_Latn")])
def test_any_fasttext_model_works_and_only_its_bytes_identify_it(tmp_path, english, german):
    model = train(tmp_path / "lid.bin", [(english, ENGLISH), (german, GERMAN)] * 20)
    entry = pinned("language", model=str(model), keep=["de"])
    records = transformed(entry, [f"{ENGLISH}\n{ENGLISH}", GERMAN])
    assert [(each["language"], each["reason"]) for each in records] == [("en", "language"), ("de", None)]
    moved = pinned("language", model=str(model.rename(tmp_path / "moved.bin")), keep=[german])
    assert moved.settings.code == entry.settings.code
    with pytest.raises(UserError, match=r"its 2 codes \(de, en\)"):
        pinned("language", model=str(tmp_path / "moved.bin"), keep=["fr"])

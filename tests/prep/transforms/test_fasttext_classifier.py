"""The transform `classifier` with a fastText model, against DCLM's way of calling the library."""

import fasttext
import pyarrow.parquet as pq
import pytest

from tests.support.classifiers import SHOW, options, scores_in
from tests.support.fasttext_models import train
from tests.support.jobs import prepare, prose, refusal, shardmill, write_jsonl

TEXTS = [f"{text} {'good' if at % 2 else 'bad'}" for at, text in enumerate(prose(60, words=8))]


def trained(folder, texts, labels):
    return train(folder / "model.bin", zip(labels, (" ".join(text.split()) for text in texts), strict=True))


def as_dclm(path, texts):
    model, scores = fasttext.load_model(str(path)), {}
    for text in texts:
        (label,), (score,) = model.predict(" ".join(text.strip().splitlines()))
        score = min(float(score), 1)
        scores[text] = score if label == "__label__hq" else 1 - score
    return scores


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("fasttext"), TEXTS, ["cc", "hq"] * 30)


def test_it_gives_dclms_scores_and_keeps_one_that_equals_the_threshold(tmp_path, model):
    texts = [*TEXTS, "good\r\nbad\u2028good\x0cgood\x85bad", "\xa0good\n\n", "unknown words"]
    expected, source = as_dclm(model, texts), write_jsonl(tmp_path / "a.jsonl", [*texts, "", {"text": None}])
    threshold = sorted(expected.values())[20]
    output = prepare(source, tmp_path / "out", *options(model, label="__label__hq", min_score=threshold))
    assert output.documents() == [text for text in texts if expected[text] >= threshold]
    assert "20 low_score" in output.result.out
    assert shardmill("verify", tmp_path / "out").code == 0
    source = write_jsonl(source, texts)
    assert scores_in(prepare(source, tmp_path / "all", *options(model, label="hq"), SHOW)) == expected


def test_on_real_votes(tmp_path, corpus):
    votes = pq.read_table(corpus / "crawl/text/quality_votes.parquet")
    texts, labels = (
        votes["text"].to_pylist(),
        [("cc", "hq")[int(each)] for each in votes["label"].to_pylist()],
    )
    model, source = trained(tmp_path, texts[::2], labels[::2]), write_jsonl(tmp_path / "a.jsonl", texts[1::2])
    output = prepare(source, tmp_path / "out", *options(model, label="hq"), SHOW)
    assert scores_in(output) == as_dclm(model, texts[1::2])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "has several labels"),
        ({"label": "high"}, "has no label high"),
        ({"label": "hq", "min_score": 2.5}, "between 0 and 1"),
        ({"label": "hq", "device": "gpu"}, "on the CPU"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, model, settings, words):
    assert words in refusal(
        write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "out", *options(model, **settings)
    )

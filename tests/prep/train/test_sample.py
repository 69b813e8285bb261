"""The sample: its size, how evenly it is spread, and how it follows a mixture's weights."""

import gzip
from collections import Counter

import numpy as np
import pytest

from prep.arrays import offsets_of
from prep.train import sample, step
from tests.support.bpe import train
from tests.support.jobs import write_jsonl, write_parquet

PARTS = "abcdefgh"
SMALL = "train_tokenizer.vocabulary_size=257"


def in_eighths(documents, seed=0):
    """Each eighth of the documents repeats a word of its own."""
    lengths = np.random.default_rng(seed).integers(5, 45, documents)
    return [f" {PARTS[8 * at // documents] * 3}" * length for at, length in enumerate(lengths)]


@pytest.fixture
def counted(monkeypatch):
    """The words that the next job trains on."""
    found, trained = Counter(), step.trained

    def noting(words, *settings):
        texts = np.split(words.text, offsets_of(words.sizes)[1:-1])
        found.update({bytes(text).decode(): int(n) for text, n in zip(texts, words.counts, strict=True)})
        return trained(words, *settings)

    monkeypatch.setattr(step, "trained", noting)
    return found


def write_source(folder, kind, texts):
    if kind == "parquet":  # A row group spans several blocks.
        return write_parquet(folder / "a.parquet", texts, row_group_size=100, compression="none")
    if kind == "one document":
        return write_jsonl(folder / "a.jsonl", ["".join(texts)])
    path = write_jsonl(folder / "a.jsonl", texts)
    if kind == "gzip":
        (path := folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes(), 1))
    return path


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet", "one document"])
def test_it_has_its_size_and_comes_from_all_over(tmp_path, counted, kind):
    source = write_source(tmp_path, kind, in_eighths(24_000))
    train(
        tmp_path / "out",
        f"source.path={source}",
        SMALL,
        "train_tokenizer.sample_bytes=800k",
        "source.block_bytes=300k",
    )
    assert 4 * counted.total() == pytest.approx(800_000, rel=0.02)
    assert {word: 4 * times for word, times in counted.items()} == pytest.approx(
        {f" {letter * 3}": 100_000 for letter in PARTS}, rel=0.2
    )


def test_a_large_source_is_read_in_part_and_a_poor_pilot_is_repeated(tmp_path, counted, monkeypatch):
    monkeypatch.setattr(sample, "FEWEST_BLOCKS", 32)
    monkeypatch.setattr(sample, "PILOT_BYTES", 500)
    texts = [text if at % 2 else "" for at, text in enumerate(in_eighths(24_000))]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    train(
        tmp_path / "out",
        f"source.path={source}",
        SMALL,
        "train_tokenizer.sample_bytes=100k",
        "source.block_bytes=10k",
    )
    assert 4 * counted.total() == pytest.approx(100_000, rel=0.15)
    assert len(counted) == 8


def mixture(tmp_path, **weights):
    settings = []
    for (name, weight), documents in zip(weights.items(), [8000, 1000, 100], strict=True):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [f" {name}" * 25, "dropped"] * documents)
        settings += [f"mixture.{name}.path={path}", f"mixture.{name}.weight={weight}"]
    return [*settings, SMALL, "source.filter.min_characters=10"]


def test_it_follows_the_weights_of_the_text_that_is_kept(tmp_path, counted):
    train(tmp_path / "out", *mixture(tmp_path, big=3, mid=1, low=0), "train_tokenizer.sample_bytes=200k")
    assert dict(counted) == pytest.approx({" big": 150_000 / 4, " mid": 50_000 / 4}, rel=0.01)


def test_a_short_source_is_repeated_as_allowed_and_then_limits_the_sample(tmp_path, counted):
    output = train(
        tmp_path / "out",
        *mixture(tmp_path, big=2, mid=5, low=1),
        "mixture.low.max_passes=3",
        "mixture.mid.max_passes=2",
    )
    assert dict(counted) == pytest.approx({" big": 15_000, " mid": 37_500, " low": 7500}, rel=0.01)
    assert "raise mixture.low.max_passes" in output.result.err
    sources = output.manifest["tokenizer"]["trained_on"]["sources"]
    assert {f" {each['name']}": each["text_bytes"] // 4 for each in sources} == counted

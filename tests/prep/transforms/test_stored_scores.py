"""The files of stored scores. The service here is a stand-in that scores a text by its length."""

import struct

import numpy as np
import pyarrow as pa
import pytest
from xxhash import xxh3_128_digest

from prep.sources.blocks import Block
from prep.sources.files import Slice, SourceFile
from prep.storage import Entry
from prep.transforms.classifier import store
from prep.transforms.classifier.model import SequenceClassifier
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pinned_file import PinnedFile

BLOCK = Block(0, (Slice(SourceFile(Entry("/in/a.jsonl", 100, "1"), "a.jsonl", "jsonl"), 0, 100),))
FIRST_VERSION = (
    "v1/256801327167231e15cecd5ae777a2b6/3f/3f09a05ba7874c06b64dd09223a90d26.scores",
    "ec24bd32cfa565e868ef87574ac5b987"
    "3770bf919c6f37ecbd8dc69679faa8100000a04090326970ab18793af7940a006cf10cb30000803f",
)
"""The name and the bytes of a file that the first release with scores wrote. Never record it again."""


class ByCharacter(SequenceClassifier):
    def load_tokenizer(self):
        return lambda text: np.zeros((2, len(text)), np.int32)


FILES = {"config.json": PinnedFile(Entry("/model/config.json", 2, "1"), "c0ffee")}
MODEL = ByCharacter("model", FILES, "{}", 512, False, True, 0, "none", "float32", "auto")


class Lengths:
    device = "cpu"

    def __call__(self, requests):
        return [np.array([each.shape[1] for each in inputs], np.float32) for _, inputs in requests]


def score(folder, *tables):
    """Return the scores, and how many were new."""
    scorer = Scorer(Lengths(), str(folder))
    passed = scorer.following(BLOCK, (pa.table({"text": texts}) for texts in tables))
    scores = [each for table in passed for each in scorer.scores(MODEL, table["text"].to_pylist())]
    scorer.save()
    return scores, scorer.scored


def test_the_first_versions_file_is_found_and_read(tmp_path):
    (path := tmp_path / FIRST_VERSION[0]).parent.mkdir(parents=True)
    path.write_bytes(data := bytes.fromhex(FIRST_VERSION[1]))
    assert score(tmp_path, ["é", "three"]) == ([1, 5], 0)
    assert xxh3_128_digest(b"three") + struct.pack("<f", 5) in data


def test_a_large_block_has_several_files_and_a_repeated_text_is_scored_once_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORDS_FOR_A_FILE", 4)
    tables = [["ccc", "a"], ["a", "b" * 3000], ["a", "dd"]]
    assert score(tmp_path, *tables) == ([3, 1, 1, 3000, 1, 2], 5)
    assert len(list(tmp_path.rglob("*.scores"))) == 2
    assert score(tmp_path, *tables) == ([3, 1, 1, 3000, 1, 2], 0)


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + b"\x7f", lambda data: data[:-20], lambda _: b""])
def test_a_damaged_file_is_made_again(tmp_path, caplog, damage):
    score(tmp_path, ["a", "bb"])
    (path,) = tmp_path.rglob("*.scores")
    path.write_bytes(damage(whole := path.read_bytes()))
    assert score(tmp_path, ["a", "bb"]) == ([1, 2], 2)
    assert (path.read_bytes(), "is damaged" in caplog.text) == (whole, True)


def test_two_jobs_keep_each_others_scores(tmp_path):
    files = [store.ScoreFile(str(tmp_path), "model", "stretch") for _ in range(2)]
    for number, file in enumerate(files):
        file.scores[bytes([number] * 16)] = number
        file.save()
    assert sorted(store.ScoreFile(str(tmp_path), "model", "stretch").scores.values()) == [0, 1]


def test_by_default_they_are_beside_the_output():
    places = {
        "/data/out": "/data",
        "/out": "",
        "s3://bucket/out": "s3://bucket",
        "s3://bucket": "s3://bucket",
    }
    for output, parent in places.items():
        assert store.locate_scores(None, output) == f"{parent}/.shardmill-scores"

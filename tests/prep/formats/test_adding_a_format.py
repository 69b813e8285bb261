"""A new format is one class and one entry in FORMATS. This file adds one, and runs every command on it."""

from itertools import pairwise

import numpy as np
import pytest

import prep
from prep.arrays import offsets_of
from prep.formats import FORMATS
from prep.formats.format import Contents, ScannedChunk, TokenFormat
from tests.support.forgery import assert_faults, faults, reseal
from tests.support.jobs import byte_tokens, job_arguments, prepare, prose, refusal, shardmill, write_jsonl


class DecimalLines(TokenFormat):
    """A line of decimal ids for each document."""

    suffix = ".ids"
    whole_documents = True

    def write(self, sink, shape, chunks):
        for chunk in chunks:
            for start, stop in pairwise(offsets_of(chunk.lengths)):
                sink.write(" ".join(map(str, chunk.tokens[start:stop])).encode() + b"\n")

    def reader(self, file, shape):
        return DecimalLinesReader(file, shape.dtype)


class DecimalLinesReader:
    def __init__(self, file, dtype):
        self._file, self._dtype = file, dtype

    def __getitem__(self, tokens):
        return np.concatenate([chunk.tokens for chunk in self.scan()])[tokens]

    def scan(self):
        with self._file.open() as stream:
            for line in stream:
                ids = np.array([int(word) for word in line.split()], self._dtype)
                yield ScannedChunk(ids, Contents(np.array([len(ids)]), np.array([False])))


DOCUMENTS = prose(30, words=10)
SETTINGS = ("output.format=lines", "output.shard_tokens=700")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "lines", DecimalLines())
    return write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)


@pytest.fixture
def output(source, tmp_path):
    return prepare(source, tmp_path / "out", *SETTINGS)


def test_prepare_writes_it(output):
    names = output.names("train")
    assert names[:2] == ["train_000.ids", "train_001.ids"]
    lines = [line for name in names for line in (output.folder / name).read_text().splitlines()]
    assert lines == [" ".join(map(str, byte_tokens([text]))) for text in DOCUMENTS]


def test_the_loader_reads_it(output):
    opened, expected = prep.open(output.folder), byte_tokens(DOCUMENTS)
    assert opened.tokens()[:].tolist() == expected
    assert opened.tokens()[500:900].tolist() == expected[500:900]
    assert [each.tolist() for each in opened.documents()] == [byte_tokens([text]) for text in DOCUMENTS]
    found = opened.locate(start := len(byte_tokens(DOCUMENTS[:20])))
    assert (found.start, found.file, found.row) == (start, "a.jsonl", 20)
    with pytest.raises(prep.UserError, match="lines shards cannot be mapped"):
        prep.open_shard(output.folder)


def test_inspect_shows_it(output):
    assert f"{len(byte_tokens(DOCUMENTS)):,} tokens" in shardmill("inspect", output.folder).out
    shown = shardmill("inspect", output.folder, "--at", len(byte_tokens(DOCUMENTS[:20]))).out
    assert "a.jsonl, row 20" in shown
    assert "⟦2⟧0. " in shown


def test_verify_accepts_it(output):
    result = shardmill("verify", output.folder, "--samples=9999")
    assert (result.code, result.err) == (0, "")
    assert "30 of 30 sampled documents" in result.out


@pytest.mark.parametrize(
    ("right", "forged", "fault"),
    [
        ("48", "999", "token 0 is 999, which the tokenizer does not have"),
        ("48", "forty-eight", "invalid literal"),
        ("48", "49", "it is not what row 0 of a.jsonl gives"),
        (" 256\n", " 97\n", "without the frame's [256]"),
        (" 256\n", " 256 ", "its documents and those of index/documents-000.parquet differ"),
    ],
)
def test_verify_catches_a_forged_shard(output, right, forged, fault):
    shard = output.folder / "train_000.ids"
    shard.write_text(shard.read_text().replace(right, forged, 1))
    assert list(faults(output.folder, "--samples=0")) == [shard.name]
    reseal(output.folder)
    assert_faults(faults(output.folder, "--samples=9999"), {shard.name: fault})


def test_padding_is_refused_since_it_cannot_mark_it(source, tmp_path):
    assert "pads rows" in refusal(source, tmp_path / "out", *SETTINGS, "pack.mode=best_fit", "pack.length=64")


def test_plan_measures_its_size(source, tmp_path):
    result = shardmill("plan", *job_arguments(source, tmp_path / "out", *SETTINGS)[1:])
    assert result.code == 0, result.err
    written = sum(len(f"{token} ") for token in byte_tokens(DOCUMENTS))
    assert f"about {written / 1000:.2f} kB as lines" in result.out

"""Sampled documents against the source."""

import gzip
import json
import os
import sys

import pyarrow as pa
import pyarrow.csv
import pytest

from prep.sources import readers
from prep.verify import input_rows
from tests.support.forgery import assert_faults, faults, forge_rows, forge_tokens
from tests.support.jobs import prepare, prose, shardmill, write_jsonl, write_parquet

DOCUMENTS = prose(60, words=20)
ALL = "--samples=99999"


def told(output, *flags):
    result = shardmill("verify", output.folder, *flags)
    assert result.code == 0, result.err
    return result.out + result.err


def test_every_kind_of_input_is_read_again_through_the_text_steps(tmp_path):
    texts = [f" {text}\r\n" if number % 7 else " " for number, text in enumerate(DOCUMENTS)]
    write_parquet(tmp_path / "in/a.parquet", texts, row_group_size=7)
    lines = write_jsonl(tmp_path / "in/b.jsonl", texts).read_bytes()
    (tmp_path / "in/c.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "in/d.txt").write_bytes("<|endoftext|>".join(texts).encode())
    (tmp_path / "in/e.json").write_text(json.dumps([{"text": text} for text in texts]))
    pyarrow.csv.write_csv(pa.table({"text": texts}), tmp_path / "in/f.csv")
    write_jsonl(tmp_path / "val/b.jsonl", DOCUMENTS[::-7])
    settings = [f"source.val_path={tmp_path}/val", "source.block_bytes=2000", "shuffle.mode=block"]
    steps = ["source.normalize.line_ends=true", "source.template.default='{text}<|endoftext|>.'"]
    output = prepare(tmp_path / "in", tmp_path / "out", *settings, *steps, "output.shard_tokens=9000")
    kept = output.manifest["documents"]["kept"]
    assert {row["file"][0] for row in output.index()} == set("abcdef")
    assert f"{kept} of {kept} sampled documents" in told(output, ALL)


def test_the_encoding_and_the_limit_of_plain_text_are_kept(tmp_path):
    (tmp_path / "a.txt").write_bytes("<|endoftext|>".join(DOCUMENTS).encode("latin-1"))
    output = prepare(tmp_path / "a.txt", tmp_path / "out", "source.encoding=latin-1", "source.max_bytes=999")
    kept = output.manifest["documents"]["kept"]
    assert f"{kept} of {kept} sampled documents" in told(output, ALL)


def test_only_a_samples_own_row_group_is_read(tmp_path, monkeypatch):
    source = write_parquet(tmp_path / "a.parquet", DOCUMENTS, row_group_size=5)
    output, read, rows = prepare(source, tmp_path / "out", "source.block_bytes=4000"), readers.read, []

    def counting(*arguments):
        for batch in read(*arguments):
            rows.append(len(batch.records))
            yield batch

    monkeypatch.setattr(readers, "read", counting)
    assert "2 of 2 sampled" in told(output, "--samples=2")
    assert rows == [5, 5]


def test_a_wrong_token_that_only_the_source_can_show(output_of):
    output = output_of()
    row = next(row for row in output.index() if row["shard"] == "train_002.bin" and row["offset"])
    forge_tokens(output.folder, row["shard"], {row["offset"]: ord("#")})
    assert faults(output.folder, "--samples=0") == {}
    assert_faults(faults(output.folder, ALL), {row["shard"]: f"not what row {row['row']} of a.jsonl gives"})


@pytest.mark.parametrize("wrong", [{"row": 0}, {"row": 4000}, {"id": "another"}])
def test_an_index_that_names_the_wrong_record(output_of, wrong):
    folder = output_of().folder
    forge_rows(folder, "index/documents-002.parquet", lambda rows: rows[1].update(wrong))
    assert_faults(faults(folder, ALL), {"train_002.bin": "not what row"})


def test_what_keeps_the_source_from_being_compared_is_said(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", ["One.", "Two." * 100])
    output = prepare(source, tmp_path / "out")
    os.utime(source, (0, 0))
    assert "2 of 2 sampled" in told(output, ALL)
    with monkeypatch.context() as patch:
        patch.setattr(input_rows, "LONGEST_TEXT_BYTES", 99)
        assert "1 of 2 sampled documents read and encoded again. Documents over" in told(output, ALL)
    source.write_text(source.read_text().replace("One", "Uno"))
    assert f"Warning: {source} has been modified" in told(output, ALL)
    source.write_text("")
    assert "and has 0" in told(output)
    source.unlink()
    assert f"not compared. The source cannot be reached: {source} is not there" in told(output)
    run = output.folder / "run.json"
    sound = run.read_text()
    for word, damaged in [('"jsonl"', '"jsonm"'), ('"limit": null', '"limit": "x"'), ('"uri"', '"url"')]:
        run.write_text(sound.replace(word, damaged))
        assert "not compared. run.json does not say where a.jsonl is stored" in told(output)
    assert "a.jsonl, row 0" in shardmill("inspect", output.folder, "--at=0").out
    run.unlink()
    assert "not compared. run.json does not say where a.jsonl is stored" in told(output)


def test_a_function_that_an_output_names_is_run_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shouting.py").write_text("def shout(text):\n    return text.upper()\n")
    source = write_jsonl(tmp_path / "a.jsonl", ["One."])
    output = prepare(source, tmp_path / "out", "source.normalize.function=shouting:shout")
    del sys.modules["shouting"]
    assert "--run-function" in told(output)
    assert "shouting" not in sys.modules
    assert "1 of 1 sampled" in told(output, "--run-function")
    (tmp_path / "shouting.py").write_text("def shout(text):\n    return text + '!'\n")
    assert "edited since" in told(output, "--run-function")
    del sys.modules["shouting"]

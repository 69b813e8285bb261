"""Each format, read by what its users read it with."""

import gzip
import io

import numpy as np
import pyarrow.parquet as pq
import pytest

import prep
from tests.support.jobs import byte_tokens, prepare, prose, refusal, write_jsonl
from tests.support.traced import write_mixture

DOCUMENTS = prose(60)
TOKENS = byte_tokens(DOCUMENTS)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)


@pytest.mark.parametrize(("dtype", "magic", "version"), [("uint16", 20240520, 1), ("uint32", 20240801, 7)])
def test_llmc_headers(source, tmp_path, dtype, magic, version):
    output = prepare(source, tmp_path / "out", "output.format=llmc", f"output.dtype={dtype}")
    expected = (
        np.array([magic, version, len(TOKENS), *[0] * 253], "<i4").tobytes()
        + np.array(TOKENS, dtype).tobytes()
    )
    assert (output.folder / "train_000.bin").read_bytes() == expected


def test_npy_is_what_numpy_saves(source, tmp_path):
    np.save(expected := io.BytesIO(), np.array(TOKENS, np.uint16))
    assert (
        prepare(source, tmp_path / "out", "output.format=npy").folder / "train_000.npy"
    ).read_bytes() == expected.getvalue()


@pytest.mark.parametrize("name", ["raw", "npy", "llmc"])
def test_a_shard_opens_as_a_memory_map(source, tmp_path, name):
    settings = [f"output.format={name}", "output.shard_tokens=5000", "split.mode=head", "split.val_tokens=70"]
    folder = prepare(source, tmp_path / "out", *settings).folder
    shard = prep.open_shard(folder, "train", 1)
    assert isinstance(shard, np.memmap)
    assert shard.tolist() == TOKENS[5070:10070]
    assert prep.open_shard(folder, "val").tolist() == TOKENS[:70]
    with pytest.raises(prep.UserError, match="no shard 1 of the split 'val', which has 1"):
        prep.open_shard(folder, "val", 1)


def test_unpacked_parquet_has_a_row_for_each_document(source, tmp_path):
    output = prepare(source, tmp_path / "out", "output.format=parquet", "output.shard_tokens=null")
    rows = pq.read_table(output.folder / "train_000.parquet")["input_ids"].to_pylist()
    assert rows == [byte_tokens([document]) for document in DOCUMENTS]


def test_the_width_follows_the_largest_id(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["One."])
    merges = "".join(f"{256 + at} {at // 256} {at % 256}\n" for at in range(65_536 - 256))
    (tmp_path / "full.model").write_text(f"forgebpe v1\n65536\n{merges}")
    full = f"tokenizer.name={tmp_path}/full.model", "tokenizer.engine=reference"
    assert prepare(source, tmp_path / "a", *full, "tokenizer.frame=none").manifest["dtype"] == "uint16"
    with_an_end_token = prepare(source, tmp_path / "b", *full)
    assert (with_an_end_token.manifest["dtype"], with_an_end_token.tokens()[-1]) == ("uint32", 65_536)
    assert "65,536" in refusal(source, tmp_path / "c", *full, "output.dtype=uint16")


def test_a_shard_too_large_for_llmc_is_refused_before_any_work(source, tmp_path):
    assert "2,147,483,647" in refusal(
        source, tmp_path / "out", "output.format=llmc", "output.shard_tokens=3B"
    )
    assert not (tmp_path / "out").exists()


def test_olmo_tells_apart_the_documents_of_a_mixtures_sources(tmp_path):
    mixture, _ = write_mixture(tmp_path)
    output = prepare("null", tmp_path / "out", *mixture, "budget.train_tokens=900", "output.format=olmo")
    table = gzip.decompress((output.folder / "train_000.csv.gz").read_bytes()).decode()
    assert [line.split(",")[2] for line in table.splitlines()[:2]] == ["web/0", "code/0"]

"""Shards that other tools wrote, as a source. The files here are made without the product."""

import csv
import gzip
import json
import struct

import numpy as np
import pytest

from tests.support.jobs import END, byte_tokenizer, byte_tokens, prepare, prose, refusal, shardmill
from tests.support.material import GPT2

TEXTS = prose(20, words=12)
TOKENS = np.array(byte_tokens(TEXTS))
ENDS = np.flatnonzero(TOKENS == END) + 1


def write_raw(folder, dtype, tokens=TOKENS, header=lambda _: b""):
    """Cut anywhere, into files whose numbers are not padded. One is empty."""
    for number, piece in enumerate(np.split(tokens, [100, 100, 101, *range(200, 900, 100)])):
        (folder / f"shard_{number}.bin").write_bytes(header(piece) + piece.astype(dtype).tobytes())


def write_llmc(folder, dtype):
    magic = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    write_raw(
        folder,
        dtype,
        np.roll(TOKENS, 1),
        lambda piece: struct.pack("<3i", *magic, len(piece)).ljust(1024, b"\0"),
    )


def write_npy(folder, dtype):
    np.save(folder / "a.npy", TOKENS[:600].astype(dtype).reshape(-1, 20))
    np.save(folder / "b.npy", TOKENS[600:].astype(dtype))


def write_megatron(folder, dtype):
    """Each document is two sequences."""
    starts = np.sort(np.r_[0, ENDS[:-1], ENDS - 2])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], len(starts), len(ENDS) + 1)
    lengths, pointers = np.diff(starts, append=len(TOKENS)).astype("<i4"), starts * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(starts) + 1, 2)
    (folder / "a.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes())
    TOKENS.astype(dtype).tofile(folder / "a.bin")


def write_datatrove(folder, dtype):
    TOKENS.astype(dtype).tofile(folder / "a.ds")
    ENDS.tofile(folder / "a.ds.index")
    (folder / "a.ds.metadata").write_text("bytes|2\n1\n1 T")


def write_olmo(folder, dtype):
    TOKENS.astype(dtype).tofile(folder / "a.npy")
    with gzip.open(folder / "a.csv.gz", "wt") as file:
        bounds = zip([0, *ENDS], ENDS, strict=False)
        csv.writer(file).writerows((*each, f"{at:03},", "in.jsonl", at + 1) for at, each in enumerate(bounds))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("raw", "<u2"),
        ("raw", "<u4"),
        ("llmc", "<u2"),
        ("npy", "<i8"),
        ("megatron", "<i4"),
        ("datatrove", "<u4"),
        ("olmo", "<u2"),
    ],
)
def test_documents_are_found_by_the_index_or_the_end_token(name, dtype, folder, tmp_path):
    globals()[f"write_{name}"](folder, dtype)
    frame = "bos" if name == "llmc" else "eos"
    output = prepare(
        folder,
        tmp_path / "out",
        f"source.format={name}",
        f"tokenizer.frame={frame}",
        "source.block_bytes=333",
    )
    assert output.tokens() == np.roll(TOKENS, frame == "bos").tolist()
    assert [row["offset"] + row["tokens"] for row in output.index()] == ENDS.tolist()
    assert output.index()[7]["id"] == ("007," if name == "olmo" else None)
    assert "Warning" not in output.result.err
    result = shardmill("verify", output.folder, "--json", "--samples", 999)
    assert json.loads(result.out)["coverage"]["source"].startswith("20 of 20 "), result


def test_an_unfinished_and_an_empty_document_are_counted(folder, tmp_path):
    write_raw(folder, "<u2", np.r_[END, TOKENS[:-1]])
    output = prepare(folder, tmp_path / "out", "source.format=raw")
    assert output.documents() == TEXTS[:-1]
    assert output.manifest["documents"]["dropped"] == {"blank": 1, "cut_document": 1}


def test_one_id_at_both_ends_is_refused_and_the_remedy_works(folder, tmp_path):
    write_raw(folder, "<u2", np.concatenate([[END, *byte_tokens([text])] for text in TEXTS]))
    both = "source.format=raw", "tokenizer.frame=both", f"tokenizer.bos={END}"
    assert "Set tokenizer.frame=eos" in refusal(folder, tmp_path / "no", *both)
    assert prepare(folder, tmp_path / "out", "source.format=raw").documents() == TEXTS


def test_their_own_tokenizer_decodes_them(folder, tmp_path):
    write_megatron(folder, "<u2")
    job = "source.format=megatron", f"tokenizer.name={GPT2}"
    assert "ends with [256], but the tokenizer puts" in refusal(folder, tmp_path / "no", *job)
    job = *job, f"source.tokenizer={byte_tokenizer()}"
    assert "source.decode=true" in refusal(folder, tmp_path / "no", *job)
    output = prepare(
        folder,
        tmp_path / "out",
        *job,
        "source.decode=true",
        "output.format=text_jsonl",
        "output.compression=none",
    )
    lines = (output.folder / output.names("train")[0]).read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == TEXTS
    assert str(byte_tokenizer()) not in json.dumps(output.manifest)


@pytest.mark.parametrize(
    ("write", "name", "damage", "message"),
    [
        (write_llmc, "raw", None, "source.format=llmc"),
        (write_raw, "llmc", None, "source.format=raw"),
        (write_olmo, "npy", None, "source.format=olmo"),
        (write_npy, "olmo", None, "source.format=npy"),
        (write_raw, "megatron", None, ".idx is missing"),
        (write_datatrove, "llmc", None, "reads .bin files"),
        (write_raw, "auto", None, "set source.format to raw"),
        (write_megatron, "megatron", "a.bin", "bytes are not the"),
        (write_megatron, "megatron", "a.idx", "index has been cut off"),
        (write_olmo, "olmo", "a.csv.gz", "cannot be read as olmo"),
        (write_llmc, "llmc", "shard_4.bin", "bytes are not the 100 tokens"),
        (lambda *each: write_raw(*each, TOKENS % END), "raw", None, "does not seem to hold the id 256"),
        (lambda *each: write_raw(*each, TOKENS + 1), "raw", None, "ids end at 256"),
    ],
)
def test_a_wrong_format_or_tokenizer_and_damage_are_refused(write, name, damage, message, folder, tmp_path):
    write(folder, "<u2")
    if damage:
        (folder / damage).write_bytes((folder / damage).read_bytes()[:-8])
    assert message in refusal(folder, tmp_path / "out", f"source.format={name}")


def test_validation_among_the_shards_is_pointed_out(folder, tmp_path):
    for name in ("web_train_1.bin", "web_val_0.bin"):
        TOKENS.astype("<u2").tofile(folder / name)
    assert (
        "web_val_0.bin seems to be validation"
        in prepare(folder, tmp_path / "a", "source.format=raw").result.err
    )
    output = prepare(
        f"{folder}/*train*", tmp_path / "b", f"source.val_path={folder}/*val_*", "source.format=raw"
    )
    assert output.documents("val") == output.documents() == TEXTS

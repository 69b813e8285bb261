"""What every format must do.

A new one needs a row in CONTRACTS, and its trainer's reader in tests/system/formats/real_readers.py.
"""

import csv
import gzip
import re
from dataclasses import dataclass
from itertools import pairwise

import pytest

import prep
from tests.support.jobs import byte_tokens, prepare, prose, refusal, shardmill
from tests.support.text import TOKEN_FORMATS


@dataclass(frozen=True)
class Contract:
    suffixes: tuple[str, ...]
    whole_documents: bool = False
    read_by_trainer: tuple[str, ...] = ()
    """The widths that the trainer's reader takes. Formats with none are read by their own libraries."""


BOTH = ("uint16", "uint32")
CONTRACTS = {
    "raw": Contract((".bin",)),
    "npy": Contract((".npy",)),
    "llmc": Contract((".bin",), read_by_trainer=("uint16",)),
    "parquet": Contract((".parquet",), whole_documents=True),
    "megatron": Contract((".bin", ".idx"), True, BOTH),
    "datatrove": Contract((".ds", ".ds.index", ".ds.metadata"), True, BOTH),
    "olmo": Contract((".npy", ".csv.gz"), True, BOTH),
    "litdata": Contract((".bin",), read_by_trainer=BOTH),
    "trl": Contract((".parquet",), whole_documents=True),
    "megatron_bridge": Contract((".parquet",), whole_documents=True),
}
WITH_SIDECARS = [name for name in CONTRACTS if len(CONTRACTS[name].suffixes) > 1]

SHARD_TOKENS, VAL_TOKENS, BUDGET = 1500, 333, 4501
DOCUMENTS = prose(50, words=15)
DOCUMENTS[7] = "Longer than a shard. " * 80
IDS = [None, 'with, "marks"\r\nand lines', *(f"id-{number}" for number in range(2, len(DOCUMENTS)))]
TOKENS = byte_tokens(DOCUMENTS)[:BUDGET]
LAYOUT = [
    f"output.shard_tokens={SHARD_TOKENS}",
    "split.mode=head",
    f"split.val_tokens={VAL_TOKENS}",
    f"budget.tokens={BUDGET}",
]


def documents_in(tokens):
    """A cut document is one too."""
    documents = [[]]
    for token in tokens:
        documents[-1].append(token)
        documents += [[]] * (token == 256)
    return [document for document in documents if document]


def shards_of(output):
    return output.names("val") + output.names("train")


def test_every_format_of_tokens_has_a_contract():
    assert CONTRACTS.keys() == set(TOKEN_FORMATS)


@pytest.mark.parametrize(
    ("name", "dtype"),
    # These two are read as `parquet` is, and store the same types at either width.
    [
        (n, dtype)
        for n in CONTRACTS
        for dtype in BOTH
        if dtype == "uint16" or n not in ("trl", "megatron_bridge")
    ],
)
def test_shards_hold_the_stream_and_verify(written, name, dtype):
    output = written(name, dtype)
    assert (output.tokens("val"), output.tokens()) == (TOKENS[:VAL_TOKENS], TOKENS[VAL_TOKENS:])
    assert (result := shardmill("verify", output.folder, "--samples=4")).code == 0, result.err


@pytest.mark.parametrize("name", CONTRACTS)
def test_the_manifest_lists_every_file(written, name):
    output, suffixes = written(name, "uint16"), CONTRACTS[name].suffixes
    stems = [shard.removesuffix(suffixes[0]) for shard in shards_of(output)]
    listed = {file["name"]: file["sha256"] for file in output.manifest["files"]}
    expected = {stem + suffix for stem in stems for suffix in suffixes}
    assert {file for file in listed if re.match("(val/)?(val|train)[^/]*$", file)} == expected
    assert listed.items() <= output.hashes().items()


@pytest.mark.parametrize("name", CONTRACTS)
def test_folders_and_blocks_change_only_the_names(written, name):
    output = written(name, "uint16", "output.name=v1.0/{split}/{number}", "source.block_bytes=2000")
    flat = written(name, "uint16")
    before, after = (
        {k: v for k, v in each.hashes().items() if "index.json" not in k} for each in (flat, output)
    )
    moved = {re.sub(r"^(?:val/)?(val.*|train)_", r"v1.0/\1/", file): sha for file, sha in before.items()}
    assert moved.keys() == after.keys()
    assert all(sha == moved[file] for file, sha in after.items() if file.startswith("v1.0/"))
    assert output.manifest["format_version"] == flat.manifest["format_version"]
    assert prep.open(output.folder).tokens()[:].tolist() == TOKENS[VAL_TOKENS:]
    assert (result := shardmill("verify", output.folder, "--samples=0")).code == 0, result.err


@pytest.mark.parametrize("name", CONTRACTS)
def test_shards_are_full_and_end_where_the_format_allows(written, name):
    output = written(name, "uint16")
    shards = [output.shard(shard) for shard in output.names("train")]
    if not CONTRACTS[name].whole_documents:
        assert {len(shard) for shard in shards[:-1]} == {SHARD_TOKENS}
        return
    assert [shard for shard in shards if len(shard) > SHARD_TOKENS] == [byte_tokens([DOCUMENTS[7]])]
    for shard, following in pairwise(shards):
        assert shard[-1] == 256
        assert len(shard) + len(documents_in(following)[0]) > SHARD_TOKENS


@pytest.mark.parametrize("name", CONTRACTS)
def test_the_index_traces_every_token_to_its_row(written, name):
    output = written(name, "uint16")
    rebuilt = {shard: [] for shard in shards_of(output)}
    for row in output.index():
        assert (row["offset"], row["id"]) == (len(rebuilt[row["shard"]]), IDS[row["row"]])
        rebuilt[row["shard"]] += byte_tokens([DOCUMENTS[row["row"]]])[row["document_offset"] :][
            : row["tokens"]
        ]
    assert rebuilt == {shard: output.shard(shard) for shard in rebuilt}


@pytest.mark.parametrize("name", WITH_SIDECARS)
def test_sidecars_are_verified_made_again_and_cleared_away(source, tmp_path, name):
    settings = [f"output.format={name}", *LAYOUT]
    output = prepare(source, tmp_path, *settings, "scratch.keep=true")
    before, lost = output.manifest, f"train_001{CONTRACTS[name].suffixes[-1]}"
    (tmp_path / lost).rename(stray := tmp_path / lost.replace("001", "077"))
    faults = shardmill("verify", tmp_path, "--samples=0").err.splitlines()[:-1]
    assert [line.split(":")[0] for line in faults] == [lost, stray.name]
    assert stray.name in refusal(source, tmp_path, *settings)
    stray.unlink()
    assert prepare(source, tmp_path, *settings).manifest == before
    assert (tmp_path / lost).exists()
    prepare(source, tmp_path, "output.format=parquet", "output.overwrite=true")
    assert [path.name for path in tmp_path.glob("*_00*")] == ["train_000.parquet"]


def test_a_stopped_run_has_claimed_its_sidecars(source, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("prep.job.steps.publish", stop)
        with pytest.raises(AssertionError, match="Interrupted"):
            prepare(source, tmp_path, "output.format=megatron")
    written_at = (tmp_path / "train_000.idx").stat().st_mtime_ns
    assert "train_000.idx" in str(prepare(source, tmp_path, "output.format=megatron").manifest["files"])
    assert (tmp_path / "train_000.idx").stat().st_mtime_ns == written_at


@pytest.mark.parametrize("name", WITH_SIDECARS)
def test_packing_is_refused_where_the_trainer_packs(source, tmp_path, name):
    assert "pack.mode=none" in refusal(source, tmp_path, f"output.format={name}", "pack.mode=concat")


def test_olmos_table_names_each_documents_source_and_holds_no_time(written):
    data = (written("olmo", "uint16").folder / "val_000.csv.gz").read_bytes()
    assert data[3:8] == bytes(5)
    first, second = list(csv.reader(gzip.decompress(data).decode().splitlines()))[:2]
    ends = [str(len(byte_tokens(DOCUMENTS[:count]))) for count in (1, 2)]
    assert first == ["0", ends[0], "0", "a.jsonl", "1"]
    assert second == [*ends, r'with, "marks"\r\nand lines', "a.jsonl", "2"]

"""The format `trl`, against a serial packing. tests/system/formats gives it to the real trainer."""

import random
from collections import Counter
from functools import cache
from itertools import pairwise
from shutil import copytree

import numpy as np
import pyarrow.parquet as pq
import pytest

import prep
from tests.support import serial
from tests.support.forgery import assert_faults, edit_manifest, faults, forge_rows
from tests.support.jobs import byte_tokens, job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.traced import random_shaping, write_mixture

TEXTS = prose(40, words=7)
TEXTS[5] *= 9
DOCUMENTS = [byte_tokens([text]) for text in TEXTS]
LENGTH, SHARD_TOKENS = 64, 500
CONCAT = ("pack.mode=concat", f"pack.length={LENGTH}")
BEST_FIT = ("pack.mode=best_fit", f"pack.length={LENGTH}")
SHARD = "train_001.parquet"


@pytest.fixture(scope="module", autouse=True)
def _small_pieces():
    """Cut the tokens as often on their way as a large job does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prep.formats.parquet.TOKENS_IN_A_ROW_GROUP", 150)
        patch.setattr("prep.shape.packed_rows.BYTES_IN_A_PART", 400)
        patch.setattr("prep.write.pieces.TOKENS_IN_A_READ", 97)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("source") / "a.jsonl", TEXTS)


@pytest.fixture(scope="module")
def trl(source, tmp_path_factory):
    common = ["output.format=trl", f"output.shard_tokens={SHARD_TOKENS}", "source.block_bytes=800"]
    return cache(lambda *settings: prepare(source, tmp_path_factory.mktemp("trl"), *common, *settings))


def rows_in(path):
    """Return each row as a list of its documents."""
    rows = []
    for row in pq.read_table(path).to_pylist():
        assert (list(row), row["labels"]) == (["input_ids", "labels", "seq_lengths"], row["input_ids"])
        bounds = np.cumsum([0, *row["seq_lengths"]])
        assert bounds[-1] == len(row["input_ids"])
        rows.append([row["input_ids"][start:stop] for start, stop in pairwise(bounds)])
    return rows


def rows_of(output, split="train"):
    return [row for name in output.names(split) for row in rows_in(output.folder / name)]


def concatenated(documents):
    rows, room = [[]], LENGTH
    for rest in documents:
        while rest:
            rows[-1].append(rest[:room])
            rest, room = rest[room:], room - len(rest[:room])
            if not room:
                rows, room = [*rows, []], LENGTH
    return rows[:-1]


def test_without_packing_each_row_is_a_document(trl):
    rows = [row for name in trl().names("train") for row in pq.read_table(trl().folder / name).to_pylist()]
    assert rows == [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS]


def test_concat_cuts_documents_only_where_a_row_ends(trl):
    assert rows_of(trl(*CONCAT)) == concatenated(DOCUMENTS)


def test_boundaries_do_not_depend_on_an_end_token(trl):
    without = [ids[:-1] for ids in DOCUMENTS]
    assert rows_of(trl(*CONCAT, "tokenizer.frame=none")) == concatenated(without)


def test_rows_that_are_drawn_at_random_keep_their_boundaries(trl):
    output, rows = trl(*CONCAT, "split.mode=rows", "split.fraction=0.2"), concatenated(DOCUMENTS)
    order = np.random.default_rng(42).permutation(len(rows))
    assert rows_of(output, "val") + rows_of(output) == [rows[at] for at in order]


def test_best_fit_gives_the_rows_of_parquet_without_their_padding(trl):
    output, padded = trl(*BEST_FIT), trl(*BEST_FIT, "output.format=parquet")
    assert sorted(rows_of(output)) == sorted(serial.best_fit(DOCUMENTS, LENGTH))
    rows = [row for name in padded.names("train") for row in pq.read_table(padded.folder / name).to_pylist()]
    assert output.tokens() == [label for row in rows for label in row["labels"] if label != -100]


def test_ragged_rows_are_counted_as_they_are_stored(trl):
    output = trl(*BEST_FIT, "unigram_counts.enabled=true")
    manifest, rows, tokens = output.manifest, len(rows_of(output)), byte_tokens(TEXTS)
    counts = [manifest[key] for key in ("row_length", "ragged_rows", "padding_tokens", "partial_row_tokens")]
    assert counts == [LENGTH, rows, 0, 0]
    shards = [file for file in manifest["files"] if file["split"]]
    assert [shard["tokens"] for shard in shards] == [len(output.shard(shard["name"])) for shard in shards]
    for shard, following in pairwise(shards):
        next_row = sum(map(len, rows_in(output.folder / following["name"])[0]))
        assert shard["tokens"] <= SHARD_TOKENS < shard["tokens"] + next_row
    assert +Counter(dict(enumerate(np.load(output.folder / "unigram_counts.npy")))) == Counter(tokens)
    assert f"{rows} rows of up to 64; {len(tokens) / rows / 64:.2%} full" in output.result.out
    assert f"{rows} rows of up to 64 tokens" in (output.folder / "report.html").read_text()


def test_the_loader_and_inspect_trace_every_token_of_ragged_rows(trl):
    output = trl(*BEST_FIT)
    opened, pieces = prep.open(output.folder), [piece for row in rows_of(output) for piece in row]
    tokens = output.tokens()
    assert opened.tokens()[:].tolist() == tokens
    for position in range(0, len(tokens), 17):
        found = opened.locate(position)
        assert DOCUMENTS[found.row][found.document_offset + position - found.start] == tokens[position]
        assert tokens[found.start : found.stop] in pieces
    assert f"a.jsonl, row {found.row}" in shardmill("inspect", output.folder, "--at", position).out


def test_blocks_change_no_byte(trl):
    for packing in (CONCAT, BEST_FIT):
        assert trl(*packing, "source.block_bytes=9999").manifest["files"] == trl(*packing).manifest["files"]


def test_only_this_format_needs_the_second_format_version(trl):
    padded = trl(*BEST_FIT, "output.format=parquet").manifest
    assert (trl().manifest["format_version"], padded["format_version"]) == (2, 1)
    assert "ragged_rows" not in padded


def test_plan_counts_its_tokens_and_shards(trl, source, tmp_path):
    settings = ["output.format=trl", f"output.shard_tokens={SHARD_TOKENS}", *BEST_FIT]
    shown = shardmill("plan", *job_arguments(source, tmp_path, *settings)[1:])
    assert shown.code == 0, shown.err
    assert f"{len(trl(*BEST_FIT).names('train'))} shards" in shown.out
    assert " as trl" in shown.out


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 80))]
)
def test_any_shaping_verifies(tmp_path, seed):
    settings = [*write_mixture(tmp_path)[0], *random_shaping(random.Random(seed)), "output.format=trl"]
    output = prepare("null", tmp_path / "out", *settings, "output.shard_tokens=700")
    result = shardmill("verify", output.folder, "--samples=99999")
    assert (result.code, result.err) == (0, "")


def _joined(row):
    row["seq_lengths"][:2] = [sum(row["seq_lengths"][:2])]


def _moved(row):
    row["seq_lengths"][0] += 1
    row["seq_lengths"][1] -= 1


@pytest.mark.parametrize("packing", [CONCAT, BEST_FIT], ids=["concat", "best_fit"])
@pytest.mark.parametrize(
    ("forge", "fault"),
    [
        (_joined, "its documents and those of index/documents-001.parquet differ"),
        (_moved, "its documents and those of index/documents-001.parquet differ"),
        (lambda row: row["seq_lengths"].pop(), "do not add up"),
        (lambda row: row["seq_lengths"].append(0), "not above 0"),
        (lambda row: row["labels"].__setitem__(1, -100), "labels[1] is -100"),
        (lambda row: row["input_ids"].extend([1] * LENGTH), "64 tokens"),
    ],
)
def test_verify_catches_forged_rows(trl, tmp_path, packing, forge, fault):
    def of_a_row_with_two_documents(rows):
        forge(next(row for row in rows if min(row["seq_lengths"][1:2], default=0) > 1))

    folder = copytree(trl(*packing).folder, tmp_path / "out")
    forge_rows(folder, SHARD, of_a_row_with_two_documents)
    assert_faults(faults(folder, "--samples=0"), {SHARD: fault})


def test_verify_counts_the_rows(trl, tmp_path):
    folder = copytree(trl(*BEST_FIT).folder, tmp_path / "out")
    edit_manifest(folder, lambda manifest: manifest.update(ragged_rows=7))
    assert_faults(faults(folder, "--samples=0"), {"manifest.json": "it counts 7 rows"})

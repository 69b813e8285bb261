"""Mixtures, repeats, global shuffles and best-fit rows: no false alarm, and no lost one."""

import random
import shutil
from functools import cache

import pytest

from tests.support import forgery
from tests.support.forgery import assert_faults, edit_manifest, forge_rows, forge_tokens
from tests.support.jobs import END, Output, prepare, shardmill
from tests.support.traced import random_shaping, write_mixture

BUDGET = "budget.train_tokens=4001"
BEST_FIT = ("output.format=parquet", "pack.mode=best_fit", "pack.length=64")
SHARD, INDEX = "train_001.parquet", "index/documents-001.parquet"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    mixture, _ = write_mixture(tmp_path_factory.mktemp("mixture"))
    return cache(
        lambda *settings: prepare(
            "null", tmp_path_factory.mktemp("mixed"), *mixture, "output.shard_tokens=700", *settings
        )
    )


@pytest.fixture
def copy_of(mixed, tmp_path):
    return lambda *settings: Output(shutil.copytree(mixed(BUDGET, *settings).folder, tmp_path / "copy"))


def faults(folder):
    return forgery.faults(folder, "--samples=0")


@pytest.mark.parametrize(
    "seed", [*range(7), 12, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(13, 150))]
)
def test_any_shaping_is_whole_and_agrees_with_its_sources(mixed, monkeypatch, seed):
    monkeypatch.setattr("prep.formats.format.TOKENS_IN_A_READ", 97)
    monkeypatch.setattr("prep.formats.parquet.TOKENS_IN_A_ROW_GROUP", 200)
    output = mixed(*random_shaping(random.Random(seed)))
    result, kept = shardmill("verify", output.folder, "--samples=99999"), output.manifest["documents"]["kept"]
    assert (result.code, result.err) == (0, "")
    assert f"{kept} of {kept} sampled documents" in result.out


def test_only_each_sources_last_document_may_lack_its_end(copy_of):
    output = copy_of()
    assert output.manifest["sources"]["code"]["repeated_tokens"]
    shards = {name: output.shard(name) for name in output.names("train")}
    ends = [(row, row["offset"] + row["tokens"] - 1) for row in output.index()]
    ends = [(row, end) for row, end in ends if shards[row["shard"]][end] == END]
    for source in ("web", "code"):
        its = [(row, end) for row, end in ends if row["source"] == source]
        for row, end in (its[0], its[-1]):
            forge_tokens(output.folder, row["shard"], {end: 97})
            assert_faults(faults(output.folder), {row["shard"]: f"stops at token {end} "})
            forge_tokens(output.folder, row["shard"], {end: END})


def test_a_lost_end_among_repeats_that_packing_has_moved(copy_of):
    output = copy_of(*BEST_FIT)
    tokens = output.shard(SHARD)
    rows = (row for row in output.index() if (row["shard"], row["source"]) == (SHARD, "code"))
    end = next(end for row in rows if tokens[end := row["offset"] + row["tokens"] - 1] == END)

    def edit(rows):
        rows[end // 64]["input_ids"][end % 64] = rows[end // 64]["labels"][end % 64] = 97

    forge_rows(output.folder, SHARD, edit)
    assert "without the frame's" in faults(output.folder)[SHARD]


def test_a_wrong_token_of_a_source_with_its_own_text_steps(copy_of):
    output = copy_of()
    row = [row for row in output.index() if row["source"] == "code" and not row["document_offset"]][-2]
    forge_tokens(output.folder, row["shard"], {row["offset"]: ord("!")})
    assert_faults(
        forgery.faults(output.folder, "--samples=9999"), {row["shard"]: f"not what row {row['row']} "}
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [("books", {INDEX: "names the source books"}), ("web", {"manifest.json": "train tokens of"})],
)
def test_an_index_that_names_the_wrong_source(copy_of, source, expected):
    folder = copy_of("output.format=parquet").folder
    forge_rows(
        folder, INDEX, lambda rows: next(r for r in rows if r["source"] == "code").update(source=source)
    )
    assert_faults(faults(folder), expected)


@pytest.mark.parametrize(("source", "change"), [("code", 1), ("code", -1), ("web", 1), ("web", -1)])
def test_a_wrong_count_of_a_sources_documents(copy_of, source, change):
    def edit(manifest):
        for counts in (manifest["documents"], manifest["sources"][source]["documents"]):
            counts.update(kept=counts["kept"] + change, read=counts["read"] + change)

    edit_manifest(folder := copy_of().folder, edit)
    assert_faults(faults(folder), {"manifest.json": f"kept documents of {source}"})


def test_a_wrong_count_of_padding(copy_of):
    edit_manifest(folder := copy_of(*BEST_FIT).folder, lambda manifest: manifest.update(padding_tokens=1))
    assert_faults(faults(folder), {"manifest.json": "1 tokens of padding"})


@pytest.mark.parametrize(
    ("settings", "edit", "fault"),
    [
        (BEST_FIT[:1], {"labels": -100}, "row 2, labels[1] is -100"),
        (BEST_FIT[:1], {"attention_mask": 0}, "row 2, attention_mask[1] is 0, not 1"),
        (BEST_FIT, {"labels": 7}, "row 2, labels[1] is 7"),
        (BEST_FIT, {"attention_mask": 0, "labels": -100}, "row 2, attention_mask[1] is 0, not 1"),
        (BEST_FIT, {"position_ids": 9}, "row 2, position_ids[1] is 9, not 1"),
    ],
)
def test_parquets_other_columns(copy_of, settings, edit, fault):
    def forge(rows):
        for column, value in edit.items():
            rows[2][column][1] = value

    forge_rows(folder := copy_of(*settings).folder, SHARD, forge)
    assert_faults(faults(folder), {SHARD: fault})


@pytest.mark.parametrize("to_train_on", ["padding", "two documents as one"])
def test_columns_that_agree_with_each_other_but_not_with_the_index(copy_of, to_train_on):
    def forge(rows):
        if to_train_on == "padding":
            row = next(row for row in rows if 0 in row["attention_mask"])
            row.update(attention_mask=[1] * 64, labels=row["input_ids"])
        else:
            row = next(row for row in rows if row["position_ids"].count(0) > 1)
            row.update(attention_mask=[1] * 64, labels=row["input_ids"], position_ids=list(range(64)))

    forge_rows(folder := copy_of(*BEST_FIT).folder, SHARD, forge)
    assert_faults(faults(folder), {SHARD: f"those of {INDEX} differ"})

"""`output.dropped`, compared with a serial version of the steps."""

import gzip
import json
import random
from collections import Counter
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.encode import texts
from prep.plan import sources
from prep.shape import shuffle
from prep.write import dropped
from tests.support.dropping import listed, run, write_source
from tests.support.inputs import exhaustive, write
from tests.support.jobs import prepare, prose, refusal, sha256, shardmill, write_jsonl, write_parquet
from tests.support.stopping import stopping_at

pytestmark = pytest.mark.slow

COLUMNS = ["id", "file", "row", "reason", "detail", "text", "step"]
LATER = {("dedup", "duplicate"), ("budget", "over_budget"), ("pack", "partial_row")}
EVERYTHING = {
    "shuffle": {"mode": "global"},
    "dedup": {"mode": "exact"},
    "budget": {"tokens": 3900},
    "pack": {"mode": "concat", "length": 800},
}


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_BUCKET", 1500)
    monkeypatch.setattr(dropped, "MOST_PARTS_IN_A_TASK", 3)


def shaping(seed):
    choose = random.Random(seed).choice
    return {
        "shuffle": {"mode": ["none", "block", "global"][seed % 3]},
        "dedup": {"mode": choose(["none", "exact", "exact"])},
        "budget": choose([{"tokens": 3000}, {"train_tokens": 2500}, *[{}] * (seed % 2)]),
        "pack": choose([{}, {"mode": "concat", "length": 450}]),
        "split": choose([{}, {"mode": "head", "val_tokens": 700}, {"mode": "every_nth", "every": 4}]),
    }


def check_rows(rows, fates):
    for row in rows:
        id_, fate, entered = fates[row.get("source")][row["row"]]
        assert (row["step"], row["reason"]) in ({fate} if fate else LATER)
        assert (row["id"], row["file"], row["text"]) == (id_, "a.jsonl", entered[row["step"]])
        assert bool(row["detail"]) == (row["reason"] in ("invalid_json", "duplicate"))


@pytest.mark.parametrize("seed", [*range(6), *map(exhaustive, range(6, 60))])
def test_each_record_that_was_read_is_in_the_index_or_listed(tmp_path, seed):
    names = [None] if seed % 2 else ["web", "code"]
    made = {name: write_source(tmp_path / f"{name}/a.jsonl", seed=at) for at, name in enumerate(names)}
    keys = (
        {"source": made[None][0]} if seed % 2 else {"mixture": {n: made[n][0] | {"weight": 1} for n in made}}
    )
    output = run(tmp_path / "out", **keys, **shaping(seed), output={"dropped": "all"})
    rows = listed(output)
    check_rows(rows, {name: made[name][1] for name in made})
    assert list(rows[0]) == COLUMNS + ["source"] * (seed % 2 == 0)
    assert Counter(row["reason"] for row in rows) == output.manifest["documents"]["dropped"]
    places = [(row.get("source"), row["row"]) for row in rows]
    kept = {(row["source"], row["row"]) for row in output.index()}
    assert len({*places, *kept}) == len(places) + len(kept) == output.manifest["documents"]["read"]

    if seed % 2 == 0:  # Listing changes no shard. These seeds have each shuffle.
        plain = run(tmp_path / "plain", **keys, **shaping(seed)).hashes()
        others = {name: sha for name, sha in output.hashes().items() if not name.startswith("dropped/")}
        assert others | {"manifest.json": None} == plain | {"manifest.json": None}


@pytest.mark.parametrize("mode", ["sample", "all"])
def test_the_files_are_the_same_for_any_workers_and_after_a_stop(tmp_path, mode):
    source = write_jsonl(tmp_path / "a.jsonl", [*prose(150, words=12), *prose(40, words=12)])
    settings = [f"{group}.{key}={value}" for group in EVERYTHING for key, value in EVERYTHING[group].items()]
    settings += ["source.block_bytes=2000", "source.filter.min_characters=20", f"output.dropped={mode}"]
    whole = prepare(source, tmp_path / "whole", *settings, "execution.workers=3")
    assert set(whole.manifest["documents"]["dropped"]) == {"too_short", *(reason for _, reason in LATER)}
    for owner, name in [("prep.encode.blocks:BlockEncoder", "_make"), (dropped, "read_texts")]:
        with stopping_at(3, owner, name), pytest.raises(AssertionError, match="Interrupted"):
            prepare(source, tmp_path / "stopped", *settings, "execution.workers=1")
    assert prepare(source, tmp_path / "stopped", *settings).hashes() == whole.hashes()
    assert shardmill("verify", whole.folder).code == 0


def test_a_sample_has_some_of_each_step_and_reason_from_all_over_the_input(tmp_path, monkeypatch):
    for module in (texts, dropped):
        monkeypatch.setattr(module, "SAMPLE_SIZE", 12)
    monkeypatch.setitem(sources.OVER_BUDGET_LISTED, "sample", 12)
    source, fates = write_source(tmp_path / "a.jsonl", count=1500)
    keys = EVERYTHING | {"source": source | {"block_bytes": 90_000}}
    rows = listed(run(tmp_path / "sample", **keys, output={"dropped": "sample"}))
    every = listed(run(tmp_path / "all", **keys, output={"dropped": "all"}))
    check_rows(rows, {None: fates})
    counts, totals = (Counter((row["step"], row["reason"]) for row in each) for each in (rows, every))
    assert counts == {key: min(12, total) for key, total in totals.items()}
    voids = [row["row"] for row in rows if row["step"] == "sign"]
    assert min(voids) < 500 < 1000 < max(voids)


def test_null_and_empty_texts_and_a_block_of_several_parts(tmp_path):
    records = [{"text": [None, "", "A document."][row % 3]} for row in range(300)]
    plain = write_jsonl(tmp_path / "a.jsonl", records)
    (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    output = prepare(source, tmp_path / "out", "output.dropped=all", "source.block_bytes=1000")
    assert output.run["parts_encoded"] > 3
    expected = [
        (row, ["null_text", "blank"][row % 3], [None, ""][row % 3]) for row in range(300) if row % 3 < 2
    ]
    assert [(row["row"], row["reason"], row["text"]) for row in listed(output)] == expected


def test_with_nothing_dropped_there_is_one_empty_file_and_a_replacement_removes_it(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", prose(3))
    for mode in ("sample", "all"):
        assert (
            listed(prepare(source, tmp_path / "out", f"output.dropped={mode}", "output.overwrite=true")) == []
        )
    assert (
        "dropped"
        not in prepare(source, tmp_path / "out", "output.overwrite=true").manifest["recipe"]["output"]
    )
    assert not (tmp_path / "out/dropped").exists()


def test_the_folder_is_reserved_only_for_a_job_that_lists(tmp_path):
    source, name = write_jsonl(tmp_path / "a.jsonl", prose(3)), "output.name='dropped/{split}'"
    assert "needs for itself" in refusal(source, tmp_path / "out", name, "output.dropped=all")
    prepare(source, tmp_path / "out", name)
    write_jsonl(tmp_path / "mine/dropped/records-000.parquet", ["Mine."])
    assert "not known to be shardmill's" in refusal(source, tmp_path / "mine", "output.dropped=sample")


def test_verify_checks_the_files_and_their_counts(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["One.", " ", "", "Two."])
    output = prepare(source, tmp_path / "out", "output.dropped=all")
    path = output.folder / "dropped/records-000.parquet"
    (stray := path.with_name("records-001.parquet")).write_bytes(path.read_bytes())
    assert "dropped/records-001.parquet: it is named like" in shardmill("verify", output.folder).err
    stray.unlink()
    pq.write_table(pq.read_table(path).slice(1), path)
    assert "dropped/records-000.parquet: it " in shardmill("verify", output.folder).err
    manifest = output.manifest
    for file in manifest["files"]:
        if file["name"].startswith("dropped/"):
            file |= {"bytes": path.stat().st_size, "sha256": sha256(path.read_bytes())}
    (output.folder / "manifest.json").write_text(json.dumps(manifest))
    assert "it counts 2 records as blank, and dropped/ lists 1" in shardmill("verify", output.folder).err


@pytest.mark.parametrize("name", ["text_jsonl", "text_parquet"])
def test_text_output_lists_and_shows_them_too(tmp_path, name):
    source, fates = write_source(tmp_path / "a.jsonl")
    keys = EVERYTHING | {"source": source, "pack": {}}
    output = run(tmp_path / "out", **keys, output={"format": name, "dropped": "all"})
    check_rows(rows := listed(output), {None: fates})
    assert Counter(row["reason"] for row in rows) == output.manifest["documents"]["dropped"]
    assert output.run["sources"][0]["funnel"][-1]["bytes_out"] == output.manifest["text_bytes"]
    assert "A copy of 0. é" in (output.folder / "report.html").read_text().partition("dedup · duplicate")[2]
    assert shardmill("verify", output.folder).code == 0
    # The lists are no documents of an output that is read again.
    again = prepare(output.folder, tmp_path / "again")
    assert again.manifest["documents"]["read"] == output.manifest["documents"]["kept"]


def test_unreadable_records_of_each_format_are_those_of_skipped_jsonl(tmp_path):
    write(tmp_path / "in/a.jsonl", b'{"text": "Good."}\n{"text": "\xff"}\n{"text": 1, "id": "x"}\n')
    write(tmp_path / "in/b.csv", b"text,id\nGood.,1\n\xff,2\nGood.,3,4\n")
    write(tmp_path / "in/c.txt", b"Good.<|endoftext|>\xff")
    write_parquet(tmp_path / "in/d.parquet", {"text": pa.array([b"Good.", b"\xff"]).view(pa.string())})
    settings = ["source.on_error=skip", "source.max_skipped_share=1", "output.dropped=all"]
    output = prepare(tmp_path / "in", tmp_path / "out", *settings)
    skipped = map(json.loads, (output.folder / "skipped.jsonl").read_text().splitlines())
    shared = itemgetter("file", "row", "reason", "detail")
    assert list(map(shared, rows := listed(output))) == list(map(shared, skipped))
    assert (len(rows), {row["step"] for row in rows}) == (6, {"read"})

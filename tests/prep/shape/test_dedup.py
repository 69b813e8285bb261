"""What de-duplication drops, and what it costs in storage."""

import json
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from prep import storage
from prep.encode.documents import DocumentEncoder
from prep.errors import JobError
from prep.shape import dedup, exchange, matches, shuffle
from tests.support.jobs import job_arguments, prepare, prose, refusal, shardmill, write_jsonl
from tests.support.stopping import stopping_at

MINHASH, LISTED = "dedup.mode=minhash", "output.dropped=all"


def copies_in(output):
    """Return each copy's reason and its original's place, by its own place."""
    rows = [row for row in pq.read_table(output.folder / "dropped").to_pylist() if row["step"] == "dedup"]
    found = {(row.get("source"), row["row"]): (row["reason"], json.loads(row["detail"])) for row in rows}
    assert all(
        named["id"] == f"#{named['row']}" and named["file"] == "a.jsonl" for _, named in found.values()
    )
    return {place: (reason, (named.get("source"), named["row"])) for place, (reason, named) in found.items()}


def write_texts(folder, texts):
    return write_jsonl(
        folder / "a.jsonl", [{"text": text, "id": f"#{row}"} for row, text in enumerate(texts)]
    )


def with_copies(documents, seed=0):
    texts = prose(documents, seed, words=40)
    return [*texts, *texts[::3], *(f"{text} more" for text in texts[::2])]


def test_a_block_shuffle_under_a_budget_names_true_rows(tmp_path):
    texts = with_copies(20) * 3
    chosen = [MINHASH, LISTED, "shuffle.mode=block", "source.block_bytes=900", "budget.tokens=3k"]
    copies = copies_in(prepare(write_texts(tmp_path, texts), tmp_path / "out", *chosen))
    assert {reason for reason, _ in copies.values()} == {"duplicate", "near_duplicate"}
    for (_, row), (reason, (_, original)) in copies.items():
        assert texts[row].removesuffix(" more") == texts[original].removesuffix(" more")
        assert (texts[row] == texts[original]) == (reason == "duplicate")


def test_appended_data_changes_no_old_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 100)
    texts, chosen = with_copies(12), [MINHASH, LISTED, "source.block_bytes=2k"]
    before = copies_in(prepare(write_texts(tmp_path, texts), tmp_path / "one", *chosen))
    after = copies_in(prepare(write_texts(tmp_path, texts + texts[::-1]), tmp_path / "two", *chosen))
    assert before
    assert {place: found for place, found in after.items() if place[1] < len(texts)} == before


def test_chinese_with_a_changed_character_is_a_near_duplicate(tmp_path):
    one, other = (
        "".join(map(chr, 0x4E00 + np.random.default_rng(seed).integers(3000, size=300))) for seed in (0, 1)
    )
    source = write_jsonl(tmp_path / "a.jsonl", [one, other, f"{one[:150]}，改{one[151:]}", "Hi", "hi", "Hi"])
    output = prepare(source, tmp_path / "out", MINHASH)
    assert output.documents() == [one, other, "Hi", "hi"]
    assert output.manifest["documents"]["dropped"] == {"duplicate": 1, "near_duplicate": 1}


@pytest.mark.parametrize(
    ("chosen", "said"),
    [
        (["dedup.bands=9"], "dedup.bands does nothing with dedup.mode=none"),
        (["dedup.mode=exact", "dedup.ngram=3"], "dedup.ngram does nothing with dedup.mode=exact"),
        ([MINHASH, "dedup.rows=0"], "dedup.rows"),
        ([MINHASH, "dedup.bands=1M"], "is over 16,384"),
        ([MINHASH, "dedup.ngram=1M"], "is over 256 words"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, chosen, said):
    assert said in refusal(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", *chosen)


@pytest.mark.parametrize("setting", ["shuffle.mode=block", LISTED])
def test_turning_it_on_tokenizes_no_kept_part_again(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 200)
    source, chosen = write_texts(tmp_path, with_copies(6)), ["source.block_bytes=2k", setting]
    kept = [*chosen, f"scratch.uri={tmp_path}/scratch", "scratch.keep=true"]
    modes = [["dedup.mode=exact"], [MINHASH], [MINHASH, "dedup.rows=2"]]
    fresh = [
        prepare(source, tmp_path / f"fresh{at}", *chosen, *mode).hashes() for at, mode in enumerate(modes)
    ]
    prepare(source, tmp_path / "plain", *kept)
    monkeypatch.delattr(DocumentEncoder, "_encode")
    for at, mode in enumerate(modes):
        output = prepare(source, tmp_path / f"out{at}", *kept, *mode)
        assert (output.hashes(), output.run["parts_encoded"]) == (fresh[at], 0)


def with_ending(record):
    return record["text"] + Path(record["ending"]).read_text()


def test_a_kept_part_is_made_again_if_the_users_code_now_gives_other_text(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "ending": str(tmp_path / "ending")}])
    chosen = [f"source.transforms=[{__name__}:with_ending]", "scratch.keep=true", "output.overwrite=true"]
    for ending, mode in {"b": "none", "cd": "exact"}.items():
        (tmp_path / "ending").write_text(ending)
        assert prepare(source, tmp_path / "out", *chosen, f"dedup.mode={mode}").documents() == [f"a{ending}"]


def test_a_rerun_from_any_moment_gives_the_same_bytes_and_misses_no_file(tmp_path, monkeypatch):
    """The job is stopped again and again, each time after a few more writes and removals."""
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 60)
    source = write_texts(tmp_path, with_copies(4) * 2 + with_copies(4, seed=1))
    chosen = [
        MINHASH,
        "shuffle.mode=global",
        "source.block_bytes=2k",
        "budget.tokens=1200",
        "execution.workers=1",
    ]
    expected, stops = prepare(source, tmp_path / "fresh", *chosen).hashes(), 0
    with monkeypatch.context() as patch:
        patch.setattr("prep.job.steps.write", lambda *_: (_ for _ in ()).throw(SystemExit(7)))
        while True:
            with stopping_at(3, "prep.parts.workspace:Workspace", "save"):
                result = shardmill(*job_arguments(source, tmp_path / "out", *chosen))
            assert "is missing" not in result.err
            if result.code != 130:
                break
            stops += 1
    assert (result.code, stops > 10) == (7, True)
    assert prepare(source, tmp_path / "out", *chosen).hashes() == expected


def test_a_page_with_many_copies_floods_no_task(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 7500)
    monkeypatch.setattr(matches, "KEYS_IN_A_HASH_TABLE", 100)
    rows, read = [], exchange.FileRanges.read
    monkeypatch.setattr(
        exchange.FileRanges,
        "read",
        lambda *given: (tables := read(*given), rows.append(sum(map(len, tables))))[0],
    )
    source = write_jsonl(
        tmp_path / "a.jsonl", [f"Page {number % 2} was not found here." for number in range(5000)]
    )
    output = prepare(source, tmp_path / "out", MINHASH, "source.block_bytes=5k")
    assert output.manifest["documents"]["dropped"] == {"duplicate": 4998, "near_duplicate": 1}
    assert 0 < max(rows) <= 16 * 10  # The two texts have 16 keys, and there are ten groups.


def test_the_keys_of_earlier_sources_are_not_exchanged_again(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_PARTITIONS_IN_A_FILE", 32)
    written, write = Counter(), exchange.write_rows

    def counting(work, name, partitions):
        written["keys"] += sum(len(each) for each in partitions if each and "high" in each.column_names)
        return write(work, name, partitions)

    monkeypatch.setattr(exchange, "write_rows", counting)
    entries = ["source.path=null", "budget.tokens=400"]
    for name in "abcd":
        path = write_jsonl(tmp_path / f"{name}.jsonl", [f"{name}{number:03}" for number in range(20)])
        entries += [f"mixture.{name}.path={path}", f"mixture.{name}.weight=1"]
    prepare("x", tmp_path / "out", "dedup.mode=exact", *entries)
    assert written["keys"] == 80


def test_only_parts_are_left_when_the_shards_are_written(tmp_path):
    source = write_texts(tmp_path, with_copies(6))
    with stopping_at(0, "prep.job.steps", "write"):
        shardmill(*job_arguments(source, tmp_path / "out", "dedup.mode=exact", "shuffle.mode=global"))
    assert {path.suffix for path in (tmp_path / "out/.scratch").glob("*/*")} == {".part", ".json", ".marker"}


def test_a_large_jobs_scratch_is_emptied_by_tasks_that_each_list_one_subfolder(tmp_path, monkeypatch):
    monkeypatch.setattr("prep.job.setup.MOST_BLOCKS_FOR_THE_DRIVER", 1)
    monkeypatch.setattr("prep.parts.workspace.REMOVALS_IN_A_TASK", 2)
    listed, list_files, left = [], storage.list_files, []

    def listing(uri, **options):
        entries = list(list_files(uri, **options))
        listed.append(sum(".scratch" in entry.uri for entry in entries))
        return entries

    monkeypatch.setattr(storage, "list_files", listing)
    monkeypatch.setattr("prep.job.steps.clean_up", lambda job: left.extend(Path(job.scratch.uri).glob("*/*")))
    prepare(
        write_texts(tmp_path, with_copies(12)),
        tmp_path / "out",
        "shuffle.mode=global",
        "source.block_bytes=900",
    )
    assert not left
    assert 0 < max(listed) < sum(listed) / 5


def test_a_shuffle_that_fails_just_past_the_budget_fails_the_job(tmp_path, monkeypatch):
    """Otherwise the list of the documents over the budget would end there in silence."""
    sort, calls = shuffle.sort_bucket, count()

    def failing(*arguments):
        if next(calls):
            raise JobError("The store is down.")
        return sort(*arguments)

    monkeypatch.setattr(shuffle, "sort_bucket", failing)
    monkeypatch.setattr(dedup, "BATCH_MARGIN", 99)
    chosen = ["dedup.mode=exact", "shuffle.mode=global", "budget.tokens=10", LISTED, "execution.workers=1"]
    result = shardmill(*job_arguments(write_texts(tmp_path, prose(50, words=3)), tmp_path / "out", *chosen))
    assert (result.code, "The store is down" in result.err) == (1, True)


def failing_at_the_end(record):
    if record["text"] == "the end":
        raise ValueError("This record is past the budget.")


def test_an_error_just_past_one_sources_budget_does_not_stop_a_mixture(tmp_path, monkeypatch):
    monkeypatch.undo()
    texts = [f"{number:099}" for number in range(40)]
    chosen = ["source.path=null", "source.block_bytes=100", "budget.tokens=4000", "dedup.mode=exact"]
    for name, its_texts in {"a": [*texts[:21], "the end"], "b": texts}.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", its_texts)
        chosen += [f"mixture.{name}.path={path}", f"mixture.{name}.weight=1"]
    output = prepare("x", tmp_path / "out", *chosen, f"source.transforms=[{__name__}:failing_at_the_end]")
    assert sorted(output.documents()) == texts

"""Shuffle, de-duplication, the hash split and mixtures, alone and together, against a serial version."""

import json
from collections import Counter
from fractions import Fraction
from itertools import accumulate, cycle
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.shape import shuffle
from tests.prep.shape.conftest import small_tasks  # noqa: F401
from tests.support import serial
from tests.support.jobs import (
    Output,
    byte_tokenizer,
    job_arguments,
    prepare,
    prose,
    refusal,
    shardmill,
    write_jsonl,
)

TEXTS = st.lists(
    st.text("ab", max_size=3) | st.text("abé ", max_size=30).map(str.strip), min_size=8, max_size=60
)
SPLITS = st.sampled_from(
    [
        {},
        {"split.mode": "hash", "split.fraction": 0.3},
        {"split.mode": "every_nth", "split.every": 4},
        {"split.mode": "head", "split.val_tokens": 12},
    ]
)
LOOSE = {"dedup.ngram": 2, "dedup.bands": 3, "dedup.rows": 1}
SHAPES = st.fixed_dictionaries(
    {
        "shuffle.mode": st.sampled_from(["none", "global"]),
        "dedup.mode": st.sampled_from(["exact", "minhash", "none"]),
        "source.block_bytes": st.sampled_from([40, 150, 9999]),
        "output.shard_tokens": st.integers(60, 500),
    }
).map(lambda shape: shape | (LOOSE if shape["dedup.mode"] == "minhash" else {}))
BUDGETS = st.dictionaries(st.sampled_from(["budget.tokens", "budget.train_tokens"]), st.integers(30, 400))
FILLER = [f"filler{number}" for number in range(8)]


def overrides(chosen):
    return [f"{key}={value}" for key, value in chosen.items()]


def traced(output, split):
    """Return (source, row, tokens) of each document, by the index, joined across shards."""
    documents, shards = [], {name: output.shard(name) for name in output.names(split)}
    for entry in (entry for entry in output.index() if entry["split"] == split):
        if (
            not documents
            or not entry["document_offset"]
            or entry["offset"]
            or documents[-1][2][-1] == serial.END
        ):
            documents.append((entry["source"], entry["row"], []))
        documents[-1][2].extend(shards[entry["shard"]][entry["offset"] :][: entry["tokens"]])
    assert [token for *_, tokens in documents for token in tokens] == output.tokens(split)
    return documents


@settings(max_examples=60)
@given(TEXTS, SPLITS, SHAPES, BUDGETS)
def test_one_source(tmp_path_factory, texts, split, shape, budget):
    folder, texts, chosen = tmp_path_factory.mktemp("job"), texts + FILLER, split | shape | budget
    expected, dropped = serial.take(texts, chosen, {})
    if not expected["train"]:
        assert "no train tokens" in refusal(
            write_jsonl(folder / "a.jsonl", texts), folder / "out", *overrides(chosen)
        )
        return
    output = prepare(write_jsonl(folder / "a.jsonl", texts), folder / "out", *overrides(chosen))
    assert {split: [each[1:] for each in traced(output, split)] for split in expected} == expected
    kept = len({row for documents in expected.values() for row, _ in documents})
    assert output.manifest["documents"] == {"read": kept + dropped.total(), "kept": kept, "dropped": dropped}


def mix(folder, *settings):
    result = shardmill(
        "prepare",
        "execution.mode=inline",
        f"tokenizer.name={byte_tokenizer()}",
        f"output.uri={folder}",
        *settings,
    )
    return Output(folder, result)


def serial_mixture(sources, weights, chosen):
    def shares(total):
        ends = [round(total * Fraction(end, sum(weights))) for end in accumulate(weights, initial=0)]
        return np.diff(ends).tolist()

    placed, seen = {"val": [], "train": []}, {}
    for at, (name, texts) in enumerate(sources.items()):
        own = {
            key: shares(chosen[key])[at]
            for key in ("budget.train_tokens", "split.val_tokens")
            if key in chosen
        }
        splits, _ = serial.take(texts, chosen | own, seen, name)
        whole = [each for each in splits["train"] if each[0] not in dict(splits["val"])]
        missing = own["budget.train_tokens"] - sum(len(tokens) for _, tokens in splits["train"])
        for row, tokens in cycle(whole):
            if missing <= 0:
                break
            splits["train"].append((row, tokens[:missing]))
            missing -= len(tokens)
        for split, documents in splits.items():
            *starts, total = accumulate((len(tokens) for _, tokens in documents), initial=0)
            placed[split] += [
                (start / total, at, name, *each) for start, each in zip(starts, documents, strict=True)
            ]
    return {split: [each[2:] for each in sorted(placed[split])] for split in placed}


@settings(max_examples=40)
@given(
    st.lists(st.tuples(TEXTS, st.integers(1, 4)), min_size=2, max_size=3),
    SPLITS,
    SHAPES,
    st.integers(50, 900),
)
def test_a_mixture(tmp_path_factory, drawn, split, shape, budget):
    folder, chosen = tmp_path_factory.mktemp("job"), split | shape | {"budget.train_tokens": budget}
    sources = {
        name: texts + [name + text for text in FILLER] for name, (texts, _) in zip("zyx", drawn, strict=False)
    }
    weights, entries = [weight for _, weight in drawn], {}
    for name, weight in zip(sources, weights, strict=True):
        path = write_jsonl(folder / f"{name}.jsonl", [{name: text} for text in sources[name]])
        own = {"path": path, "weight": weight, "text_column": name, "max_passes": 99}
        entries |= {f"mixture.{name}.{key}": value for key, value in own.items()}
    output = mix(folder / "out", *overrides(entries | chosen), "output.shard_tokens=null")
    assert output.result.code == 0, output.result.err
    expected = serial_mixture(sources, weights, chosen)
    assert {split: traced(output, split) for split in expected} == expected
    for name, counts in output.manifest["sources"].items():
        mine = {split: [each[1:] for each in expected[split] if each[0] == name] for split in expected}
        assert counts["tokens"] == {split: sum(len(tokens) for _, tokens in mine[split]) for split in mine}
        assert counts["documents"]["kept"] == len(dict(mine["val"] + mine["train"]))
        fresh = sum(map(len, dict(reversed(mine["train"])).values()))
        assert counts["repeated_tokens"] == counts["tokens"]["train"] - fresh


@pytest.fixture
def two_sources(tmp_path):
    long, short = (
        write_jsonl(tmp_path / f"{count}.jsonl", prose(count, count, words=5)) for count in (90, 6)
    )
    return [
        f"mixture.long.path={long}",
        f"mixture.short.path={short}",
        "mixture.long.weight=3",
        "mixture.short.weight=1",
    ]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (
            ["budget.tokens=2000"],
            "fewer than its share. Lower its weight or the budget, or set mixture.short.max_passes=",
        ),
        ([], "Set budget.train_tokens"),
        (["budget.tokens=99", "mixture.short.weight=-1"], "set it to 0"),
        (["budget.tokens=99", "mixture.short.wieght=1"], "is not a key"),
        (["budget.tokens=99", "mixture.short.text_column=body"], "Set mixture.short.text_column to"),
        (["budget.tokens=99", "source.path=other"], "Set mixture.long.path"),
    ],
)
def test_a_mixture_that_cannot_work_says_why(two_sources, tmp_path, more, said):
    result = mix(tmp_path / "out", *two_sources, *more).result
    assert (result.code, said in result.err) == (2, True), result.err


def test_a_skipped_record_of_a_mixture_names_its_source(tmp_path):
    entries = ["budget.tokens=400"]
    for row, name in enumerate("ab"):
        path = write_jsonl(tmp_path / name / "data.jsonl", [*["one"] * row, {"text": 5}, *prose(20, words=9)])
        entries += [f"mixture.{name}.{each}" for each in (f"path={path}", "weight=1", "on_error=skip")]
    lines = (mix(tmp_path / "out", *entries).folder / "skipped.jsonl").read_text().splitlines()
    assert [(each["source"], each["row"]) for each in map(json.loads, lines)] == [("a", 0), ("b", 1)]


def test_a_packed_mixture_counts_what_each_source_really_gives(two_sources, tmp_path):
    settings = ["budget.tokens=2000", "mixture.short.max_passes=9", "pack.mode=concat", "pack.length=700"]
    output = mix(tmp_path / "out", *two_sources, *settings)
    for name, counts in output.manifest["sources"].items():
        entries = [entry for entry in output.index() if entry["source"] == name]
        assert counts["tokens"]["train"] == sum(entry["tokens"] for entry in entries)
        assert counts["documents"]["kept"] == len({entry["row"] for entry in entries})
        assert name in output.result.out
    assert output.manifest["partial_row_tokens"] == 600
    assert (
        "mixture.short.weight was 1.0, and is 2.0"
        in mix(output.folder, *two_sources, *settings, "mixture.short.weight=2").result.err
    )


def test_input_sorted_by_topic_is_evenly_mixed_in_every_shard(tmp_path, monkeypatch):
    monkeypatch.undo()
    source = write_jsonl(
        tmp_path / "a.jsonl", [f"{topic}{number:04}" for topic in "abcd" for number in range(2000)]
    )
    output = prepare(source, tmp_path / "out", "shuffle.mode=global", "output.shard_tokens=6000")
    for name in output.names("train"):
        topics = Counter(output.shard(name)[::6])
        assert all(200 < topics[ord(topic)] < 300 for topic in "abcd")  # 250 each, give or take 14.


def test_the_hash_split_keeps_a_columns_records_together_however_the_input_grows(tmp_path):
    records = [{"text": f"{number % 40} {number}", "site": number % 40} for number in range(400)]
    settings = ["split.mode=hash", "split.fraction=0.3", "split.column=site"]
    sides = []
    for name, chosen in {"few": records[:100], "all": records[::-1]}.items():
        output = prepare(write_jsonl(tmp_path / f"{name}.jsonl", chosen), tmp_path / name, *settings)
        sides.append([{text.split()[0] for text in output.documents(split)} for split in ("val", "train")])
    assert sides[0] == sides[1]
    assert sides[0][0]
    assert not sides[0][0] & sides[0][1]


def test_a_validation_input_displaces_its_copies_in_train(tmp_path):
    val, train = (
        write_jsonl(tmp_path / "v.jsonl", ["b", "c"]),
        write_jsonl(tmp_path / "t.jsonl", ["a", "b", "a"]),
    )
    output = prepare(
        train, tmp_path / "out", f"source.val_path={val}", "dedup.mode=exact", "shuffle.mode=global"
    )
    assert (sorted(output.documents("val")), output.documents()) == (["b", "c"], ["a"])


def test_with_de_duplication_a_bad_file_matters_only_within_the_budget(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", ["abcd"] * 9 + ["efgh"])
    (tmp_path / "in/b.jsonl").write_text('{"text": "ijkl"}\n{"text": \n')
    settings = ["dedup.mode=exact", "source.block_bytes=30"]
    assert prepare(tmp_path / "in", tmp_path / "out", *settings, "budget.tokens=15").documents() == [
        "abcd",
        "efgh",
        "ijkl",
    ]
    assert "b.jsonl, line 2" in refusal(tmp_path / "in", tmp_path / "more", *settings, "budget.tokens=16")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["split.fraction=0.5", "budget.train_tokens=40"], "Set budget.tokens instead"),
        (["split.fraction=1"], "would leave no train rows"),
    ],
)
def test_a_rows_split_that_cannot_give_train_its_tokens_is_refused_before_any_work(tmp_path, more, said):
    settings = ["split.mode=rows", "pack.mode=concat", "pack.length=4", *more]
    assert said in refusal(write_jsonl(tmp_path / "a.jsonl", FILLER), tmp_path / "out", *settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damage", [b"[1, 2", b"[7, 7, 7]"])
def test_a_damaged_record_of_the_exchange_is_made_again(tmp_path, damage):
    source, settings = write_jsonl(tmp_path / "a.jsonl", prose(30, words=5)), "shuffle.mode=global"
    with patch.object(shuffle, "sort_bucket", side_effect=KeyboardInterrupt):
        assert shardmill(*job_arguments(source, tmp_path / "out", settings)).code == 130
    assert [path.write_bytes(damage) for path in (tmp_path / "out").rglob("*.json")]
    expected = prepare(source, tmp_path / "fresh", settings).hashes()
    assert prepare(source, tmp_path / "out", settings).hashes() == expected

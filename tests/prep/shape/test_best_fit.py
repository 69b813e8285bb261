from collections import Counter
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.shape import best_fit
from tests.support import serial
from tests.support.jobs import END, byte_tokens, prepare, prose, refusal, write_jsonl

BEST_FIT = ["pack.mode=best_fit", "output.format=parquet"]
WINDOW = 12


def rows_of(output):
    return [row for name in output.names("train") for row in pq.read_table(output.folder / name).to_pylist()]


def as_row(pieces, length):
    ids = [token for piece in pieces for token in piece]
    room = length - len(ids)
    return {
        "input_ids": ids + [END] * room,
        "attention_mask": [1] * len(ids) + [0] * room,
        "labels": ids + [-100] * room,
        "position_ids": [at for piece in [*pieces, range(room)] for at in range(len(piece))],
    }


@given(st.lists(st.integers(1, 6) | st.integers(1, 30), min_size=1, max_size=60))
def test_pieces_of_one_length_get_the_rows_that_they_would_get_one_by_one(lengths):
    rooms, expected = [], [None] * len(lengths)
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        rooms.append(30)
        _, expected[at] = min((room, row) for row, room in enumerate(rooms) if room >= lengths[at])
        rooms[expected[at]] -= lengths[at]
    assert best_fit.best_fit(np.array(lengths), 30).tolist() == expected


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=50), st.integers(2, 32), st.sampled_from([50, 9999]))
def test_each_window_holds_the_rows_of_a_serial_packing(tmp_path_factory, sizes, length, block_bytes):
    folder, texts = tmp_path_factory.mktemp("job"), [chr(65 + at) * size for at, size in enumerate(sizes)]
    options = [f"pack.length={length}", f"source.block_bytes={block_bytes}", "output.shard_tokens=150"]
    with patch.object(best_fit, "DOCUMENTS_IN_A_WINDOW", WINDOW):
        output = prepare(
            write_jsonl(folder / "a.jsonl", texts),
            folder / "out",
            *BEST_FIT,
            *options,
            "unigram_counts.enabled=true",
        )
    rows, documents = rows_of(output), [byte_tokens([text]) for text in texts]
    assert output.manifest["padding_tokens"] == sum(row["attention_mask"].count(0) for row in rows)
    starts = range(0, max(1, len(texts) // WINDOW) * WINDOW, WINDOW)
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        expected = [as_row(pieces, length) for pieces in serial.best_fit(documents[start:stop], length)]
        assert sorted(map(str, rows[: len(expected)])) == sorted(map(str, expected))
        del rows[: len(expected)]
    assert rows == []
    counts = np.load(output.folder / "unigram_counts.npy")
    assert +Counter(dict(enumerate(counts.tolist()))) == Counter(byte_tokens(texts))
    shards = {name: output.shard(name) for name in output.names("train")}
    rebuilt = [[] for _ in texts]
    for entry in sorted(output.index(), key=lambda entry: entry["document_offset"]):
        rebuilt[entry["row"]] += shards[entry["shard"]][entry["offset"] :][: entry["tokens"]]
    assert rebuilt == documents


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.undo()
    return rows_of(
        prepare(
            write_jsonl(tmp_path / "a.jsonl", prose(900, words=9)),
            tmp_path / "out",
            *BEST_FIT,
            "pack.length=128",
        )
    )


def test_rows_are_not_sorted_by_length(rows):
    longest = [max(row["position_ids"]) for row in rows]
    assert abs(np.corrcoef(longest, range(len(rows)))[0, 1]) < 0.2


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["output.format=raw"], "cannot mask"),
        (["split.mode=rows", "split.fraction=0.1"], "Set split.mode=hash"),
    ],
)
def test_what_does_not_go_with_it_is_refused(tmp_path, more, said):
    assert said in refusal(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", *BEST_FIT, *more)

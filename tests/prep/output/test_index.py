"""The document index, checked by following each of its rows into the shards and back to the source."""

from collections import Counter

import numpy as np
import pytest

from prep.output import index
from tests.support.jobs import byte_tokens, prepare, prose, write_jsonl, write_parquet

DOCUMENTS = [text if number % 7 else " " for number, text in enumerate(prose(120))]
LAYOUTS = {
    "plain": [],
    "head": ["split.mode=head", "split.val_tokens=777", "budget.tokens=30001"],
    "every_nth": ["split.mode=every_nth", "split.every=4", "budget.train_tokens=20001"],
    "shuffled_within_a_budget": ["shuffle.mode=block", "budget.tokens=9000"],
    "rows": [
        "pack.mode=concat",
        "pack.length=50",
        "split.mode=rows",
        "split.fraction=0.2",
        "output.format=parquet",
    ],
    "whole_documents": ["output.format=parquet"],
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    ids = [f"id-{row}" for row in range(len(DOCUMENTS))]
    write_parquet(folder / "a.parquet", {"text": DOCUMENTS[:40], "id": ids[:40]}, row_group_size=6)
    write_jsonl(
        folder / "sub/b.jsonl",
        [{"text": text, "id": id_} for text, id_ in zip(DOCUMENTS[40:80], ids, strict=False)],
    )
    (folder / "sub/c.txt").write_text("<|endoftext|>".join(DOCUMENTS[80:]))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_token_is_traced_to_its_source_row(sources, tmp_path, layout):
    output = prepare(
        sources, tmp_path, "source.block_bytes=5000", "output.shard_tokens=8000", *LAYOUTS[layout]
    )
    shards = {name: output.shard(name) for split in ("val", "train") for name in output.names(split)}
    rebuilt = {name: [None] * len(tokens) for name, tokens in shards.items()}
    for entry in output.index():
        first = {"a.parquet": 0, "sub/b.jsonl": 40, "sub/c.txt": 80}[entry["file"]]
        tokens = byte_tokens([DOCUMENTS[first + entry["row"]]])[entry["document_offset"] :][: entry["tokens"]]
        rebuilt[entry["shard"]][entry["offset"] : entry["offset"] + entry["tokens"]] = tokens
        assert entry["id"] == (f"id-{entry['row']}" if first < 80 else None)
        assert entry["shard"] in output.names(entry["split"])
    assert rebuilt == shards
    assert sum(entry["tokens"] for entry in output.index()) == sum(map(len, shards.values()))
    assert {entry["document"] for entry in output.index()} == set(range(output.manifest["documents"]["kept"]))


def test_an_index_of_several_row_groups_does_not_depend_on_the_blocks(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "ROWS_IN_A_GROUP", 16)
    small, large = (
        prepare(sources, tmp_path / size, f"source.block_bytes={size}") for size in ("3000", "1MiB")
    )
    assert small.manifest["files"] == large.manifest["files"]
    assert len(small.index()) == small.manifest["documents"]["kept"]


@pytest.mark.parametrize(("length", "expected"), [("null", 257), ("1000", 1000), ("10", 257)])
def test_unigram_counts_cover_train_alone_and_grow_only_as_needed(sources, tmp_path, length, expected):
    settings = ["unigram_counts.enabled=true", f"unigram_counts.length={length}", "output.shard_tokens=4000"]
    output = prepare(sources, tmp_path, *settings, *LAYOUTS["every_nth"])
    counts, occurring = np.load(tmp_path / "unigram_counts.npy"), Counter(output.tokens())
    assert counts.dtype == np.int64
    assert counts.tolist() == [occurring[token] for token in range(expected)]

"""Outputs of text as a faulty writer or a bad disk would leave them."""

import json

import pytest
from backports import zstd

from tests.support.forgery import assert_faults, edit_manifest, faults, forge_rows, reseal
from tests.support.jobs import prepare, prose, write_jsonl
from tests.support.text import TEXT_FORMATS, rows_of


@pytest.fixture(params=TEXT_FORMATS)
def shard(request, tmp_path):
    output = prepare(
        write_jsonl(tmp_path / "a.jsonl", prose(4)), tmp_path / "out", f"output.format={request.param}"
    )
    return output.folder / output.names("train")[0]


def forge(shard, edit):
    if shard.suffix == ".parquet":
        return forge_rows(shard.parent, shard.name, edit)
    edit(rows := rows_of(shard))
    shard.write_bytes(zstd.compress("".join(f"{json.dumps(row)}\n" for row in rows).encode()))
    return reseal(shard.parent)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda rows: rows.pop(), "it holds 3 documents, and index/documents-000.parquet lists 4"),
        (lambda rows: rows.append(rows[0]), "it holds more than the 4 documents"),
        (lambda rows: rows.reverse(), "the id of its document 0 is not"),
        (lambda rows: rows[2].update(token_count=1), "the token_count of its document 2 is not"),
        (lambda rows: rows[2].update(text=None), "whose text is missing"),
        (lambda rows: rows[2].update(text=rows[2]["text"].upper()), "it is not what row 2 of a.jsonl gives"),
    ],
)
def test_a_forged_shard_is_found(shard, edit, fault):
    forge(shard, edit)
    assert_faults(faults(shard.parent, "--samples=9999"), {shard.name: fault})


@pytest.mark.parametrize("harm", [lambda data: data[:-20], lambda data: data[:60] + bytes(40) + data[100:]])
def test_a_damaged_shard_is_found_even_with_the_right_hash(shard, harm):
    shard.write_bytes(harm(shard.read_bytes()))
    assert list(faults(shard.parent)) == [shard.name]
    reseal(shard.parent)
    assert list(faults(shard.parent, "--samples=9999")) == [shard.name]


def test_the_manifests_counts_are_checked(shard):
    edit_manifest(shard.parent, lambda manifest: manifest["documents"].update(kept=3, read=3))
    assert_faults(faults(shard.parent), {"manifest.json": "it counts 3 kept documents"})

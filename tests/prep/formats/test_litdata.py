"""LitData's `index.json`: one for each folder of shards, and never for both splits."""

import hashlib
import json

import pytest

from tests.support.jobs import prepare, refusal, shardmill
from tests.support.traced import write_mixture

SETTINGS = ["output.format=litdata", "split.mode=every_nth", "split.every=5", "output.shard_tokens=4000"]


def listings(output):
    return {
        str(path.parent.relative_to(output.folder)): json.loads(path.read_text())
        for path in output.folder.rglob("index.json")
    }


@pytest.mark.parametrize(
    ("setting", "train", "val"),
    [
        ("output.digits=3", ".", "val"),
        ("output.name={split}/{number}", "train", "val"),
        ("output.name=data/{split}", "data", "data/val"),
        ("output.val_name=held/out", ".", "held"),
    ],
)
def test_each_split_has_a_folder_and_its_listing(source, tmp_path, setting, train, val):
    output = prepare(source, tmp_path, *SETTINGS, setting)
    listed = {
        folder: [tmp_path / folder / chunk["filename"] for chunk in listing["chunks"]]
        for folder, listing in listings(output).items()
    }
    assert listed == {
        folder: [tmp_path / name for name in output.names(split)]
        for folder, split in [(train, "train"), (val, "val")]
    }


def test_sources_can_have_a_validation_folder_each(tmp_path):
    mixture, _ = write_mixture(tmp_path / "in")
    settings = [*mixture, *SETTINGS, "budget.tokens=3000", "output.val_name=val/{source}/tokens"]
    assert listings(prepare("null", tmp_path / "out", *settings)).keys() == {".", "val/web", "val/code"}


def test_a_replaced_output_outdates_litdatas_cache_and_leaves_no_old_listing(source, tmp_path):
    before = listings(prepare(source, tmp_path, *SETTINGS))
    after = listings(prepare(source, tmp_path, "output.format=litdata", "output.overwrite=true"))
    assert after.keys() == {"."}
    assert after["."]["updated_at"] != before["."]["updated_at"]


def test_another_programs_listing_is_not_written_over(source, tmp_path):
    (tmp_path / "index.json").write_text("{}")
    assert "index.json is not known to be shardmill's" in refusal(source, tmp_path, *SETTINGS)


def test_verify_finds_a_wrong_listing_with_the_right_hash(source, tmp_path):
    manifest, path = prepare(source, tmp_path, *SETTINGS).manifest, tmp_path / "index.json"
    path.write_text(path.read_text().replace('"dim":4000', '"dim":3000'))
    (record,) = (file for file in manifest["files"] if file["name"] == "index.json")
    record["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert "index.json: it does not list its folder's shards" in shardmill("verify", tmp_path).err

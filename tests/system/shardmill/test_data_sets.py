"""The slower tests of the API that need no Ray: `datasets`, object storage, and every recipe."""

import shutil

import datasets
import pytest

import shardmill
from ray_jobs.config import recipes
from ray_jobs.config.compose import compose
from ray_jobs.config.keywords import compose_keywords
from tests.support.api import job_keys, prepare_data
from tests.support.jobs import byte_tokens, prepare, prose

TEXTS = prose(40)
CHANGES = {
    "nothing": (True, lambda data: data),
    "map": (True, lambda data: data.map(lambda row: {"text": row["text"].upper()})),
    "a format": (True, lambda data: data.with_format("numpy")),
    "map in memory": (False, lambda data: data.map(lambda row: {"text": row["other"]}, keep_in_memory=True)),
    "a range": (False, lambda data: data.select(range(5, 30))),
    "a shuffle": (False, lambda data: data.shuffle(seed=1, keep_in_memory=True)),
    "a filter": (False, lambda data: data.filter(lambda row: len(row["text"]) % 2)),
    "a new name": (False, lambda data: data.remove_columns("text").rename_column("other", "text")),
    "a transform": (False, lambda data: data.with_transform(lambda rows: {"text": rows["other"]})),
    "a repeat": (False, lambda data: datasets.concatenate_datasets([data, data])),
}


@pytest.fixture
def stored(tmp_path):
    columns = {"text": TEXTS, "other": prose(40, seed=1)}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "stored", num_shards=3)
    return datasets.load_from_disk(tmp_path / "stored")


@pytest.mark.parametrize("change", CHANGES)
def test_a_data_set_is_read_in_place_only_if_its_files_hold_its_rows(stored, tmp_path, change):
    is_in_place, data = CHANGES[change][0], CHANGES[change][1](stored)
    output = prepare_data(data, tmp_path / "out")
    assert output.documents() == [row["text"] for row in data]
    assert (output.run["source_path"] == [file["filename"] for file in data.cache_files]) == is_in_place


def test_a_data_set_whose_files_are_gone_or_replaced_gives_its_own_rows(tmp_path):
    datasets.Dataset.from_dict({"text": ["old"]}).save_to_disk(folder := tmp_path / "saved")
    data = datasets.load_from_disk(folder)
    shutil.rmtree(folder)
    assert prepare_data(data, tmp_path / "gone").documents() == ["old"]
    datasets.Dataset.from_dict({"text": ["new"]}).save_to_disk(folder)
    assert prepare_data(data, tmp_path / "replaced").documents() == ["old"]


def test_a_split_in_place_gives_the_commands_bytes_for_its_files(stored, tmp_path):
    splits = datasets.DatasetDict(train=stored, test=stored.select([3]))
    assert (
        prepare_data(splits, tmp_path / "a").hashes() == prepare(tmp_path / "stored", tmp_path / "b").hashes()
    )
    assert prepare_data(splits, tmp_path / "c", {"split": "test"}).documents() == [TEXTS[3]]
    with pytest.raises(shardmill.UserError, match=r"Set source\.split to train or test"):
        prepare_data(splits, tmp_path / "d", {"split": "val"})
    with pytest.raises(shardmill.UserError, match=r"set source\.dataset"):
        prepare_data(stored.to_iterable_dataset(), tmp_path / "d")


def test_data_is_copied_to_a_bucket_and_removed_again(s3):
    folder = s3.new_folder()
    for _ in range(2):
        output = shardmill.prepare(**job_keys(folder, source={"data": TEXTS}))
        assert list(output.tokens()) == byte_tokens(TEXTS)
        assert not [name for name in s3.names(folder) if "scratch" in name]


def test_every_recipe_means_what_it_does_to_the_command():
    by_hydra = compose(["-m", f"recipe={','.join(recipes())}", "output.shard_tokens=7M"])
    assert [compose_keywords(name, {"output": {"shard_tokens": "7M"}})[0] for name in recipes()] == by_hydra

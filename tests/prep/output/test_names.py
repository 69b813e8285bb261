"""The names that `output.name` and `output.val_name` give to shards."""

import pytest

from prep.errors import UserError
from prep.output.names import ShardNames
from prep.recipe import OutputSettings


@pytest.mark.parametrize(
    ("settings", "val", "train", "folders"),
    [
        ({}, "val_000.bin", "train_001.bin", set()),
        ({"name": "{split}/{number}"}, "val/000.bin", "train/001.bin", {"val", "train"}),
        ({"name": "a/b/{split}"}, "a/b/val_000.bin", "a/b/train_001.bin", {"a/b"}),
        ({"name": "{split}/x", "val_name": "held/out"}, "held/out.bin", "train/x_001.bin", {"held", "train"}),
        ({"name": "{split}/x", "val_name": "index"}, "index.bin", "train/x_001.bin", {"train"}),
        ({"name": "a/index/{split}"}, "a/index/val_000.bin", "a/index/train_001.bin", {"a/index"}),
        ({"name": "{split}{{number}}"}, "val{number}_000.bin", "train{number}_001.bin", set()),
        (
            {"name": "{split}/{number}", "format": "parquet"},
            "validation/000.parquet",
            "train/001.parquet",
            {"validation", "train"},
        ),
    ],
)
def test_names_and_their_folders(settings, val, train, folders):
    names = ShardNames(OutputSettings(**settings))
    names.check()
    assigned = names.assign({"val": 1, "train": 2})
    assert (assigned["val"], assigned["train"][1], names.folders()) == ([val], train, folders)
    assert all(map(names.could_name, [val, train]))
    assert not names.could_name(f"other/{train}")


@pytest.mark.parametrize("key", ["name", "val_name"])
@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        *((path, "inside the output") for path in ("../*", "a/../../*", "/*", "*/", "a//*", "./*", "a\\*")),
        *((path, "inside the output") for path in (".scratch/*", "a/.b/*", "a/.*")),
        *((f"{top}/*", "for itself") for top in ("index", "Tokenizer", "manifest.json", "tok256.model")),
    ],
)
def test_a_name_stays_inside_the_output_and_clear_of_its_other_files(key, pattern, said):
    text = pattern.replace("*", "{split}" if key == "name" else "x")
    with pytest.raises(UserError, match=f"output.{key}=.*{said}"):
        ShardNames(OutputSettings(**{key: text})).check()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"name": "{number}/{split}"}, "after its last /"),
        ({"name": "{split}/{source}"}, "holds {split}"),
        ({"name": "{split}/{number:03}"}, "output.digits pads"),
        ({"name": "{split}/{"}, "holds {split}"),
        ({"val_name": ""}, "inside the output"),
        ({"val_name": "val/{number}"}, "without braces"),
        ({"val_name": "unigram_counts", "format": "npy"}, "for itself"),
        ({"val_name": "canonical_mask", "format": "olmo"}, "for itself"),
        ({"name": "{split}/{number}", "val_name": "train/7"}, "no train shard could have"),
        ({"val_name": "train_000.idx/x", "format": "megatron"}, "folder named like a shard"),
        ({"name": "a.bin/{split}", "val_name": "a"}, "folder named like a shard"),
    ],
)
def test_other_names_that_are_refused(settings, said):
    with pytest.raises(UserError, match=said):
        ShardNames(OutputSettings(**settings)).check()

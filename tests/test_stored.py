"""Outputs as a release wrote them, one of each format. Every later version must open them as they are.

They lie in stored/vN, by format version, less `run.json` and the report. Never write them again.
"""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import prep
from prep.formats import FORMATS
from prep.output.manifest import FORMAT_VERSION
from tests.support.code import ADD_STARCODERS
from tests.support.jobs import byte_tokens, prepare, shardmill
from tests.support.loss_masks import FORMATS as WITH_LOSS_MASKS
from tests.support.loss_masks import as_stored, of_conversation, of_text
from tests.support.material import ROOT
from tests.support.text import TEXT_FORMATS, TOKEN_FORMATS

STORED = ROOT / "tests/stored"
SOURCE = STORED / "input.jsonl"
SETTINGS = ["split.mode=every_nth", "split.every=4", "output.shard_tokens=50"]
DOCUMENTS = {
    "val": ["The first document.", "Fünf."],
    "train": ["A second one,\nof two lines.", "三", "The fourth is longer than what is left of a shard."],
}
OF_TOKENS, OF_TEXT, OUTPUTS = (
    pytest.mark.parametrize(
        "folder",
        sorted(path for path in STORED.glob("v*/*") if path.name in names),
        ids=lambda path: path.name,
    )
    for names in (TOKEN_FORMATS, TEXT_FORMATS, FORMATS)
)


def test_each_format_is_stored_for_the_version_that_it_writes():
    assert all((STORED / f"v{each.version}/{name}").is_dir() for name, each in FORMATS.items())
    assert max(each.version for each in FORMATS.values()) == FORMAT_VERSION


@OF_TEXT
def test_its_text_verifies_traces_and_tokenizes(folder, tmp_path):
    assert shardmill("verify", folder).code == 0
    assert "input.jsonl" in (shown := shardmill("inspect", folder, "--at", 29).out)
    assert DOCUMENTS["train"][1] in shown
    tokenized = prepare(folder, tmp_path)
    assert {split: tokenized.documents(split) for split in DOCUMENTS} == DOCUMENTS


@OF_TOKENS
def test_it_verifies_loads_and_traces(folder):
    assert shardmill("verify", folder).code == 0
    output = prep.open(folder)
    for split, texts in DOCUMENTS.items():
        assert output.tokens(split)[:].tolist() == byte_tokens(texts)
        assert [output.decode(ids[:-1]) for ids in output.documents(split)] == texts
    assert (output.locate(29).file, output.locate(29).row) == ("input.jsonl", 3)
    assert "input.jsonl, row 3" in shardmill("inspect", folder, "--at", 29).out


@OUTPUTS
def test_its_command_finds_the_job_done(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "out")
    assert "already done" in prepare(SOURCE, copy, *SETTINGS, f"output.format={folder.name}").result.err


@pytest.mark.parametrize("name", WITH_LOSS_MASKS)
def test_its_loss_masks_verify_load_and_remix(name, tmp_path):
    """Each is a mixture of conversations.jsonl and of the first two texts. All but olmo are packed."""
    lines = (STORED / "conversations.jsonl").read_text().splitlines()
    talks = [as_stored(of_conversation(json.loads(line)["messages"]), name) for line in lines]
    texts = [of_text(DOCUMENTS["val"][0]), of_text(DOCUMENTS["train"][0])]

    def documents_in(folder):
        output = prep.open(folder)
        pairs = zip(output.documents(), output.document_loss_masks(), strict=True)
        return sorted(tuple(zip(*each, strict=True)) for each in pairs)

    folder = STORED / "v4/loss_masks" / name
    assert shardmill("verify", folder).code == 0
    assert documents_in(folder) == sorted(talks + [as_stored(each, name) for each in texts])
    remix = "execution.mode=inline", "output.format=trl", f"output.uri={tmp_path}"
    assert shardmill("prepare", f"source.path={folder}", *remix).code == 0
    assert documents_in(tmp_path) == sorted(talks + texts)


CURATED = [
    f"mixture.text.path={SOURCE}",
    f"mixture.code.path={STORED}/files.jsonl",
    *("mixture.text.weight=1", "mixture.text.val_tokens=20", "mixture.text.max_passes=3"),
    *("mixture.code.weight=1", "mixture.code.val_tokens=0", "mixture.code.max_passes=3"),
    *("mixture.code.transforms.fim.repositories=true", "mixture.code.transforms.fim.rate=0", ADD_STARCODERS),
    *("split.mode=head", "output.val_name=val/{source}", "budget.train_tokens=200"),
    *("dedup.mode=exact", "output.dropped=all"),
]


def test_its_dropped_records_repositories_repeats_and_own_validation_file(tmp_path):
    """These are not formats, but each adds files to the folder or fields to the manifest."""
    folder = STORED / "v1/curated"
    assert shardmill("verify", folder).code == 0
    output = prep.open(folder)
    assert output.tokens("val", source="text")[:].tolist() == byte_tokens(DOCUMENTS["val"][:1])
    texts = [output.decode(ids) for ids in output.documents()]
    assert sum(map(len, output.documents())) == 200
    assert "<repo_name>a<file_sep>one.py\nx = 1\n<file_sep>two.py\ny = 2\n<|endoftext|>" in texts
    assert pq.read_table(folder / "dropped")["reason"].to_pylist() == ["blank", "duplicate"]
    assert "blank" in shardmill("inspect", folder, "--id", "text/input.jsonl/2").out
    copy = shutil.copytree(folder, tmp_path / "out")
    assert "already done" in prepare("null", copy, *CURATED).result.err


def test_no_stored_output_is_left_unopened():
    opened = {*FORMATS, "curated", "loss_masks", "trained_tokenizer"}  # test_training_job.py opens the last.
    assert {path.name for path in STORED.glob("v*/*")} == opened
    assert {path.name for path in STORED.glob("v4/loss_masks/*")} == set(WITH_LOSS_MASKS)

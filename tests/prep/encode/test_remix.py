"""Finished outputs as a source."""

import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from prep.filenames import CLAIM
from prep.formats import FORMATS
from prep.formats.text import TextFormat
from shardmill import UserError, plan
from tests.support.jobs import END, Output, byte_tokens, prepare, prose, refusal, shardmill, write_jsonl
from tests.support.material import GPT2, ROOT

pytestmark = pytest.mark.slow

TEXTS = prose(30, words=12)
RECORDS = [{"id": f"d{at}", "text": text} for at, text in enumerate([*TEXTS, TEXTS[3], TEXTS[4] + " too"])]
WITH_GPT2 = f"tokenizer.name={GPT2}"
ROWS = ("output.format=parquet", "pack.length=32")
BEST_FIT = (*ROWS, "pack.mode=best_fit")
HEAD = ("split.mode=head", "split.val_tokens=300")
TEXT_FORMATS = [name for name in FORMATS if isinstance(FORMATS[name], TextFormat)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("text") / "in.jsonl", RECORDS)


@pytest.fixture(scope="module")
def stored(text):
    return prepare(text, text.parent / "stored", "output.shard_tokens=700").folder


def with_own_tokenizer(source, folder, *settings):
    result = shardmill(
        "prepare", f"source.path={source}", f"output.uri={folder}", "execution.mode=inline", *settings
    )
    return Output(folder, result)


def content(output):
    """The hashes of the shards and the index."""
    return {name: value for name, value in output.hashes().items() if name != "manifest.json"}


def coverage_of(folder):
    result = shardmill("verify", folder, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)["coverage"]["source"]


def assert_leads_to_the_text(folder):
    compared, _, sampled, *rest = coverage_of(folder).split()
    assert (compared, rest) == (sampled, ["sampled", "documents", "read", "and", "encoded", "again"])


def mixture(**paths):
    return [f"+mixture.{name}.{key}" for name in paths for key in (f"path={paths[name]}", "weight=1")]


@pytest.mark.parametrize(
    "job",
    [
        ("output.format=npy", "output.dtype=uint32", "tokenizer.frame=bos", *HEAD, "budget.tokens=1500"),
        ("shuffle.mode=global", "dedup.mode=minhash", "split.mode=hash", "split.fraction=0.3", *BEST_FIT),
        (
            "source.filter.min_tokens=40",
            "source.filter.max_tokens=110",
            "split.mode=every_nth",
            "split.every=4",
        ),
        ("source.filter.min_characters=50", "+source.filter.none_of.id=[d5]", "output.dropped=all"),
        (
            "split.mode=hash",
            "split.fraction=0.3",
            "split.column=id",
            "dedup.mode=exact",
            "output.format=olmo",
        ),
    ],
)
def test_a_remix_gives_the_files_of_the_same_job_on_text(job, text, stored, tmp_path):
    remix, from_text = (
        prepare(stored, tmp_path / "a", "source.block_bytes=500", *job),
        prepare(text, tmp_path / "b", *job),
    )
    assert content(remix) == content(from_text)
    assert remix.manifest["documents"] == from_text.manifest["documents"]
    assert remix.manifest["text_bytes"] == pytest.approx(from_text.manifest["text_bytes"], rel=0.02)
    assert remix.run["engine"] is None


def test_packing_and_splits_are_undone(text, stored, tmp_path):
    packed = prepare(text, tmp_path / "packed", *BEST_FIT, *HEAD, "output.shard_tokens=700").folder
    assert "source.split=all" in refusal(packed, tmp_path / "no", *HEAD)
    remix = prepare(
        packed, tmp_path / "all", "source.split=all", "output.shard_tokens=700", "source.block_bytes=900"
    )
    assert content(remix) == content(Output(stored))
    assert "some shards" in refusal(packed, tmp_path / "no", "source.exclude=train_001*")


def test_splits_are_kept_and_what_was_cut_is_counted(text, tmp_path):
    first = prepare(text, tmp_path / "first", *HEAD, "budget.tokens=1500")
    val, (_, *train) = first.documents("val"), first.documents("train")
    remix = prepare(first.folder, tmp_path / "kept")
    assert (remix.documents("val"), remix.documents("train")) == (val, train)
    assert remix.manifest["documents"]["dropped"] == {"cut_document": 3}
    assert prepare(first.folder, tmp_path / "val", "source.split=val").documents() == val
    assert prepare(first.folder, tmp_path / "train", "source.exclude=val*").names("val") == []


def test_shards_mix_beside_text_and_a_mixture_converts_with_its_repeats(text, stored, tmp_path):
    few = write_jsonl(tmp_path / "in.jsonl", ["One more.", "And another."])
    job = "budget.tokens=1000", "+mixture.b.max_passes=30"
    mixed = with_own_tokenizer("null", tmp_path / "mixed", *mixture(a=stored, b=few), *job)
    assert content(mixed) == content(prepare("null", tmp_path / "text", *mixture(a=text, b=few), *job))

    converted = prepare(mixed.folder, tmp_path / "converted", "output.format=megatron")
    whole = [each for each in converted.index() if each["file"] == "b/in.jsonl"]
    assert len(whole) == 500 // 23 * 2 + 1
    assert_leads_to_the_text(converted.folder)
    once = prepare(mixed.folder, tmp_path / "once", "source.split=all", "+source.filter.one_of.source=[b]")
    assert once.documents() == ["One more.", "And another."]
    assert once.manifest["documents"]["dropped"]["repeated"] == 42


def test_appended_outputs_lead_to_the_text_after_they_are_removed(text, tmp_path):
    more = write_jsonl(tmp_path / "in.jsonl", [{"title": "New"}])
    prepare(text, tmp_path / "outs/1", "output.format=llmc")
    prepare(more, tmp_path / "outs/2", "source.template.default='{title}!'", "tokenizer.frame=bos")
    both = prepare(f"{tmp_path}/outs/*", tmp_path / "both")
    again = prepare(both.folder, tmp_path / "again", "shuffle.mode=block")
    assert both.documents() == [each["text"] for each in RECORDS] + ["New!"]
    assert (both.index()[-1]["file"], both.index()[-1]["row"]) == ("2/in.jsonl", 0)
    shutil.rmtree(tmp_path / "outs")
    assert str(more) in shardmill("inspect", both.folder, "--at", len(both.tokens()) - 1).out
    shutil.rmtree(both.folder)
    assert_leads_to_the_text(again.folder)
    write_jsonl(more, [{"title": "Old"}])
    assert "modified" in shardmill("verify", again.folder, "--samples", 9999).err


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_converts_to_and_from_the_others(name, text, stored, tmp_path):
    """Conversions meet in the parts, so each format is written from one, and read into one."""
    decode = [f"source.decode={name in TEXT_FORMATS}", f"output.format={name}", "output.shard_tokens=700"]
    converted = prepare(stored, tmp_path / "to", *decode)
    assert content(converted) == content(prepare(text, tmp_path / "text", *decode))
    back = prepare(converted.folder, tmp_path / "back")
    assert back.documents() == [each["text"] for each in RECORDS]
    assert [each["id"] for each in back.index()] == [each["id"] for each in RECORDS]


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", FORMATS)
def test_every_pair_of_formats(first, text, tmp_path):
    source = prepare(text, tmp_path / "first", f"output.format={first}", "output.shard_tokens=700").folder
    for second in FORMATS:
        job = f"source.decode={second in TEXT_FORMATS}", f"output.format={second}"
        converted = prepare(source, tmp_path / second, *job).folder
        assert prepare(converted, tmp_path / f"{second}-back").documents() == [
            each["text"] for each in RECORDS
        ]


@pytest.mark.parametrize("name", ["raw", "best_fit", "mixture", "recipe_tinystories"])
def test_outputs_of_the_first_release_are_read(name, tmp_path):
    old = Output(ROOT / "tests/first_release/outputs" / name)
    remix = with_own_tokenizer(old.folder, tmp_path / "out", "source.split=all")
    of_the_job = {"trained_on": None, "bytes_per_token": None}
    assert remix.manifest["tokenizer"] | of_the_job == old.manifest["tokenizer"] | of_the_job
    shards, pieces = {name: old.shard(name) for split in ("val", "train") for name in old.names(split)}, {}
    for row in sorted(old.index(), key=lambda row: row["document_offset"]):
        tokens = pieces.setdefault((row["file"], row["row"]), [])
        tokens[row["document_offset"] :] = (
            shards[row["shard"]][row["offset"] :][: row["tokens"]]
            + tokens[row["document_offset"] + row["tokens"] :]
        )
    tokens, index = remix.tokens(), remix.index()
    assert (
        len(index)
        == len(pieces) - remix.manifest["documents"]["dropped"].get("cut_document", 0)
        > len(pieces) - 4
    )
    for row in index:
        assert tokens[row["offset"] :][: row["tokens"]] == pieces[row["file"], row["row"]]


def test_tokenizers_that_differ_are_refused_unless_decoded(text, stored, tmp_path):
    gpt2 = prepare(text, tmp_path / "gpt2", WITH_GPT2)
    assert "the vocabularies differ. Set source.decode=true" in refusal(stored, tmp_path / "no", WITH_GPT2)
    both = *mixture(a=gpt2.folder, b=stored), "budget.tokens=99"
    assert "mixture.b.decode=true" in with_own_tokenizer("null", tmp_path / "no", *both).result.err
    decoded = prepare(stored, tmp_path / "decoded", WITH_GPT2, "source.decode=true")
    assert content(decoded) == content(gpt2)
    assert (
        with_own_tokenizer(stored, tmp_path / "own", "source.decode=true").tokens() == Output(stored).tokens()
    )
    assert_leads_to_the_text(decoded.folder)


def test_the_default_tokenizer_counts_as_named_in_a_recipe_and_in_python(stored, tmp_path):
    (recipe := tmp_path / "recipe/mine.yaml").parent.mkdir()
    recipe.write_text(f"# @package _global_\ntokenizer: {{name: {GPT2}}}")
    by_command = with_own_tokenizer(stored, tmp_path / "no", "recipe=mine", "--config-dir", tmp_path)
    assert "another tokenizer" in by_command.result.err
    for name, keys in {recipe: {}, "text": {"tokenizer": {"name": GPT2}}}.items():
        with pytest.raises(UserError, match="another tokenizer"):
            plan(name, source={"path": stored}, output={"uri": tmp_path / "no"}, **keys)


def test_the_outputs_frame_stays_and_tokens_may_be_added(text, tmp_path):
    first = prepare(text, tmp_path / "first", "tokenizer.frame=bos")
    remix = with_own_tokenizer(first.folder, tmp_path / "out", "tokenizer.pad=<pad>", *BEST_FIT)
    rows = pq.read_table(remix.folder / "train_000.parquet")["input_ids"].to_pylist()
    assert {row[-1] for row in rows} >= {END + 1}
    assert remix.manifest["tokenizer"]["before"] == [END]
    assert with_own_tokenizer(first.folder, tmp_path / "eos", "tokenizer.frame=eos").documents()[:30] == TEXTS
    assert_leads_to_the_text(remix.folder)


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("source.transforms=[pii]", "source.decode=true"),
        ("source.normalize.unicode=NFC", "source.decode=true"),
        ("output.format=text_jsonl", "source.decode=true"),
        ("+source.filter.min.score=3", "source.filter.min.score=null"),
        ("source.id_column=url", "source.id_column=null"),
        ("tokenizer.name=null", "output.format=text_jsonl"),
        ("source.split=test", "train, val or all"),
        ("source.max_bytes=100", "budget.tokens"),
        ("source.tokenizer=x", "Remove it"),
    ],
)
def test_what_tokens_cannot_give_is_refused_with_a_remedy(setting, remedy, stored, tmp_path):
    assert remedy in refusal(stored, tmp_path / "out", setting)


def test_decoded_text_goes_through_transforms(tmp_path):
    first = prepare(write_jsonl(tmp_path / "in.jsonl", ["Write to a@b.com\r\nsoon."]), tmp_path / "first")
    job = "source.transforms=[pii]", "source.normalize.line_ends=true"
    remix = prepare(first.folder, tmp_path / "out", "source.decode=true", *job)
    assert (
        remix.tokens() == prepare(tmp_path / "in.jsonl", tmp_path / "text", *job).tokens() != first.tokens()
    )
    assert "decoded" in coverage_of(remix.folder)


def test_a_damaged_or_replaced_output_is_noticed(text, stored, tmp_path):
    copy = shutil.copytree(stored, tmp_path / "copy")
    done = prepare(copy, tmp_path / "out")
    assert "already done" in prepare(stored, done.folder).result.err
    tokens = np.memmap(copy / "train_001.bin", "<u2", "r+")
    tokens[5] = 999
    assert "shardmill verify" in refusal(copy, tmp_path / "no")
    tokens[5] = 99
    os.utime(copy / "train_001.bin", (0, 0))
    assert "train_001.bin has been changed" in refusal(copy, tmp_path / "repaired")
    assert prepare(copy, tmp_path / "unchecked", "execution.check_shards=false").tokens()[705] == 99
    shutil.copyfile(stored / "train_001.bin", copy / "train_001.bin")
    assert content(prepare(copy, tmp_path / "repaired")) == content(done)
    (copy / "train_001.bin").unlink()
    assert "train_001.bin is missing" in refusal(copy, tmp_path / "no")
    prepare(text, copy, "output.shard_tokens=700", "output.overwrite=true", "source.filter.min_tokens=1")
    assert "replaced by another" in refusal(copy, done.folder)


def test_a_folder_with_text_beside_an_output_still_means_the_text(stored, tmp_path):
    write_jsonl(shutil.copytree(stored, tmp_path / "in") / "new.jsonl", ["New."])
    as_text = prepare(tmp_path / "in", tmp_path / "a")
    assert as_text.tokens() == byte_tokens(["New."])
    assert "source.format=shardmill" in as_text.result.err
    assert (
        prepare(tmp_path / "in", tmp_path / "b", "source.format=shardmill").tokens()
        == Output(stored).tokens()
    )
    assert "mixture" in refusal(f"[{stored},{tmp_path}/in/new.jsonl]", tmp_path / "no")


def test_an_output_is_named_by_its_manifest_and_takes_no_text_as_validation(text, stored, tmp_path):
    assert prepare(stored / "manifest.json", tmp_path / "out").tokens() == Output(stored).tokens()
    assert "source.val_path must both be" in refusal(stored, tmp_path / "no", f"source.val_path={text}")


def test_end_tokens_within_copied_documents_are_pointed_out(tmp_path):
    text = write_jsonl(tmp_path / "in.jsonl", ["a<|endoftext|>b"])
    first, as_text = (
        prepare(text, tmp_path / "a", "tokenizer.special_text=control"),
        "tokenizer.special_text=text",
    )
    assert "within a document" in prepare(first.folder, tmp_path / "b", as_text).result.err
    decoded = prepare(first.folder, tmp_path / "c", as_text, "source.decode=true")
    assert decoded.documents() == ["a<|endoftext|>b"]


def test_a_pattern_leaves_out_no_output_in_silence(text, stored, tmp_path):
    outs, no = tmp_path / "outs", tmp_path / "no"
    first, second = (shutil.copytree(stored, outs / name) for name in ("1", "2"))
    assert "source.format=shardmill" in refusal(outs, no)
    assert prepare(f"{outs}/*", tmp_path / "a", "source.exclude=2/train*").tokens() == Output(first).tokens()
    stray = write_jsonl(second / "new.jsonl", ["New."])
    assert "source.format=shardmill" in prepare(f"{outs}/*", tmp_path / "b").result.err
    stray.unlink()
    prepare(text, outs / "3", "output.format=text_jsonl")
    assert "outs/3 holds text" in refusal(f"{outs}/*", no)
    (second / CLAIM).write_text(json.dumps({"files": [*Output(second).hashes(), "run.json", "report.html"]}))
    (second / "manifest.json").unlink()
    assert "outs/2 is unfinished" in refusal(outs, no, "source.format=shardmill", "source.exclude=3")


def test_plan_counts_the_stored_tokens(stored, tmp_path):
    result = shardmill("plan", f"source.path={stored}", f"output.uri={tmp_path}/out", "--json")
    assert result.code == 0, result.err
    assert json.loads(result.out)["tokens"]["train"] == pytest.approx(len(Output(stored).tokens()), rel=0.01)

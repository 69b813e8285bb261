"""How each format stores loss masks, and what is refused. tests/system/formats asks the real trainers."""

import json

import pyarrow.parquet as pq
import pytest

from prep.formats import FORMATS as ALL_FORMATS
from tests.support.forgery import assert_faults, faults, forge_rows
from tests.support.jobs import END, job_arguments, prepare, prose, refusal, shardmill
from tests.support.loss_masks import (
    END_OF_TURN,
    FORMATS,
    ROLES,
    TEMPLATE,
    TOKENS,
    as_chat,
    as_stored,
    conversations,
    is_conversation,
    of_conversation,
    stored_documents,
    stored_rows,
    write_conversations,
)

TALKS, TEXTS = conversations(40), prose(30, words=8)
TEXTS[1] *= 6
DOCUMENTS = list(map(of_conversation, TALKS))
SHARD_TOKENS, LENGTH = 600, 128
BEST_FIT = ("pack.mode=best_fit", f"pack.length={LENGTH}")
HEAD = ("split.mode=head", "split.val_tokens=100")


def trained(documents):
    return sum(is_trained for document in documents for _, is_trained in document)


def test_these_are_the_formats_that_carry_loss_masks():
    assert {name for name, each in ALL_FORMATS.items() if each.carries_loss_masks} == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_each_conversation_is_a_row_which_no_split_or_shard_cuts(chat, name):
    output = chat(name, *HEAD)
    val, train = stored_rows(output, "val"), stored_rows(output)
    assert val + train == [[as_stored(each, name)] for each in DOCUMENTS]
    assert len(output.tokens("val")) - len(val[-1][0]) < 100 <= len(output.tokens("val"))
    assert len(output.names("train")) > 2
    counts = {split: trained(stored_documents(output, split)) for split in ("train", "val")}
    assert (output.manifest["format_version"], output.manifest["trained_tokens"]) == (4, counts)


def test_a_budget_ends_with_the_conversation_that_meets_it(chat):
    tokens = sum(map(len, DOCUMENTS[:5]))
    assert stored_documents(chat("trl", f"budget.tokens={tokens}")) == DOCUMENTS[:5]
    assert stored_documents(chat("trl", f"budget.train_tokens={tokens + 1}")) == DOCUMENTS[:6]


def test_unpacked_parquet_has_exactly_the_columns_that_axolotl_reads(chat):
    table = pq.read_table(chat("parquet", *HEAD).folder / "train_000.parquet")
    assert table.column_names == ["input_ids", "attention_mask", "labels"]


@pytest.mark.parametrize("name", ["parquet", "trl", "megatron_bridge"])
def test_best_fit_cuts_plain_text_and_no_conversation(mixed, name):
    output = mixed(name, *BEST_FIT)
    documents, rows = stored_documents(output), output.index()
    talks = list(filter(is_conversation, documents))
    assert sorted(talks) == sorted(DOCUMENTS[: len(talks)])
    assert [row["is_conversation"] for row in rows] == list(map(is_conversation, documents))
    assert any(row["document_offset"] for row in rows)
    pieces = [each for each in documents if not is_conversation(each)]
    assert trained(pieces) == 500 - len(pieces) * (name == "megatron_bridge")
    by_source = {source: each["trained_tokens"] for source, each in output.manifest["sources"].items()}
    assert by_source == {
        "talk": {"train": trained(talks), "val": 0},
        "web": {"train": trained(pieces), "val": 0},
    }


@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_megatron_bridge_takes_plain_text_too(texts, tmp_path, mode):
    packing = f"pack.mode={mode}", "pack.length=64"
    output = prepare(texts, tmp_path / "bridge", "output.format=megatron_bridge", *packing)
    rows = stored_rows(prepare(texts, tmp_path / "trl", "output.format=trl", *packing))
    assert stored_rows(output) == [[as_stored(each, "megatron_bridge") for each in row] for row in rows]
    assert "trained_tokens" not in output.manifest
    assert faults(output.folder) == {}


@pytest.mark.parametrize(
    ("column", "at", "value", "fault"),
    [
        ("loss_mask", -1, 1, "is 1, not 0"),
        ("loss_mask", 0, 2, "is 2, not"),
        ("seq_start_id", 0, 1, "rise from 0"),
    ],
)
def test_verify_reads_megatron_bridges_other_columns(texts, tmp_path, column, at, value, fault):
    prepare(texts, tmp_path, "output.format=megatron_bridge", *BEST_FIT)
    forge_rows(tmp_path, "train_000.parquet", lambda rows: rows[0][column].__setitem__(at, value))
    assert_faults(faults(tmp_path), {"train_000.parquet": fault})


@pytest.mark.parametrize("name", [name for name in ALL_FORMATS if name not in FORMATS])
def test_other_formats_are_refused_before_any_work(talks, tmp_path, name):
    message = refusal(talks, tmp_path / "out", *as_chat(), TOKENS, f"output.format={name}")
    assert "Set it to parquet, olmo, trl or megatron_bridge" in message
    assert not (tmp_path / "out").exists()


def test_concat_is_refused(talks, tmp_path):
    settings = *as_chat(), TOKENS, "output.format=trl", "pack.mode=concat", "pack.length=64"
    assert "Set pack.mode=best_fit" in refusal(talks, tmp_path, *settings)


def test_olmos_files_are_named_as_its_scripts_expect_unless_the_user_names_them(chat):
    def names(output):
        return {file["name"] for file in output.manifest["files"] if "0." in file["name"]}

    own = {"token_ids_part_0000.npy", "token_ids_part_0000.csv.gz", "labels_mask_part_0000.npy"}
    assert names(chat("olmo", *HEAD)) == {
        *own,
        *(f"val/{name}" for name in own),
        "index/documents-000.parquet",
    }
    assert {"a/train_000.npy", "a/labels_mask_train_000.npy"} < names(chat("olmo", "output.name=a/{split}"))
    assert f"eos_token_id={END} and bos_token_id=None" in chat("olmo", *HEAD).result.err


def test_olmos_loss_masks_are_made_again_guarded_and_cleared_away(talks, tmp_path):
    settings = *as_chat(), TOKENS, "output.format=olmo"
    before = prepare(talks, tmp_path, *settings, "scratch.keep=true").hashes()
    (lost := tmp_path / "labels_mask_part_0000.npy").rename(stray := tmp_path / "labels_mask_part_0007.npy")
    assert list(faults(tmp_path)) == [lost.name, stray.name]
    assert stray.name in refusal(talks, tmp_path, *settings)
    stray.unlink()
    assert prepare(talks, tmp_path, *settings).hashes()[lost.name] == before[lost.name]
    assert "already done" in prepare(talks, tmp_path, *settings).result.err
    prepare(talks, tmp_path, *settings, "output.format=trl", "output.overwrite=true")
    assert not list(tmp_path.glob("*.npy"))


def test_olmo_is_refused_where_its_reader_would_not_find_the_conversations(talks, tmp_path):
    def message(*settings):
        return refusal(talks, tmp_path / "out", *as_chat(), TOKENS, "output.format=olmo", *settings)

    assert "Set tokenizer.frame=eos" in message("tokenizer.frame=none")
    assert "the one before. Set tokenizer.frame=eos." in message("tokenizer.frame=both", "tokenizer.bos=256")
    assert "split a conversation there. Set tokenizer.eos" in message("tokenizer.eos='<|end|>'")
    assert not (tmp_path / "out").exists()


def test_olmo_is_refused_before_a_remix_too(chat, tmp_path):
    source = chat("trl", "tokenizer.eos='<|end|>'").folder
    settings = "output.format=olmo", "tokenizer.eos='<|end|>'"
    assert "'<|end|>' between turns" in refusal(source, tmp_path / "out", *settings)
    assert not (tmp_path / "out").exists()


def test_olmo_stops_at_an_end_token_that_only_some_conversations_hold(tmp_path):
    talks = write_conversations(tmp_path / "a.jsonl", [[{"role": "system", "content": "a"}, *TALKS[0]]])
    template = TEMPLATE.replace("<|end|>", "<|end|>{{ eos_token if message.role == 'system' }}")
    settings = *as_chat(template=template), TOKENS, "output.format=olmo"
    assert "A conversation of a.jsonl has the end token" in refusal(talks, tmp_path / "out", *settings)


def test_olmos_end_token_may_end_turns_if_a_bos_follows_it_only_between_conversations(talks, tmp_path):
    roles = (
        "tokenizer.eos='<|end|>'",
        "tokenizer.bos='<|user|>'",
        "tokenizer.frame=both",
        "output.format=olmo",
    )
    output = prepare(talks, tmp_path / "a", *as_chat(), TOKENS, *roles)
    assert f"eos_token_id={END_OF_TURN - 1} and bos_token_id={ROLES['user'] - 1}" in output.result.err
    no_newline = as_chat(template=TEMPLATE.replace("{{ '\\n' }}", ""))
    assert "between turns" in refusal(talks, tmp_path / "b", *no_newline, TOKENS, *roles)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (("parquet", "output.trainer=axolotl", *BEST_FIT), "axolotl takes a row for each document"),
        (("parquet", *BEST_FIT), "attend to each other. Set output.format=trl"),
        (("parquet", "output.trainer=megatron"), "megatron reads no loss masks"),
        (("megatron_bridge", *HEAD), "megatron-bridge takes each row for a packed sequence"),
    ],
)
def test_a_trainer_that_the_output_does_not_suit_is_named(chat, settings, warning):
    assert warning in chat(*settings).result.err


def test_trls_default_length_is_warned_of_unless_another_trainer_is_named(tmp_path):
    talks = write_conversations(tmp_path / "long.jsonl", [TALKS[0] * 30])
    assert "trl cuts rows at 1,024" in prepare(talks, tmp_path / "a", *as_chat(), TOKENS).result.err
    other = prepare(talks, tmp_path / "b", *as_chat(), TOKENS, "output.trainer=axolotl")
    assert "Warning" not in other.result.err


@pytest.mark.parametrize(("name", "tolerance"), [("olmo", 0.01), ("parquet", 0.3), ("megatron_bridge", 0.3)])
def test_plan_counts_the_loss_masks(talks, tmp_path, name, tolerance):
    settings = *as_chat(), TOKENS, f"output.format={name}"
    planned = json.loads(shardmill("plan", "--json", *job_arguments(talks, tmp_path, *settings)[1:]).out)
    files = prepare(talks, tmp_path, *settings).manifest["files"]
    written = sum(file["bytes"] for file in files if file["split"] or "labels_mask" in file["name"])
    assert planned["output_bytes"] == pytest.approx(written, rel=tolerance)


def test_a_run_that_finds_its_shards_written_still_counts_their_trained_tokens(talks, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    settings = *as_chat(), TOKENS, "output.format=olmo"
    with monkeypatch.context() as patch:
        patch.setattr("prep.job.steps.publish", stop)
        assert shardmill(*job_arguments(talks, tmp_path, *settings)).code == 130
    written_at = (path := tmp_path / "labels_mask_part_0000.npy").stat().st_mtime_ns
    assert prepare(talks, tmp_path, *settings).manifest["trained_tokens"]["train"] == trained(DOCUMENTS)
    assert path.stat().st_mtime_ns == written_at

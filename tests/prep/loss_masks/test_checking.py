"""Loss masks in `verify`, in `inspect` and in the report."""

import html
import json
import re
import shutil

import numpy as np
import pytest

from prep.formats import format as formats
from prep.write.statistics import Run, _runs
from ray_jobs.terminal import text as terminal
from tests.prep.loss_masks.test_formats import BEST_FIT, DOCUMENTS, HEAD
from tests.support.forgery import assert_faults, edit_manifest, faults, forge_rows, forge_tokens, reseal
from tests.support.jobs import Output, shardmill
from tests.support.loss_masks import is_conversation, stored_documents

pytestmark = pytest.mark.slow

SHARD, LOSS_FILE = "token_ids_part_0000.npy", "labels_mask_part_0000.npy"
FIRST = DOCUMENTS[0]
REPLY = [is_trained for _, is_trained in FIRST].index(True)
NAMES = {257: "<|user|>", 258: "<|assistant|>", 259: "<|end|>"}


@pytest.fixture
def copy_of(tmp_path):
    return lambda output: Output(shutil.copytree(output.folder, tmp_path / "copy"))


def forge_loss_mask(output, changes):
    values = np.fromfile(output.folder / LOSS_FILE, np.uint8)
    for where, value in changes:
        values[where] = value
    values.tofile(output.folder / LOSS_FILE)
    reseal(output.folder)


@pytest.mark.parametrize("name", ["parquet", "olmo"])
def test_every_conversation_is_compared_with_its_source(chat, name):
    result = shardmill("verify", chat(name, *HEAD).folder, "--samples", "5000")
    assert f"{len(DOCUMENTS)} of {len(DOCUMENTS)} sampled documents" in result.out


def test_a_conversation_may_cross_the_end_of_a_read(chat, monkeypatch):
    monkeypatch.setattr(formats, "TOKENS_IN_A_READ", 7)
    assert faults(chat("olmo", *HEAD).folder) == {}


@pytest.mark.parametrize(
    ("changes", "file", "fault"),
    [
        ([(3, 2)], LOSS_FILE, "its byte 3 is 2"),
        ([(slice(len(FIRST)), 0)], LOSS_FILE, "is a conversation with no trained token"),
        ([(REPLY - 1, 1)], "manifest.json", "trained train tokens, and the loss masks"),
    ],
)
def test_a_wrong_file_of_loss_masks_is_found_without_the_source(chat, copy_of, changes, file, fault):
    forge_loss_mask(output := copy_of(chat("olmo")), changes)
    assert_faults(faults(output.folder, "--samples", "0"), {file: fault})


def test_a_loss_mask_that_is_only_shifted_is_found_at_the_source(chat, copy_of):
    forge_loss_mask(output := copy_of(chat("olmo")), [(REPLY - 1, 1), (REPLY, 0)])
    assert faults(output.folder, "--samples", "0") == {}
    assert_faults(faults(output.folder, "--samples", "5000"), {SHARD: "its loss mask is not what row 0"})


@pytest.mark.parametrize("name", ["parquet", "trl", "megatron_bridge"])
def test_so_is_one_in_a_packed_row(chat, copy_of, name):
    def train_the_header(rows):
        if "labels" in (row := rows[0]):
            at = [label != -100 for label in row["labels"]].index(True)
            row["labels"][at - 1 : at + 1] = row["input_ids"][at - 1], -100
        else:
            at = row["loss_mask"].index(1)
            row["loss_mask"][at - 1 : at + 1] = 1, 0

    forge_rows((output := copy_of(chat(name, *BEST_FIT))).folder, "train_000.parquet", train_the_header)
    assert_faults(faults(output.folder, "--samples", "5000"), {"train_000.parquet": "its loss mask is not"})


def test_a_short_file_of_loss_masks_is_found(chat, copy_of):
    path = (output := copy_of(chat("olmo"))).folder / LOSS_FILE
    path.write_bytes(path.read_bytes()[:-1])
    reseal(output.folder)
    assert_faults(faults(output.folder), {LOSS_FILE: "bytes for"})


def test_olmo_needs_its_end_token(chat, copy_of):
    forge_tokens((output := copy_of(chat("olmo"))).folder, SHARD, {len(FIRST): 10})
    assert_faults(faults(output.folder), {SHARD: f"a conversation stops at token {len(FIRST)}"})


def test_plain_text_must_be_wholly_trained(mixed, copy_of):
    output = copy_of(mixed("parquet", *BEST_FIT))
    row = next(each for each in output.index() if not each["is_conversation"])
    number, at = divmod(row["offset"], output.manifest["row_length"])

    def edit(rows):
        rows[number]["labels"][at] = -100

    forge_rows(output.folder, row["shard"], edit)
    assert_faults(faults(output.folder), {row["shard"]: "is plain text, but not all of it is trained"})


def test_each_sources_count_is_checked_and_shown(mixed, copy_of):
    output = copy_of(mixed("parquet", *BEST_FIT))
    documents = filter(is_conversation, stored_documents(output))
    trained = sum(is_trained for each in documents for _, is_trained in each)
    assert f"trained: {trained:,} (" in shardmill("inspect", output.folder).out
    assert f">{trained:,}<" in (output.folder / "report.html").read_text()
    name = next(each["source"] for each in output.index() if each["is_conversation"])
    edit_manifest(output.folder, lambda manifest: manifest["sources"][name]["trained_tokens"].update(train=1))
    assert_faults(faults(output.folder), {"manifest.json": f"1 trained train tokens of {name}"})


def test_the_summary_gives_the_share(chat):
    pairs = [is_trained for each in DOCUMENTS for _, is_trained in each]
    result = shardmill("inspect", chat("olmo").folder, "--json")
    assert json.loads(result.out)["trained_tokens"] == {"train": sum(pairs), "val": 0}
    assert f"{sum(pairs):,} ({sum(pairs) / (len(pairs) + len(DOCUMENTS)):.1%}) of train" in result.err


def trained_text(document):
    parts = (NAMES[id_].encode() if id_ in NAMES else bytes([id_]) for id_, trained in document if trained)
    return b"".join(parts).decode()


def test_inspect_marks_the_trained_tokens(chat, monkeypatch):
    arguments = "inspect", chat("olmo").folder, "--at", "0", "--context", str(len(FIRST) - 1)
    result = shardmill(*arguments, "--json")
    assert json.loads(result.out)["loss_mask"] == [is_trained for _, is_trained in FIRST]
    assert "".join(re.findall("«(.*?)»", result.err.partition("│")[2])) == trained_text(FIRST)
    monkeypatch.setattr(terminal, "has_colour", lambda: True)
    assert "".join(re.findall(r"\x1b\[30;42m(.*?)\x1b\[0m", shardmill(*arguments).out)) == trained_text(FIRST)


def test_colour_lets_no_escape_code_of_a_document_through(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "has_colour", lambda: True)
    terminal.say_highlighted([("\x1b[2J", False), ("\x1b[0m\nb", True)])
    assert capsys.readouterr().out == "  │ \\x1b[2J\x1b[30;42m\\x1b[0m↵\x1b[0m\n  │ \x1b[30;42mb\x1b[0m\n"


def test_the_report_colours_the_trained_tokens(chat):
    page = (chat("olmo").folder / "report.html").read_text()
    cards = re.findall(r"row (\d+) · train(.*?)</article>", page, re.DOTALL)
    assert len(cards) == 4
    for row, card in cards:
        coloured = re.findall(r'class="trained[^>]*>(.*?)</span>', card)
        assert html.unescape("".join(coloured)) == trained_text(DOCUMENTS[int(row)])


def test_an_excerpt_keeps_both_ends_of_a_long_run():
    tokens = np.arange(1003)
    prompt = Run(False, list(range(32)), 936, list(range(968, 1000)))
    assert _runs(tokens, tokens >= 1000) == ([prompt, Run(True, [1000, 1001, 1002], 0, [])], False)
    assert _runs(tokens, tokens % 2 == 1) == ([Run(id_ % 2 == 1, [id_], 0, []) for id_ in range(7)], True)

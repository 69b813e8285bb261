"""Whatever steps a job takes, each conversation arrives whole and with its loss mask."""

import random
from collections import Counter

import pytest

from tests.support.forgery import faults
from tests.support.jobs import END, prepare, prose, write_jsonl
from tests.support.loss_masks import (
    FORMATS,
    TOKENS,
    as_chat,
    as_stored,
    conversations,
    of_conversation,
    of_text,
    stored_documents,
    write_conversations,
)

TALKS, TEXTS = conversations(90, seed=1), prose(70, seed=1, words=14)
TALKS += TALKS[::9]
ORIGINALS = {"talks.jsonl": list(map(of_conversation, TALKS)), "texts.jsonl": list(map(of_text, TEXTS))}
QUICK = 2


def write_inputs(folder):
    return write_conversations(folder / "talks.jsonl", TALKS), write_jsonl(folder / "texts.jsonl", TEXTS)


def random_shaping(chance):
    name = chance.choice(FORMATS)
    packing = ["pack.mode=best_fit", f"pack.length={chance.choice([70, 150])}"]
    return [
        f"output.format={name}",
        f"output.shard_tokens={chance.randint(300, 2000)}",
        f"source.block_bytes={chance.randint(2000, 9000)}",
        f"shuffle.mode={chance.choice(['none', 'block', 'global'])}",
        f"dedup.mode={chance.choice(['none', 'exact'])}",
        *chance.choice(
            [
                [],
                ["split.mode=head", "split.val_tokens=190"],
                ["split.mode=every_nth", "split.every=7"],
                ["split.mode=hash", "split.fraction=0.2"],
            ]
        ),
        *(packing if name != "olmo" and chance.random() < 0.6 else []),
    ]


def mixture_of(talks, texts, tokens):
    return [
        *(f"mixture.talk.path={talks}", "mixture.talk.weight=2", "mixture.talk.max_passes=9"),
        *(f"mixture.web.path={texts}", "mixture.web.weight=1"),
        f"budget.tokens={tokens}",
    ]


def check(output, has_ends=False):
    """Compare each stored document with the record that the index names. Return the conversations' rows."""
    manifest, index = output.manifest, output.index()
    name, trained = manifest["recipe"]["output"]["format"], Counter()
    stored = stored_documents(output, "val") + stored_documents(output)
    for document, row in zip(stored, index, strict=True):
        original = ORIGINALS[row["file"].rpartition("/")[2]][row["row"]]
        assert row["is_conversation"] == row["file"].endswith("talks.jsonl")
        if row["is_conversation"]:
            original += ((END, False),) * has_ends
        else:
            original = original[row["document_offset"] :][: row["tokens"]]
        assert document == as_stored(original, name)
        trained[row["source"], row["split"]] += sum(is_trained for _, is_trained in document)
    for source, about in (manifest["sources"] or {None: manifest}).items():
        assert about["trained_tokens"] == {split: trained[source, split] for split in ("train", "val")}
    assert faults(output.folder) == {}
    return {row["row"] for row in index if row["is_conversation"]}


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(QUICK, 60))]
)
def test_every_conversation_keeps_its_loss_mask(tmp_path, monkeypatch, seed):
    chance, (talks, texts) = random.Random(seed), write_inputs(tmp_path)
    monkeypatch.setattr("prep.formats.parquet.TOKENS_IN_A_ROW_GROUP", 400)
    monkeypatch.setattr("prep.shape.shuffle.TOKENS_IN_A_BUCKET", 2500)
    monkeypatch.setattr("prep.shape.mixture.TOKENS_IN_A_WINDOW", 3000)
    monkeypatch.setattr("prep.shape.packed_rows.BYTES_IN_A_PART", chance.choice([1500, 1 << 20]))

    source, settings = talks, [*as_chat(), f"budget.tokens={chance.randint(1500, 3000)}"]
    if chance.random() < 0.6:
        source, settings = (
            "null",
            [*mixture_of(talks, texts, chance.choice([3000, 9000])), *as_chat("mixture.talk")],
        )
    settings += [TOKENS, *random_shaping(chance)]
    first = prepare(source, tmp_path / "first", *settings, "execution.workers=1")
    used = check(first)
    assert used
    assert prepare(source, tmp_path / "again", *settings, "execution.workers=3").hashes() == first.hashes()

    has_ends = "output.format=olmo" in settings
    source, settings = first.folder, ["source.split=all", *random_shaping(chance)]
    if chance.random() < 0.5:
        source, settings = "null", [*mixture_of(source, texts, 2400), *settings]
        settings.append("dedup.mode=none")  # The first output may hold the same texts.
    assert set() < check(prepare(source, tmp_path / "remix", *settings), has_ends) <= used

    later = write_conversations(tmp_path / "later/talks.jsonl", TALKS)
    if unused := {row for row, each in enumerate(TALKS) if each not in (TALKS[at] for at in used)}:
        settings = [*as_chat(), TOKENS, f"after=[{first.folder}]", f"output.format={chance.choice(FORMATS)}"]
        assert check(prepare(later, tmp_path / "after", *settings)) == unused

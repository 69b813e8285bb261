"""`shardmill inspect`."""

import re

import numpy as np
import pytest

from tests.support.jobs import (
    byte_tokens,
    prepare,
    shardmill,
    shardmill_process,
    write_jsonl,
)
from tests.support.text import TOKEN_FORMATS
from tests.support.traced import (
    MIXED_UP,
    NO_REPEATS,
    PACKED_AND_DRAWN,
    document_at,
    write_corpus,
    write_mixture,
)

pytestmark = pytest.mark.slow

SHARDS = "output.shard_tokens=3000"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    return folder, write_corpus(folder)


def inspected(uri, *flags):
    result = shardmill("inspect", uri, *flags)
    assert result.code == 0, result.err
    return result.out


def origin_at(uri, split, position):
    """Return the source, the file, the row, the id, and the token's place in its document."""
    table = inspected(uri, "--split", split, "--at", position).split("\n\n")[0]
    told = dict(re.findall(r"^  (\w+)  +(.*)$", table, re.MULTILINE))
    if told["file"] == "none: padding":
        return None
    row, within = int(told["row"].split(",")[0]), int(told["document"].split()[-1].replace(",", ""))
    return told.get("source"), told["file"], row, told.get("id"), within


def assert_traces(uri, written, origins, count):
    for split in ("train", "val"):
        tokens = written.tokens(split)
        for position in [0, len(tokens) - 1, *np.random.default_rng(8).integers(0, len(tokens), count)]:
            text, within = document_at(tokens, position)
            assert origin_at(uri, split, position) == (None, *origins[text], within)


@pytest.mark.parametrize("name", TOKEN_FORMATS)
def test_seeded_random_tokens_give_their_true_source_row(traced, tmp_path, name):
    written = prepare(traced[0], tmp_path, *MIXED_UP, SHARDS, f"output.format={name}")
    assert_traces(tmp_path, written, traced[1], count=10)


@pytest.mark.parametrize(
    "settings",
    [
        ("shuffle.mode=global", "dedup.mode=exact", "split.mode=hash", "split.fraction=0.2"),
        (
            "output.format=parquet",
            "pack.mode=best_fit",
            "pack.length=64",
            "split.mode=head",
            "split.val_tokens=99",
        ),
        (*PACKED_AND_DRAWN, *NO_REPEATS),
    ],
)
def test_in_a_mixture(tmp_path, settings):
    mixture, texts = write_mixture(tmp_path)
    written = prepare(
        "null", tmp_path / "out", *mixture, "budget.tokens=4001", "output.shard_tokens=999", *settings
    )
    tokens, sources = written.tokens(), {}
    for position in np.random.default_rng(8).integers(0, len(tokens), 25):
        if origin := origin_at(written.folder, "train", position):
            source, file, row, _, within = origin
            assert byte_tokens([texts[source, file, row]])[within] == tokens[position]
            sources[source] = position
    for source in ("web", "code"):
        assert f"read from  {tmp_path}/{source}/a.jsonl" in inspected(written.folder, "--at", sources[source])


def test_the_text_around_a_token_is_marked_and_parted_by_document(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["First.", "Café\nau lait."])
    prepare(source, tmp_path / "out", "output.shard_tokens=9")
    assert inspected(tmp_path / "out", "--at=11", "--context=7").splitlines() == [
        "Token 11 of train is the id 169, '<0xA9>'",
        "  shard      train_001.bin, token 2",
        "  file       a.jsonl",
        f"  read from  {source}",
        "  row        1, counting from 0",
        "  document   1, its token 4",
        "",
        "  a.jsonl, row 0, tokens 4 to 6",
        "  │ t.<|endoftext|>",
        "",
        "  a.jsonl, row 1, tokens 7 to 18",
        "  │ Caf⟦é⟧",
        "  │ au lai",
    ]


def test_padding_has_no_source(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["Short."])
    prepare(source, tmp_path / "out", "output.format=parquet", "pack.mode=best_fit", "pack.length=10")
    assert origin_at(tmp_path / "out", "train", 7) is None
    assert inspected(tmp_path / "out", "--at=7").endswith("Short.<|endoftext|>\n\n  3 tokens of padding\n")


def test_escape_codes_stay_text_in_any_encoding(tmp_path):
    record = {"text": "\x1b]0;title\x07\r\x9b2J é", "id": "\x1b[1m\n  row  9"}
    write_jsonl(tmp_path / "in/\x1b[31m.jsonl", [record])
    prepare(tmp_path / "in", tmp_path / "out")
    result = shardmill_process("inspect", tmp_path / "out", "--at=0", env={"PYTHONIOENCODING": "ascii"})
    assert result.code == 0, result.err
    assert all(line.isprintable() for line in result.out.split("\n"))
    for expected in (r"]0;title\x07\r\x9b2J \xe9", r"\x1b[31m.jsonl", r"\x1b[1m\n  row  9"):
        assert expected in result.out


def test_the_summary_and_mistakes(tmp_path):
    folder = prepare(write_jsonl(tmp_path / "a.jsonl", ["a" * 1999, " "]), tmp_path / "out").folder
    for expected in ("2,000 tokens in 1 shard", "2 read, 1 kept; dropped: 1 blank", "257 ids", "report.html"):
        assert expected in inspected(folder)
    assert {inspected(folder, "--at", at) for at in ("1500", "1,500", "1_500", "1.5k")} == {
        inspected(folder, "--at=1.5e3")
    }
    for arguments, expected in [
        ((folder, "--at=2000"), "Name one from 0 to 1,999"),
        ((folder, "--at=-1"), "a whole number, 0 or more"),
        ((folder, "--split=val", "--at=0"), "Choose train"),
        ((folder, "--split=train"), "Add --at"),
        ((tmp_path,), "not a finished output"),
    ]:
        result = shardmill("inspect", *arguments)
        assert (result.code, expected in result.err) == (2, True), result
    (folder / "train_000.bin").unlink()
    assert "train_000.bin is missing" in shardmill("inspect", folder, "--at=0").err

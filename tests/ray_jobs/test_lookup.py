"""`shardmill inspect --id`."""

import json

import pytest

from tests.support.jobs import byte_tokens, prepare, prose, shardmill, write_jsonl

TEXTS = prose(30, words=8)


@pytest.fixture
def source(tmp_path):
    records = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
    return write_jsonl(
        tmp_path / "a.jsonl", [*records, {"id": 7, "text": "\x1b\n"}, {"id": 99, "text": TEXTS[2]}]
    )


def inspect(output, id_):
    result = shardmill("inspect", output.folder, f"--id={id_}", "--json")
    assert result.code == 0, result.err
    return json.loads(result.out), result.err


def test_every_pass_and_fragment_is_where_it_is_said_to_be(source, tmp_path):
    mixture = [f"mixture.web.{each}" for each in (f"path={source}", "weight=1", "max_passes=3")]
    one_pass = len(byte_tokens([*TEXTS, "\x1b\n", TEXTS[2]]))
    settings = [f"budget.tokens={2 * one_pass + 300}", "output.shard_tokens=500"]
    output = prepare("null", tmp_path / "out", *mixture, *settings)
    tokens, fragments = output.tokens(), 0
    for number in (0, 1, *range(8, 30)):
        (found, text), pieces = inspect(output, number), []
        for each in found["written"]:
            piece = output.shard(each["shard"])[each["offset"] :][: each["tokens"]]
            assert piece == tokens[each["at"] :][: each["tokens"]]
            assert (each["source"], each["file"], each["row"]) == ("web", "a.jsonl", number)
            pieces, fragments = pieces + piece, fragments + bool(each["document_offset"])
        passes = 3 if number < 2 else 2
        assert pieces[: passes * len(whole := byte_tokens([TEXTS[number]]))] == whole * passes
        if number in (0, 29):
            assert f"web: a.jsonl, row {number}: written, in {passes} passes" in text
    assert fragments


def test_it_says_why_a_record_was_dropped(source, tmp_path):
    settings = ["source.filter.min_characters=3", "dedup.mode=exact", "output.dropped=all"]
    output = prepare(source, tmp_path / "out", *settings)
    found, text = inspect(output, 7)
    assert [each["row"] for each in found["written"]] == [7]
    origin = {"source": None, "file": "a.jsonl", "row": 30}
    assert found["dropped"] == [
        origin | {"reason": "too_short", "detail": None, "text": "\x1b\n", "step": "filter.text"}
    ]
    assert "2 records with the id 7: 1 written, 1 dropped" in text
    assert "a.jsonl, row 30: dropped by filter.text as too_short\n  │ \\x1b\n" in text
    assert "row 31: dropped by dedup as duplicate\n" in inspect(output, 99)[1]
    assert inspect(output, 100) == (
        {"id": "100", "written": [], "dropped": [], "doubts": []},
        "No record that the job read has the id 100.\n",
    )


@pytest.mark.parametrize(
    ("settings", "doubts"),
    [
        (["dedup.mode=exact"], ["does not list 1 dropped record. A job with output.dropped=all"]),
        (["budget.train_tokens=99", "output.dropped=all"], ["The budget may have ended the reading"]),
        (["budget.tokens=99", "shuffle.mode=global"], ["output.dropped=all"]),
        (["budget.tokens=1M"], []),
    ],
)
def test_it_says_when_it_cannot_know(source, tmp_path, settings, doubts):
    found, text = inspect(prepare(source, tmp_path / "out", *settings), "unknown")
    assert all(words in doubt for words, doubt in zip(doubts, found["doubts"], strict=True))
    assert ("cannot tell" in text) == bool(doubts)


def test_records_without_ids_and_wrong_arguments(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["One.", "Two.", {"text": 3}])
    output = prepare(source, tmp_path / "out", "source.on_error=skip", "output.dropped=all")
    first, second = inspect(output, "a")[0]["doubts"]
    assert ("source.id_column" in first, "skipped.jsonl" in second) == (True, True)
    assert [each["row"] for each in inspect(output, "a.jsonl/1")[0]["written"]] == [1]
    assert [each["reason"] for each in inspect(output, "a.jsonl/2")[0]["dropped"]] == ["not_text"]
    for arguments in (["--id=a", "--at=0"], ["--id=a", "--split=val"], ["--id=\udcff"]):
        assert shardmill("inspect", output.folder, *arguments).code == 2
    (output.folder / "dropped/records-000.parquet").unlink()
    assert "records-000.parquet is missing" in shardmill("inspect", output.folder, "--id=a").err

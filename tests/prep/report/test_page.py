"""The page: what it says, what it keeps to itself, and what a browser makes of it."""

import platform
import re

import pytest

from prep import storage
from prep.report import page
from tests.support.jobs import prepare, prose, shardmill, write_jsonl
from tests.support.pages import Page
from tests.support.traced import write_mixture


def text_of(output):
    assert "Warning: The output is whole, but" not in output.result.err
    return Page((output.folder / "report.html").read_text()).text


def test_it_gives_the_counts_the_documents_and_the_times(tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", ["Held out.", " ", "x", "y", "é" * 99, {"text": 7}, "Third one."]
    )
    settings = ["source.filter.min_characters=2", "source.on_error=skip", "source.max_skipped_share=1"]
    output = prepare(source, tmp_path / "run-7", *settings, "split.mode=every_nth", "split.every=3")
    text = text_of(output)
    for expected in [
        "run-7",
        "Bytes per token1.00",
        "|Kept|Written to the shards|3|42.9%",
        "|too_short|Under filter.min_characters|2|28.6%",
        "|blank|Nothing but white space|1|",
        "|not_text|Could not be read; see skipped.jsonl|1|",
        "|train|train_000.bin|1|420 B|210|95.5%",
        "|val|val_000.bin|1|20 B|10|4.5%",
        "The median is about 11 tokens",
        "the longest has 199",
        "Every token.",
        "<0xA9>id 169",
        "row 6 · train, token 199Third one.<|endoftext|>",
        "|Encoding|",
    ]:
        assert expected in text
    assert "report.html" not in [file["name"] for file in output.manifest["files"]]


def test_a_packed_mixture(tmp_path):
    packing = ["output.format=parquet", "pack.mode=best_fit", "pack.length=64"]
    output = prepare(
        "null", tmp_path / "out", *write_mixture(tmp_path)[0], "budget.train_tokens=4000", *packing
    )
    text, manifest = text_of(output), output.manifest
    assert f"|code|none|7|2,000|0|{manifest['sources']['code']['repeated_tokens']:,}|1.00|50.0%" in text
    assert f"include {manifest['padding_tokens']} of padding" in text
    assert {"web · a.jsonl", "code · a.jsonl"} <= set(re.findall(r"(?:web|code) · a\.jsonl", text))


def test_a_mask_alone(tmp_path):
    text = text_of(prepare("null", tmp_path, "recipe=mask"))
    assert "canonical_mask.npy" in text
    assert "What was read" not in text


@pytest.mark.parametrize("frame", ["none", "eos"])
def test_a_single_token(tmp_path, frame):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    output = prepare(source, tmp_path / "out", f"tokenizer.frame={frame}", "budget.tokens=1")
    assert "the longest has 1." in text_of(output)


def test_it_names_no_place_and_reads_no_file_of_the_output(tmp_path, monkeypatch):
    source, draw = write_jsonl(tmp_path / "a.jsonl", prose(9)), page.draw
    monkeypatch.setattr(platform, "node", lambda: "private-host")

    def without_storage(*given):
        with monkeypatch.context() as patch:
            patch.delattr(storage, "_store")
            return draw(*given)

    monkeypatch.setattr(page, "draw", without_storage)
    html = (prepare(source, tmp_path / "out").folder / "report.html").read_text()
    assert not [place for place in (tmp_path.name, "private-host", "://", "url(") if place in html]


def test_a_failure_to_draw_it_loses_nothing_and_leaves_no_older_page(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", prose(9))
    prepare(source, tmp_path / "out", "budget.tokens=99")
    monkeypatch.setattr(page, "draw", lambda *_: 1 / 0)
    output = prepare(source, tmp_path / "out", "output.overwrite=true")
    assert "Warning: The output is whole, but has no report.html: ZeroDivisionError" in output.result.err
    assert not (output.folder / "report.html").exists()
    assert shardmill("verify", output.folder).code == 0

"""With `fim`, the other steps see each file as it was written."""

import pytest

from tests.support.code import ADD_STARCODERS
from tests.support.fim import CODE, FIM, TEXTS, files_of
from tests.support.jobs import prepare, refusal, write_jsonl


@pytest.fixture
def code(tmp_path):
    return write_jsonl(tmp_path / "code.jsonl", [{"content": text} for text in TEXTS])


def test_filters_duplicates_and_the_split_see_the_files_own_text(tmp_path):
    texts = [*TEXTS[:40], TEXTS[3], *(f"{text}# copied\n" for text in TEXTS[:20]), "x = 1\n"]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    settings = [
        "dedup.mode=minhash",
        "split.mode=hash",
        "split.fraction=0.3",
        "source.filter.min_characters=7",
    ]
    plain = prepare(source, tmp_path / "plain", *settings)
    holed = prepare(source, tmp_path / "holed", *CODE, f"{FIM}.rate=1", *settings)
    assert holed.manifest["documents"] == plain.manifest["documents"]
    assert plain.manifest["documents"]["dropped"].keys() == {"duplicate", "near_duplicate", "too_short"}
    for split in ("train", "val"):
        assert files_of(holed, split) == plain.documents(split) != []


def test_transforms_that_are_listed_later_see_the_files_own_text(tmp_path):
    question = " ".join(f"word{letter}" for letter in "abcdefghijklm")
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": question}])
    source = write_jsonl(tmp_path / "a.jsonl", [*(f"{'#' * n} {question}" for n in range(30)), "clean\r\n"])
    later = [f"source.transforms.decontaminate.against={exam}", "source.normalize.line_ends=true"]
    assert files_of(prepare(source, tmp_path / "out", *CODE, f"{FIM}.rate=1", *later)) == ["clean\n"]


@pytest.mark.parametrize("earlier", [CODE, [ADD_STARCODERS], [], ["output.format=text_jsonl"]])
def test_after_knows_the_files_that_were_used(tmp_path, code, earlier):
    prepare(write_jsonl(tmp_path / "first.jsonl", TEXTS[:30]), tmp_path / "first", *earlier)
    assert files_of(prepare(code, tmp_path / "second", *CODE, f"after={tmp_path}/first")) == TEXTS[30:]


def test_after_knows_the_files_of_outputs_with_and_without_holes(tmp_path, code):
    prepare(write_jsonl(tmp_path / "a.jsonl", TEXTS[:20]), tmp_path / "a", *CODE)
    prepare(write_jsonl(tmp_path / "b.jsonl", TEXTS[20:40]), tmp_path / "b", ADD_STARCODERS)
    assert files_of(prepare(code, tmp_path / "c", *CODE, f"after=[{tmp_path}/a,{tmp_path}/b]")) == TEXTS[40:]


def test_holes_that_cannot_be_undone_are_refused(tmp_path, code):
    first, out = prepare(code, tmp_path / "first", *CODE).folder, tmp_path / "out"
    for settings in ([*CODE, f"{FIM}.seed=1"], ["source.text_column=content", ADD_STARCODERS]):
        assert "same options of fim" in refusal(code, out, *settings, f"after={first}")
    assert "was made with fim" in refusal(first, out, "source.decode=true")

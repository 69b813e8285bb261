"""What a job says when the guard finds the kernel wrong."""

import pytest

from prep.tokenizer.engine import Mismatch
from prep.tokenizer.guard import GuardedEngine
from tests.support.jobs import job_arguments, prose, shardmill, write_jsonl, write_parquet
from tests.support.material import GPT2


@pytest.fixture(autouse=True)
def _the_engines_differ_on_one_word(monkeypatch):
    encode = GuardedEngine.encode

    def differ(self, texts, *, control=False):
        if "quern" in (documents := texts.to_pylist()):
            raise Mismatch("The engines differ.", documents.index("quern"))
        return encode(self, texts, control=control)

    monkeypatch.setattr(GuardedEngine, "encode", differ)


@pytest.mark.parametrize(
    ("write", "suffix", "place", "block_bytes", "shuffle"),
    [
        (write_jsonl, "jsonl", "line 71", "2k", "block"),
        (write_jsonl, "jsonl", "line 71", "16MiB", "none"),
        (write_parquet, "parquet", "row 70", "2k", "none"),
        (write_parquet, "parquet", "row 70", "16MiB", "block"),
    ],
)
def test_a_mismatch_names_its_file_and_row(tmp_path, write, suffix, place, block_bytes, shuffle):
    write(tmp_path / f"in/a.{suffix}", prose(30))
    # The engine never sees the blank records, so its numbers are not the rows'.
    wrong = write(tmp_path / f"in/b.{suffix}", [*prose(67), "", " ", "", "quern", *prose(9)])
    settings = [f"source.block_bytes={block_bytes}", f"shuffle.mode={shuffle}"]
    result = shardmill(*job_arguments(tmp_path / "in", tmp_path / "out", *settings))
    assert result.code == 1
    assert result.err.startswith(f"Error: {wrong}, {place}: The engines differ.\n")
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_mismatch_in_a_piece_of_a_template_names_its_row(tmp_path):
    records = [{"text": text, "reply": "<|endoftext|>"} for text in ("one", "two", "quern")]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    settings = [f"tokenizer.name={GPT2}", "source.template.default={text}<|endoftext|>{reply}"]
    result = shardmill(*job_arguments(source, tmp_path / "out", *settings))
    assert f"Error: {source}, line 3: The engines differ." in result.err

"""What mixing and packing read from scratch and write to it."""

import pytest

from prep.shape import packed_rows
from tests.support.jobs import Output, byte_tokenizer, shardmill, write_jsonl
from tests.support.stopping import stopping_at
from tests.support.traffic import scratch_traffic

TOKENS = 1_600_000
TOKEN_BYTES = 2 * TOKENS
PACKED = ("pack.mode=best_fit", "pack.length=4096", "output.format=parquet")


@pytest.fixture
def mix(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("prep.parts.part.FIRST_READ_BYTES", 1000)
    monkeypatch.setattr("prep.parts.payload.PAGE_BYTES", 1 << 13)
    arguments = [f"tokenizer.name={byte_tokenizer()}", "execution.mode=inline", f"budget.tokens={TOKENS}"]
    for name in "ab":
        texts = [f"{name}{number:02}" * 13_333 for number in range(20)]
        arguments += [
            f"mixture.{name}.path={write_jsonl(tmp_path / f'{name}.jsonl', texts)}",
            f"mixture.{name}.weight=1",
        ]

    def run(folder, *settings):
        with scratch_traffic() as traffic:
            result = shardmill("prepare", *arguments, *settings, f"output.uri={tmp_path / folder}")
        return Output(tmp_path / folder, result), traffic

    return run


@pytest.mark.parametrize("settings", [(), PACKED])
def test_each_token_is_written_once_and_read_once_in_a_few_requests(mix, settings):
    _, traffic = mix("out", *settings)
    assert TOKEN_BYTES < traffic.written < 1.05 * TOKEN_BYTES
    assert TOKEN_BYTES < traffic.read < 1.05 * TOKEN_BYTES
    assert sorted(traffic.reads)[-2] == TOKEN_BYTES // 2
    assert traffic.requests < 50


def test_a_window_of_many_parts_is_copied_once_and_not_read_for_each(mix, monkeypatch):
    expected = mix("pointing", *PACKED)[0].hashes()
    monkeypatch.setattr(packed_rows, "BYTES_IN_A_PART", TOKEN_BYTES // 6)
    with stopping_at(3, packed_rows, "copy_pieces"):
        stopped, before = mix("copying", *PACKED)
    output, after = mix("copying", *PACKED)
    assert (stopped.result.code, output.hashes()) == (130, expected)
    assert 2 * TOKEN_BYTES < before.written + after.written < 2.3 * TOKEN_BYTES
    assert before.read + after.read < 2.5 * TOKEN_BYTES


def test_tokens_that_are_damaged_after_the_tables_were_stored_are_made_again(mix):
    with stopping_at(0, "prep.job.steps", "write"):
        stopped, _ = mix("out", *PACKED)
    largest = max(stopped.folder.rglob("*.part"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-2] + b"no")
    output, _ = mix("out", *PACKED)
    assert "is damaged" in output.result.err
    assert output.hashes() == mix("fresh", *PACKED)[0].hashes()

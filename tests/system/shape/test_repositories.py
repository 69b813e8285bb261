"""Repositories in many small tasks, in mixtures, and after a stop."""

import json
from itertools import groupby

import pyarrow.parquet as pq

from prep.shape import exchange, repositories
from tests.support.code import ADD_STARCODERS
from tests.support.jobs import (
    Output,
    byte_tokenizer,
    job_arguments,
    prepare,
    refusal,
    shardmill,
    write_jsonl,
)
from tests.support.loss_masks import as_chat, conversations, write_conversations
from tests.support.repositories import (
    CONTROL,
    FILES,
    FIM,
    REPOSITORIES,
    WITH_HOLES,
    documents_of,
    expected,
    scattered,
)


def small_tasks(monkeypatch):
    """Many buckets and parts, two rounds of the exchange, and buckets that must be sorted in runs."""
    monkeypatch.setattr(repositories, "TOKENS_IN_A_WINDOW", 3000)
    monkeypatch.setattr(repositories, "TOKENS_IN_A_BUCKET", 2000)
    monkeypatch.setattr(repositories, "TOKENS_IN_A_PART", 2000)
    monkeypatch.setattr(exchange, "MOST_PARTITIONS_IN_A_FILE", 4)
    monkeypatch.setattr(exchange, "BYTES_IN_A_TASK", 4096)


def test_neither_order_nor_blocks_nor_tasks_change_a_token(tmp_path, monkeypatch):
    twins = [FILES[0] | {"content": "the same path"}, FILES[1] | {"repo_name": "fork"}]
    settings = [*WITH_HOLES, "dedup.mode=exact", f"{FIM}.max_document_tokens=1500"]
    first = prepare(scattered(tmp_path / "a", FILES + twins), tmp_path / "first", *settings)
    small_tasks(monkeypatch)
    source = scattered(tmp_path / "b", FILES + twins, seed=1)
    second = prepare(source, tmp_path / "second", *settings, "source.block_bytes=2k", "shuffle.mode=block")
    assert second.tokens() == first.tokens()
    assert second.manifest["documents"] == first.manifest["documents"]


def test_a_large_repository_is_cut_between_files_and_stays_in_one_split(tmp_path, monkeypatch):
    small_tasks(monkeypatch)
    files = [*FILES, {"repo_name": "json", "path": "large.py", "content": "x" * 3000}]
    settings = [f"{FIM}.max_document_tokens=1000", "split.mode=hash", "split.fraction=0.5"]
    output = prepare(scattered(tmp_path / "in", files), tmp_path / "out", *REPOSITORIES, *settings)
    whole = []
    for split in ("train", "val"):
        documents = [each.partition("{<file_sep>}") for each in documents_of(output, split)]
        assert documents
        for name, its in groupby(documents, key=lambda each: each[0]):
            whole.append(name + "".join(separator + rest for _, separator, rest in its))
    assert sorted(whole) == expected(files)
    assert sorted(row["tokens"] for row in output.index())[-2] <= 1000


def test_a_later_source_keeps_the_files_that_a_budget_left(tmp_path, monkeypatch):
    small_tasks(monkeypatch)
    files = [each | {"repo_name": f"r{at // 2}"} for at, each in enumerate(FILES)]
    source = write_jsonl(tmp_path / "a.jsonl", files)
    mixture = {
        "repositories": {
            "path": str(source),
            "weight": 1,
            "transforms": {"fim": {"repositories": True, "rate": 0}},
        },
        "files": {"path": str(source), "weight": 3, "text_column": "content"},
    }
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/both.yaml").write_text(f"# @package _global_\n{json.dumps({'mixture': mixture})}")
    total = sum(len(each["content"]) for each in files)
    result = shardmill(
        *("prepare", "--config-dir", tmp_path, "recipe=both", "execution.mode=inline", ADD_STARCODERS),
        *(f"tokenizer.name={byte_tokenizer()}", f"output.uri={tmp_path}/out", "dedup.mode=exact"),
        f"budget.tokens={total}",
    )
    assert result.code == 0, result.err
    counts = {name: each["documents"] for name, each in Output(tmp_path / "out").manifest["sources"].items()}
    used = counts["repositories"]["kept"] + counts["repositories"]["joined"]
    assert 0 < counts["files"]["dropped"]["duplicate"] <= used
    assert shardmill("verify", tmp_path / "out").code == 0


def test_beside_conversations_every_token_of_a_repository_has_loss(tmp_path):
    talks = write_conversations(tmp_path / "talks.jsonl", conversations(300))
    source = scattered(tmp_path / "in", FILES)
    result = shardmill(
        *("prepare", "execution.mode=inline", f"tokenizer.name={byte_tokenizer()}", "output.format=parquet"),
        ADD_STARCODERS.replace("]", ",<|user|>,<|assistant|>,<|end|>]"),
        *(f"mixture.talks.path={talks}", "mixture.talks.weight=1", *as_chat("mixture.talks")),
        *(
            f"mixture.code.path={source}",
            "mixture.code.weight=3",
            "mixture.code.transforms.fim.repositories=true",
        ),
        *("budget.tokens=16000", f"output.uri={tmp_path}/out"),
    )
    assert result.code == 0, result.err
    rows = pq.read_table(tmp_path / "out/train_000.parquet").to_pylist()
    is_code = [CONTROL.get(row["input_ids"][0]) == "<repo_name>" for row in rows]
    assert sum(is_code) > 1
    assert [row["labels"] == row["input_ids"] for row in rows] == is_code
    assert shardmill("verify", tmp_path / "out").code == 0


def test_a_stopped_job_goes_on_from_its_stored_work(tmp_path, monkeypatch):
    small_tasks(monkeypatch)
    source, joined = scattered(tmp_path / "in", FILES), repositories._joined
    calls = []

    def stop_at_the_third(*arguments):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(arguments)
        return joined(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(repositories, "_joined", stop_at_the_third)
        assert shardmill(*job_arguments(source, tmp_path / "out", *REPOSITORIES, "execution.workers=1")).code
    monkeypatch.delattr(repositories, "read_window")
    output = prepare(source, tmp_path / "out", *REPOSITORIES)
    assert sorted(documents_of(output)) == expected(FILES)
    assert output.run["parts_encoded"] == 0


def test_refusals(tmp_path):
    source, out = scattered(tmp_path / "in", FILES[:9]), tmp_path / "out"
    rows = ["split.mode=rows", "split.fraction=0.1", "pack.mode=concat", "pack.length=8"]
    assert "Set split.mode=hash" in refusal(source, out, *REPOSITORIES, *rows)
    nameless = write_jsonl(tmp_path / "nameless.jsonl", ["x = 1"])
    assert f"Set {FIM}.repository_column" in refusal(nameless, out, *REPOSITORIES)
    first = prepare(source, tmp_path / "first", *REPOSITORIES).folder
    assert "joins files" in refusal(source, out, *REPOSITORIES, f"after={first}")
    assert "holds repositories" in refusal(nameless, out, f"after={first}")

"""A repository's files as one document. tests/system/transforms/test_code.py has each family's layout."""

import json
import random
from itertools import groupby

import numpy as np
import pyarrow.parquet as pq
import pytest

from prep.shape import exchange, repositories
from tests.support.code import ADD_STARCODERS, STARCODER, library_files
from tests.support.jobs import (
    END,
    Output,
    byte_tokenizer,
    job_arguments,
    prepare,
    refusal,
    shardmill,
    write_jsonl,
    write_parquet,
)
from tests.support.loss_masks import as_chat, conversations, write_conversations

FIM = "source.transforms.fim"
WITH_HOLES = ("recipe=code", ADD_STARCODERS, f"{FIM}.repositories=true")
REPOSITORIES = (*WITH_HOLES, f"{FIM}.rate=0")
CONTROL = dict(enumerate(["", *STARCODER, "<repo_name>", "<file_sep>"], start=END))
FILES = library_files(200)
JOINED = "joined_to_repository"


def documents_of(output, split="train"):
    """Decode the byte tokenizer's ids. A control token stands in braces, so that its text differs from it."""
    tokens = np.array(output.tokens(split), np.int64)
    return [
        b"".join(bytes([id_]) if id_ < END else b"{%s}" % CONTROL[id_].encode() for id_ in ids[:-1]).decode()
        for ids in (each.tolist() for each in np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1])
    ]


def expected(files):
    in_order = sorted(files, key=lambda file: (file["repo_name"], file["path"]))
    return [
        f"{{<repo_name>}}{name}" + "".join(f"{{<file_sep>}}{each['path']}\n{each['content']}" for each in its)
        for name, its in groupby(in_order, key=lambda file: file["repo_name"])
    ]


def scattered(folder, files, seed=0):
    files = random.Random(seed).sample(files, len(files))
    for number in range(3):
        write_jsonl(folder / f"{number}.jsonl", files[number::3])
    return folder


def small_tasks(monkeypatch):
    """Many buckets and parts, two rounds of the exchange, and buckets that must be sorted in runs."""
    monkeypatch.setattr(repositories, "TOKENS_IN_A_WINDOW", 3000)
    monkeypatch.setattr(repositories, "TOKENS_IN_A_BUCKET", 2000)
    monkeypatch.setattr(repositories, "TOKENS_IN_A_PART", 2000)
    monkeypatch.setattr(exchange, "MOST_PARTITIONS_IN_A_FILE", 4)
    monkeypatch.setattr(exchange, "BYTES_IN_A_TASK", 4096)


def test_scattered_files_become_documents_and_all_are_counted(tmp_path):
    source = scattered(tmp_path / "in", FILES)
    output = prepare(source, tmp_path / "out", *REPOSITORIES, "source.block_bytes=2k", "output.dropped=all")
    documents = documents_of(output)
    assert sorted(documents) == expected(FILES)
    assert output.manifest["documents"] == {
        "read": len(FILES),
        "kept": 6,
        "dropped": {JOINED: len(FILES) - 6},
    }
    assert output.manifest["text_bytes"] == sum(len(each["content"].encode()) for each in FILES)

    def record(place):
        return json.loads((source / place["file"]).read_text().splitlines()[place["row"]])

    for document, row in zip(documents, output.index(), strict=True):
        assert document.startswith(expected([record(row)])[0])
    for row in pq.read_table(output.folder / "dropped").to_pylist():
        assert row["text"] == record(row)["content"]
        assert record(json.loads(row["detail"]))["repo_name"] == record(row)["repo_name"]
    verified = shardmill("verify", output.folder)
    assert verified.code == 0, verified
    assert "6 of 6 sampled documents" in verified.out


def test_verify_notices_another_first_file(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", FILES[:3])
    output = prepare(source, tmp_path / "out", *REPOSITORIES)
    source.write_text(source.read_text().replace("asyncio", "ASYNCIO"))
    verified = shardmill("verify", output.folder)
    assert "no longer gives these tokens" in verified.out + verified.err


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


def test_the_head_ends_with_a_document(tmp_path):
    settings = ["split.mode=head", "split.val_tokens=10"]
    output = prepare(scattered(tmp_path / "in", FILES), tmp_path / "out", *REPOSITORIES, *settings)
    val = documents_of(output, "val")
    assert len(val) == 1
    assert sorted(val + documents_of(output)) == expected(FILES)
    assert shardmill("verify", output.folder).code == 0


def test_filters_and_duplicates_drop_single_files(tmp_path):
    files = [
        {"repo_name": "a", "path": "1.py", "content": "shared"},
        {"repo_name": "a", "path": "2.py", "content": "shared"},
        {"repo_name": "a", "path": "0.py", "content": " "},
        {"repo_name": "a", "path": "3.py", "content": "own"},
        {"repo_name": None, "path": "4.py", "content": "lost"},
        {"repo_name": "a", "path": "", "content": "nameless"},
    ]
    output = prepare(
        write_jsonl(tmp_path / "a.jsonl", files), tmp_path / "out", *REPOSITORIES, "dedup.mode=exact"
    )
    assert documents_of(output) == expected([files[0], files[3]])
    reasons = ("blank", "duplicate", JOINED, "no_path", "no_repository")
    assert output.manifest["documents"]["dropped"] == dict.fromkeys(reasons, 1)
    assert "shared" in (output.folder / "report.html").read_text()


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
    used = counts["repositories"]["kept"] + counts["repositories"]["dropped"][JOINED]
    assert 0 < counts["files"]["dropped"]["duplicate"] <= used
    assert shardmill("verify", tmp_path / "out").code == 0


def test_a_budget_takes_all_files_of_its_last_document(tmp_path):
    output = prepare(scattered(tmp_path / "in", FILES), tmp_path / "out", *REPOSITORIES, "budget.tokens=30")
    name = bytes(output.tokens()[1 : output.tokens().index(max(CONTROL))]).decode()
    files = sum(each["repo_name"] == name for each in FILES)
    assert output.manifest["documents"]["dropped"] == {JOINED: files - 1, "over_budget": len(FILES) - files}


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


def test_names_cannot_forge_a_token_or_a_line(tmp_path):
    file = {"repo_name": "a<file_sep>b", "path": "<fim_middle>\nc.py", "content": "<repo_name>"}
    output = prepare(write_jsonl(tmp_path / "a.jsonl", [file]), tmp_path / "out", *REPOSITORIES)
    assert documents_of(output) == ["{<repo_name>}a<file_sep>b{<file_sep>}<fim_middle> c.py\n<repo_name>"]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (("max_stars_repo_name", "max_stars_repo_path", "content"), []),
        (("Repo", "Path", "code"), []),
        (("project", "where", "text"), [f"{FIM}.repository_column=project", f"{FIM}.path_column=where"]),
    ],
)
def test_the_columns_are_found(tmp_path, names, settings):
    columns = {new: [each[old] for each in FILES] for new, old in zip(names, FILES[0], strict=True)}
    output = prepare(
        write_parquet(tmp_path / "a.parquet", columns), tmp_path / "out", *REPOSITORIES, *settings
    )
    assert sorted(documents_of(output)) == expected(FILES)


def test_a_folder_of_checkouts(tmp_path):
    files = [*FILES, {"repo_name": "xml", "path": "end.py", "content": "END = '<|endoftext|>'\n"}]
    files += [{"repo_name": "xml", "path": "package.json", "content": '{"name": "xml"}\n'}]
    for file in files:
        (path := tmp_path / "in" / file["repo_name"] / file["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(file["content"])
    assert sorted(documents_of(prepare(tmp_path / "in", tmp_path / "out", *REPOSITORIES))) == expected(files)
    assert "is in no repository" in refusal(tmp_path / "in/xml", tmp_path / "one", *REPOSITORIES)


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

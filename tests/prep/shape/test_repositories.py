"""A repository's files as one document. tests/system/transforms/test_code.py has each family's layout."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.jobs import (
    prepare,
    shardmill,
    write_jsonl,
    write_parquet,
)
from tests.support.repositories import (
    CONTROL,
    FILES,
    FIM,
    REPOSITORIES,
    documents_of,
    expected,
    scattered,
)


def test_scattered_files_become_documents_and_all_are_counted(tmp_path):
    source = scattered(tmp_path / "in", FILES)
    output = prepare(source, tmp_path / "out", *REPOSITORIES, "source.block_bytes=2k", "output.dropped=all")
    documents = documents_of(output)
    assert sorted(documents) == expected(FILES)
    counts = {"read": len(FILES), "kept": 6, "joined": len(FILES) - 6, "dropped": {}}
    assert output.manifest["documents"] == counts
    assert f"{len(FILES)} read, {len(FILES)} kept and joined into 6\n" in output.result.out
    assert "None was dropped" in (output.folder / "report.html").read_text()
    first, *_, last = output.run["sources"][0]["funnel"]
    assert first["documents_in"] == last["documents_in"] == len(FILES)
    assert (last["step"], last["documents_out"], last["dropped"]) == ("repositories", 6, {})
    assert output.manifest["text_bytes"] == sum(len(each["content"].encode()) for each in FILES)

    def record(place):
        return json.loads((source / place["file"]).read_text().splitlines()[place["row"]])

    for document, row in zip(documents, output.index(), strict=True):
        assert document.startswith(expected([record(row)])[0])
    assert not len(pq.read_table(output.folder / "dropped"))
    verified = shardmill("verify", output.folder)
    assert verified.code == 0, verified
    assert "6 of 6 sampled documents" in verified.out


def test_verify_notices_another_first_file(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", FILES[:3])
    output = prepare(source, tmp_path / "out", *REPOSITORIES)
    source.write_text(source.read_text().replace("asyncio", "ASYNCIO"))
    verified = shardmill("verify", output.folder)
    assert "no longer gives these tokens" in verified.out + verified.err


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
    reasons = ("blank", "duplicate", "no_path", "no_repository")
    assert output.manifest["documents"]["dropped"] == dict.fromkeys(reasons, 1)
    assert "shared" in (output.folder / "report.html").read_text()


def test_a_budget_takes_all_files_of_its_last_document(tmp_path):
    settings = ["budget.tokens=30", "output.dropped=all"]
    output = prepare(scattered(tmp_path / "in", FILES), tmp_path / "out", *REPOSITORIES, *settings)
    name = bytes(output.tokens()[1 : output.tokens().index(max(CONTROL))]).decode()
    files = sum(each["repo_name"] == name for each in FILES)
    assert output.manifest["documents"]["joined"] == files - 1
    assert output.manifest["documents"]["dropped"] == {"over_budget": len(FILES) - files}
    listed = pq.read_table(output.folder / "dropped")["text"].to_pylist()
    assert sorted(listed) == sorted(each["content"] for each in FILES if each["repo_name"] != name)
    assert output.run["sources"][0]["funnel"][-1]["documents_out"] == 1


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

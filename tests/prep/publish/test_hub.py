"""Pushing an output to a hub on this machine."""

import json
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest

from prep import storage
from prep.errors import JobError, UserError
from prep.output.manifest import FileRecord, Manifest
from prep.publish import hub as pushing
from prep.storage import ranged, retries
from tests.support.hub import READ_TOKEN, TOKEN, Hub
from tests.support.jobs import job_arguments, prepare, prose, refusal, sha256, shardmill, write_jsonl

NAME = "me/packed"
PUSH = f"push.dataset={NAME}"

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # In the Hub's client.


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    hub.serve_this_process(monkeypatch, tmp_path)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("source") / "a.jsonl", prose(5))


@pytest.fixture(scope="module")
def manifest(source):
    return Manifest.load(str(prepare(source, source.with_name("out")).folder))


@pytest.fixture
def push(hub, manifest):
    """Push shards (name to bytes) from a web folder, which is read by ranges as a bucket is."""
    hub.add(NAME, {"README.md": b"Mine."})

    def push(shards):
        records = [FileRecord(name, "train", 1, len(data), sha256(data)) for name, data in shards.items()]
        listed = replace(manifest, files=records)
        files = shards | {"manifest.json": listed.serialise()}
        for name, data in files.items():
            hub.serve(f"out/{name}", data)
        pushing.push(f"{hub.files_url}/web/out", listed, NAME)
        assert repository(hub).files == files | {"README.md": b"Mine."}

    return push


def repository(hub):
    return hub.repositories["dataset", NAME]


def shards(pattern, count, content):
    return {pattern.format(number): b"%s %d" % (content, number) for number in range(count)}


def test_a_private_push_into_a_public_data_set_is_refused_before_any_work(hub, source, tmp_path, monkeypatch):
    hub.add(NAME, {})
    with monkeypatch.context() as patch:
        patch.delattr("prep.job.steps.resolve")
        said = refusal(source, tmp_path / "out", PUSH)
    assert "is public" in said
    assert "push.private=false" in said
    assert (hub.count("POST"), (tmp_path / "out").exists()) == (0, False)
    prepare(source, tmp_path / "out", PUSH, "push.private=false")
    assert "train_000.bin" in repository(hub).files


def test_a_pushed_output_of_text_is_a_source(hub, source, tmp_path):
    prepare(source, tmp_path / "text", PUSH, "output.format=text_jsonl")
    assert "train_000.jsonl.zst" in repository(hub).files
    assert prepare(f"hf://datasets/{NAME}", tmp_path / "out").documents() == prose(5)


@pytest.mark.parametrize("private", [True, False])
def test_a_new_data_set_is_as_private_as_asked_and_an_old_one_stays_as_it_is(hub, private):
    for asked in (private, False):
        pushing.check_push(NAME, asked)
        pushing.prepare_push(NAME, asked)
        assert bool(repository(hub).private) == private


def test_a_token_that_may_only_read_is_refused_before_any_work(hub, source, tmp_path, monkeypatch):
    pushing.prepare_push(NAME, private=True)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert "a token that may write" in refusal(source, tmp_path / "out", PUSH)
    assert not (tmp_path / "out").exists()


def test_the_push_removes_nothing_that_another_programs_manifest_lists(hub, source, tmp_path):
    hub.add(NAME, {"manifest.json": b'{"files": [{"name": "mine.txt"}]}', "mine.txt": b"Mine."})
    assert shardmill(*job_arguments(source, tmp_path / "out", PUSH, "push.private=false")).code == 0
    assert {"mine.txt", "train_000.bin"} <= repository(hub).files.keys()


@pytest.mark.parametrize("in_a_commit", [2, 100])
def test_no_commit_mixes_two_pushes_also_with_folders_in_the_names(hub, push, monkeypatch, in_a_commit):
    monkeypatch.setattr(pushing, "FILES_IN_A_COMMIT", in_a_commit)
    push(shards("train_{:03}.ds", 3, b"first"))
    push(shards("train/{:03}.ds", 5, b"second") | shards("val/{:03}.ds", 1, b"second"))
    push(shards("train/{:03}.ds", 3, b"third"))
    for files in repository(hub).commits.values():
        held = {name: data for name, data in files.items() if name.endswith(".ds")}
        assert len({data.split()[0] for data in held.values()}) <= 1
        if "manifest.json" in files:
            listed = {file["name"]: file["sha256"] for file in json.loads(files["manifest.json"])["files"]}
            assert listed == {name: sha256(data) for name, data in held.items()}


def test_a_push_cleans_up_after_one_that_failed_halfway(hub, push, monkeypatch):
    monkeypatch.setattr(pushing, "FILES_IN_A_COMMIT", 2)
    push(first := shards("train/{:03}.ds", 1, b"first"))
    hub.fail("/web/out/train/004", 403)
    with pytest.raises(UserError, match="HTTP 403"):
        push(shards("train/{:03}.ds", 5, b"second"))
    assert "train/003.ds" in repository(hub).files
    push(first)


def test_a_commit_whose_answer_is_lost_is_made_again(hub, push):
    push(shards("{}.ds", 2, b"first"))
    hub.fail("/commit/", None)
    push(shards("{}.ds", 1, b"second"))
    assert not hub.faults[0].times


def test_a_refused_upload_is_tried_again_and_then_explained(hub, push):
    hub.fail("PUT /blobs/", 403, times=retries.ATTEMPTS + 1)
    with pytest.raises(JobError, match=f"Pushing to {NAME} failed .* file server 127.0.0.1 answers HTTP 403"):
        push({"a.ds": b"a"})
    push({"a.ds": b"a"})


def test_a_push_fails_until_the_data_set_has_every_file(hub, source, tmp_path):
    hub.add(NAME, {".gitignore": b"*.bin"})
    arguments = job_arguments(source, tmp_path / "out", PUSH, "push.private=false")
    for _ in range(2):
        result = shardmill(*arguments)
        assert (result.code, "lacks train_000.bin after the push" in result.err) == (2, True)
    repository(hub).commit(repository(hub).files | {".gitignore": b""})
    assert shardmill(*arguments).code == 0
    assert "train_000.bin" in repository(hub).files


def test_a_file_that_the_hub_will_not_take_is_reported_in_its_words(hub, push):
    hub.largest_file = 3
    with pytest.raises(JobError, match="The file is too large"):
        push({"a.ds": b"four"})


def test_a_push_holds_one_range_however_many_shards_are_open(push, monkeypatch):
    monkeypatch.setattr(ranged, "ONE_PASS_REQUEST", 20_000)
    held, counts, read = weakref.WeakValueDictionary(), [], storage.read

    def counted_read(*arguments):
        data = np.frombuffer(read(*arguments), np.uint8)
        held[id(data)] = data
        counts.append(len(held))
        return memoryview(data)

    monkeypatch.setattr(storage, "read", counted_read)
    push(shards("{}.ds", 8, b"shard" * 10_000))
    assert len(counts) >= 8 * 3 * 2
    assert max(counts) == 1


def test_shards_with_the_same_content_arrive_whole(push, monkeypatch):
    monkeypatch.setattr(ranged, "ONE_PASS_REQUEST", 20_000)
    push(dict.fromkeys(["a.ds", "b.ds", "c.ds"], np.arange(20_000).tobytes()))

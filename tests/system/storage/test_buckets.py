"""Object storage, against a real S3 server."""

import time
from collections import Counter
from datetime import timedelta

import pytest

from prep import storage
from prep.errors import JobError
from prep.storage import aws, bucket, clouds, retries
from tests.prep.storage import test_contract as contract
from tests.support import dying
from tests.support.jobs import (
    Output,
    job_arguments,
    prepare,
    prose,
    refusal,
    shardmill,
    shardmill_process,
    write_jsonl,
    write_parquet,
)
from tests.support.proxy import running_proxy
from tests.support.s3 import LIMITED, READER, free_ports
from tests.support.stopping import stopping_at

DOCUMENTS = prose(300)

# These run again here, with the `folder` below.
test_files_are_listed_read_and_removed = contract.test_files_are_listed_read_and_removed
test_a_file_appears_whole_or_not_at_all = contract.test_a_file_appears_whole_or_not_at_all
test_a_move = contract.test_a_move_replaces_the_destination_and_removes_the_source
test_the_first_creator_wins = contract.test_the_first_creator_wins


@pytest.fixture
def folder(s3):
    return s3.new_folder()


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in/a.jsonl", DOCUMENTS)


def test_a_job_from_bucket_to_bucket_gives_the_bytes_of_a_local_one(s3, source, tmp_path):
    files = [source, write_parquet(tmp_path / "in/b c=1.parquet", DOCUMENTS[::-1], row_group_size=40)]
    folder, settings = s3.new_folder(), ["source.block_bytes=9000", "output.shard_tokens=40k"]
    for file in files:
        s3.upload(file, f"{folder}/in/{file.name}")
    s3.client.put_object(Bucket="bucket", Key=f"{folder.removeprefix('s3://bucket/')}/in/", Body=b"")
    prepare(f"{folder}/in/*", f"{folder}/out", *settings, f"scratch.uri={folder}/scratch")
    copy = Output(s3.download(f"{folder}/out", tmp_path / "copy"))
    assert copy.hashes() == prepare(source.parent, tmp_path / "local", *settings).hashes()
    assert s3.names(f"{folder}/scratch") == []
    assert not any(b"test-secret" in path.read_bytes() for path in copy.folder.rglob("*.*"))
    assert shardmill("verify", f"{folder}/out").code == 0
    assert "already done" in prepare(f"{folder}/in", f"{folder}/out", *settings).result.err


def test_the_exchange_resumes_in_a_bucket_and_tasks_empty_its_scratch(s3, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("prep.job.setup.MOST_BLOCKS_FOR_THE_DRIVER", 1)
    monkeypatch.setattr("prep.shape.shuffle.TOKENS_IN_A_BUCKET", 15_000)
    source = write_jsonl(tmp_path / "a.jsonl", [*DOCUMENTS[:60], *(f"{text} too" for text in DOCUMENTS[:30])])
    settings = ["shuffle.mode=global", "dedup.mode=minhash", "source.block_bytes=9000"]
    expected = prepare(source, tmp_path / "local", *settings).hashes()
    settings += [f"scratch.uri={folder}/scratch", "scratch.keep=true"]
    s3.upload(source, f"{folder}/scratch/shardmill-scratch/0a/mine.jsonl")
    with stopping_at(0, "prep.shape.matches", "name_originals"):
        assert shardmill(*job_arguments(source, tmp_path / "out", *settings)).code == 130
    assert any(name.endswith(".rows") for name in s3.names(f"{folder}/scratch"))
    monkeypatch.setattr("prep.parts.scratch.Scratch.end", lambda *_: None)  # The driver's own sweep.
    output = prepare(source, tmp_path / "out", *settings)
    assert (output.hashes(), output.run["parts_encoded"]) == (expected, 0)
    left = Counter(name.rpartition(".")[2] for name in s3.names(f"{folder}/scratch"))
    assert left == {"part": 2 * output.run["parts_reused"], "jsonl": 1, "kept": 1, "in-use": 1}


def test_an_overwrite_in_a_bucket_never_mixes_two_outputs(s3, source, folder, tmp_path):
    old = ["output.shard_tokens=30k", "output.name=a/{split}/{number}"]
    new = ["output.shard_tokens=50k", "output.name={split}/{number}", "output.overwrite=true"]
    old_files, new_files = (prepare(source, tmp_path / str(len(each)), *each).hashes() for each in (old, new))

    def visible(copy):
        files = Output(s3.download(folder, tmp_path / copy)).hashes()
        return {name: digest for name, digest in files.items() if not name.startswith(".")}

    prepare(source, folder, *old)
    job = job_arguments(source, folder, *new)
    assert shardmill_process("publish", *job, command=dying.COMMAND).code < 0
    assert visible("killed") == old_files
    with stopping_at(4, storage, "move"):
        assert shardmill(*job).code == 130
    assert {}.items() < visible("in the swap").items() < new_files.items()
    prepare(source, folder, *new)
    assert visible("finished") == new_files
    assert not [name for name in s3.names(folder) if name.startswith(".")]


def test_an_object_too_large_for_one_copy_is_moved_in_parts(folder, monkeypatch):
    monkeypatch.setattr(aws, "LARGEST_COPY", 6 << 20)
    monkeypatch.setattr(aws, "COPY_PART_BYTES", 6 << 20)
    test_a_move(folder)
    assert storage.stat(f"{folder}/a b/c/shard=1").version.endswith("-3")  # The ETag counts the parts.


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(s3, source, tmp_path, monkeypatch):
    keys = "aws_access_key_id=test-key\naws_secret_access_key=test-secret"
    (tmp_path / "config").write_text(f"[profile lab]\n{keys}\nregion=eu-west-1\nendpoint_url={s3.endpoint}\n")
    for name in (*READER, "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    config = clouds.connect("s3", "bucket").client.config
    assert (config["region"], config["endpoint"]) == ("eu-west-1", s3.endpoint)
    prepare(source, folder := s3.new_folder())
    assert "manifest.json" in s3.names(folder)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (READER, "is refused. The AWS credentials came from env"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "is refused"),
        (dict.fromkeys(READER, ""), "No AWS credentials were found"),
        ({"AWS_PROFILE": "absent"}, "(absent) could not be found"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_any_work(
    s3, source, tmp_path, monkeypatch, variables, said
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in refusal(source, "s3://bucket/refused", f"scratch.uri={tmp_path}/scratch")
    assert said in refusal(source, tmp_path / "out", "scratch.uri=s3://bucket/refused")
    assert not [*tmp_path.rglob("*.part"), *s3.names("s3://bucket/refused")]


def test_keys_that_are_limited_to_a_prefix_can_read_and_write_there(s3, source, tmp_path, monkeypatch):
    s3.upload(source, "s3://bucket/corpus/a.jsonl")
    s3.upload(source, "s3://bucket/other/a.jsonl")
    for name, value in LIMITED.items():
        monkeypatch.setenv(name, value)
    prepare("s3://bucket/corpus", "s3://bucket/tokens")
    copy = Output(s3.download("s3://bucket/tokens", tmp_path / "copy"))
    assert copy.hashes() == prepare(source.parent, tmp_path / "local").hashes()
    assert shardmill("verify", "s3://bucket/tokens").code == 0
    prepare("s3://bucket/corpus/*.jsonl", "s3://bucket/tokens/", "output.format=npy", "output.overwrite=true")
    assert shardmill("verify", "s3://bucket/tokens").code == 0
    prepare("s3://bucket/corpus/**/a.*", tmp_path / "nested")
    for path in ("s3://bucket/other", "s3://bucket/other/*", "s3://bucket/other/a.jsonl"):
        assert "is refused" in (said := refusal(path, tmp_path / "out"))
        assert "AccessDenied" in said
    assert "is refused" in refusal(source, "s3://bucket/other")


def test_a_bucket_that_does_not_exist_is_named(s3, source):
    assert "There is no bucket s3://absent" in refusal(source, "s3://absent/out")


def test_busy_answers_and_cut_connections_are_outlived(s3, monkeypatch):
    monkeypatch.setitem(bucket.RETRIES, "backoff", {"init_backoff": timedelta(milliseconds=1)})
    with running_proxy(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.share = 0.3
        folder = s3.new_folder()
        for data in [contract.LARGE] * 4 + [contract.LARGE[:50_000]] * 20:
            storage.write(f"{folder}/file", data)
            assert bytes(storage.read(f"{folder}/file", 7, 40_000)) == data[7:40_000]
            assert [entry.size for entry in storage.list_files(folder)] == [len(data)]
            storage.delete([f"{folder}/file"])
    assert len(proxy.seen) == 5


@pytest.mark.exhaustive
def test_a_job_outlasts_two_minutes_of_503s_on_the_real_clock(s3, source, tmp_path, monkeypatch):
    folder, busy_until = s3.new_folder(), []

    def next_fault():
        if not busy_until and any(name.endswith(".part") for name in s3.names(folder)):
            busy_until.append(time.monotonic() + 125)
        return "busy" if busy_until and time.monotonic() < busy_until[0] else None

    with running_proxy(s3.port) as proxy:
        proxy.next_fault = next_fault
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        said = prepare(source, folder, "source.block_bytes=9000").result.err
    assert "503 Service Unavailable. Trying again." in said
    copy = Output(s3.download(folder, tmp_path / "copy"))
    assert copy.hashes() == prepare(source, tmp_path / "local", "source.block_bytes=9000").hashes()


def test_a_store_that_stays_away_is_a_clear_error(s3, source, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setitem(bucket.RETRIES, "max_retries", 2)
    monkeypatch.setattr(retries, "TRANSFER_SECONDS", 0)
    monkeypatch.setattr(retries, "TRANSFER_ATTEMPTS", 1)
    with pytest.raises(JobError, match=r"Storage failed at s3://bucket/a: .* after 2 retries"):
        storage.stat("s3://bucket/a")
    result = shardmill(*job_arguments(source, "s3://bucket/out"))
    assert (result.code, "run the same command again" in result.err) == (1, True)

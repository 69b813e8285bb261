"""A tokenizer in a bucket is the one that the same files give on a disk."""

import pytest

from prep.errors import UserError
from prep.recipe import TokenizerSettings
from prep.storage.clouds import connect
from prep.tokenizer.resolve import resolve_tokenizer
from tests.support.jobs import byte_tokenizer
from tests.support.s3 import LIMITED
from tests.support.tokenizer_files import sentencepiece_model, write_files


def resolve(name):
    return resolve_tokenizer(TokenizerSettings(str(name)))


@pytest.fixture
def folders(tmp_path, s3):
    """The same tokenizers on the disk and in the bucket."""
    files = resolve(byte_tokenizer()).files
    others = {
        "tokenizer/mine.JSON": files["tokenizer/tokenizer.json"],
        "tokenizer/chat_template.jinja": b"plain",
        "tokenizer/additional_chat_templates/tool_use.jinja": b"with tools",
        "pieces/spiece.model": sentencepiece_model(),
        "broken/tokenizer.json": b"{",
    }
    bucket = s3.new_folder()
    for path in write_files(tmp_path, files | others).rglob("*.*"):
        s3.upload(path, f"{bucket}/{path.relative_to(tmp_path)}")
    return tmp_path, bucket


def test_every_form_gives_what_it_gives_on_a_disk(folders):
    disk, bucket = folders
    for name in ("tokenizer/", "tokenizer/mine.JSON", "tok256.model", "pieces", "pieces/spiece.model"):
        stored, local = resolve(f"{bucket}/{name}"), resolve(disk / name)
        assert (stored.definition, stored.files) == (local.definition, local.files), name
    assert b"with tools" in resolve(f"{bucket}/tokenizer").files["tokenizer/tokenizer_config.json"]


def test_errors_name_the_bucket_and_the_remedy(folders, s3):
    disk, bucket = folders
    s3.upload(disk / "tokenizer/tokenizer.json", f"{bucket}/output/tokenizer/tokenizer.json")
    for name, message in {
        "": f"name a forgebpe model by its file. Did you mean {bucket}/tok256.model",
        "broken": f"{bucket}/broken/tokenizer.json",
        "output": f"Did you mean {bucket}/output/tokenizer",
        "absent": f"there is no tokenizer at {bucket}/absent. Check the URI",
    }.items():
        with pytest.raises(UserError, match=message):
            resolve(f"{bucket}/{name}")


def test_credentials_may_be_limited_to_its_folder(folders, s3, monkeypatch):
    tokenizer = folders[0] / "tokenizer/tokenizer.json"
    s3.upload(tokenizer, "s3://bucket/corpus/tokenizer.json")
    for name, value in LIMITED.items():
        monkeypatch.setenv(name, value)
    connect.cache_clear()
    try:
        assert resolve("s3://bucket/corpus").definition == resolve(tokenizer).definition
    finally:
        s3.client.delete_object(Bucket="bucket", Key="corpus/tokenizer.json")

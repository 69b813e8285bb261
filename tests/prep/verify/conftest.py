import shutil
from functools import cache

import pytest

from tests.support.jobs import Output, prepare, prose, write_jsonl


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    source = write_jsonl(tmp_path_factory.mktemp("source") / "a.jsonl", prose(40, words=20))
    return cache(
        lambda *settings: prepare(
            source, tmp_path_factory.mktemp("made"), "output.shard_tokens=1000", *settings
        )
    )


@pytest.fixture
def output_of(made, tmp_path):
    """Gives a copy, to do harm to, of the output that some settings make of forty documents."""
    return lambda *settings: Output(shutil.copytree(made(*settings).folder, tmp_path / "copy"))

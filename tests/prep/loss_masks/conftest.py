"""Outputs of the same conversations, shared by these tests."""

from functools import cache

import pytest

from tests.prep.loss_masks.test_formats import SHARD_TOKENS, TALKS, TEXTS
from tests.support.jobs import prepare, write_jsonl
from tests.support.loss_masks import TOKENS, as_chat, write_conversations


@pytest.fixture(scope="package")
def talks(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("talks") / "talks.jsonl", TALKS)


@pytest.fixture(scope="package")
def texts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("texts") / "texts.jsonl", TEXTS)


@pytest.fixture(scope="package")
def chat(talks, tmp_path_factory):
    @cache
    def write(name, *settings):
        common = *as_chat(), TOKENS, f"output.format={name}", f"output.shard_tokens={SHARD_TOKENS}"
        return prepare(talks, tmp_path_factory.mktemp(name), *common, *settings)

    return write


@pytest.fixture(scope="package")
def mixed(talks, texts, tmp_path_factory):
    @cache
    def write(name, *settings):
        sources = [f"mixture.talk.path={talks}", *as_chat("mixture.talk"), f"mixture.web.path={texts}"]
        shares = ["mixture.talk.weight=2", "mixture.web.weight=1", "budget.train_tokens=1500"]
        common = TOKENS, f"output.format={name}", f"output.shard_tokens={SHARD_TOKENS}"
        return prepare("null", tmp_path_factory.mktemp(name), *sources, *shares, *common, *settings)

    return write

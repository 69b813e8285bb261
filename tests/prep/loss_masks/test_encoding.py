"""Conversations in the encoder: those that are too long, and steps that would shift a loss mask."""

import pyarrow as pa
import pytest

from prep.encode.conversations import markup_of
from prep.errors import JobError
from prep.records import LITERAL, TRAINED
from tests.support.forgery import faults
from tests.support.jobs import END, prepare, refusal
from tests.support.loss_masks import (
    TOKENS,
    as_chat,
    as_stored,
    of_conversation,
    stored_documents,
    write_conversations,
)

LIMIT = 12
SIZES = [(2, 2), (2, 3), (2, 4), (2, 5), (2, 20), (7, 5), (8, 5), (20, 1)]
"""Of a prompt and its reply. The template adds six tokens, of which four come before the reply."""
TALKS = [[{"role": "user", "content": "q" * q}, {"role": "assistant", "content": "a" * a}] for q, a in SIZES]
WHOLE = list(map(of_conversation, TALKS))
CUT = "source.transforms.chat.too_long=cut"
BY_FILTER, BY_ROW = [f"source.filter.max_tokens={LIMIT}"], ["pack.mode=best_fit", f"pack.length={LIMIT}"]


@pytest.fixture
def job(tmp_path):
    source = write_conversations(tmp_path / "a.jsonl", TALKS)
    return lambda *settings, run=prepare: run(source, tmp_path / "out", *as_chat(), TOKENS, *settings)


def trains(document):
    return any(is_trained for _, is_trained in document)


@pytest.mark.parametrize(("limit", "reason"), [(BY_FILTER, "too_many_tokens"), (BY_ROW, "longer_than_row")])
def test_a_conversation_that_is_too_long_is_dropped(job, limit, reason):
    output = job(*limit)
    assert sorted(stored_documents(output)) == sorted(WHOLE[:3])
    assert output.manifest["documents"]["dropped"] == {reason: 5}


@pytest.mark.parametrize("limit", [BY_FILTER, BY_ROW])
def test_or_it_is_cut_and_then_dropped_if_nothing_trained_is_left(job, limit, tmp_path):
    output = job(*limit, CUT)
    assert sorted(stored_documents(output)) == sorted(filter(trains, (each[:LIMIT] for each in WHOLE)))
    assert output.manifest["documents"]["dropped"] == {"no_trained_tokens": 2}
    assert "3 conversations were too long" in output.result.err
    assert faults(output.folder) == {}
    assert faults(prepare(output.folder, tmp_path / "remix", "output.format=olmo").folder) == {}


def test_the_end_token_that_olmo_needs_counts_towards_the_limit(job):
    output = job(*BY_FILTER, CUT, "output.format=olmo")
    kept = filter(trains, (each[: LIMIT - 1] for each in WHOLE))
    assert stored_documents(output) == [as_stored(each, "olmo") for each in kept]
    assert output.tokens().count(END) == 5
    assert faults(output.folder) == {}


def test_another_row_length_uses_no_stored_part(job):
    job(*BY_ROW, "scratch.keep=true")
    assert len(stored_documents(job(*BY_ROW, "pack.length=40", "output.overwrite=true"))) == len(TALKS)


def shout(record):
    return record["text"].upper()


def only_reads(record):
    return record["text"] + ""


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (CUT, "nothing limits their length"),
        ("source.normalize.line_ends=true", "source.normalize would change the text"),
        ("source.transforms.again.kind=chat", "would both write the text"),
        (f"source.transforms.loud.kind={__name__}:shout", "line 1: The transform loud changes the text"),
    ],
)
def test_what_would_give_a_wrong_loss_mask_is_refused(job, setting, message):
    assert message in job(setting, run=refusal)


def test_a_later_transform_may_read_the_text(job):
    assert stored_documents(job(f"source.transforms.mine.kind={__name__}:only_reads")) == WHOLE


@pytest.mark.parametrize("ranges", [None, [0], [2, 1], [0, 4], [-1, 1], [0, 2, 1, 3]])
def test_ranges_that_do_not_fit_the_text_never_reach_an_engine(ranges):
    texts = pa.array(["abc", "def"], pa.large_string())
    with pytest.raises(JobError, match="does not hold sorted ranges"):
        markup_of(pa.table({"text": texts, LITERAL: [[0, 3], []], TRAINED: [ranges, [1, 2]]}))

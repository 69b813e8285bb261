"""`Windows` gives labels for an output with loss masks."""

import pickle

import pytest

import prep
from tests.prep.loss_masks.test_formats import BEST_FIT, HEAD, LENGTH, TEXTS
from tests.support.jobs import byte_tokens, prepare
from tests.support.loss_masks import FORMATS, TOKENS, is_conversation, stored_documents, stored_rows

torch = pytest.importorskip("torch")

SIZES = {"length": 37, "batch_size": 3}


def rows_of(windows, key):
    return [row for batch in windows for row in batch[key].tolist()]


def in_windows(values, length=SIZES["length"]):
    return [values[at : at + length] for at in range(0, len(values) - length + 1, length)]


def labels_of(documents):
    return [id_ if is_trained else -100 for document in documents for id_, is_trained in document]


@pytest.mark.parametrize("name", FORMATS)
def test_labels_are_the_ids_where_there_is_loss(mixed, name):
    output = mixed(name, *HEAD)
    windows = pickle.loads(pickle.dumps(prep.Windows(output.folder, seed=None, **SIZES)))
    assert (list(windows[0]), windows[0]["labels"].dtype) == (["input_ids", "labels"], torch.int64)
    assert rows_of(windows, "input_ids") == in_windows(output.tokens())
    assert rows_of(windows, "labels") == in_windows(labels_of(stored_documents(output)))


@pytest.mark.parametrize("settings", [("olmo", *HEAD), ("parquet", *BEST_FIT)])
def test_one_source_has_its_own_labels(mixed, settings):
    output = mixed(*settings)
    windows = prep.Windows(output.folder, seed=None, source="talk", **SIZES)
    assert rows_of(windows, "labels") == in_windows(
        labels_of(filter(is_conversation, stored_documents(output)))
    )


def test_with_boundaries_no_document_predicts_the_next(mixed):
    folder = mixed("trl", *HEAD).folder
    plain, apart = (prep.Windows(folder, labels=True, boundaries=each, **SIZES) for each in (False, True))
    for before, after in zip(plain, apart, strict=True):
        assert after["labels"].equal(before["labels"].masked_fill(after["position_ids"] == 0, -100))
    with pytest.warns(UserWarning, match="would train on the prompts"):
        assert prep.Windows(folder, boundaries=True, **SIZES)[0]["labels"].equal(apart[0]["labels"])


def test_padded_rows_are_windows_that_cut_no_conversation(chat):
    output = chat("parquet", *BEST_FIT)
    windows = prep.Windows(
        output.folder, length=LENGTH, batch_size=4, seed=None, boundaries=True, labels=True
    )
    rows = stored_rows(output)
    assert rows_of(windows, "labels") == [(labels_of(row) + [-100] * LENGTH)[:LENGTH] for row in rows]
    positions = [[at for each in (*row, range(LENGTH)) for at in range(len(each))][:LENGTH] for row in rows]
    assert rows_of(windows, "position_ids") == positions
    with pytest.raises(prep.UserError, match="padding"):
        prep.Windows(output.folder, labels=False, **SIZES)


def test_plain_text_gets_labels_if_a_later_output_has_loss_masks_and_the_run_resumes(chat, texts, tmp_path):
    plain, talk = prepare(texts, tmp_path, TOKENS).folder, chat("olmo", *HEAD)
    both = prep.Windows([plain, talk.folder], seed=None, **SIZES)
    expected = in_windows(byte_tokens(TEXTS)) + in_windows(labels_of(stored_documents(talk)))
    assert rows_of(both, "labels") == expected
    alone = prep.Windows(plain, seed=None, **SIZES)
    assert isinstance(alone[0], torch.Tensor)
    for state, steps in (alone.state_dict(2), 2), (both.state_dict(len(both) - 2), len(both) - 2):
        resumed = prep.Windows([plain, talk.folder], seed=None, state=state, **SIZES)
        assert rows_of(resumed, "labels") == expected[steps * SIZES["batch_size"] :]


def test_a_state_is_refused_for_the_same_ids_with_other_loss_masks(chat):
    state = prep.Windows(chat("olmo", *HEAD).folder, **SIZES).state_dict(1)
    other = chat("olmo", *HEAD, "source.transforms.chat.train_on=last")
    assert other.tokens() == chat("olmo", *HEAD).tokens()
    with pytest.raises(prep.UserError, match="other tokens"):
        prep.Windows(other.folder, state=state, **SIZES)


def test_the_ids_alone_must_be_asked_for(chat):
    folder = chat("trl").folder
    assert prep.Windows(folder, labels=False, **SIZES)[0].equal(prep.Windows(folder, **SIZES)[0]["input_ids"])

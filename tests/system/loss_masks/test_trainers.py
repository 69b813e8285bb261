"""Outputs with loss masks, in the hands of TRL's `SFTTrainer` and of OLMo-core's reader."""

import pytest

from tests.prep.loss_masks.test_formats import BEST_FIT, DOCUMENTS, HEAD, LENGTH, TALKS
from tests.support.jobs import END
from tests.support.loss_masks import as_stored, stored_documents
from tests.support.trainers import ask_trainers

TAGGED = (
    "{% for message in messages %}<|{{ message.role }}|>{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
"""The same template, with the tags from which transformers makes its loss mask."""
OURS = {"parquet": ("parquet",), "trl": ("trl",), "trl, packed": ("trl", *BEST_FIT)}
OWN_PREPARATION = {
    "unpacked": {"assistant_only_loss": True},
    "packed": {"assistant_only_loss": True, "packing": True, "max_length": LENGTH},
    "prompts too": {},
}
ENDS_TURNS = "tokenizer.eos='<|end|>'", "tokenizer.bos='<|user|>'", "tokenizer.frame=both"


@pytest.fixture(scope="module")
def theirs(chat, mixed, tmp_path_factory):
    def call(function, output, *arguments):
        return [function, str(output.folder), str(tmp_path_factory.mktemp("work")), *arguments]

    calls = {case: call("trl_loss", chat(*OURS[case]), {"max_length": None}) for case in OURS}
    for case, changes in OWN_PREPARATION.items():
        calls[case] = call("trl_loss", chat("trl"), changes, TALKS, TAGGED)
    by_eos, by_bos = {"eos_token_id": END}, chat("olmo", *ENDS_TURNS)
    frame = by_bos.manifest["tokenizer"]
    calls |= {
        "olmo": call("olmo_conversations", chat("olmo", *HEAD), by_eos, {}),
        "olmo, table": call("olmo_conversations", chat("olmo", *HEAD), by_eos, {"use_array_if_local": False}),
        "olmo, mixed": call("olmo_conversations", mixed("olmo", *HEAD), by_eos, {}),
        "olmo, bos": call(
            "olmo_conversations",
            by_bos,
            {"eos_token_id": frame["after"][0], "bos_token_id": frame["before"][0]},
            {},
        ),
    }
    return ask_trainers(calls, tmp_path_factory.mktemp("theirs"))


@pytest.mark.parametrize(
    ("ours", "own"), [("parquet", "unpacked"), ("trl", "unpacked"), ("trl, packed", "packed")]
)
def test_trl_gives_the_loss_of_its_own_preparation(theirs, ours, own):
    replies = sorted(id_ for document in DOCUMENTS for id_, is_trained in document if is_trained)
    assert theirs[ours]["labels"] == theirs[own]["labels"] == replies
    assert theirs[ours]["rows"] == theirs[own]["rows"]
    assert (theirs[ours]["rows"] < len(TALKS)) == (own == "packed")
    assert theirs[ours]["loss"] == pytest.approx(theirs[own]["loss"], abs=1e-5)
    assert theirs[ours]["loss"] != pytest.approx(theirs["prompts too"]["loss"], abs=1e-2)


def as_documents(found):
    return [tuple(map(tuple, each)) for each in found]


@pytest.mark.parametrize("case", ["olmo", "olmo, table"])
def test_olmo_core_finds_the_train_conversations_and_their_loss_masks(chat, theirs, case):
    held_out = len(stored_documents(chat("olmo", *HEAD), "val"))
    assert as_documents(theirs[case]) == sorted(as_stored(each, "olmo") for each in DOCUMENTS[held_out:])


def test_olmo_core_finds_them_among_plain_text(mixed, theirs):
    """If the budget had cut a text, OLMo-core would join it to what follows."""
    assert as_documents(theirs["olmo, mixed"]) == sorted(stored_documents(mixed("olmo", *HEAD)))


def test_olmo_core_finds_them_by_eos_and_bos_where_eos_ends_each_turn(chat, theirs):
    assert as_documents(theirs["olmo, bos"]) == sorted(stored_documents(chat("olmo", *ENDS_TURNS)))
    assert len(theirs["olmo, bos"]) == len(TALKS)

"""Outputs with loss masks, and another tool's shards with them, as a source or in `after`."""

import gzip

import numpy as np
import pytest

from tests.prep.loss_masks.test_formats import BEST_FIT, DOCUMENTS, HEAD, TALKS, TEXTS
from tests.support.jobs import END, prepare, prose, refusal
from tests.support.loss_masks import (
    FORMATS,
    ROLES,
    TEMPLATE,
    TOKENS,
    as_chat,
    as_stored,
    is_conversation,
    of_text,
    stored_documents,
    write_conversations,
)

pytestmark = pytest.mark.slow

TRL = "output.format=trl"
ENDED = [as_stored(each, "olmo") for each in DOCUMENTS]


@pytest.mark.parametrize("name", FORMATS)
def test_a_remix_keeps_the_loss_masks(chat, tmp_path, name):
    output = prepare(chat(name, *HEAD).folder, tmp_path, TRL, "source.split=all")
    assert stored_documents(output) == (ENDED if name == "olmo" else DOCUMENTS)


def test_a_remix_writes_the_files_that_the_conversations_would_give(chat, tmp_path):
    direct = chat("olmo", *HEAD)
    settings = "output.format=olmo", "output.shard_tokens=600", "source.split=all", *HEAD
    remixed = prepare(chat("parquet", *BEST_FIT).folder, tmp_path, *settings)
    ours, theirs = (
        [file for file in each.manifest["files"] if "_0" in file["name"] or "index" in file["name"]]
        for each in (remixed, direct)
    )
    assert ours == theirs


def test_only_the_plain_text_of_a_mixture_gets_a_new_frame(mixed, tmp_path):
    source = mixed("megatron_bridge", *BEST_FIT)
    output = prepare(source.folder, tmp_path, TRL, "tokenizer.frame=bos")
    talks = list(filter(is_conversation, documents := stored_documents(output)))
    texts = [each for each in documents if not is_conversation(each)]
    assert talks == DOCUMENTS[: source.manifest["sources"]["talk"]["documents"]["kept"]]
    assert texts == [((END, True), *of_text(text)[:-1]) for text in TEXTS[: len(texts)]] != []
    assert output.manifest["documents"]["dropped"] == {"cut_document": 1}


def test_outputs_with_and_without_loss_masks_are_one_source(chat, texts, tmp_path):
    plain = prepare(texts, tmp_path / "plain", TOKENS)
    both = prepare(f"[{plain.folder},{chat('trl').folder}]", tmp_path / "both", TRL, "dedup.mode=exact")
    assert stored_documents(both) == [*map(of_text, TEXTS), *DOCUMENTS]
    with_text = prepare(texts, tmp_path / "text", "output.format=text_jsonl")
    later = prepare(both.folder, tmp_path / "later", TRL, f"after=[{with_text.folder}]")
    assert stored_documents(later) == DOCUMENTS


def test_a_remixed_conversation_is_a_copy_of_the_same_one_rendered_anew(chat, talks, tmp_path):
    more = write_conversations(tmp_path / "more.jsonl", [*TALKS, TALKS[0][:2] * 5])
    sources = f"mixture.old.path={chat('trl').folder}", f"mixture.new.path={more}", *as_chat("mixture.new")
    shares = f"mixture.old.weight={sum(map(len, DOCUMENTS))}", "mixture.new.weight=2"
    budget = f"budget.tokens={sum(map(len, DOCUMENTS)) + 2}"
    output = prepare("null", tmp_path / "out", *sources, *shares, budget, TRL, "dedup.mode=exact")
    assert output.manifest["sources"]["new"]["documents"]["dropped"] == {"duplicate": len(TALKS)}


def test_a_remixed_conversation_with_its_loss_elsewhere_is_no_copy(chat, tmp_path):
    sources = f"[{chat('trl').folder},{chat('trl', 'source.transforms.chat.train_on=last').folder}]"
    output = prepare(sources, tmp_path, TRL, "dedup.mode=exact")
    assert output.manifest["documents"]["dropped"] == {"duplicate": sum(len(each) == 2 for each in TALKS)}


def test_a_remixed_conversation_that_fits_no_row_is_dropped_and_counted(chat, tmp_path):
    output = prepare(chat("trl").folder, tmp_path, TRL, "pack.mode=best_fit", "pack.length=50")
    fitting = [each for each in DOCUMENTS if len(each) <= 50]
    assert sorted(stored_documents(output)) == sorted(fitting)
    assert output.manifest["documents"]["dropped"] == {"longer_than_row": len(DOCUMENTS) - len(fitting)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((), "output.format=raw cannot carry"),
        ((TRL, "source.decode=true"), "would lose their loss masks"),
        ((TRL, "source.transforms=[pii]"), "prepare the conversations again from their messages"),
        ((TRL, "pack.mode=concat"), "would cut replies off"),
    ],
)
def test_a_remix_that_would_lose_them_is_refused(chat, tmp_path, settings, cause):
    assert cause in refusal(chat("trl").folder, tmp_path, *settings)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("olmo", "trl"), ("trl", "olmo"), pytest.param("parquet", "parquet", marks=pytest.mark.exhaustive)],
)
def test_after_knows_a_conversation_in_any_format(chat, earlier, later):
    first = chat(earlier, "budget.tokens=500")
    used = first.manifest["documents"]["kept"]
    second = chat(later, f"after=[{first.folder}]")
    assert stored_documents(second) == [as_stored(each, later) for each in DOCUMENTS[used:]]
    assert second.manifest["documents"]["dropped"] == {"used_before": used}


CUT = "source.transforms.chat.too_long=cut"


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (("trl", CUT, "pack.mode=best_fit", "pack.length=30"), ("trl",)),
        (("trl",), ("olmo", CUT, "source.filter.max_tokens=30")),
        pytest.param(
            ("olmo", CUT, "source.filter.max_tokens=30"),
            ("trl", CUT, "source.filter.max_tokens=40"),
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_after_knows_a_conversation_that_either_job_cuts(chat, earlier, later):
    first = chat(*earlier, "budget.tokens=500")
    second = chat(*later, f"after=[{first.folder}]")
    assert sorted(row["row"] for each in (first, second) for row in each.index()) == list(range(len(TALKS)))


def test_after_refuses_conversations_that_it_could_not_recognise(chat, talks, tmp_path):
    settings = *as_chat(), TOKENS, TRL, "tokenizer.pad='<pad>'", f"after=[{chat('trl').folder}]"
    assert "knows a conversation by its ids" in refusal(talks, tmp_path, *settings)


MINHASH = TRL, "dedup.mode=minhash"
SYSTEM_IN_PROMPT = TEMPLATE.replace("{{ message.role }}", "{{ message.role | replace('system', 'user') }}")


def instructed(folder, numbers, change=str, template=TEMPLATE):
    """Return the arguments of a job whose short conversations follow one long system prompt."""
    system, said = {"role": "system", "content": " ".join(prose(20, seed=9))}, prose(60, seed=1, words=30)
    talks = [
        [
            system,
            *({"role": role, "content": change(said[4 * n + at])} for at, role in enumerate([*ROLES] * 2)),
        ]
        for n in numbers
    ]
    path = write_conversations(folder.with_suffix(".jsonl"), talks)
    return path, folder, *as_chat(template=template), TOKENS, TRL


def test_minhash_compares_only_the_messages_of_stored_conversations(tmp_path):
    first = prepare(*instructed(tmp_path / "first", range(8))).folder
    near = instructed(tmp_path / "near", range(5, 10), str.upper)
    both = prepare(f"[{first},{prepare(*near).folder}]", tmp_path / "both", *MINHASH)
    assert both.manifest["documents"] == {"read": 13, "kept": 10, "dropped": {"near_duplicate": 3}}
    later = prepare(near[0], tmp_path / "later", *near[2:], *MINHASH, f"after=[{first}]")
    assert later.manifest["documents"] == {"read": 5, "kept": 2, "dropped": {"used_before": 3}}


def test_minhash_says_so_where_a_stored_system_prompt_looks_like_a_prompt(tmp_path):
    talks, first, *settings = instructed(tmp_path / "first", range(2), template=SYSTEM_IN_PROMPT)
    prepare(talks, first, *settings)
    assert "writes the system prompt among the prompts" in refusal(first, tmp_path / "remix", *MINHASH)
    more = instructed(tmp_path / "more", range(3), template=SYSTEM_IN_PROMPT)
    later = prepare(*more, *MINHASH, f"after=[{first}]")
    assert "MinHash may miss near-copies" in later.result.err
    assert later.manifest["documents"]["dropped"] == {"used_before": 2}


FOREIGN = "source.format=olmo", TOKENS, TRL


def write_as_open_instruct(folder, cut, loss_mask_name="labels_mask_part_{}.npy"):
    """Two shards, which meet at the token `cut`. Their tables have only each document's start and end."""
    folder.mkdir()
    pairs, ends = (
        np.array([pair for each in ENDED for pair in each]),
        np.cumsum([len(each) for each in ENDED]),
    )
    for number, (low, high) in enumerate([(0, cut), (cut, len(pairs))]):
        pairs[low:high, 0].astype(np.uint16).tofile(folder / f"token_ids_part_{number:04}.npy")
        pairs[low:high, 1].astype(np.bool_).tofile(folder / loss_mask_name.format(f"{number:04}"))
        bounds = np.unique(np.clip([0, *ends], low, high)) - low
        lines = "".join(f"{bounds[at]},{bounds[at + 1]}\n" for at in range(len(bounds) - 1))
        (folder / f"token_ids_part_{number:04}.csv.gz").write_bytes(gzip.compress(lines.encode()))
    return folder


@pytest.mark.parametrize(
    ("pattern", "name"), [("", "labels_mask_{}.npy"), ("token_ids_*.npy", "labels_mask_part_{}.npy")]
)
def test_another_tools_loss_masks_are_read_with_its_shards(tmp_path, pattern, name):
    folder = write_as_open_instruct(tmp_path / "theirs", sum(map(len, ENDED[:9])), name)
    assert stored_documents(prepare(folder / pattern, tmp_path / "out", *FOREIGN)) == ENDED


def test_a_conversation_that_another_tool_has_cut_is_dropped_and_counted(tmp_path):
    folder = write_as_open_instruct(tmp_path / "theirs", sum(map(len, ENDED[:9])) + 5)
    output = prepare(folder, tmp_path / "out", *FOREIGN)
    assert stored_documents(output) == ENDED[:9] + ENDED[10:]
    assert output.manifest["documents"]["dropped"] == {"cut_document": 2}


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("labels_mask_part_0001.npy", lambda path: path.unlink(), "has no file of loss masks"),
        (
            "labels_mask_part_0001.npy",
            lambda path: path.write_bytes(path.read_bytes() * 2),
            "is not a loss mask",
        ),
        ("labels_mask_part_0001.npy", lambda path: path.write_bytes(b"\2" * path.stat().st_size), "0 or 1"),
        ("token_ids_part_0001.npy", lambda path: path.unlink(), "no shard is named like it"),
        ("token_ids_part_0001.csv.gz", lambda path: path.unlink(), "put the .csv.gz"),
    ],
)
def test_another_tools_loss_masks_that_do_not_fit_are_refused(tmp_path, name, damage, cause):
    damage((folder := write_as_open_instruct(tmp_path / "theirs", len(ENDED[0]))) / name)
    assert cause in refusal(folder, tmp_path / "out", *FOREIGN)

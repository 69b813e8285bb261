"""Each format against the code of the trainer that reads it: shard by shard, and as a whole folder."""

import json
from typing import NamedTuple

import pytest

import prep
from prep.formats.datatrove import metric_count
from tests.prep.formats.test_contract import (
    BOTH,
    CONTRACTS,
    DOCUMENTS,
    TOKENS,
    VAL_TOKENS,
    documents_in,
    shards_of,
)
from tests.support.jobs import END, byte_tokens, prepare, prose, write_jsonl
from tests.support.material import GPT2
from tests.support.trainers import ask_trainers

READ_BY_TRAINER = [(name, dtype) for name in CONTRACTS for dtype in CONTRACTS[name].read_by_trainer]

COUNTS = [
    round(base * 10.0**power) for base in (1, 1.235, 1.245, 4.2, 9.994, 9.995, 9.999) for power in range(16)
]


class Opening(NamedTuple):
    """A job, and the function of real_readers.py that opens its folder, with changes to its config."""

    reader: str
    settings: list[str]
    changes: tuple[dict, ...] = ()


TEXTS = prose(21, words=15)
TEXTS[4] = "Longer than TRL's default. " * 45
TRAIN = [text for number, text in enumerate(TEXTS) if number % 5]
COMMON = ["split.mode=every_nth", "split.every=5", "output.shard_tokens=2000"]
IN_FOLDERS = "output.name={split}/{number}"
OLMO = ["output.format=olmo", f"tokenizer.name={GPT2}", "tokenizer.engine=reference"]
TRL, UNCUT = "output.format=trl", ({"max_length": None},)
BEST_FIT, LONG_ROWS = ["pack.mode=best_fit", "pack.length=256"], ["pack.mode=best_fit", "pack.length=1500"]
OPENINGS = {
    "llm.c": Opening("llmc_folder", ["output.format=llmc"]),
    "megatron": Opening("megatron_folder", ["output.format=megatron"]),
    "nanotron": Opening("nanotron_folder", ["output.format=datatrove"]),
    "nanotron, remedied": Opening("nanotron_folder", ["output.format=datatrove", IN_FOLDERS]),
    "nanotron, val below": Opening("nanotron_folder", ["output.format=datatrove", "output.val_name=val/0"]),
    "olmo": Opening("olmo_folder", OLMO, ({}, {})),
    "olmo, no bos": Opening("olmo_folder", OLMO, ({"bos_token_id": None}, {})),
    "olmo, both": Opening("olmo_folder", [*OLMO, "tokenizer.frame=both"], ({}, {})),
    "olmo, both, no bos": Opening(
        "olmo_folder", [*OLMO, "tokenizer.frame=both"], ({"bos_token_id": None}, {})
    ),
    "olmo, wide": Opening("olmo_folder", [*OLMO, "tokenizer.frame=both", "output.dtype=uint32"], ({}, {})),
    "olmo, wide, remedied": Opening(
        "olmo_folder", [*OLMO, "tokenizer.frame=both", "output.dtype=uint32"], ({}, {"dtype": "uint32"})
    ),
    "litdata": Opening("litdata_folder", ["output.format=litdata"]),
    "litdata, concat": Opening(
        "litdata_folder", ["output.format=litdata", "pack.mode=concat", "pack.length=64"]
    ),
    "trl": Opening("trl_folder", [TRL], ({},)),
    "trl, uncut": Opening("trl_folder", [TRL], UNCUT),
    "trl, concat": Opening("trl_folder", [TRL, "pack.mode=concat", "pack.length=256"], ({},)),
    "trl, best_fit": Opening("trl_folder", [TRL, *BEST_FIT, IN_FOLDERS], ({},)),
    "trl, long rows": Opening("trl_folder", [TRL, *LONG_ROWS], ({},)),
    "trl, long rows, uncut": Opening("trl_folder", [TRL, *LONG_ROWS], UNCUT),
    "trl, parquet": Opening("trl_folder", ["output.format=parquet", "output.trainer=trl", *BEST_FIT], ({},)),
    "trl, a word": Opening("trl_folder", [TRL, *BEST_FIT, "output.name=training/{split}"], ({},)),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    source = write_jsonl(tmp_path_factory.mktemp("texts") / "a.jsonl", TEXTS)
    return {
        case: prepare(source, tmp_path_factory.mktemp("opened"), *COMMON, *opening.settings)
        for case, opening in OPENINGS.items()
    }


@pytest.fixture(scope="module")
def theirs(written, outputs, tmp_path_factory):
    """What the trainers' libraries read and write."""
    folder = tmp_path_factory.mktemp("theirs")
    calls = {
        "counts": ["humanized", COUNTS],
        "datatrove": ["write_with_datatrove", str(folder), GPT2, DOCUMENTS],
        **{
            dtype: ["write_with_megatron", str(folder / dtype), dtype, documents_in(TOKENS[:VAL_TOKENS])]
            for dtype in ("uint16", "int32")
        },
        **{
            ("litdata", dtype): [
                "write_with_litdata",
                str(tmp_path_factory.mktemp("chunks")),
                dtype,
                TOKENS[:VAL_TOKENS],
            ]
            for dtype in BOTH
        },
    }
    for name, dtype in READ_BY_TRAINER:
        output = written(name, dtype)
        calls |= {
            (name, dtype, shard): [name, str(output.folder / shard), dtype] for shard in shards_of(output)
        }
    for case, (reader, settings, changes) in OPENINGS.items():
        work_dir = [str(tmp_path_factory.mktemp("work"))] if changes else []
        is_moved = reader == "nanotron_folder" and IN_FOLDERS in settings
        opened = outputs[case].folder / "train" if is_moved else outputs[case].folder
        calls[case] = [reader, str(opened), *work_dir, *changes]
    return ask_trainers(calls, folder) | {"folder": folder}


@pytest.mark.parametrize(("name", "dtype"), READ_BY_TRAINER)
def test_the_trainers_own_reader_gives_the_documents(written, theirs, name, dtype):
    read = [theirs[name, dtype, shard] for shard in shards_of(written(name, dtype))]
    assert [token for shard in read for token in shard["tokens"]] == TOKENS
    if CONTRACTS[name].whole_documents:
        expected = documents_in(TOKENS[:VAL_TOKENS]) + documents_in(TOKENS[VAL_TOKENS:])
        assert [document for shard in read for document in shard["documents"]] == expected


def test_what_datatrove_and_megatron_write_is_read_as_a_source(theirs, tmp_path):
    job = "source.format=datatrove", f"source.tokenizer={GPT2}", "source.decode=true"
    assert prepare(theirs["folder"] / "*.ds", tmp_path / "datatrove", *job).documents() == DOCUMENTS
    for dtype in ("uint16", "int32"):
        output = prepare(theirs["folder"] / f"{dtype}.bin", tmp_path / dtype, "source.format=megatron")
        whole = [each for each in documents_in(TOKENS[:VAL_TOKENS]) if each[-1] == END]
        assert documents_in(output.tokens()) == whole


def test_datatrove_itself_writes_the_same_bytes(source, theirs, tmp_path):
    prepare(
        source, tmp_path, "output.format=datatrove", f"tokenizer.name={GPT2}", "tokenizer.engine=reference"
    )
    for suffix in CONTRACTS["datatrove"].suffixes:
        expected = (theirs["folder"] / f"00000_unshuffled{suffix}").read_bytes()
        assert (tmp_path / f"train_000{suffix}").read_bytes() == expected


@pytest.mark.parametrize("dtype", BOTH)
def test_litdata_itself_writes_the_same_chunk_and_listing(written, theirs, dtype):
    folder, (expected, chunk) = written("litdata", dtype).folder / "val", theirs["litdata", dtype]
    listing = json.loads((folder / "index.json").read_text())
    assert (folder / "val_000.bin").read_bytes().hex() == chunk
    assert listing["chunks"] == [expected["chunks"][0] | {"filename": "val_000.bin"}]
    assert listing["config"].items() <= expected["config"].items()


def test_litdata_reads_train_alone_and_loses_only_the_tails_of_unpacked_chunks(outputs, theirs):
    def blocks(tokens):
        return [tokens[at : at + 64] for at in range(0, len(tokens) - 63, 64)]

    shards = map(outputs["litdata"].shard, outputs["litdata"].names("train"))
    assert theirs["litdata"] == sorted(block for shard in shards for block in blocks(shard))
    assert theirs["litdata, concat"] == sorted(blocks(byte_tokens(TRAIN))) != theirs["litdata"]


def test_counts_are_rounded_as_datatrove_rounds_them(theirs):
    assert [metric_count(count) for count in COUNTS] == theirs["counts"]


@pytest.mark.parametrize(("dtype", "their_dtype"), [("uint16", "uint16"), ("uint32", "int32")])
def test_megatron_itself_writes_the_same_bytes(written, theirs, dtype, their_dtype):
    for suffix in CONTRACTS["megatron"].suffixes:
        expected = (theirs["folder"] / f"{their_dtype}{suffix}").read_bytes()
        assert (written("megatron", dtype).folder / f"val_000{suffix}").read_bytes() == expected


def warnings_of(output):
    return [line for line in output.result.err.splitlines() if line.startswith("Warning")]


def test_a_pattern_gives_the_train_shards_of_llmc_in_order(theirs):
    epoch = byte_tokens(TRAIN)[: len(byte_tokens(TRAIN)) // 2 * 2]  # A row takes two tokens.
    assert theirs["llm.c"][: len(epoch) + 9] == epoch + epoch[:9]


def test_megatron_blends_the_train_shards(outputs, theirs):
    """It shuffles, and the last EOS of each shard is only a label."""
    shards = len(outputs["megatron"].names("train"))
    assert shards > 1
    assert sorted(theirs["megatron"] + [END] * shards) == sorted(byte_tokens(TRAIN))


def test_nanotron_trains_on_validation_unless_each_split_has_a_folder(outputs, theirs):
    output = outputs["nanotron"]
    assert theirs["nanotron"] == output.tokens() + output.tokens("val")
    assert "output.name='{split}/{number}'" in output.result.err
    for case in ("nanotron, remedied", "nanotron, val below"):
        assert theirs[case] == byte_tokens(TRAIN)
        assert "validation" not in outputs[case].result.err


def test_olmo_core_with_its_gpt2_config_finds_the_documents_after_either_remedy(outputs, theirs):
    assert len(theirs["olmo"]) == len(outputs["olmo"].names("train")) < len(TRAIN)
    assert "Set bos_token_id=None in that config, or tokenizer.frame=both" in outputs["olmo"].result.err
    assert warnings_of(outputs["olmo, both"]) == []
    for case in ("olmo, no bos", "olmo, both"):
        assert theirs[case] == sorted(ids.tolist() for ids in prep.open(outputs[case].folder).documents())
        assert len(theirs[case]) == len(TRAIN)


def test_olmo_core_without_a_bos_id_takes_each_bos_for_a_document(theirs):
    assert theirs["olmo, both, no bos"].count([50256]) == len(TRAIN)


def test_olmo_core_must_be_told_of_a_forced_width(outputs, theirs):
    assert theirs["olmo, wide"] != theirs["olmo, both"] == theirs["olmo, wide, remedied"]
    assert "dtype=uint32 in its data set's config" in outputs["olmo, wide"].result.err


def pieces_of(output):
    """The documents of the train rows, as the source gives them. One of a single token has no loss."""
    pieces, length = [], output.manifest["row_length"] or 10**6
    is_concat = output.manifest["recipe"]["pack"]["mode"] == "concat"
    rest = len(byte_tokens(TRAIN)) // length * length if is_concat else None
    for ids in documents_in(byte_tokens(TRAIN)[:rest]):
        while ids:
            room = length - sum(map(len, pieces)) % length if is_concat else length
            pieces, ids = [*pieces, ids[:room]], ids[room:]
    return sorted(piece for piece in pieces if len(piece) > 1)


@pytest.mark.parametrize("case", ["trl, uncut", "trl, concat", "trl, best_fit", "trl, long rows, uncut"])
def test_trl_trains_on_each_document_apart_from_the_others(outputs, theirs, case):
    found = theirs[case]
    assert (list(found["splits"]), found["steps"]) == (["train", "validation"], 1)
    assert sorted(found["documents"]) == pieces_of(outputs[case])
    assert found["loss_error"] < 1e-4
    assert (found["joined_loss_error"] > 1e-3) == bool(outputs[case].manifest["row_length"])
    assert bool(warnings_of(outputs[case])) == ("uncut" in case)


def test_trl_cuts_long_rows_by_default(outputs, theirs):
    assert max(map(len, theirs["trl"]["documents"])) == 1024 < len(TEXTS[4])
    assert "error" in theirs["trl, long rows"]
    assert all("max_length=None" in outputs[case].result.err for case in ("trl", "trl, long rows"))


def test_trl_loses_the_boundaries_of_padded_rows(outputs, theirs):
    found = theirs["trl, parquet"]
    assert len(found["documents"]) == found["splits"]["train"] < len(pieces_of(outputs["trl, parquet"]))
    assert "Set output.format=trl" in outputs["trl, parquet"].result.err


def test_a_name_with_the_word_train_puts_validation_into_train(outputs, theirs):
    assert theirs["trl, a word"]["splits"] == {"train": sum(theirs["trl, best_fit"]["splits"].values())}
    assert "would put training/validation_000.parquet in train." in outputs["trl, a word"].result.err

"""A tokenizer that the kernel does not know in full goes to the reference, with the reason."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from prep.errors import JobError, UserError
from prep.tokenizer import load
from prep.tokenizer.engine import Mismatch
from prep.tokenizer.kernel.splitting import splitter
from prep.tokenizer.kernel.tables import load_tables
from prep.tokenizer.load import EnginePlan, load_engine, prepare_engine
from prep.tokenizer.pipeline import Unrecognised
from prep.tokenizer.reference import ReferenceEngine
from tests.prep.tokenizer.kernel.engines import Engines, as_texts, by_document
from tests.prep.tokenizer.kernel.toys import (
    PIECE_SHAPES,
    SHAPES,
    as_definition,
    metaspace,
    regex_shapes,
    split,
    toy,
    toy_json,
)
from tests.support.material import ROOT

DOCUMENTS = ["The miller's 1234 sacks.", "", " \u98a8\u8eca\n"]
NO_ADDED = {"added_tokens": []}
CHANGES = {
    "cannot run its split pattern": ("llama3", {"pre_tokenizer": split(r"(\w)\1*")}, {}),
    "splits text with UnicodeScripts": ("llama2", {"pre_tokenizer": {"type": "UnicodeScripts"}}, {}),
    "continuing_subword_prefix": ("gpt1", {}, {"continuing_subword_prefix": "##", "merges": []}),
    "no token for some bytes at the end": (
        "gpt2",
        {},
        {"end_of_word_suffix": "</w>", "ignore_merges": False},
    ),
    "ignore_merges": ("falcon", {}, {"ignore_merges": True}),
    "no rule for Unigram": ("t5", {"pre_tokenizer": metaspace("always")}, {}),
    "no rule for WordPiece": ("bert", {"pre_tokenizer": {"type": "Whitespace"}}, {}),
    "no token for a space": ("t5", NO_ADDED, {"vocab": [["<unk>", 0]], "unk_id": 0}),
    "like other text": ("t5", NO_ADDED, {"vocab": [["<unk>", 0], ["\u2581", 0], ["<unk>s", 0]], "unk_id": 0}),
    "not logarithms": ("t5", NO_ADDED, {"vocab": [["<unk>", 30], ["\u2581", 30]], "unk_id": 0}),
    "Its model is WordLevel": ("bert", {}, {"type": "WordLevel"}),
}


def assert_goes_to_the_reference(definition, reason):
    plan = prepare_engine(definition, "auto")
    assert plan.name == "reference"
    assert reason in plan.reason
    with pytest.raises(Unrecognised) as recalled:
        load_tables(definition)
    assert str(recalled.value) == plan.reason
    encoded = load_engine(definition, plan).encode(as_texts(DOCUMENTS), control=True)
    expected = Tokenizer.from_buffer(definition.data).encode_batch(DOCUMENTS, add_special_tokens=False)
    assert by_document(encoded) == [each.ids for each in expected]
    assert encoded.reference_bytes == len("".join(DOCUMENTS).encode())


@pytest.mark.parametrize("reason", CHANGES)
def test_one_unknown_step_or_option_is_enough(reason):
    shape, steps, options = CHANGES[reason]
    stated = toy_json(shape, 0) | steps
    assert_goes_to_the_reference(as_definition(stated | {"model": stated["model"] | options}), reason)


@pytest.mark.parametrize("choice", ["auto", "reference"])
def test_a_vocabulary_that_lacks_a_merged_token_is_refused_before_any_worker_loads_it(choice):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}  # The library panics.
    with pytest.raises(UserError, match=r"tokenizer\.json is not valid.*each merge"):
        prepare_engine(as_definition({"model": model}), choice)


def test_a_document_that_the_reference_refuses_is_quoted():
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "<unk>"}
    with pytest.raises(
        UserError, match="tokenizers cannot encode the document of 5 bytes that begins 'quern'"
    ):
        load_engine(as_definition({"model": model}), EnginePlan("reference")).encode(as_texts(["a", "quern"]))


@pytest.mark.parametrize("shape", [*SHAPES, *PIECE_SHAPES])
def test_each_known_shape_passes_the_probes(shape):
    assert prepare_engine(toy(shape, 0), "auto") == EnginePlan("kernel")


@pytest.mark.parametrize("shape", regex_shapes())
def test_a_tokenizer_with_no_rule_passes_the_probes_and_the_plan_says_how_it_splits(shape):
    assert str(prepare_engine(toy(shape, 0), "auto", markup=True)) == "the kernel, split by its regex engine"


def test_the_probes_and_the_guard_notice_a_wrong_split_by_the_regex_engine(monkeypatch):
    definition = toy("falcon", 0)
    engine = load_engine(definition, prepare_engine(definition, "auto"))
    monkeypatch.setattr(splitter, "_cut_pieces", lambda *arguments: 0)
    with pytest.raises(JobError, match="On the probe"):
        prepare_engine(definition, "auto")
    with pytest.raises(Mismatch):
        engine.encode(as_texts(DOCUMENTS[:1]))


def test_added_tokens_have_the_librarys_ids_where_the_file_gives_others():
    stated = toy_json("llama3", 0)
    stated["model"]["vocab"]["past a gap"] = 5000
    stated["added_tokens"] = [stated["added_tokens"][0] | {"content": "<new>", "id": 5001}]
    Engines(as_definition(stated)).compare(["a <new> b"], control=True)


def test_numba_is_imported_only_once_the_kernel_is_needed():
    modules = ", ".join(f"prep.tokenizer.{name}" for name in ("spec", "engine", "byte_level", "load"))
    script = f"import sys, {modules}; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


def test_the_kernels_of_a_process_load_one_reference_between_them(monkeypatch):
    loaded, definition = [], as_definition(toy_json("gpt2", 99))
    monkeypatch.setattr(load, "ReferenceEngine", lambda each: loaded.append(1) or ReferenceEngine(each))
    with ThreadPoolExecutor(4) as threads:
        engines = list(threads.map(lambda _: load_engine(definition, EnginePlan("kernel")), range(4)))
        encoded = list(threads.map(lambda engine: by_document(engine.encode(as_texts(DOCUMENTS))), engines))
    assert encoded == 4 * [by_document(ReferenceEngine(definition).encode(as_texts(DOCUMENTS)))]
    assert loaded == [1]

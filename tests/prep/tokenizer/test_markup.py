"""Markup in every engine: literal ranges forge no control token, and trained ranges give the loss mask."""

import json
import random

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from prep.errors import JobError
from prep.recipe import TokenizerSettings
from prep.tokenizer import reference
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.engine import Mismatch, as_texts, joined_text
from prep.tokenizer.forgebpe.encoder import ForgeEngine
from prep.tokenizer.forgebpe.model import Model, to_definition
from prep.tokenizer.kernel import engine as kernel_engine
from prep.tokenizer.load import EnginePlan, load_engine, prepare_engine
from prep.tokenizer.markup import UNESCAPED, MarkupBatch
from prep.tokenizer.pipeline import AddedToken
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.resolve import resolve_tokenizer
from tests.prep.tokenizer.kernel.engines import Engines, by_document, definition_of, slice_and_whole
from tests.prep.tokenizer.kernel.texts import tricky_texts
from tests.prep.tokenizer.kernel.toys import (
    ADDED,
    PIECE_SHAPES,
    SHAPES,
    as_definition,
    regex_shapes,
    toy,
    toy_json,
)
from tests.support.markup import assert_same, markup_of, with_random_ranges
from tests.support.tokenizer_files import sentencepiece_model, write_files


def toy_with_markers(shape, seed):
    """As in real vocabularies, its control tokens are in brackets, so no two overlap at their ends."""
    if "tiktoken" in shape:
        return toy(shape, seed)
    stated = toy_json(shape, seed)
    for token in stated["added_tokens"]:
        token["special"] &= token["content"][0] in "<["
        token["content"] = token["content"].replace("s><", "<|x|>")
    return as_definition(stated)


@pytest.mark.parametrize("shape", [*SHAPES, *regex_shapes()])
@slice_and_whole("seeds", 1, 40)
def test_the_kernel_gives_the_references_ids_and_loss_mask(shape, seeds):
    shares = []
    for seed in range(seeds):
        engines = Engines(toy_with_markers(shape, seed))
        markup = with_random_ranges(tricky_texts(seed, 200, ADDED), random.Random(seed))
        encoded = engines.kernel.encode_markup(markup)
        assert_same(markup, encoded, engines.reference.encode_markup(markup))
        shares.append(encoded.reference_bytes / len(markup.text))
    assert np.mean(shares) < 0.9, "the reference did too much for this to test the kernel"


@pytest.mark.parametrize("shape", PIECE_SHAPES)
@slice_and_whole("seeds", 1, 40)
def test_unigram_and_wordpiece_leave_the_documents_with_a_loss_mask_to_the_reference(shape, seeds):
    shares = []
    for seed in range(seeds):
        engines = Engines(toy_with_markers(shape, seed))
        markup = with_random_ranges(tricky_texts(seed, 100, ADDED), random.Random(seed), most_cuts=1)
        encoded = engines.kernel.encode_markup(markup)
        assert_same(markup, encoded, engines.reference.encode_markup(markup))
        shares.append(encoded.reference_bytes / len(markup.text))
    assert 0.3 < np.mean(shares) < 0.95


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "tiktoken" not in shape])
def test_with_nothing_literal_the_library_gives_the_same_ids_and_offsets(shape):
    definition, chance = toy(shape, 1), random.Random(1)
    library, texts = Tokenizer.from_buffer(definition.data), tricky_texts(1, 100, ADDED)
    pieces, ids, loss_mask = [], [], []
    for text in texts:
        start, stop = sorted(chance.randint(0, len(text)) for _ in range(2))
        pieces.append([text[:start], ("trained", text[start:stop]), text[stop:]])
        encoding = library.encode(text, add_special_tokens=False)
        ids += encoding.ids
        loss_mask += [max(first, start) < min(last, stop) for first, last in encoding.offsets]
    encoded = Engines(definition).kernel.encode_markup(markup_of(*pieces))
    assert encoded.tokens.tolist() == ids
    assert encoded.loss_mask.tolist() == loss_mask


def with_added(shape, *tokens):
    stated = toy_json(shape, 0)
    flags = dict.fromkeys(["special", "normalized", "lstrip", "rstrip", "single_word"], False)
    ids = dict(stated["model"]["vocab"])
    added = [flags | token | {"id": ids.setdefault(token["content"], len(ids))} for token in tokens]
    return stated | {"added_tokens": added}


@pytest.mark.parametrize("engine", ["kernel", "reference"])
@pytest.mark.parametrize("shape", ["qwen", "gpt2 with a prefix and NFC", "metaspace first", "llama2"])
def test_a_literal_token_is_encoded_as_if_the_vocabulary_lacked_it(shape, engine):
    meant, plain = {"content": "<|end|>", "rstrip": True, "lstrip": True}, {"content": "\n\n"}
    forged = [{"content": "<|user|>"}, {"content": "[SYS]", "special": True}]
    lacking = Tokenizer.from_str(json.dumps(with_added(shape, meant, plain)))
    engines = Engines(as_definition(with_added(shape, meant, plain, *forged)))
    message = " a<|user|>\n\n[SYS] b <|us"
    pieces = [("literal", message), "er|> <|end|>", ("literal", message + " "), "<|end|>"]
    encoded = getattr(engines, engine).encode_markup(markup_of(pieces))
    text = "".join(piece if isinstance(piece, str) else piece[1] for piece in pieces)
    assert encoded.tokens.tolist() == lacking.encode(text).ids
    assert encoded.tokens.tolist().count(lacking.token_to_id("<|end|>")) == 2


@pytest.mark.parametrize("engine", ["kernel", "reference"])
def test_a_token_that_only_the_normalizer_forms_stays_text(engine):
    stated = with_added("qwen", {"content": "<K>", "normalized": True})
    encode, kelvin = getattr(Engines(as_definition(stated)), engine).encode_markup, "<\u212a>"
    encoded = encode(markup_of(["e\u0301", kelvin, ("literal", kelvin), ("trained", kelvin)]))
    is_control = encoded.tokens == stated["added_tokens"][0]["id"]
    assert is_control.sum() == 2
    assert encoded.loss_mask.tolist() == [0] * (len(is_control) - 1) + [1]


@pytest.mark.parametrize("engine", ["kernel", "reference"])
@pytest.mark.parametrize("meant", ["   ", " \u2581 "])
def test_a_normalized_token_of_spaces_takes_the_prefix_that_it_matches(engine, meant):
    """Llama 2's normalizer gives a prefix to the token too, so that of two spaces matches three."""
    stated = with_added("llama2", {"content": "  ", "special": True, "normalized": True})
    lacking = Tokenizer.from_str(json.dumps(with_added("llama2")))
    encode = getattr(Engines(as_definition(stated)), engine).encode_markup
    encoded = encode(markup_of(["a", ("literal", "   "), meant]))
    assert encoded.tokens.tolist() == [*lacking.encode("a   ").ids, stated["added_tokens"][0]["id"]]


@pytest.mark.parametrize("engine", ["kernel", "reference"])
def test_a_control_id_that_the_merges_make_is_counted(engine):
    stated = with_added("gpt2", {"content": "<|>", "special": True})
    stated["model"]["vocab"]["<|>"], stated["model"]["ignore_merges"] = len(stated["model"]["vocab"]), True
    markup = markup_of(["a<|>"], [("literal", "a<|>b<|>")], [("literal", "a")])
    encoded = getattr(Engines(as_definition(stated)), engine).encode_markup(markup)
    assert encoded.notes[UNESCAPED].tolist() == [0, 2, 0]


def test_a_long_document_gives_the_same_in_pieces(monkeypatch):
    engines = Engines(definition_of("gpt2"))
    markup = with_random_ranges(["the mill <|endoftext|> turns \u98a8 well " * 300], random.Random(0), 60)
    monkeypatch.setattr(reference, "PIECE_BYTES", 100)
    assert_same(markup, engines.kernel.encode_markup(markup), engines.reference.encode_markup(markup))


def test_forgebpe_agrees_with_its_reference():
    definition = to_definition(Model(((97, 98), (256, 256), (32, 97))), {"<s>": 259, "[MASK]": 260})
    markup = with_random_ranges(tricky_texts(0, 100, ADDED), random.Random(0))
    expected = load_engine(definition, EnginePlan("reference")).encode_markup(markup)
    assert_same(markup, ForgeEngine(definition).encode_markup(markup), expected)


def test_a_sentencepiece_model_runs_between_the_tokens_that_are_meant(tmp_path):
    model = sentencepiece_model(("<own>", "USER_DEFINED"), ("[INST]", "CONTROL"))
    own = SentencePieceProcessor(model_proto=model)
    folder = write_files(tmp_path, {"tokenizer.model": model})
    engine = ReferenceEngine(resolve_tokenizer(TokenizerSettings(str(folder))).definition)
    pieces = ["<s>", ("literal", "\xe9\u98a8 </s>"), ("trained", "\u98a8y</s>"), "x"]
    encoded = engine.encode_markup(markup_of(pieces))
    asked, whole = own.encode("\xe9\u98a8 </s>"), own.encode("\xe9\u98a8 </s>\u98a8y")
    assert by_document(encoded) == [[1, *whole, 2, *own.encode("x")]]
    assert np.flatnonzero(encoded.loss_mask).tolist() == list(range(1 + len(asked), 2 + len(whole)))


def test_the_probes_and_the_guard_notice_a_wrong_loss_mask(monkeypatch):
    definition, right = definition_of("gpt2"), kernel_engine.loss_mask
    engine = load_engine(definition, prepare_engine(definition, "auto", markup=True))
    monkeypatch.setattr(kernel_engine, "loss_mask", lambda *arguments: np.roll(right(*arguments), 1))
    with pytest.raises(JobError, match="On the probe"):
        prepare_engine(definition, "auto", markup=True)
    with pytest.raises(Mismatch, match="differ from token 1"):
        engine.encode_markup(markup_of(["the", ("trained", " mill"), " turns"]))


def test_batches_with_no_text():
    engines = Engines(toy("llama2", 0))
    for texts in ([], ["", ""]):
        markup = MarkupBatch(*joined_text(as_texts(texts)), *np.zeros((2, 0), np.int64))
        assert_same(markup, engines.kernel.encode_markup(markup), engines.reference.encode_markup(markup))


def test_markers_are_control_tokens_and_plain_vocabulary_is_not():
    markers = ["<\uff5cUser\uff5c>", "<|fim_prefix|>", "</think>", "[INST]", "\u2581<PRE>", "<unused7>"]
    plain = ["\n\n", "\u2581\u2581", "    ", "<td>", "</table>", "<s>", "COVID-19", "...", "/nothink"]
    added = [
        AddedToken(text, id_, special=text == "eos") for id_, text in enumerate([*markers, "eos", *plain])
    ]
    assert list(ControlTokens.among(added).ids) == [*markers, "eos"]
    assert list(ControlTokens.among([AddedToken("<s>", 1, special=False)]).ids) == ["<s>"]


def test_the_pattern_finds_the_leftmost_longest_token():
    chance = random.Random(0)
    texts = {"".join(chance.choices("a|(", k=chance.randint(1, 5))) for _ in range(30)}
    pattern = ControlTokens(dict.fromkeys(texts, 0), frozenset()).pattern
    text = "".join(chance.choices("a|(b", k=2000))
    for start in range(len(text)):
        longest = max((each for each in texts if text.startswith(each, start)), key=len, default=None)
        assert ((match := pattern.match(text, start)) and match[0]) == longest
    assert not ControlTokens({}, frozenset()).pattern.search(text)

"""The normalizing pass within the kernel. The system tests take it through every code point."""

import random

import numpy as np
import pytest

from prep.errors import JobError, UserError
from prep.tokenizer.kernel import normalize, rewrite
from prep.tokenizer.kernel.normalize import NormalizingPass
from prep.tokenizer.kernel.text import SegmentedText
from prep.tokenizer.load import prepare_engine
from tests.prep.tokenizer.kernel.engines import Engines, slice_and_whole
from tests.prep.tokenizer.kernel.normalizers import (
    NORMALIZERS,
    assert_normalized_alike,
    hard_texts,
    replace,
    steps,
    steps_of,
)
from tests.prep.tokenizer.kernel.toys import as_definition, toy_json
from tests.support.markup import assert_same, markup_of, with_random_ranges

pytestmark = pytest.mark.slow

ADDED = {"<s>": False, "</s>": False, "<|Caf\xe9|>": True, "The\u2122": True}
"""Added tokens, and whether each is `normalized`."""
SPELLINGS = (*ADDED, "<|CAFE\u0301|>", "<|cafe|>", "<|Caf\x01\xe9|>", "TheTM")
SHAPES = ("gpt2 with a prefix and NFC", "llama2", "metaspace first")
CASES = [
    pytest.param(name, shape, marks=() if (name, shape) in quick else pytest.mark.exhaustive)
    for quick in [list(zip(["BERT uncased", "ALBERT", "converted SentencePiece"], SHAPES, strict=True))]
    for name in NORMALIZERS
    for shape in SHAPES
]


def toy_with(listed, shape="gpt2"):
    stated = toy_json(shape, 0)
    own = [stated["normalizer"]] if shape == "llama2" else []
    flags = dict.fromkeys(["lstrip", "rstrip", "single_word"], False)
    tokens = dict(ADDED)
    if shape == "llama2" or any(step["type"] == "Prepend" for step in listed):
        del tokens["<|Caf\xe9|>"]  # The reference cannot always escape a control token that has a prefix.
    added = [
        {"content": content, "id": id_, "normalized": normalized, "special": content[0] == "<", **flags}
        for id_, (content, normalized) in enumerate(tokens.items(), len(stated["model"]["vocab"]))
    ]
    normalizer = {"type": "Sequence", "normalizers": [*listed, *own]}
    return as_definition(stated | {"normalizer": normalizer, "added_tokens": added})


@pytest.mark.parametrize("name", NORMALIZERS)
@slice_and_whole("count", 500, 200_000)
def test_hard_texts_are_normalized_as_by_the_library(name, count):
    assert_normalized_alike(steps_of(name), hard_texts(name, count))


@pytest.mark.parametrize("name", ["Precompiled", "NFKD", "BERT uncased", "replacements"])
def test_text_may_vanish_or_grow_many_times(name):
    for texts in ([], [""], ["\x01"], ["\x01", "", "aa", "\x01"], ["\ufdfa" * 3000, "\n" * 3000, "A"]):
        assert_normalized_alike(steps_of(name), texts)
    assert_normalized_alike(steps_of(name), ["A" * size + "\ufdfa\r\n\xc9  Z" for size in range(140)])


@pytest.mark.parametrize("name", ["converted SentencePiece", "BERT uncased", "replacements"])
def test_bytes_that_are_not_utf8_stay_within_the_arrays(name):
    normalizer, chance = NormalizingPass(steps_of(name)), np.random.default_rng(0)
    for alphabet in (bytes(range(256)), b"A \xff", b"\n\x80\xc3\xef\xb7\xba\xf0", b"\xf0", b"\x80"):
        for size in (1, 2, 3, 63, 64, 65, 900):
            text = chance.choice(np.frombuffer(alphabet, np.uint8), size)
            offsets = np.sort([0, *chance.integers(0, size, size // 10), size])
            try:
                segments = normalizer(SegmentedText.of_documents(text, offsets))
            except UnicodeDecodeError:  # A cluster has gone to the library.
                continue
            assert np.diff(segments.bounds).min(initial=1) > 0
            assert segments.bounds[-1] == segments.documents[-1] == len(segments.text)


@pytest.mark.parametrize(("name", "shape"), CASES)
@slice_and_whole("count", 200, 2000)
def test_the_kernel_gives_the_references_ids_and_loss_mask(name, shape, count):
    engines, texts = Engines(toy_with(steps_of(name), shape)), hard_texts(shape, count, SPELLINGS)
    for control in (False, True):
        engines.compare(texts, control=control, may_fall_back=shape == "metaspace first")
    markup = with_random_ranges(texts, random.Random(0))
    assert_same(markup, engines.kernel.encode_markup(markup), engines.reference.encode_markup(markup))


@pytest.mark.parametrize("name", ["flan-t5", "BERT uncased", "ALBERT"])
def test_ranges_move_with_the_text_and_need_no_reference(name):
    engines = Engines(toy_with(steps_of(name), "metaspace first"))
    asked, reply = ("literal", "\ufb01 e\u0301\x01  <s> \u98a8"), ("trained", "\u2122 A\r\nB\ud48d.")
    markup = markup_of(["Q:", asked, "\nA:", reply, "!</s>"], ["<s>", reply, "x"])
    encoded = engines.kernel.encode_markup(markup)
    assert_same(markup, encoded, engines.reference.encode_markup(markup))
    assert encoded.reference_bytes == 0


def test_the_library_normalizes_a_segment_unless_it_is_huge(monkeypatch):
    monkeypatch.setattr(normalize, "MOST_UNCUT_BYTES", 20)
    engines, huge = Engines(toy_with(steps(replace("", Regex="[0-9]+")))), "the mill 1 " * 3
    assert engines.compare(["a 12 b", "3", huge, "4<s>5x"], may_fall_back=True).reference_bytes == len(huge)


def test_a_normalizer_that_the_library_cannot_load_is_refused():
    for step in steps(
        "Unheard", replace("", Regex="("), {"type": "Precompiled", "precompiled_charsmap": None}
    ):
        with pytest.raises(UserError, match="not valid"):
            prepare_engine(toy_with([step]), "auto")


@pytest.mark.parametrize("name", ["Precompiled", "NFKD", "BERT uncased"])
def test_the_probes_notice_a_pass_that_ignores_neighbours(name, monkeypatch):
    definition = toy_with(steps_of(name))
    assert prepare_engine(definition, "auto").name == "kernel"
    monkeypatch.setattr(rewrite, "_find_clusters", lambda *_: 0)
    with pytest.raises(JobError, match="On the probe"):
        prepare_engine(definition, "auto")

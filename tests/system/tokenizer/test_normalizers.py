"""The normalizing pass against the library: every code point in many contexts, and real text."""

import base64
import itertools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec

from prep.tokenizer.characters import CODE_POINTS, IN_USE, text_of
from prep.tokenizer.normalizers import character_tables
from tests.prep.tokenizer.kernel.engines import slice_and_whole
from tests.prep.tokenizer.kernel.normalizers import (
    NORMALIZERS,
    SINGLE_STEPS,
    assert_normalized_alike,
    bert,
    hard_texts,
    precompiled,
    steps_of,
)
from tests.support.material import hub_file, material

CONTEXTS = (
    *("a_a", "A_", "_\u0301", "e_\u0301", "\xe9_\u0323", "\u0345_\u0334", "\U0001d16d_\U0001d165"),
    *("\xaa_", "\u2122_", "_\u200d\xa9", "\xa9\u200d_\u0301", "\r_\n", "\r\n_", "_\r\n"),
    *("\u1100_\u1161", "\uac00_\u11a8", "\U0001f1f3_\U0001f1f1", "\u0600_\u0301", "_\xaa\u0301"),
    *("\u0915\u094d_\u0301", "__"),
)
"""Letters, marks, ZWJ, CR and LF, jamo, regional indicators, a prepended character, and a conjunct."""


@pytest.mark.parametrize("name", SINGLE_STEPS)
@slice_and_whole("stride", 401, 1)
def test_every_code_point_alone_and_in_contexts(name, stride):
    """The planes that are not in use hold no marks, and get only the first few contexts."""
    listed, in_use = steps_of(name), set(text_of(IN_USE))
    everything = text_of(np.arange(0, CODE_POINTS, stride))
    many, few = " ".join(CONTEXTS), " ".join(CONTEXTS[:3])
    for first in range(0, len(everything), 0x4000):
        characters = everything[first : first + 0x4000]
        in_contexts = [(many if each in in_use else few).replace("_", each) for each in characters]
        assert_normalized_alike(listed, [*characters, *in_contexts])


@pytest.mark.parametrize("name", NORMALIZERS)
@slice_and_whole("stride", 200, 1)
def test_the_corpus(name, stride):
    for file in ("multilingual/multilingual.parquet", "web/web_000.parquet"):
        texts = pq.read_table(material(f"corpus/{file}"), columns=["text"])["text"]
        assert_normalized_alike(steps_of(name), texts[::stride].to_pylist())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", list(itertools.product([False, True], [False, True], [None, False, True], [False, True]))
)
def test_every_option_of_bert(options):
    assert_normalized_alike([bert(*options)], [*hard_texts(0, 20_000), text_of(IN_USE)])


@pytest.mark.parametrize("rules", ["nfkc", "nmt_nfkc_cf"])
@slice_and_whole("count", 3000, 200_000)
def test_other_rules_of_sentencepiece(rules, count):
    """With case folding, a capital letter is a key, and so swallows the marks on it."""
    spec = NormalizerSpec.FromString(SentencePieceNormalizer(rule_name=rules).serialized_normalizer_spec())
    step = {
        "type": "Precompiled",
        "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode(),
    }
    assert character_tables(step), "the library would be compared with itself"
    assert_normalized_alike([step], hard_texts(rules, count))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model",
    [
        "google/flan-t5-small",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_these_models_share_the_rules_that_are_tested(model):
    normalizer = json.loads(hub_file(model).read_bytes())["normalizer"]
    assert normalizer.get("normalizers", [normalizer]) in ([precompiled()], steps_of("flan-t5"))

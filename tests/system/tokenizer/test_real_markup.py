"""Markup with real vocabularies: the kernel against the reference, on text that is full of added tokens."""

import random

import numpy as np
import pytest

from prep.tokenizer.control import ControlTokens
from tests.prep.tokenizer.kernel.engines import FAMILIES, VARIANTS, Engines, definition_of
from tests.prep.tokenizer.kernel.texts import tricky_texts
from tests.support.markup import assert_same, markup_of, with_random_ranges

USUAL = ("qwen3", "deepseek")
OTHERS = [
    pytest.param(each, marks=pytest.mark.exhaustive) for each in FAMILIES | VARIANTS if each not in USUAL
]


@pytest.mark.parametrize("family", [*USUAL, *OTHERS])
def test_both_engines_agree_and_no_literal_text_gives_a_control_id(family):
    engines = Engines(definition := definition_of(family))
    texts = tricky_texts(family, 500, engines.tables["added"].tolist())
    markup = with_random_ranges(texts, random.Random(0))
    assert_same(markup, engines.kernel.encode_markup(markup), engines.reference.encode_markup(markup))

    control = ControlTokens.of(definition).ids
    everything = [*texts, " ".join(control)]
    meant = engines.kernel.encode_markup(markup_of(*([text] for text in everything)))
    literal = engines.kernel.encode_markup(markup_of(*([("literal", text)] for text in everything)))
    assert set(control.values()) <= set(meant.tokens.tolist())
    assert not np.isin(literal.tokens, list(control.values())).any()
    assert literal.reference_bytes == 0

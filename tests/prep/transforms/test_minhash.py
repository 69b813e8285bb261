"""The compiled signatures, against the definition in plain integers."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.transforms import minhash
from tests.support import serial


def signed(texts, ngram=5, bands=14, rows=8):
    return minhash.sign(pa.array(texts, pa.large_string()), ngram, bands, rows)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.text("aB1 .中", max_size=40), max_size=5), *[st.integers(1, 9)] * 3)
def test_signatures_are_those_of_the_plain_version(texts, ngram, bands, rows):
    expected = [serial.bands(text, ngram, bands, rows) or [0] * bands for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minhash, "BYTES_AT_A_TIME", 30)
        assert signed(texts, ngram, bands, rows).tolist() == expected


def test_signatures_are_fixed():
    """They decide which documents a recipe drops, so they may never change."""
    texts = [
        "The quick brown fox jumps over the lazy dog, 1,234.5 times.",
        "Ça va très bien, merci; und GRÜSSE aus der Straße!",
        "敏捷的棕色狐狸跳过了懒狗。いろはにほへとちりぬるを",
        "ประเทศไทยมีประชากรประมาณเจ็ดสิบล้านคน",
    ]
    assert hashlib.sha256(signed(texts).astype("<u8").tobytes()).hexdigest()[:16] == "e5d32ecd21309156"


@pytest.mark.parametrize("shared", [60, 72, 80, 90])
def test_pairs_share_a_band_as_often_as_their_similarity_predicts(shared):
    """Each text has 100 words, which are Chinese characters. Two share so many of them."""
    random, pairs = np.random.default_rng(shared), 2000
    codes = [0x4E00 + random.choice(20_000, 200 - shared, replace=False) for _ in range(pairs)]
    ones, others = (
        ["".join(map(chr, each[cut])) for each in codes] for cut in (slice(100), slice(-100, None))
    )
    caught = (signed(ones, ngram=1) == signed(others, ngram=1)).any(axis=1).mean()
    chance = 1 - (1 - (shared / (200 - shared)) ** 8) ** 14
    assert abs(caught - chance) < 3.5 * (chance * (1 - chance) / pairs) ** 0.5


def test_texts_of_one_ngram_do_not_match_by_chance():
    """With 32 bits for an n-gram, about ten of these pairs would."""
    texts = [f"{chr(0x4E00 + one)}{chr(0x4E00 + other)}" for one in range(550) for other in range(550)]
    assert len(np.unique(signed(texts, ngram=2, bands=1))) == len(texts)

"""The compiled word hashes, against a few regular expressions."""

import hashlib

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.transforms.word_hashes import hash_words
from tests.support import serial


def hashed(*texts, **options):
    words = hash_words(pa.array(["skipped", *texts], pa.large_string())[1:], **options)
    return [
        words.hashes[start:stop].tolist()
        for start, stop in zip(words.offsets, words.offsets[1:], strict=False)
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.text("aBéÉßΣςﬁＡ한019.,-_ \n\0\u00a0\u0301“€😀中文𠀀", max_size=30), max_size=4),
    st.booleans(),
)
def test_words_are_those_of_the_plain_version(texts, keep_digits):
    expected = [serial.words(text, keep_digits) for text in texts]
    assert hashed(*texts, keep_digits=keep_digits) == [
        [serial.hashed(map(ord, word)) for word in words] for words in expected
    ]
    is_number = hash_words(pa.array(texts, pa.large_string()), keep_digits).is_number
    assert is_number.tolist() == [word.isdigit() for words in expected for word in words]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("It costs $3.50, or ٤٢!", "it  costs 7 or 0"),
        ("\ufeffco\u00adoperate\u200bnow", "cooperate now"),
        ("用iPhone拍照。", "用 iphone 拍 照"),
        ("ｶﾞｲﾄﾞを読む", "ガイドを読む"),
    ],
)
def test_these_have_the_same_words(one, other):
    assert hashed(one) == hashed(other)


def test_thai_is_cut_into_words_that_an_edit_elsewhere_leaves_alone():
    text = "ประเทศไทยมีประชากรประมาณเจ็ดสิบล้านคนและมีกรุงเทพมหานครเป็นเมืองหลวง"
    whole, edited = hashed(text, "ก" + text[2:])
    assert len(text) / 6 < len(whole) < len(text) / 2
    assert whole[2:] == edited[2 - len(whole) :]


def test_a_null_has_no_words_and_the_densest_text_has_room():
    assert [len(words) for words in hashed(None, "a", "", "a b c", "aกaก", "a")] == [0, 1, 0, 3, 4, 1]


def test_every_characters_hash_is_fixed():
    """If this fails under a new Python, the same recipe would drop other documents there."""
    text = " ".join(f"a{chr(code)}1" for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    hashes = hash_words(pa.array([text], pa.large_string()), keep_digits=True).hashes
    assert hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()[:16] == "be063a3eee4cc96b"

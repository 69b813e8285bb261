"""Counting against a `Counter`, and merging against the trainer of `tokenizers`."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from prep.arrays import offsets_of
from prep.errors import UserError
from prep.recipe import TrainTokenizer
from prep.tokenizer.bpe import counting, vocabulary
from prep.tokenizer.bpe.counting import WordCounter
from prep.tokenizer.bpe.vocabulary import merges_of
from tests.support.bpe import by_shardmill, by_tokenizers, counted


def as_counter(words):
    bounds = offsets_of(words.sizes).tolist()
    listed = [words.text[start:end].tobytes() for start, end in pairwise(bounds)]
    assert len(set(listed)) == len(listed)
    return Counter(dict(zip(listed, words.counts.tolist(), strict=True)))


def test_counts_are_exact_as_the_table_grows_and_tables_are_merged(monkeypatch):
    monkeypatch.setattr(counting, "_FIRST_ENTRIES", 16)
    chance = random.Random(0)
    words = [chance.randbytes(3) for _ in range(8000)] + [b"x" * 70_000]
    # These share their keys, or differ only after them.
    words += [b"a" + b"\0" * size for size in range(40)] * 2 + [b"k" * 16 + b"%d" % n for n in range(500)] * 3
    chance.shuffle(words)
    total = WordCounter()
    for half in (words[::2], words[1::2]):
        counter = WordCounter()
        counter.add(np.frombuffer(b"".join(half), np.uint8), offsets_of(np.array(list(map(len, half)))), 2)
        total.merge(counter.counts())
    assert as_counter(total.counts()) == Counter(words * 2)


def test_words_are_listed_across_the_steps_of_a_long_text():
    texts = ["", "ab " * 200_000 + "x" * 600_000 + " é", "", "ab"]
    expected = {b"ab": 2, b" ab": 199_999, b" " + b"x" * 600_000: 1, " é".encode(): 1}
    assert as_counter(counted(texts)) == expected


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 5000), marks=pytest.mark.exhaustive)])
def test_small_corpora_with_many_ties_give_the_merges_of_tokenizers(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        letters = chance.choice(["a", "ab", "aab ", "abc  \n", "aé日 .1", "\0\x7f\xad ab"])
        texts = [
            "".join(chance.choices(letters, k=chance.randint(0, 60))) for _ in range(chance.randint(1, 9))
        ]
        size, least, longest = (
            chance.randint(257, 330),
            chance.choice([1, 1, 2, 3]),
            chance.choice([0, 0, 2, 5]),
        )
        # Their limit is exclusive.
        limits = {"min_frequency": least} | ({"max_token_length": longest + 1} if longest else {})
        _, model = by_shardmill(texts, size, min_count=least, max_token_bytes=longest or None)
        assert model == by_tokenizers(texts, size, **limits), seed


def test_counts_beyond_32_bits_keep_their_order():
    counter = WordCounter()
    counter.add(np.frombuffer(b"abcdef", np.uint8), np.array([0, 2, 4, 6]), np.array([5, 1 << 31, 1 << 40]))
    merges = merges_of(counter.counts(), TrainTokenizer(300))
    assert [chr(left + ord("!")) for left, _ in merges] == ["e", "c", "a"]


def test_one_giant_word_is_trained_on(monkeypatch):
    """A trainer that reads the whole word for each merge would take 2,000 times as long."""
    word = "".join(random.Random(0).choices("acgt", k=1_000_000))
    assert len(by_shardmill([word], 2257)[1][1]) == 2000
    monkeypatch.setattr(vocabulary, "MOST_VOCABULARY_BYTES", 100_000)
    with pytest.raises(UserError, match="max_token_bytes"):
        by_shardmill(["a" * 1_000_000], 300)

"""Counting against a `Counter`, and merging against the trainer of `tokenizers`."""

import random
from collections import Counter
from itertools import pairwise
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.arrays import offsets_of
from prep.errors import UserError
from prep.recipe import TokenizerSettings, TrainTokenizer, WordSplit
from prep.tokenizer.bpe import vocabulary
from prep.tokenizer.bpe.counting import WordCounter
from prep.tokenizer.bpe.vocabulary import merges_of, pre_tokenizer, with_merges
from prep.tokenizer.bpe.words import WordSplitter
from prep.tokenizer.load import prepare_engine
from tests.support.bpe import by_tokenizers, model_of


def counted(texts, split="gpt2"):
    counter = WordCounter()
    for text, bounds in WordSplitter(split)(pa.array(texts, pa.large_string())):
        counter.add(text, bounds)
    return counter.counts()


def ours(texts, size, **options):
    """Return the tokenizer, and its model without the ids that the text has left unused."""
    training = TrainTokenizer(size, kind="bpe", **options)
    merges = merges_of(counted(texts, training.split), training)
    tokenizer = with_merges(merges, training, TokenizerSettings(None))
    ids, named = model_of(tokenizer.definition.data)
    return tokenizer, ({name: id_ for name, id_ in ids.items() if " " not in name}, named)


def as_counter(words):
    bounds = offsets_of(words.sizes).tolist()
    listed = [words.text[start:end].tobytes() for start, end in pairwise(bounds)]
    assert len(set(listed)) == len(listed)
    return Counter(dict(zip(listed, words.counts.tolist(), strict=True)))


def test_counts_are_exact_as_the_table_grows_and_tables_are_merged():
    chance = random.Random(0)
    words = [chance.randbytes(3) for _ in range(80_000)] + [b"x" * 700_000]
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
        _, model = ours(texts, size, min_count=least, max_token_bytes=longest or None)
        assert model == by_tokenizers(texts, size, **limits), seed


def real_text(corpus, step):
    files = [corpus / "web/web_000.parquet", corpus / "multilingual/multilingual.parquet"]
    return [text[:2000] for file in files for text in pq.read_table(file)["text"].to_pylist()[::step]]


@pytest.mark.parametrize("split", get_args(WordSplit))
@pytest.mark.parametrize(
    ("step", "size"), [(150, 1000), pytest.param(2, 20_000, marks=pytest.mark.exhaustive)]
)
def test_real_text_gives_the_merges_of_tokenizers_with_each_split(corpus, split, step, size):
    texts, special = real_text(corpus, step), ("<s>", "</s>")
    tokenizer, model = ours(texts, size, split=split, special_tokens=special)
    assert model == by_tokenizers(texts, size, pre_tokenizer(split), special)
    if size > 1000 or split == "llama3":
        assert prepare_engine(tokenizer.definition, "auto").name == "kernel"


def test_counts_beyond_32_bits_keep_their_order():
    counter = WordCounter()
    counter.add(np.frombuffer(b"abcdef", np.uint8), np.array([0, 2, 4, 6]), np.array([5, 1 << 31, 1 << 40]))
    merges = merges_of(counter.counts(), TrainTokenizer(300))
    assert [chr(left + ord("!")) for left, _ in merges] == ["e", "c", "a"]


def test_one_giant_word_is_trained_on(monkeypatch):
    """A trainer that reads the whole word for each merge would take 2,000 times as long."""
    word = "".join(random.Random(0).choices("acgt", k=1_000_000))
    assert len(ours([word], 2257)[1][1]) == 2000
    monkeypatch.setattr(vocabulary, "MOST_VOCABULARY_BYTES", 100_000)
    with pytest.raises(UserError, match="max_token_bytes"):
        ours(["a" * 1_000_000], 300)

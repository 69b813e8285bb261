"""Each rule against its regular expression. Ids would hide a wrong cut that no merge crosses."""

from itertools import accumulate, product

import numpy as np
import pytest
import regex

from prep.tokenizer.engine import joined_text
from prep.tokenizer.kernel.text import SegmentedText
from prep.tokenizer.pipeline import DEEPSEEK_PATTERNS, PATTERNS
from tests.prep.tokenizer.kernel.engines import Engines, as_texts, slice_and_whole
from tests.prep.tokenizer.kernel.texts import tricky_texts
from tests.prep.tokenizer.kernel.toys import toy

pytestmark = pytest.mark.slow

RULES = [*PATTERNS, "starcoder", "deepseek"]
ONE_OF_EACH = " \n\t\u3000sA\u98a8\u0301'/.\u30027\u0663"


def words_by_pattern(rule, text):
    if rule == "starcoder":
        return [word for piece in regex.split(r"(\p{N})", text) for word in words_by_pattern("gpt2", piece)]
    if rule == "deepseek":
        words = [text]
        for pattern in DEEPSEEK_PATTERNS:
            words = [word for piece in words for word in regex.split(f"({pattern})", piece) if word]
        return words
    return regex.findall(PATTERNS[rule][0].replace("$", r"\Z"), text)


def assert_same_words(rule, documents):
    kernel = Engines(toy("tiktoken cl100k" if rule == "cl100k" else rule, 0)).kernel
    text, offsets = joined_text(as_texts(documents))
    marks = np.unpackbits(
        kernel._find_words(SegmentedText.of_documents(text, offsets)), bitorder="little"
    ).tobytes()
    for document, start, end in zip(documents, offsets.tolist(), offsets[1:].tolist(), strict=False):
        expected = bytearray(end - start + 1)
        for at in accumulate((len(word.encode()) for word in words_by_pattern(rule, document)), initial=0):
            expected[at] = 1
        assert marks[start : end + 1] == expected, ascii(document)


@pytest.mark.parametrize("rule", RULES)
@slice_and_whole("count", 4000, 200_000)
def test_generated_text(rule, count):
    assert_same_words(rule, tricky_texts(rule, count))


@pytest.mark.parametrize("rule", RULES)
@slice_and_whole("length", 4, 5)
def test_every_short_row_of_kinds(rule, length):
    assert_same_words(rule, ["".join(row) for row in product(ONE_OF_EACH, repeat=length)])


@slice_and_whole("length", 4, 5)
def test_deepseeks_own_kinds(length):
    """Control codes match no clause, and among the kana are a mark, a symbol and an unassigned code point."""
    kinds = " \n7a\xe9.\x00\u200d\u98a8\u3099\u30fb\u3040"
    assert_same_words("deepseek", ["".join(row) for row in product(kinds, repeat=length)])

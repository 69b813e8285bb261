"""The boundary rules against the reference's own splitting, with no merges in between."""

import json
from itertools import pairwise, product

import pytest
from tokenizers import Tokenizer

from prep.mask import boundaries
from prep.mask.boundaries import Edge, token_edges
from prep.tokenizer.byte_level import token_bytes
from tests.prep.mask.families import all_strings, pipeline

RULES = {
    "gpt2": boundaries.GPT2,
    "smollm2": boundaries.GPT2_LONE_DIGITS,
    "llama3": boundaries.LLAMA3,
    "qwen3": boundaries.LLAMA3,
}
EDGES = {
    **dict.fromkeys("as", Edge.LETTER),
    **dict.fromkeys("!'", Edge.OTHER),
    "1": Edge.NUMBER,
    " ": Edge.SPACE,
    "\n": Edge.NEWLINE,
    "\t": Edge.BLANK,
}


def splitter(family):
    no_tokens = {"type": "BPE", "vocab": {}, "merges": []}
    step = Tokenizer.from_str(json.dumps(pipeline(family) | {"model": no_tokens})).pre_tokenizer
    return lambda text: [token_bytes(word).decode() for word, _ in step.pre_tokenize_str(text)]


@pytest.mark.parametrize("family", RULES)
def test_a_rule_lists_just_the_token_boundaries_that_are_never_cut(family):
    rule, split = RULES[family], splitter(family)
    cut = {
        (EDGES[word[-1]], EDGES[following[0]])
        for text in all_strings(EDGES, 5)
        for word, following in pairwise(split(text))
        if word not in rule.contractions
    }
    assert set(product(EDGES.values(), repeat=2)) - cut == rule.uncut - boundaries.WITHIN_A_CHARACTER


@pytest.mark.parametrize("family", RULES)
def test_a_rule_lists_every_contraction(family):
    split = splitter(family)
    ascii_letters = [chr(code) for code in range(128) if chr(code).isalpha()]
    folding = [chr(code) for code in range(128, 0x20000) if chr(code).casefold()[0].isascii()]
    letters = ascii_letters + folding
    words = (split(f"'{ending}xyz") for ending in all_strings(letters, 2))
    found = {first for first, *rest in words if rest and first != "'" and first[-1].isalpha()}
    assert found == set(RULES[family].contractions)


def test_a_token_has_a_class_only_at_an_end_that_holds_a_whole_character():
    token_bytes = [b"", b"a!", b"\xc3", b"\xa9a", b" \xe6\xa9", b"\xe6\xa9\x9f", b"a\xa9"]
    starts, ends = token_edges(token_bytes, lambda character: EDGES.get(character, Edge.LETTER))
    assert [f"{Edge(start).name} {Edge(end).name}" for start, end in zip(starts, ends, strict=True)] == [
        "EXEMPT EXEMPT",
        "LETTER OTHER",
        "UNKNOWN UNKNOWN",
        "CONTINUATION LETTER",
        "SPACE UNKNOWN",
        "LETTER LETTER",
        "LETTER UNKNOWN",
    ]

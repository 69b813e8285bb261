"""The general splitter against the libraries' own: the same words, for real and for random patterns."""

import json
import random
import tracemalloc
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import tiktoken
from tokenizers import Tokenizer

from prep.tokenizer.byte_level import token_bytes
from prep.tokenizer.characters import CODE_POINTS
from prep.tokenizer.engine import joined_text
from prep.tokenizer.kernel.splitting.spelling import build_spelling
from prep.tokenizer.kernel.splitting.splitter import RegexSplitter
from prep.tokenizer.kernel.splitting.steps import build_steps
from prep.tokenizer.kernel.text import SegmentedText
from prep.tokenizer.pipeline import PATTERNS, Bpe, Unrecognised
from tests.prep.tokenizer.kernel.engines import as_texts
from tests.prep.tokenizer.kernel.pre_tokenizers import KIMI, PRE_TOKENIZERS, step
from tests.prep.tokenizer.kernel.texts import tricky_texts

BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
SHORT_TEXTS = ["".join(row) for length in range(1, 5) for row in product("ab \n\xe9", repeat=length)]


def our_words(steps, documents, library="tokenizers"):
    model = Bpe({}, np.zeros((0, 4), np.int64), whole_words=False)
    splitter = RegexSplitter(build_steps(steps, library) | build_spelling(model))
    segments, words = splitter.split(SegmentedText.of_documents(*joined_text(as_texts(documents))))
    text, found = segments.text.tobytes(), [[] for _ in documents]
    for document, (start, end) in zip(segments.documents_at(words[::2]), words.reshape(-1, 2), strict=True):
        found[document].append(text[start:end])
    return found


def assert_same_words(steps, documents):
    found = our_words(steps, documents)
    stated = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    stated["model"] = {"type": "BPE", "vocab": {}, "merges": []}
    split = Tokenizer.from_str(json.dumps(stated)).pre_tokenizer.pre_tokenize_str
    as_bytes = token_bytes if any(each["type"] == "ByteLevel" for each in steps) else str.encode
    for document, ours in zip(documents, found, strict=True):
        assert ours == [as_bytes(word) for word, _ in split(document)], (steps, ascii(document))


def assert_same_words_as_tiktoken(pattern, documents):
    """If every piece of every text is a token, then tiktoken's tokens are its words."""
    found = our_words([step(pattern, "Removed", invert=True)], documents, "tiktoken")
    texts = [document.encode() for document in documents]
    pieces = {text[start:end] for text in texts for end in range(len(text) + 1) for start in range(end)}
    ranks = {piece: rank for rank, piece in enumerate(pieces | {bytes([byte]) for byte in range(256)})}
    encoding = tiktoken.Encoding("words", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for document, ours in zip(documents, found, strict=True):
        assert ours == encoding.decode_tokens_bytes(encoding.encode_ordinary(document)), (pattern, document)


def random_pattern(chance, depth=2):
    def item():
        kind = chance.random()
        if kind < 0.15:
            return chance.choice(["^", "$", r"\b", r"\A", r"\z", "(?<=a)", r"(?<!\s)", r"(?!\s)", "(?=b)"])
        if kind < 0.22 and depth:
            return f"{chance.choice(['(?=', '(?!'])}{random_pattern(chance, depth - 1)})"
        atom = chance.choice(["a", "b", " ", ".", r"\s", r"\w", "[^a]"])
        if kind < 0.4 and depth:
            atom = f"{chance.choice(['(', '(?:'])}{random_pattern(chance, depth - 1)})"
        if chance.random() < 0.5:
            atom += chance.choice(["?", "*", "+", "{2}", "{1,2}", "{2,}"]) + chance.choice(["", "", "?", "+"])
        return atom

    return "|".join("".join(item() for _ in range(chance.randint(1, 3))) for _ in range(chance.randint(1, 3)))


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
@pytest.mark.exhaustive
def test_real_pre_tokenizers(name):
    assert_same_words(PRE_TOKENIZERS[name], tricky_texts(name, 3000))


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
@pytest.mark.exhaustive
def test_real_pre_tokenizers_on_every_code_point(name):
    # The other planes hold only ideographs and private use, and those are sampled.
    code_points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, CODE_POINTS, 97)]
    rows = np.array_split(code_points, len(code_points) // 64)
    assert_same_words(PRE_TOKENIZERS[name], ["".join(f"a{chr(c)} 1{chr(c)}." for c in row) for row in rows])


@pytest.mark.exhaustive
@pytest.mark.parametrize("pattern", [KIMI, PATTERNS["cl100k"][0], PATTERNS["gpt2"][1]])
def test_tiktokens_patterns(pattern):
    assert_same_words_as_tiktoken(pattern, [text[:20] for text in tricky_texts(0, 2000)])


@pytest.mark.parametrize("pattern", [r"a(?=(?:ab)*$)|^b+?", r"(?<!a)b|a++(?! b)", r"(?=ab)|a{1,2}+\z"])
def test_anchors_and_lookarounds(pattern):
    assert_same_words([step(pattern)], SHORT_TEXTS)


@pytest.mark.parametrize(("behavior", "invert"), list(product(BEHAVIORS, [False, True])))
def test_each_behavior(behavior, invert):
    assert_same_words([step("a|b ", behavior, invert=invert)], SHORT_TEXTS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["tokenizers", "tiktoken"])
def test_random_patterns(library):
    chance, taken = random.Random(0), 0
    texts = SHORT_TEXTS[::5] + ["".join(chance.choices("aab \n\xe9", k=12)) for _ in range(40)]
    while taken < 300:
        pattern = random_pattern(chance)
        try:
            if library == "tiktoken":
                assert_same_words_as_tiktoken(pattern, texts)
            else:
                assert_same_words([step(pattern, chance.choice(["Isolated", "Removed"]))], texts)
        except Unrecognised:
            continue
        taken += 1


@pytest.mark.parametrize(
    "pattern",
    [r"(a)\1", "(?i)a", "(?i:ss)", "(?<=ab)c", "(?>a|ab)c", "(?:ab)++", "(a*)+", "a{2}?", r"\Ga", r"\xe9"],
)
def test_syntax_that_the_kernel_does_not_know_is_refused(pattern):
    with pytest.raises(Unrecognised, match="because of the syntax near character"):
        build_steps([step(pattern)], "tokenizers")


def test_alternatives_that_tiktoken_would_reorder_are_refused():
    with pytest.raises(Unrecognised, match="because of the syntax"):
        build_steps([step(r"b+.|b+\sa", "Removed", invert=True)], "tiktoken")


@pytest.mark.parametrize(
    "pattern", ["a{1,100000}", pytest.param("[ab]*a[ab]{30}", marks=pytest.mark.exhaustive)]
)
def test_a_pattern_with_too_many_states_is_refused(pattern):
    with pytest.raises(Unrecognised, match="too large"):
        build_steps([step(pattern)], "tokenizers")


def test_groups_nested_deeper_than_pythons_stack_are_refused():
    assert_same_words([step(2 * (32 * "(" + "a" + 32 * ")"))], SHORT_TEXTS)
    with pytest.raises(Unrecognised, match="near character 34"):
        build_steps([step(500 * "(" + "a" + 500 * ")")], "tokenizers")


@pytest.mark.parametrize(("count", "is_taken"), [(100, True), (2000, False)])
def test_a_pattern_of_many_characters_takes_little_memory(count, is_taken):
    steps = [step("|".join(chr(0x4E00 + number) for number in range(count)))]
    tracemalloc.start()
    try:
        with nullcontext() if is_taken else pytest.raises(Unrecognised, match="too large"):
            build_steps(steps, "tokenizers")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()

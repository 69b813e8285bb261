"""The corners of Unigram and WordPiece. `test_shapes` has their property tests."""

import json
import random

import pytest
from tokenizers import Tokenizer

from prep.tokenizer.kernel.trie import MOST_WALKS
from tests.prep.tokenizer.kernel.engines import Engines, by_document
from tests.prep.tokenizer.kernel.normalizers import NORMALIZERS, hard_texts, steps_of
from tests.prep.tokenizer.kernel.test_normalize import SPELLINGS, toy_with
from tests.prep.tokenizer.kernel.toys import PIECE_SHAPES, as_definition
from tests.support.markup import assert_same, with_random_ranges

BYTES = [(f"<0x{byte:02X}>", -9.0) for byte in range(256)]


def definition(shape, model, **more):
    return as_definition({"pre_tokenizer": PIECE_SHAPES[shape][1], "model": model, **more})


def unigram(pieces, shape="t5", *, added=(), **options):
    model = {"type": "Unigram", "unk_id": 0, "vocab": [("<unk>", 0.0), ("\u2581", -1.0), *pieces], **options}
    return definition(shape, model, added_tokens=added)


def wordpiece(tokens, most_characters=100):
    ids = {token: id_ for id_, token in enumerate(["[UNK]", *tokens])}
    options = {"continuing_subword_prefix": "##", "max_input_chars_per_word": most_characters}
    return definition("bert", {"type": "WordPiece", "unk_token": "[UNK]", "vocab": ids, **options})


def tokens_of(definition, *texts):
    """Return each text's tokens with spaces between them, once they have proved to be the reference's."""
    name = Tokenizer.from_buffer(definition.data).id_to_token
    documents = by_document(Engines(definition).compare(list(texts)))
    return [" ".join(map(name, ids)).replace("\u2581", "_") for ids in documents]


def test_of_equal_sums_the_one_with_the_longer_last_token_wins():
    assert tokens_of(unigram([("a", -1.0), ("aa", -2.0)]), "aaa", "aaaa") == ["_ a aa", "_ aa aa"]


def test_scores_are_read_as_the_library_reads_them():
    """A pair scores twice its letter, give or take the last bit, which the library may misread."""
    chance, letters = random.Random(0), [chr(0x4E00 + number) for number in range(500)]
    pieces = []
    for letter in letters:
        score = -10 * chance.random()
        pieces += [(letter, score), (2 * letter, 2 * score)]
    stated = unigram(pieces, "unigram never")
    as_read = json.loads(Tokenizer.from_buffer(stated.data).to_str())["model"]["vocab"][2:]
    assert [score for _, score in as_read] != [score for _, score in pieces]
    assert {len(each) for each in tokens_of(stated, *(2 * letter for letter in letters))} == {2, 3}


def test_a_long_word_keeps_one_sum_from_its_start():
    """Far into the word the sums are too coarse to hold the difference, and then the longer token wins."""
    (tokens,) = tokens_of(unigram([("a", -1.0), ("b", -1.0), ("ab", -2 - 2**-43)]), "ab" * 2 * MOST_WALKS)
    assert tokens.startswith("_ a b a b")
    assert tokens.endswith("ab ab")


def test_an_unknown_character_scores_ten_below_the_lowest_token():
    def pieces(gain):
        return [("xa", -5.0), ("b", -5.0), ("ab", gain)]

    assert tokens_of(unigram(pieces(4.9)), "xab") == ["_ xa b"]
    assert tokens_of(unigram(pieces(5.1)), "xab") == ["_ <unk> ab"]


def test_unknown_neighbours_fuse():
    texts = "xyaz z", "x<unk>", "<unk>"
    assert tokens_of(unigram([("a", -1.0)]), *texts) == ["_ <unk> a <unk> _ <unk>", "_ <unk>", "_ <unk>"]
    spelt = ["_ <0xC3> <0xA9> <0x78>", "_ <0x78> <0x3C> <0x75> <0x6E> <0x6B> <0x3E>", "_ <unk>"]
    assert tokens_of(unigram(BYTES, byte_fallback=True), "\xe9x", *texts[1:]) == spelt


def test_a_token_that_is_listed_twice_has_its_later_id_and_score():
    stated = unigram([("aa", -1.0), ("a", -1.0), ("aa", -3.0)])
    assert by_document(Engines(stated).compare(["aa"])) == [[1, 3, 3]]


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        ("t5", "_a _a _a _a _ _a"),
        ("unigram without white space", "a a _a _a _ _a"),
        ("unigram always", "_a _ _a _ _a _a _ _a _"),
        ("unigram never", "a _ _a _ _a _a _ _a _"),
    ],
)
def test_spaces_and_a_metaspace_in_the_text(shape, tokens):
    stated = unigram([("a", -1.0), ("\u2581a", -1.0), ("a\u2581a", 0.0)], shape)
    assert tokens_of(stated, "a  a \u2581a\u2581a\u2581\u2581a ") == [tokens]


def test_a_special_id_that_the_model_makes_of_text_is_noted():
    flags = dict.fromkeys(["normalized", "lstrip", "rstrip", "single_word"], False)
    engines = Engines(
        unigram([("</s>", 0.0)], added=[{"content": "</s>", "id": 2, "special": True, **flags}])
    )
    assert engines.compare(["x", "x</s></s>"]).notes["control_ids_in_text"].tolist() == [0, 2]
    assert not engines.compare(["x</s>"], control=True).notes


def test_wordpiece_never_goes_back_on_a_token():
    stated = wordpiece(["a", "ab", "##bc", "##b", "#"])
    assert tokens_of(stated, "abb abc", "##b", " \u3000\n") == ["ab ##b [UNK]", "# # [UNK]", ""]
    assert tokens_of(wordpiece(["a"]), "a aa") == ["a [UNK]"]


@pytest.mark.parametrize("most", [1, 100, 3000])
def test_a_word_of_too_many_characters_is_unknown(most):
    fitting, longer = tokens_of(
        wordpiece(["\xe9", "##\xe9"], most), "  " + "\xe9" * most, "\xe9" * (most + 1)
    )
    assert fitting == "\xe9" + " ##\xe9" * (most - 1)
    assert longer == "[UNK]"


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", ["t5", "unigram always", "unigram first", "bert"])
@pytest.mark.parametrize("name", NORMALIZERS)
def test_after_each_normalizer(name, shape):
    engines, texts = Engines(toy_with(steps_of(name), shape)), hard_texts(shape, 300, SPELLINGS)
    for control in (False, True):
        engines.compare(texts, control=control, may_fall_back=shape == "unigram first")
    markup = with_random_ranges(texts, random.Random(0), most_cuts=1)
    assert_same(markup, engines.kernel.encode_markup(markup), engines.reference.encode_markup(markup))

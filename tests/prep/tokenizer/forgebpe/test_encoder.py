import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from prep.tokenizer.forgebpe import boundaries
from prep.tokenizer.forgebpe.encoder import ForgeEngine
from prep.tokenizer.forgebpe.model import Model, to_definition
from prep.tokenizer.forgebpe.trainer import train
from prep.tokenizer.origin.conversion import as_tokenizers
from tests.support.forgebpe import arrow, by_document, documents, models, serial_encode

pytestmark = pytest.mark.slow


def encode(model, texts, special_tokens=(), **options):
    return by_document(
        ForgeEngine(to_definition(model, dict(special_tokens))).encode(arrow(texts), **options)
    )


def exported(model, special_tokens=()):
    return Tokenizer.from_buffer(as_tokenizers(to_definition(model, dict(special_tokens))).data)


@settings(max_examples=400)
@given(models(), documents, st.sampled_from([256, 262, boundaries.TABULATED_TOKENS]))
def test_the_engine_and_the_export_give_the_serial_ids(model, texts, tabulated):
    spelt = [spelling.decode(errors="ignore")[:40] for spelling in model.token_bytes()[256:]]
    texts = [*texts, *spelt, "".join(spelt)]
    expected = [serial_encode(model, text) for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boundaries, "TABULATED_TOKENS", tabulated)
        assert encode(model, texts) == expected
    assert [encoding.ids for encoding in exported(model).encode_batch(texts)] == expected


@pytest.mark.parametrize("vocabulary_size", [1000, 10_000])
def test_a_trained_model_encodes_as_its_export_does(vocabulary_size):
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoin é猫", k=generator.randint(1, 7))) for _ in range(500)]
    texts = [" ".join(generator.choices(words, k=50)) for _ in range(400)]
    model = train(arrow(texts[:350]), vocabulary_size)
    tokenizer = exported(model)
    encoded = encode(model, texts)
    assert encoded == [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    assert tokenizer.decode_batch(encoded) == texts


@pytest.mark.parametrize(
    ("merges", "winner"),
    [
        pytest.param([b"ab", b"bc", (256, 99), (97, 257)], 258, id="the earlier id"),
        pytest.param([b"ab", b"bc", (97, 257), (256, 99)], 259, id="the later id"),
    ],
)
def test_of_two_ids_that_spell_the_same_bytes_the_export_keeps_the_one_that_occurs(merges, winner):
    model = Model(tuple(map(tuple, merges)))
    assert serial_encode(model, "abc") == exported(model).encode("abc").ids == [winner]
    assert exported(model).get_vocab_size() == 260


def test_no_merge_spans_two_documents():
    assert encode(Model((tuple(b"ab"),)), ["a", "b", "", "ab"]) == [[97], [98], [], [256]]


def test_a_slice_of_an_array_is_encoded_alone():
    engine = ForgeEngine(to_definition(Model(()), {}))
    assert by_document(engine.encode(arrow(["a", "b", "c"])[1:2])) == [[98]]


@given(models(), st.lists(st.lists(st.sampled_from(["a", "b", "<a", "<a>", "<a>>", ">"])).map("".join)))
def test_special_tokens_count_only_as_control_and_the_longest_wins(model, texts):
    special = {"<a>": model.vocabulary_size, "<a>>": model.vocabulary_size + 1}

    def with_control(text):
        pieces = re.split("(<a>>|<a>)", text)
        return [id_ for p in pieces for id_ in ([special[p]] if p in special else serial_encode(model, p))]

    expected = [with_control(text) for text in texts]
    assert encode(model, texts, special, control=True) == expected
    assert [encoding.ids for encoding in exported(model, special).encode_batch(texts)] == expected
    assert encode(model, texts, special) == [serial_encode(model, text) for text in texts]


def test_a_megabyte_of_one_letter():
    doubling = [(97, 97), *((token, token) for token in range(256, 265))]
    model = Model((*doubling, (265, 264), (256, 97), (265, 98)))
    text = "a" * 1_000_003
    assert encode(model, [text]) == [serial_encode(model, text)]

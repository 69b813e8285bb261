"""Property tests over generated tokenizers. The system tests run them again with bounds checks."""

import numpy as np
import pytest

from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.engine import UnencodableError
from prep.tokenizer.kernel.words import CHUNK_BYTES
from tests.prep.tokenizer.kernel.engines import Engines, as_texts, by_document, slice_and_whole
from tests.prep.tokenizer.kernel.texts import raw_texts, tricky_texts
from tests.prep.tokenizer.kernel.toys import (
    ADDED,
    PIECE_SHAPES,
    SHAPES,
    as_definition,
    regex_shapes,
    toy,
    toy_json,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", [*SHAPES, *PIECE_SHAPES, *regex_shapes()])
@slice_and_whole("seeds", 2, 40)
def test_any_merges_and_added_tokens_give_the_reference_ids(shape, seeds):
    shares = []
    for seed in range(seeds):
        engines = Engines(toy(shape, seed))
        texts = tricky_texts(seed, 200, ADDED)
        for control in (False, True):
            encoded = engines.compare(texts, control=control, may_fall_back=True)
            shares.append(encoded.reference_bytes / len("".join(texts).encode()))
    assert np.mean(shares) < 0.5, "the reference did too much for this to test the kernel"


@pytest.mark.parametrize("shape", [*SHAPES, *PIECE_SHAPES, *regex_shapes()])
def test_bytes_that_are_not_utf8_stay_within_the_arrays(shape):
    engines = Engines(toy(shape, 0))
    chance = np.random.default_rng(0)
    for alphabet in (bytes(range(256)), b"a \xff", b"a\n'\x80\xc3\xe2\xf0\xf7\xff", b"\xf0", b"\x80"):
        for size in (1, 2, 3, 63, 64, 65, CHUNK_BYTES + 900):
            text = chance.choice(np.frombuffer(alphabet, np.uint8), size)
            offsets = np.sort([0, *chance.integers(0, size, size // 50), size])
            try:
                encoded = engines.kernel.encode(raw_texts(text, offsets))
            except (UnicodeDecodeError, UnencodableError):  # From the normalizer, or from the reference.
                continue
            assert encoded.lengths.min() >= 0
            assert encoded.lengths.sum() == len(encoded.tokens)
    engines.compare([*tricky_texts(0, 50), "a", " a", "a a"], may_fall_back=True)


@pytest.mark.parametrize("shape", ["gpt2", "qwen", "llama2", "t5", "bert"])
def test_words_of_every_size_at_the_edges_of_a_batch(shape):
    engines = Engines(toy(shape, 0))
    for size in [*range(1, 70), *range(508, 518), 16_300, *range(CHUNK_BYTES - 6, CHUNK_BYTES + 4), 20_000]:
        engines.compare([("abe" * size)[:size]], may_fall_back=True)
    engines.compare(["a." * CHUNK_BYTES, "\u98a8" * 6000, *"a" * 2 * CHUNK_BYTES], may_fall_back=True)


@pytest.mark.parametrize("shape", ["llama2", "t5", "bert"])
def test_empty_and_sliced_batches(shape):
    engines = Engines(toy(shape, 0))
    assert by_document(engines.compare([])) == []
    assert by_document(engines.compare(["", ""])) == [[], []]
    engines.compare(as_texts(["one", "", "two three", "", "four"])[1:4])


def test_a_document_that_the_kernel_cannot_decide_goes_to_the_reference_and_is_counted():
    stated = toy_json("gpt2", 0)
    flags = dict.fromkeys(["special", "normalized", "lstrip", "rstrip"], False)
    token = {"content": "[MASK]", "id": len(stated["model"]["vocab"]), "single_word": True, **flags}
    engines = Engines(as_definition(stated | {"added_tokens": [token]}))
    undecided = ["\xe9[MASK]", "[MASK]\u3002 the end"]
    encoded = engines.compare(["a [MASK]", undecided[0], "", "a[MASK]", undecided[1]], may_fall_back=True)
    assert encoded.reference_bytes == len("".join(undecided).encode())
    assert [token["id"] in ids for ids in by_document(encoded)] == [True, False, False, False, True]


@pytest.mark.parametrize(("spell", "tokens"), [(" ".join, 2), (list, 1)], ids=["lines", "pairs"])
def test_a_merge_that_looks_like_a_heading_counts_only_as_a_pair(spell, tokens):
    word = "#versions"
    merges = [(word[:cut], word[cut]) for cut in range(1, len(word))]
    ids = {token: id_ for id_, token in enumerate([*CHARACTERS, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": ids, "merges": [spell(pair) for pair in merges]}
    engines = Engines(as_definition(toy_json("llama3", 0) | {"model": model, "added_tokens": []}))
    assert len(engines.compare([word]).tokens) == tokens

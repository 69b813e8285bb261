import hashlib
import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from prep.mask import GPT2_WRONG_BITS, build_mask
from prep.recipe import TokenizerSettings
from prep.tokenizer.byte_level import token_bytes
from prep.tokenizer.resolve import resolve_tokenizer
from tests.prep.mask.families import emitted_pairs, real_file
from tests.support.material import GPT2, material

pytestmark = pytest.mark.slow

STRAY_BYTES = set(map(chr, range(0xDC80, 0xDD00)))


@pytest.fixture(scope="module")
def golden():
    return json.loads(material("golden.json").read_bytes())["cases"]["mask"]["array"]["canonical_mask.npy"]


@pytest.fixture(scope="module")
def mask():
    return build_mask(GPT2)


def test_the_mask_is_the_published_one(mask, golden):
    assert (mask.dtype, mask.shape) == (np.uint8, (50304, 6288))
    assert np.bitwise_count(mask.view(np.uint64)).sum() == 70_889_701
    assert hashlib.sha256(mask).hexdigest() == golden


def test_added_tokens_and_a_larger_size_only_add_zeros(mask):
    spec = resolve_tokenizer(TokenizerSettings(GPT2, pad="<|pad|>", add_tokens=("<a>",)))
    larger = build_mask(spec, 50312)
    assert np.array_equal(larger[:50304, :6288], mask)
    assert not larger[50256:].any()
    assert not larger[:, 6282:].any()


def test_the_wrong_bits_are_all_that_a_broken_character_can_hit(mask):
    """Only the rows that end in part of a character go beyond what `boundaries` proves."""
    reference = Tokenizer.from_file(str(real_file("gpt2")))
    bytes_of = {id_: token_bytes(name) for name, id_ in reference.get_vocab().items()}
    broken = [
        id_ for id_, spelt in bytes_of.items() if spelt.decode(errors="surrogateescape")[-1] in STRAY_BYTES
    ]
    doubtful = {
        (p, int(x)) for p in broken for x in np.flatnonzero(np.unpackbits(mask[p], bitorder="little"))
    }
    followers = [reference.decode([x]) for x in {x for _, x in doubtful}]
    characters = [
        chr(code) for code in (*range(0x80, 0x800), *range(0xE000, 0x10000), *range(0x1F400, 0x1F600))
    ]
    hit = emitted_pairs(reference, [character + text for character in characters for text in followers])
    assert hit & doubtful == GPT2_WRONG_BITS

    # The others end within a character, so the letter that they forbid could never come next.
    for previous, _ in doubtful - GPT2_WRONG_BITS:
        with pytest.raises(UnicodeDecodeError, match="unexpected end of data"):
            bytes_of[previous].decode()


def test_another_vocabulary_with_the_same_pipeline_gets_no_wrong_bit(tmp_path):
    content = json.loads(real_file("gpt2").read_bytes())
    content["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    other = build_mask(tmp_path / "tokenizer.json")
    assert not any(other[p, x // 8] >> x % 8 & 1 for p, x in GPT2_WRONG_BITS)
    assert np.bitwise_count(other.view(np.uint64)).sum() > 70_000_000

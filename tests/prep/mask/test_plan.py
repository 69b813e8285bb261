"""Random vocabularies in the real pipelines, against the reference on every short string."""

import random
from itertools import product

import pytest
import tiktoken

from prep.mask import build_mask
from tests.prep.mask.families import (
    CLASSES,
    FAMILIES,
    all_strings,
    emitted_pairs,
    pipeline,
    random_merges,
    tiny_tokenizer,
    unpacked,
)

# An alphabet, and the length up to which every string of it is tried.
ALPHABETS = {
    "classes": (CLASSES, 4),
    "contractions": ("'rReElſ!", 4),
    "white space": (" \n\r\xa0!a", 5),
    "digits": ("12²a ", 5),
    "split characters": ("é©\u0301e\xa0٩ 。ー", 3),
}
PREFIX_SPACE = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
GPT2_OPTIONS = {"pre_tokenizer": PREFIX_SPACE, "normalizer": {"type": "NFC"}}


def wrongly_forbidden(reference, mask, texts):
    return [tuple(map(reference.id_to_token, pair)) for pair in emitted_pairs(reference, texts) if mask[pair]]


@pytest.mark.parametrize("alphabet", ALPHABETS)
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2 with options"])
def test_no_short_string_has_a_forbidden_pair(family, alphabet, tmp_path):
    letters, longest = ALPHABETS[alphabet]
    texts = all_strings(letters, longest)
    steps = pipeline(family) if family in FAMILIES else pipeline("gpt2") | GPT2_OPTIONS
    for seed, any_order in enumerate([False, True]):
        ignore_merges = bool((seed + list(ALPHABETS).index(alphabet)) % 2)  # A family gets all four pairs.
        merges = random_merges(random.Random(seed), letters, 60, any_order=any_order)
        reference, spec = tiny_tokenizer(tmp_path, steps, merges, ignore_merges=ignore_merges)
        mask = unpacked(build_mask(spec))
        assert mask.any()
        assert not wrongly_forbidden(reference, mask, texts)


@pytest.mark.parametrize("seeds", [25, pytest.param(2000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("any_order", [False, True])
def test_within_a_word_the_mask_is_brute_force(any_order, seeds, tmp_path):
    """Merges in any order make ranks fall while a token is built, as Llama 3's do: a few bits stay clear."""
    forbidden = missed = 0
    for seed in range(seeds):
        merges = random_merges(random.Random(seed), "ab", 20, any_order=any_order)
        reference, spec = tiny_tokenizer(tmp_path, pipeline("gpt2"), merges)
        mask = unpacked(build_mask(spec))
        words = {
            word: reference.encode(word).ids for word in ["a", "b", *(b"".join(m).decode() for m in merges)]
        }
        tokens = {word: ids[0] for word, ids in words.items() if len(ids) == 1}
        for (left, p), (right, x) in product(tokens.items(), repeat=2):
            never = reference.encode(left + right).ids != [p, x]
            assert never or not mask[p, x], (seed, left, right)
            forbidden += mask[p, x]
            missed += never and not mask[p, x]
    assert missed <= (forbidden // 20 if any_order else 0)


@pytest.mark.parametrize("strip", [False, True])
@pytest.mark.parametrize("special", [False, True])
def test_added_tokens_are_exempt_and_hide_no_forbidden_pair(special, strip, tmp_path):
    merges = [(b"a", b"s"), (b"!", b"!"), (b" ", b"a"), (b"s", b"a"), (b"a", b"a"), (b"s", b"s")]
    options = {
        "single_word": strip,
        "lstrip": strip,
        "rstrip": strip,
        "normalized": False,
        "special": special,
    }
    added = [{"id": 256, "content": "as", **options}, {"id": 262, "content": "!s", **options}]
    reference, spec = tiny_tokenizer(tmp_path, pipeline("gpt2") | {"added_tokens": added}, merges)
    mask = unpacked(build_mask(spec))
    assert mask[ord("a"), ord("a")]
    assert not mask[[256, 262]].any()
    assert not mask[:, [256, 262]].any()
    for reference.encode_special_tokens in (False, True):
        assert not wrongly_forbidden(reference, mask, all_strings("as! ", 5))


@pytest.mark.parametrize("encoding", ["r50k", "cl100k"])
def test_tiktoken_ranks_in_any_order(encoding):
    """tiktoken joins any two pieces that make a token, so several merges share a rank."""
    pattern = {
        "r50k": r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s""",
        "cl100k": r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"""
        r"""| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s""",
    }[encoding]
    for seed, (letters, longest) in enumerate([*ALPHABETS.values(), *[("ab", 10)] * 8]):
        merges = random_merges(random.Random(seed), letters, 30, any_order=True)
        tokens = [*(bytes([byte]) for byte in range(256)), *map(b"".join, merges)]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        reference = tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        mask = unpacked(build_mask(reference))
        assert mask.any()
        for text in all_strings(letters, longest):
            ids = reference.encode_ordinary(text)
            assert not mask[ids[:-1], ids[1:]].any(), (seed, text)

"""Small seeded tokenizers in every shape that the kernel takes. Their merges ignore word boundaries."""

import base64
import json
import random
from functools import cache

import pytest
from tokenizers import Tokenizer, models, trainers

from prep.tokenizer.byte_level import CHARACTERS, token_bytes
from prep.tokenizer.pipeline import DEEPSEEK_PATTERNS, PATTERNS
from prep.tokenizer.spec import Definition
from tests.prep.tokenizer.kernel.piece_toys import (
    UNIGRAM_SHAPES,
    WORDPIECE_SHAPES,
    unigram_model,
    wordpiece_model,
)
from tests.prep.tokenizer.kernel.pre_tokenizers import BYTE_LEVEL, KIMI, PRE_TOKENIZERS
from tests.prep.tokenizer.kernel.texts import tricky_texts

NFC = {"type": "NFC"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
PREPEND = {"type": "Prepend", "prepend": "\u2581"}
ADDED = (
    "<s>",
    "<s>>",
    "</s>",
    "s><",
    "[MASK]",
    "\n\n",
    "\n\n\n",
    "  ",
    " a",
    "ab",
    "\xe9",
    "\u98a8\u8eca",
    "\t",
)


def byte_level(*, prefix=False, regex=True):
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def split(pattern, behavior="Isolated", *, invert=False):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return {"type": "Sequence", "pretokenizers": [step, byte_level(regex=False)]}


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}


DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level()]}
SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
DEEPSEEK_SPLITS = [split(pattern)["pretokenizers"][0] for pattern in DEEPSEEK_PATTERNS]
BYTE_LEVEL_SHAPES = {
    "gpt2": (None, byte_level()),
    "gpt2 with a prefix and NFC": (NFC, byte_level(prefix=True)),
    "starcoder": (None, DIGITS),
    "llama3": (None, split(PATTERNS["llama3"][0])),
    "qwen": (NFC, split(PATTERNS["qwen"][0])),
    "qwen3_5": (NFC, split(PATTERNS["qwen3_5"][0])),
    "o200k": (None, split(PATTERNS["o200k"][0], "Removed", invert=True)),
    "tekken": (None, split(PATTERNS["tekken"][0])),
    "deepseek": (None, {"type": "Sequence", "pretokenizers": [*DEEPSEEK_SPLITS, byte_level(regex=False)]}),
}
SENTENCEPIECE_SHAPES = {
    "gemma": (REPLACE, SPACES),
    "llama2": ({"type": "Sequence", "normalizers": [PREPEND, REPLACE]}, None),
    **{f"metaspace {scheme}": (None, metaspace(scheme)) for scheme in ("first", "always", "never")},
}
SHAPES = [*BYTE_LEVEL_SHAPES, *SENTENCEPIECE_SHAPES, *(f"tiktoken {r}" for r in ("gpt2", "cl100k", "o200k"))]
"""BPE's."""
REGEX_SHAPES = [*PRE_TOKENIZERS, "metaspace first with a split", "no split", "tiktoken kimi"]
"""BPE's with no split rule."""
PIECE_SHAPES = UNIGRAM_SHAPES | WORDPIECE_SHAPES


def regex_shapes(quick=("falcon", "clip", "gpt1", "nllb")):
    """Return them as parameters, of which a few run by default."""
    return [pytest.param(s, marks=() if s in quick else pytest.mark.exhaustive) for s in REGEX_SHAPES]


def toy(shape, seed):
    if shape.startswith("tiktoken"):
        return _tiktoken(shape.split()[1], random.Random(seed))
    return as_definition(toy_json(shape, seed))


def as_definition(stated):
    return Definition("tokenizers", json.dumps(stated).encode())


def toy_json(shape, seed):
    chance = random.Random(f"{shape} {seed}")
    if shape in PIECE_SHAPES:
        normalizer, pre_tokenizer = PIECE_SHAPES[shape]
        model, ids = (unigram_model if shape in UNIGRAM_SHAPES else wordpiece_model)(chance)
        added = _added_tokens(chance, ids, len(ids), normalized_may_be_picky=True)
        if normalizer:  # No two may normalize to the same text.
            added = [
                token | {"normalized": token["normalized"] and token["content"].strip() != ""}
                for token in added
            ]
        return {
            "added_tokens": added,
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "model": model,
        }
    if shape in REGEX_SHAPES:
        return _with_no_rule(shape, seed, chance)
    by_character = shape in SENTENCEPIECE_SHAPES
    normalizer, pre_tokenizer = (BYTE_LEVEL_SHAPES | SENTENCEPIECE_SHAPES)[shape]
    tokens, merges = _trained(by_character)
    # Out of order, a merge can make a pair that outranks it.
    merges = chance.sample(merges, len(merges)) if seed % 2 else list(merges)
    if by_character:
        tokens = [*tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    elif chance.random() < 0.5:
        lost = CHARACTERS[4]
        tokens, merges = [t for t in tokens if lost not in t], [m for m in merges if lost not in "".join(m)]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": by_character}
    model["ignore_merges"] = not by_character and chance.random() < 0.5
    added = _added_tokens(chance, ids, len(ids), normalized_may_be_picky=not (by_character and normalizer))
    return {"added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}


def _with_no_rule(shape, seed, chance):
    """A model of characters has an unknown token, fuses it, drops such characters, or falls back to bytes."""
    by_character, suffix = shape not in BYTE_LEVEL, "</w>" if shape in ("clip", "gpt1") else None
    others = {"metaspace first with a split": [metaspace("first") | {"split": True}], "no split": []}
    tokens, merges = _trained(by_character, suffix)
    model = {"type": "BPE", "end_of_word_suffix": suffix}
    model["merges"] = chance.sample(merges, len(merges)) if seed % 2 else merges
    if by_character and seed % 4 == 3 and not suffix:
        tokens, model["byte_fallback"] = [*tokens, *(f"<0x{byte:02X}>" for byte in range(256))], True
    elif by_character:
        tokens = [*tokens, "<unk>", "\xdf</w>"]  # With a suffix, this letter can only end a word.
        model |= {"unk_token": None if seed % 4 == 2 else "<unk>", "fuse_unk": seed % 4 == 1}
    elif suffix:
        tokens = list(dict.fromkeys([*tokens, *(each + suffix for each in CHARACTERS)]))
    else:
        model["ignore_merges"] = shape != "falcon" and chance.random() < 0.5
    model["vocab"] = ids = {token: id_ for id_, token in enumerate(tokens)}
    return {
        "added_tokens": _added_tokens(chance, ids, len(ids), normalized_may_be_picky=True),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": (PRE_TOKENIZERS | others)[shape]},
        "model": model,
    }


def _added_tokens(chance, ids, next_id, *, normalized_may_be_picky):
    added = []
    for content in chance.sample(ADDED, chance.randint(2, 7)):
        token = {"content": content, "id": ids.get(content, next_id)}
        token |= {flag: chance.random() < 0.4 for flag in ("special", "normalized")}
        may_be_picky = normalized_may_be_picky or not token["normalized"]
        token |= {
            flag: may_be_picky and chance.random() < 0.2 for flag in ("single_word", "lstrip", "rstrip")
        }
        token["lstrip"] &= not content.isspace()  # The reference panics if such a token follows an `rstrip`.
        added.append(token)
        next_id += content not in ids
    return added


def _tiktoken(rule, chance):
    tokens = [token_bytes(token) for token in _trained(False)[0]]
    chance.shuffle(tokens)
    stated = {
        "name": "toy",
        "pattern": KIMI if rule == "kimi" else PATTERNS[rule][-1],
        "ranks": {base64.b64encode(token).decode(): rank for rank, token in enumerate(tokens)},
        "special_tokens": {"<s>": len(tokens) + 5, "s><": len(tokens) + 9},
    }
    return Definition("tiktoken", json.dumps(stated).encode())


@cache
def _trained(by_character, suffix=None):
    texts = tricky_texts("training", 600)
    if by_character:  # The characters left out must fall back to their bytes.
        texts = [
            text.translate({32: "\u2581", 0x8ECA: None, 0x1F33E: None, 0xDF: None, 9: None}) for text in texts
        ]
    else:
        texts = ["".join(CHARACTERS[byte] for byte in text.encode()) for text in texts]
    if suffix:  # Each piece is a word, so that many tokens end one.
        texts = [text[at : at + 5] for text in texts for at in range(0, len(text), 5)]
    tokenizer = Tokenizer(models.BPE())
    alphabet = [] if by_character else CHARACTERS
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=alphabet, max_token_length=24, show_progress=False
    )
    trainer.end_of_word_suffix = suffix
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]

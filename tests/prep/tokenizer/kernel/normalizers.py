"""Normalizers of every kind, text that is hard for them, and the comparison of the pass with the library."""

import json
import random
from functools import cache

from tokenizers import Tokenizer

from prep.tokenizer.engine import as_texts, joined_text, split_text
from prep.tokenizer.kernel.normalize import NormalizingPass
from prep.tokenizer.kernel.text import SegmentedText
from tests.support.material import hub_file

T5 = "google-t5/t5-small"
"""flan-t5, XLM-R and the multilingual MiniLM have the same `Precompiled`."""


def bert(clean=True, chinese=True, accents=None, lower=True):
    options = {"clean_text": clean, "handle_chinese_chars": chinese, "strip_accents": accents}
    return {"type": "BertNormalizer", "lowercase": lower, **options}


def replace(content, **pattern):
    return {"type": "Replace", "pattern": pattern, "content": content}


def strip(left, right):
    return {"type": "Strip", "strip_left": left, "strip_right": right}


def steps(*listed):
    return [{"type": step} if isinstance(step, str) else step for step in listed]


@cache
def precompiled():
    return json.loads(hub_file(T5).read_bytes())["normalizer"]


def steps_of(name):
    return [precompiled() if step["type"] == "Precompiled" else step for step in NORMALIZERS[name]]


SINGLE_STEPS = {
    **{name: steps(name) for name in ("Precompiled", "NFC", "NFD", "NFKC", "NFKD")},
    **{name: steps(name) for name in ("Lowercase", "StripAccents", "Nmt")},
    "BERT uncased": [bert()],
    "BERT cased": [bert(lower=False)],
    "Strip": [strip(True, True)],
}
NORMALIZERS = SINGLE_STEPS | {
    "BERT without cleaning": [bert(clean=False, chinese=False, accents=True, lower=False)],
    "BERT with accents": [bert(accents=False)],
    "flan-t5": steps("Precompiled", replace(" ", Regex=" {2,}")),
    "converted SentencePiece": steps("Precompiled", strip(False, True), replace("\u2581", Regex=" {2,}")),
    "ALBERT": steps(
        replace('"', String="``"),
        replace('"', String="''"),
        "NFKD",
        "StripAccents",
        "Lowercase",
        "Precompiled",
    ),
    "replacements": steps(
        strip(True, False),
        replace("", String="aa"),
        replace("\u2581", String=" "),
        replace("<line>" * 4, String="\n"),
        {"type": "Prepend", "prepend": "> "},
    ),
    "by the library": steps("NFC", replace(" ", Regex=r"\s+"), "Lowercase"),
}

KINDS = (
    ("a", "e", "A", "Z", "I", "the", "@[`{", "``", "'"),
    (" ", "  ", "\t", "\n", "\r", "\r\n", "\x85", "\xa0", "\u2028", "\u3000", "\u2581"),
    ("\x00", "\x01", "\x1e", "\x7f", "\xad", "\u200b", "\ufeff", "\ufffd", "\ue000", "\U0010fffd"),
    ("\u0301", "\u0323", "\u0302", "\u0334", "\u0345", "\u0344", "\u034f", "\u0f73", "\u0f71"),
    ("\u302e", "\u1b44", "\U0001d165", "\U0001d16d", "\U0001d15f", "\u08d4", "\u1df6"),  # BERT keeps these.
    ("\u200d", "\u200c", "\ufe0f", "\U0001f3fd", "\U000e0067", "\u20e3"),
    ("\xa9", "\u2122", "\u203c", "\U0001f469", "\U0001f1f3", "\U0001f1f1"),
    ("\u0600", "\u06dd", "\u0d4e", "\U000110bd"),
    ("\u0627", "\u0648", "\u0653", "\u0654", "\u064e", "\u0651", "\u0675", "\ufdfa", "\ufe70"),
    (
        "\u0915",
        "\u093c",
        "\u094d",
        "\u0940",
        "\u0958",
        "\u0e01",
        "\u0e33",
        "\u0e38",
        "\u0e48",
        "\u0b47\u0b3e",
    ),
    ("\u1100", "\u1161", "\u11a8", "\uac00", "\ud48d", "\u3131", "\u314f", "\uffa1"),
    ("\u98a8", "\uf900", "\U00020000", "\u304b", "\u3099", "\u309b", "\uff76", "\uff9e", "\uff0c", "\u337f"),
    ("\xe9", "\u1ec7", "\u0130", "\u03a3", "\u1e9e", "\u212b", "\ufb01", "\xa8", "\xbd", "\xaa", "\u0418"),
)


def hard_texts(seed, count, extras=()):
    chance, texts = random.Random(seed), []
    for _ in range(count):
        fragments = [chance.choice(kind) for kind in chance.sample(KINDS, chance.randint(1, 5)) * 2]
        fragments += chance.sample(extras, min(len(extras), chance.randrange(3)))
        texts.append("".join(chance.choices(fragments, k=chance.choice([0, 1, 2, 3, 5, 10, 30, 100]))))
    return texts


def assert_normalized_alike(listed, texts):
    stated = {"normalizer": {"type": "Sequence", "normalizers": listed}}
    stated["model"] = {"type": "BPE", "vocab": {}, "merges": []}
    library = Tokenizer.from_str(json.dumps(stated)).normalizer
    segments = NormalizingPass(listed)(SegmentedText.of_documents(*joined_text(as_texts(texts))))
    assert not segments.undecided
    assert segments.bounds.tolist() == sorted(set(segments.documents.tolist()))
    for text, ours in zip(texts, split_text(segments.text, segments.documents).to_pylist(), strict=True):
        assert ours == library.normalize_str(text), ascii(text[:300])

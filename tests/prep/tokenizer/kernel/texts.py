"""Seeded text that is dense in the cases where split rules and normalizers go wrong."""

import random

import numpy as np
import pyarrow as pa

KINDS = (
    (" ",),
    ("\n", "\r\n", "\r", "\t", " "),
    ("\x0b", "\x0c", "\x85", "\xa0", "\u2003", "\u2028", "\u3000"),
    ("a", "b", "e", "the", "ing", "s", "t", "ll"),
    ("A", "B", "S", "HTTP", "The"),
    ("'", "'s", "'t", "'re", "'VE", "'M", "'ll", "'Ll", "'d", "'\u017f", "\u2019s"),
    ("0", "7", "19", "2024"),
    ("\u0663", "\xbd", "\u2167", "\uff11", "\U0001d7d9"),
    (".", ",", "/", "-", "=", "_", "<", ">", "</", "> </", "\x00", "\x04", "\x1c"),
    ("\u3002", "\u2014", "\xab", "\u2581", "\u200d", "\ufeff", "\U0001f33e", "\U0010ffff"),
    ("\xe9", "\xdf", "\u043c", "\u041c", "\xc9", "\u01c5", "\U00010400", "\U00010428"),
    ("\u98a8", "\u8eca", "\u304c", "\u02b0", "\u0637", "\u0915", "\ud48d", "\U00020000"),
    ("\u0301", "\u0323", "\u0307", "\u0338", "\u093c", "\u0940", "\u3099", "\u0344"),
    ("\u212b", "\u0958", "\u1100", "\u1161", "\u11a8", "\uac00", "\u0b47", "\u0b3e", "\u2000"),
)


def tricky_texts(seed, count, extras=()):
    """Return documents of a few kinds of fragment each, so that rare neighbours and long runs both occur."""
    chance = random.Random(seed)
    documents = []
    for _ in range(count):
        kinds = chance.sample(KINDS, chance.randint(1, 6))
        fragments = [chance.choice(kind) for kind in kinds * 2]
        for extra in chance.sample(extras, min(len(extras), chance.randrange(4))):
            fragments += [extra, extra, extra[:-1]]
        chosen = chance.choices(fragments, k=chance.choice([0, 1, 3, 10, 30, 100]))
        documents.append(
            "".join(each * (chance.randint(2, 70) if chance.random() < 0.03 else 1) for each in chosen)
        )
    return documents


def random_words(seed, size):
    """Return `size` bytes of words that almost never repeat, in documents of 4,000."""
    chance = np.random.default_rng(seed)
    text = chance.integers(ord("a"), ord("z") + 1, size, np.uint8)
    spaces = np.cumsum(chance.integers(4, 20, size // 4))
    text[spaces[spaces < size]] = ord(" ")
    return raw_texts(text, np.append(np.arange(0, size, 4000), size))


def raw_texts(text, offsets):
    """Return bytes as documents, with no check that they are UTF-8."""
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))

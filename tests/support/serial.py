"""What shaping must give, worked out one document at a time, with the byte tokenizer."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from functools import cache, reduce

import xxhash

from tests.support.jobs import END

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def scrambled(bits):
    bits &= MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def rank(number, *key):
    """SplitMix64 in plain integers."""
    seed = int(hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).hexdigest()[:16], 16)
    return scrambled(seed + (number + 1) * GOLDEN)


def words(text, keep_digits=False):
    """Of all scripts without spaces, this knows three Chinese characters."""
    text = text if keep_digits else re.sub(r"\d+([.,]\d+)?", "0", text)
    text = "".join(each for each in unicodedata.normalize("NFKD", text) if unicodedata.category(each) != "Mn")
    return re.findall(r"[中文𠀀]|[^\W_中文𠀀]+", text.casefold())


def hashed(numbers):
    return scrambled(reduce(lambda so_far, number: so_far * GOLDEN + number, numbers))


@cache
def bands(text, ngram, count, rows):
    hashes = [hashed(map(ord, word)) for word in words(text)]
    if not (grams := [hashed(hashes[at : at + ngram]) for at in range(len(hashes) - ngram + 1)]):
        return []
    factors = [rank(number, "minhash") | 1 for number in range(count * rows)]
    least = [min((gram * factor + (gram >> 32)) % 2**32 for gram in grams) for factor in factors]
    return [
        reduce(lambda so_far, value: scrambled(so_far + GOLDEN + value), least[at : at + rows], 0)
        for at in range(0, len(least), rows)
    ]


def find_original(text, place, settings, seen):
    """Return why a text is dropped and where its original is, or None. `seen` gains its keys."""
    keys = [text] if settings.get("dedup.mode", "none") != "none" else []
    if settings.get("dedup.mode") == "minhash":
        sizes = (
            settings.get(f"dedup.{key}", size) for key, size in {"ngram": 5, "bands": 14, "rows": 8}.items()
        )
        keys += enumerate(bands(text, *sizes))
    earlier = [seen[key] for key in keys if key in seen]
    found = ("duplicate", seen[text]) if text in seen else earlier and ("near_duplicate", min(earlier))
    seen |= {key: (len(seen), place) for key in keys if key not in seen}
    return (found[0], found[1][1]) if found else None


def is_val_by_hash(text, fraction, seed=42):
    return rank(xxhash.xxh3_128_intdigest(text.encode()) >> 64, "split", seed) / 2**64 < fraction


def take(texts, settings, seen, name=None, copies=None):
    """Return each split's documents as (row, tokens), and the drops. `seen` and `copies` grow with use."""
    stream = [
        (row, text) for row, text in enumerate(texts) if text or settings.get("shuffle.mode") != "global"
    ]
    splits, dropped = {"val": [], "train": []}, Counter(blank=len(texts) - len(stream))
    if settings.get("shuffle.mode") == "global":
        stream = [
            each for _, each in sorted((rank(n, "global", 42, name), each) for n, each in enumerate(stream))
        ]
    counts, number, mode = Counter(), 0, settings.get("split.mode")
    limits = {
        "train": settings.get("budget.train_tokens") or 1e9,
        "all": settings.get("budget.tokens") or 1e9,
    }
    for at, (row, text) in enumerate(stream):
        if not text or (copy := find_original(text, (name, row), settings, seen)):
            dropped[copy[0] if text else "blank"] += 1
            if text and copies is not None:
                copies[name, row] = copy
            continue
        is_val = mode == "hash" and is_val_by_hash(text, settings["split.fraction"])
        is_val |= mode == "every_nth" and number % settings["split.every"] == 0
        number += 1
        for token in (*text.encode(), END):
            split = (
                "val"
                if is_val or (mode == "head" and counts["val"] < settings["split.val_tokens"])
                else "train"
            )
            if not splits[split] or splits[split][-1][0] != row:
                splits[split].append((row, []))
            splits[split][-1][1].append(token)
            counts.update([split, "all"])
            if any(counts[which] == limit for which, limit in limits.items()):
                dropped["over_budget"] = (len(stream) - at - 1) * (settings.get("shuffle.mode") == "global")
                return splits, +dropped
    return splits, +dropped


def best_fit(documents, length):
    """Return rows as lists of pieces."""
    pieces = [tokens[at : at + length] for tokens in documents for at in range(0, len(tokens), length)]
    rows = []
    for number in sorted(range(len(pieces)), key=lambda number: -len(pieces[number])):
        room = [length - sum(len(pieces[each]) for each in row) for row in rows]
        fits = [at for at in range(len(rows)) if room[at] >= len(pieces[number])]
        if not fits:
            rows.append([])
        rows[min(fits, key=room.__getitem__, default=-1)].append(number)
    return [[pieces[number] for number in sorted(row)] for row in rows]

"""What shaping must give, worked out one document at a time, with the byte tokenizer."""

import hashlib
import json
from collections import Counter

import xxhash

from tests.support.jobs import END

MASK = 2**64 - 1


def rank(number, *key):
    """SplitMix64 in plain integers."""
    seed = int(hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).hexdigest()[:16], 16)
    bits = (seed + (number + 1) * 0x9E3779B97F4A7C15) & MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def is_val_by_hash(text, fraction, seed=42):
    return rank(xxhash.xxh3_128_intdigest(text.encode()) >> 64, "split", seed) / 2**64 < fraction


def take(texts, settings, seen, name=None):
    """Return each split's documents as (row, tokens), and the drops. `seen` grows by what is used."""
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
        if not text or (text in seen and settings.get("dedup.mode") == "exact"):
            dropped["duplicate" if text else "blank"] += 1
            continue
        seen.add(text)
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

"""A corpus in which each document's file, row and id are known without the index."""

import numpy as np

from tests.support.jobs import END, prose, write_jsonl, write_parquet

MIXED_UP = ("shuffle.mode=block", "source.block_bytes=4000", "split.mode=every_nth", "split.every=5")
PACKED_AND_DRAWN = (
    "output.format=parquet",
    "pack.mode=concat",
    "pack.length=64",
    "split.mode=rows",
    "split.fraction=0.2",
)
NO_REPEATS = ("mixture.code.max_passes=1", "mixture.web.weight=9")


def write_corpus(folder):
    """Return the file, row and id of each text. Blank rows, which are dropped, lie among them."""
    texts = [" " if number % 7 == 3 else text for number, text in enumerate(prose(150, words=15))]
    texts[20] *= 150  # Longer than two of the tests' shards.
    files = {"a.jsonl": texts[:90], "b.parquet": texts[90:]}
    records = [{"text": text, "id": f"a-{row}"} for row, text in enumerate(files["a.jsonl"])]
    write_jsonl(folder / "a.jsonl", records)
    write_parquet(folder / "b.parquet", files["b.parquet"], row_group_size=16)
    return {
        text: (name, row, f"a-{row}" if name == "a.jsonl" else None)
        for name, rows in files.items()
        for row, text in enumerate(rows)
        if text.strip()
    }


def document_at(tokens, position):
    """With the byte tokenizer, return the text of a token's document, and the token's place in it."""
    ends = np.flatnonzero(np.array(tokens) == END)
    start, stop = ends[ends < position].max(initial=-1) + 1, ends[ends >= position][0]
    return bytes(tokens[start:stop]).decode(), position - start


def write_mixture(folder):
    """Return the settings of a mixture, and the text of each source, file and row.

    Both have a file of one name, with other columns and text steps. The second is short, so it repeats.
    """
    web, code = prose(60, seed=1, words=12), prose(7, seed=2, words=12)
    web[9] = web[4]
    code[2] *= 4
    write_jsonl(folder / "web/a.jsonl", web)
    write_jsonl(folder / "code/a.jsonl", [{"content": text} for text in code])
    settings = {
        "web": {"weight": 1, "path": folder / "web"},
        "code": {"weight": 1, "path": folder / "code", "max_passes": 99, "template.default": "'# {content}'"},
    }
    texts = {("web", "a.jsonl", row): text for row, text in enumerate(web)}
    texts |= {("code", "a.jsonl", row): f"# {text}" for row, text in enumerate(code)}
    return [
        f"mixture.{name}.{key}={value}" for name in settings for key, value in settings[name].items()
    ], texts


def random_shaping(random):
    """Return settings for `write_mixture`'s sources, drawn from all that go together."""
    pack = random.choice(["none", "concat", "best_fit"])
    formats = {"none": ["raw", "llmc", "megatron", "olmo", "parquet"], "concat": ["npy", "parquet"]}
    splits = ["none", "head", "head", "every_nth", "hash", *["rows"] * 2 * (pack == "concat")]
    settings = {
        "pack.mode": pack,
        "output.format": random.choice(formats.get(pack, ["parquet"])),
        "split.mode": (split := random.choice(splits)),
        **{
            "none": {},
            "head": {"split.val_tokens": random.randint(20, 400)},
            "every_nth": {"split.every": 4},
        }.get(split, {"split.fraction": 0.2}),
        "shuffle.mode": random.choice(["none", "block", "global"]),
        "dedup.mode": random.choice(["none", "exact"]),
        "tokenizer.frame": random.choice(["eos", "eos", "bos", "both", "none"]),
        "unigram_counts.enabled": True,
        random.choice(["budget.tokens", *["budget.train_tokens"] * (split != "rows")]): random.randint(
            900, 4000
        ),
    } | ({} if pack == "none" else {"pack.length": random.randint(20, 150)})
    if settings["tokenizer.frame"] == "both":
        settings["tokenizer.bos"] = 1
    return [*(f"{key}={value}" for key, value in settings.items()), *NO_REPEATS * (split == "rows")]

"""The planner and the writers' spans against a serial version, on parts that exist only in memory."""

import math
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.errors import UserError
from prep.layout.allocator import SplitAllocator
from prep.layout.splits import split_rule
from prep.output.names import ShardNames
from prep.plan.sources import SourceResult
from prep.plan.step import plan_shards
from prep.recipe import Pack, Recipe


def recipe_with(**groups):
    plain = Recipe()
    return replace(plain, **{name: replace(getattr(plain, name), **keys) for name, keys in groups.items()})


def serial(lengths, recipe):
    """Return each split's tokens, as (record, position in it), and how many records were read."""
    split, budget, splits, number = recipe.split, recipe.budget, {"val": [], "train": []}, 0
    for record, length in enumerate(lengths):
        for position in range(length):
            is_head = split.mode == "head" and len(splits["val"]) < split.val_tokens
            is_nth = split.mode == "every_nth" and number % split.every == 0
            splits["val" if is_head or is_nth else "train"].append((record, position))
            if sum(map(len, splits.values())) == budget.tokens or len(splits["train"]) == budget.train_tokens:
                return splits, record + 1
        number += length > 0
    return splits, len(lengths)


def planned(parts, recipe, row_length=None):
    """Return the plan, and each shard's tokens as the writers would gather them."""
    tables = {str(index): records_of(lengths) for index, lengths in enumerate(parts)}
    recipe, rule = replace(recipe, pack=Pack("concat" if row_length else "none")), split_rule(recipe.split)
    allocator = SplitAllocator(rule, recipe.budget, tables.get)
    for name in tables:
        allocator.add(rule.receipt(name, tables[name], "train"))
        if allocator.is_full:
            break
    work = SimpleNamespace(records=tables.get)
    no_funnel = SimpleNamespace(note_partial_row=lambda *_: None)
    plan = plan_shards(recipe, row_length, 0, work, [SourceResult(None, allocator, drop_log=no_funnel)])
    return plan, [(shard.split, gather(shard, parts)) for shard in plan.shards]


def records_of(lengths):
    reasons = pa.array([None if length else "blank" for length in lengths], pa.string())
    tokens = pa.array(lengths, pa.int64())
    return pa.table(
        {"tokens": tokens, "text_bytes": tokens, "reason": reasons, "detail": pa.nulls(len(lengths))}
    )


def gather(shard, parts):
    first_records = [0, *accumulate(map(len, parts))]
    tokens, offset = [None] * shard.tokens, 0
    for span in shard.spans:
        lengths, first = parts[int(span.part)], first_records[int(span.part)]
        stored = [(first + record, at) for record, length in enumerate(lengths) for at in range(length)]
        segments = span.segments(records_of(lengths), offset)
        segments = shard.rows.move(segments, shard.rows.positions()) if shard.rows else segments
        for record, _, skipped, length, source, target in zip(*vars(segments).values(), strict=True):
            assert stored[source] == (first + record, skipped)
            tokens[target : target + length] = stored[source : source + length]
        offset += span.tokens
    return tokens


def pieces(tokens, size):
    return [tokens[at : at + size] for at in range(0, len(tokens), size)]


def optional(largest):
    return st.none() | st.integers(1, largest)


PARTS = st.lists(st.lists(st.integers(0, 9), max_size=8), min_size=1, max_size=8)
SPLITS = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["none", "head", "every_nth"]),
        "every": st.integers(2, 12),
        "val_tokens": st.integers(1, 40),
    }
)
BUDGETS = st.fixed_dictionaries({"tokens": optional(120), "train_tokens": optional(120)})


@settings(max_examples=600)
@given(PARTS, SPLITS, BUDGETS, optional(50), optional(7))
def test_shards_are_the_serial_stream_cut_at_exact_tokens(parts, split, budget, shard_rows, row_length):
    row = row_length or 1
    recipe = recipe_with(
        split=split, budget=budget, output={"shard_tokens": shard_rows and shard_rows * row + row - 1}
    )
    lengths = [length for part in parts for length in part]
    streams, read = serial(lengths, recipe)
    whole = {name: tokens[: len(tokens) - len(tokens) % row] for name, tokens in streams.items()}
    if not whole["train"]:
        with pytest.raises(UserError, match="no train tokens"):
            planned(parts, recipe, row_length)
        return
    plan, shards = planned(parts, recipe, row_length)
    assert shards == [
        (name, shard) for name in whole for shard in pieces(whole[name], (shard_rows or 999) * row)
    ]
    assert plan.counts.records == read
    assert plan.counts.documents == len({record for tokens in whole.values() for record, _ in tokens})
    assert plan.counts.dropped["blank"] == lengths[:read].count(0)
    assert plan.partial_row_tokens == sum(len(tokens) % row for tokens in streams.values())


@settings(max_examples=300)
@given(PARTS, SPLITS, BUDGETS, st.integers(1, 30))
def test_whole_documents_fill_each_shard_as_far_as_they_fit(parts, split, budget, size):
    recipe = recipe_with(split=split, budget=budget, output={"shard_tokens": size, "format": "parquet"})
    parts = [*parts, [9] * 30]
    streams, _ = serial([length for part in parts for length in part], recipe)
    expected = []
    for name, tokens in streams.items():
        for record in dict.fromkeys(record for record, _ in tokens):
            document = [token for token in tokens if token[0] == record]
            if not expected or expected[-1][0] != name or len(expected[-1][1] + document) > size:
                expected.append((name, []))
            expected[-1][1].extend(document)
    if streams["train"]:
        assert planned(parts, recipe)[1] == expected


@settings(max_examples=200)
@given(PARTS, st.integers(1, 7), st.floats(0.01, 0.5), st.integers(0, 99), optional(6))
def test_the_rows_split_draws_rows_in_the_permutations_order(parts, length, fraction, seed, shard_rows):
    parts = [*parts, [30]]
    split = {"mode": "rows", "fraction": fraction, "seed": seed}
    recipe = recipe_with(split=split, output={"shard_tokens": shard_rows and shard_rows * length})
    stream = serial([tokens for part in parts for tokens in part], recipe)[0]["train"]
    rows = [row for row in pieces(stream, length) if len(row) == length]
    drawn = [token for at in np.random.default_rng(seed).permutation(len(rows)) for token in rows[at]]
    cut = math.ceil(fraction * len(rows)) * length
    splits = {"val": drawn[:cut], "train": drawn[cut:]}
    expected = [
        (name, shard) for name in splits for shard in pieces(splits[name], (shard_rows or 999) * length)
    ]
    assert planned(parts, recipe, length)[1] == expected


@pytest.mark.parametrize("numbering", ["by_split", "continuous"])
def test_names_sort_in_order_however_many_shards_there_are(numbering):
    namer = ShardNames(recipe_with(output={"numbering": numbering}).output)
    names = namer.assign({"val": 2, "train": 1001})
    assert names["train"] == sorted(set(names["train"]))
    assert names["train"][0] == {"by_split": "train_0000.bin", "continuous": "train_0002.bin"}[numbering]
    assert all(map(namer.could_name, names["val"] + names["train"]))
    assert not any(map(namer.could_name, ["train.bin", "train_000.npy", "my_train_000.bin"]))


def test_a_split_with_no_shards_does_not_widen_the_numbers():
    namer = ShardNames(recipe_with(output={"digits": 1}).output)
    names = namer.assign({"val": 0, "train": 2})
    assert names == {"val": [], "train": ["train_0.bin", "train_1.bin"]}

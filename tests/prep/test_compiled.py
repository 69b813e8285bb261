"""Damage to the cache of tables and code. tests/system/tokenizer/test_start.py tests it across processes."""

import pickle
from collections import namedtuple

import numpy as np
import pytest

from prep import cache
from prep import compiled as compiling

TABLES = {
    "name": np.array("millrace"),
    "ids": np.arange(6, dtype=np.uint32).reshape(2, 3),
    "none": np.zeros(0),
}
Pair = namedtuple("Pair", ["first", "second"])
Swapped = namedtuple("Pair", ["second", "first"])
Swapped.__qualname__ = "Swapped"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)


def damaged(data, step):
    """Yield copies of the data: cut, grown, blanked, and with a flipped bit in every `step`th byte."""
    yield from (b"", data[:16], data[:-1], data + b"\0", bytes(len(data)))
    for at in range(0, len(data), step):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def load_tables(subject="a subject"):
    """Check the tables that the cache gives, and return whether they had to be made."""
    made = []
    tables = compiling.cached_arrays("prep.compiled", "numpy", subject, lambda: made.append(1) or TABLES)
    assert repr(tables) == repr(TABLES)
    assert all(table.flags.writeable for table in tables.values())  # Or numba would compile for another type.
    return bool(made)


def test_damaged_tables_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "version", lambda _: "1")  # The real one takes most of this test's time.
    assert [load_tables(), load_tables()] == [True, False]
    (file,) = (tmp_path / "tables").iterdir()
    whole = file.read_bytes()
    for data in damaged(whole, 1):
        file.write_bytes(data)
        assert load_tables()
        assert file.read_bytes() == whole


def test_an_entry_under_anothers_name_is_made_again(tmp_path):
    assert [load_tables("one"), load_tables("other")] == [True, True]
    one, other = (tmp_path / "tables").iterdir()
    one.write_bytes(other.read_bytes())
    assert sorted([load_tables("one"), load_tables("other")]) == [False, True]


def first_of(pair):
    return pair.first


def result_and_hits(pair):
    kernel = compiling.compiled(first_of)
    return kernel(pair), len(kernel.stats.cache_hits)


def test_damaged_code_is_never_loaded_and_is_compiled_again(tmp_path):
    kernel = compiling.compiled(first_of)
    assert [kernel(Pair(1, 2)), result_and_hits(Pair(1, 2))] == [1, (1, 1)]
    (file,) = (tmp_path / "code").iterdir()
    for data in damaged(file.read_bytes(), 7):
        file.write_bytes(data)
        assert kernel._cache.load_overload(kernel.signatures[0], kernel.targetctx) is None
    assert [result_and_hits(Pair(1, 2)), result_and_hits(Pair(1, 2))] == [(1, 0), (1, 1)]


def test_each_signature_gets_its_own_code_even_if_two_print_alike():
    pairs = [Pair(1, 2), Pair(0.5, 2), Pair(1, 2), Pair(0.5, 2), Swapped(1, 2)]
    assert list(map(result_and_hits, pairs)) == [(1, 0), (0.5, 0), (1, 1), (0.5, 1), (2, 0)]


def test_a_pickle_brings_code_and_tables_to_a_machine_that_has_none(tmp_path, monkeypatch):
    assert [load_tables(), result_and_hits(Pair(1, 2))] == [True, (1, 0)]
    sent = pickle.dumps(cache.with_cache(abs))
    for machine in ("a child of the driver", "a new node"):
        monkeypatch.setattr(cache, "cache_folder", lambda machine=machine: tmp_path / machine)
        sent = pickle.dumps(function := pickle.loads(sent))
        assert function(-3) == 3
        assert [load_tables(), result_and_hits(Pair(1, 2))] == [False, (1, 1)]

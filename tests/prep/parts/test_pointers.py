import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.parts import payload
from prep.parts.part import Part, Reading
from prep.parts.payload import DamagedPartError
from prep.parts.pointers import Pointers
from prep.parts.spans import Span
from prep.records import IDS, TEXT

SIZES = st.tuples(st.integers(1, 6) | st.integers(120, 140), st.sampled_from([0, 3, 64, 300]))


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(payload, "PAGE_BYTES", 64)
    monkeypatch.setattr(payload, "CHEAPER_THAN_A_REQUEST", 64)


def store(path, sizes, seed=0):
    """Return the documents, as their ids and their text."""
    random = np.random.default_rng(seed)
    documents = [(random.bytes(2 * tokens), random.bytes(text)) for tokens, text in sizes]
    ids, texts = (pa.array(each, pa.large_binary()) for each in zip(*documents, strict=True))
    columns = {"row": range(len(sizes)), "tokens": [tokens for tokens, _ in sizes], IDS: ids, TEXT: texts}
    Part.store(str(path), pa.table(columns), Reading())
    return documents


def pointers_into(path):
    part = Part.open(str(path))
    return Pointers.into(part, Span("", 0, part.lengths.sum()).segments(part.records), 0, lambda name: True)


def contents(pointers):
    return list(zip(*pointers.read().select([IDS, TEXT]).to_pydict().values(), strict=True))


@settings(max_examples=60)
@given(st.lists(st.lists(SIZES, min_size=1, max_size=6), min_size=1, max_size=3), st.data())
def test_any_pieces_of_any_parts_are_read_back_through_two_tables(tmp_path_factory, parts, data):
    folder = tmp_path_factory.mktemp("parts")
    stored = {folder / f"{at}": store(folder / f"{at}", sizes, at) for at, sizes in enumerate(parts)}
    for table in (folder / "first", folder / "second"):
        paths = [list(stored)[-1], *data.draw(st.lists(st.sampled_from(list(stored)), max_size=3))]
        documents = [each for path in paths for each in stored[path]]
        which = data.draw(st.lists(st.integers(0, len(documents) - 1), min_size=1, max_size=12))
        whole = np.array([len(documents[at][0]) // 2 for at in which])
        skipped = np.array([data.draw(st.integers(0, tokens - 1)) for tokens in whole.tolist()])
        joined = Pointers.join(list(map(pointers_into, paths)))
        joined.pieces(np.array(which), skipped, whole - skipped).store(str(table))
        stored[table] = [
            (documents[at][0][2 * cut :], documents[at][1]) for at, cut in zip(which, skipped, strict=True)
        ]
        assert contents(pointers_into(table)) == stored[table]


def test_a_part_that_was_made_again_with_other_tokens_is_not_read(tmp_path):
    store(tmp_path / "part", [(100, 5)])
    pointers_into(tmp_path / "part").store(str(tmp_path / "table"))
    store(tmp_path / "part", [(100, 5)], seed=1)
    with pytest.raises(DamagedPartError, match="part is damaged"):
        pointers_into(tmp_path / "table").read()

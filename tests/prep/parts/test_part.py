import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.arrays import as_binary, from_binary, offsets_of
from prep.parts.part import Part, Reading
from prep.parts.payload import PAGE_BYTES, DamagedPartError
from prep.parts.spans import Span
from prep.records import IDS

COUNT = 3_000_000


def store(path, dtype="uint16", records=1):
    tokens = np.random.default_rng(0).integers(0, 60_000, COUNT).astype(dtype)
    lengths = np.full(records, COUNT // records)
    table = pa.table({"tokens": lengths, IDS: as_binary(tokens, offsets_of(lengths))})
    Part.store(str(path), table, Reading(True, 1, 2, 3))
    return tokens


@pytest.fixture(scope="module", params=["uint16", "uint32"])
def stored(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("part") / "a.part"
    return store(path, request.param), Part.open(str(path))


@given(st.lists(st.integers(0, COUNT) | st.integers(32_760, 32_775), max_size=12))
def test_any_runs_of_tokens_are_read_back(stored, bounds):
    tokens, part = stored
    starts, stops = np.array(sorted(set(bounds))[: len(set(bounds)) // 2 * 2], np.int64).reshape(-1, 2).T
    expected = np.concatenate([tokens[:0], *(tokens[a:b] for a, b in zip(starts, stops, strict=True))])
    segments = Span("a", 0, COUNT).segments(part.records).trim(np.zeros_like(starts), starts, stops)
    assert np.array_equal(from_binary(part.read(segments)[IDS], tokens.dtype), expected)


SIZES = st.sampled_from([0, 1, 1000, PAGE_BYTES - 1, PAGE_BYTES, 2 * PAGE_BYTES + 1])


@given(st.lists(st.tuples(SIZES, SIZES, st.booleans()), min_size=1, max_size=8))
def test_any_documents_payloads_are_read_back(tmp_path_factory, documents):
    random, uri = np.random.default_rng(0), str(tmp_path_factory.getbasetemp() / "payloads.part")
    *sizes, is_wanted = zip(*documents, strict=True)
    payloads = {f"payload:{name}": list(map(random.bytes, sizes[at])) for at, name in enumerate("ab")}
    chunked = {name: pa.chunked_array([[v] for v in payloads[name]], pa.large_binary()) for name in payloads}
    Part.store(uri, pa.table({"tokens": [1] * len(documents), **chunked}), Reading())
    (part := Part.open(uri)).check_payloads()
    wanted = np.flatnonzero(is_wanted)
    read = part.read(Span("a", 0, len(documents)).segments(part.records).trim(wanted, wanted, wanted + 1))
    for name, values in payloads.items():
        assert read[name].to_pylist() == [values[at] for at in wanted]


def test_a_table_larger_than_the_first_read_is_read_whole(tmp_path):
    store(tmp_path / "a.part", records=300_000)
    part = Part.open(str(tmp_path / "a.part"))
    assert (part.lengths.sum(), part.reading) == (COUNT, Reading(True, 1, 2, 3))


@pytest.mark.parametrize("place", [0, 7, 9, 100, 2000, 3_000_000, -1])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_damage_anywhere_is_noticed(tmp_path, place, harm):
    path = tmp_path / "a.part"
    store(path)
    data = bytearray(path.read_bytes())
    data[place] ^= 0x80
    path.write_bytes(data if harm == "flip" else data[:place])
    with pytest.raises(DamagedPartError):
        Part.open(str(path)).check_payloads()

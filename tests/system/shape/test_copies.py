"""De-duplication against a serial version, and on real pages."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.transforms.minhash import sign
from tests.prep.shape.conftest import small_tasks  # noqa: F401
from tests.prep.shape.test_dedup import LISTED, MINHASH, copies_in, write_texts
from tests.support import serial
from tests.support.jobs import prepare
from tests.support.material import material

TEXTS = st.lists(
    st.lists(st.sampled_from(["a", "B", "b,", "c", "7", "中"]), min_size=1, max_size=6).map(" ".join),
    min_size=1,
    max_size=25,
)
CHOICES = st.fixed_dictionaries(
    {
        "shuffle.mode": st.sampled_from(["none", "global"]),
        "source.block_bytes": st.sampled_from([50, 120]),
        "execution.workers": st.integers(1, 3),
        "budget.tokens": st.integers(8, 150),
    }
)
MODES = st.just({"dedup.mode": "exact"}) | st.fixed_dictionaries(
    {"dedup.mode": st.just("minhash")}
    | dict.fromkeys(["dedup.ngram", "dedup.bands", "dedup.rows"], st.integers(1, 3))
)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(TEXTS, min_size=1, max_size=3), MODES, CHOICES)
def test_each_copy_names_the_original_that_a_serial_version_finds(tmp_path_factory, drawn, mode, choices):
    folder, chosen = tmp_path_factory.mktemp("job"), mode | choices
    sources = (
        {name: [name, *texts] for name, texts in zip("xyz", drawn, strict=False)}
        if drawn[1:]
        else {None: drawn[0]}
    )
    expected, seen, entries = (
        {},
        {},
        [f"budget.tokens={len(drawn) * chosen['budget.tokens']}", "source.path=null"],
    )
    for name, texts in sources.items():
        serial.take(texts, chosen, seen, name, expected)
        path = write_texts(folder / str(name), texts)
        own = [f"mixture.{name}.{each}" for each in (f"path={path}", "weight=1", "max_passes=999")]
        entries += own if name else [f"source.path={path}"]
    output = prepare(
        "x", folder / "out", *(f"{key}={value}" for key, value in chosen.items()), *entries, LISTED
    )
    assert copies_in(output) == expected


def real_pages():
    folder = material("corpus/crawl/duplicates")
    pages = pq.read_table(folder / "documents.parquet")
    return (
        pages,
        sign(pages["text"].combine_chunks().cast(pa.large_string()), 5, 14, 8),
        pq.read_table(folder / "pairs.parquet"),
    )


def test_real_pairs_are_caught_as_often_as_the_bands_predict():
    """The similarities are those of datatrove's n-grams, so this tests our normalizing too."""
    pages, bands, pairs = real_pages()
    rows = {name: row for row, name in enumerate(pages["id"].to_pylist())}
    one, other = (bands[[rows[name] for name in pairs[side].to_pylist()]] for side in "ab")
    caught, similarity = (one == other).any(axis=1), np.asarray(pairs["jaccard"])
    chance, tenths = 1 - (1 - similarity**8) ** 14, np.minimum(similarity * 10, 9).astype(int)
    for tenth in range(3, 10):
        its, expected = tenths == tenth, chance[tenths == tenth]
        theirs = np.asarray(pairs["datatrove_match"])[its].mean()
        print(
            f"0.{tenth}: {its.sum()} pairs, {expected.mean():.1%} predicted, "
            f"{caught[its].mean():.1%} caught, {theirs:.1%} by datatrove"
        )
        # One page's versions make about three pairs in a range, which are caught together.
        assert (
            abs(caught[its].sum() - expected.sum()) < 1 + 3 * (3 * (expected * (1 - expected)).sum()) ** 0.5
        )


def test_no_two_kept_pages_share_a_band_and_each_copy_is_like_its_original(tmp_path, monkeypatch):
    monkeypatch.undo()
    pages, bands, _ = real_pages()
    source = write_texts(tmp_path, pages["text"].to_pylist())
    output = prepare(source, tmp_path / "out", MINHASH, LISTED, "source.block_bytes=500k")
    kept = bands[[entry["row"] for entry in output.index()]]
    assert len(np.unique(kept[kept != 0])) == np.count_nonzero(kept)
    words = map(serial.words, pages["text"].to_pylist())
    grams = [{tuple(each[at : at + 5]) for at in range(max(1, len(each) - 4))} for each in words]
    for (_, row), (_, (_, original)) in copies_in(output).items():
        assert len(grams[row] & grams[original]) > 0.3 * len(grams[row] | grams[original])
    clusters = len(pages["datatrove_cluster"].unique())
    print(f"{len(kept)} kept, and datatrove has {clusters} clusters")
    assert 0.9 < len(kept) / clusters < 1.1

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.mask import first_forbidden, load_mask
from tests.prep.mask.families import unpacked

A, B = b"ab"
NO_STARTS = np.empty(0, np.int64)


@given(
    tokens=st.lists(st.sampled_from([A, B, 0, 256, 257, 383, 384, 65535]), max_size=12),
    starts=st.sets(st.integers(-2, 14)),
    ignore=st.sampled_from([(), {(A, B)}]),
)
def test_it_finds_what_a_loop_finds(small_mask, tokens, starts, ignore):
    forbidden = set(zip(*np.nonzero(unpacked(small_mask)), strict=True)) - set(ignore)
    hits = (
        at for at in range(1, len(tokens)) if (tokens[at - 1], tokens[at]) in forbidden and at not in starts
    )
    found = first_forbidden(small_mask, np.array(tokens, np.uint16), np.array(sorted(starts)), ignore=ignore)
    assert found == next(hits, None)


def test_stories_with_no_separator_may_meet_at_a_forbidden_pair(small_mask, tmp_path):
    np.save(tmp_path / "mask.npy", small_mask)
    mask, tokens = load_mask(tmp_path / "mask.npy"), np.array([B, A, B, A], np.uint32)
    assert first_forbidden(mask, tokens, np.array([0, 2])) is None
    assert first_forbidden(mask, tokens, NO_STARTS) == 2


def test_a_batch_of_rows_is_refused():
    with pytest.raises(ValueError, match="one stream"):
        first_forbidden(np.zeros((8, 1), np.uint8), np.ones((2, 3), np.uint16), [])

"""The order in which a pool's messages reach the driver does not matter."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.errors import UserError
from ray_jobs.runners.pool import Message, in_order


def test_a_failure_is_raised_in_its_turn_and_repeats_are_ignored():
    first, failure = Message(0, 0, ("0-0",)), Message(2, 0, error=UserError("block 2"))
    arrivals = [failure, first, Message(1, 0, ("1-0",)), first, Message(0, 1, ("0-1",))]
    ordered = in_order([*arrivals, Message(1, 1), Message(0, 2)])
    assert [next(ordered).results for _ in range(5)] == [("0-0",), ("0-1",), (), ("1-0",), ()]
    with pytest.raises(UserError, match="block 2"):
        next(ordered)


def test_what_comes_of_skipped_items_is_ignored():
    wanted = [0]
    arrivals = [Message(1, 0, error=UserError("block 1")), Message(2, 0, ("2-0",)), Message(0, 0, ("0-0",))]
    ordered = in_order([*arrivals, Message(0, 1, ("0-1",))], lambda: wanted[-1])
    assert next(ordered).results == ("0-0",)
    wanted.append(2)
    assert [message.results for message in ordered] == [("2-0",)]


@given(st.lists(st.integers(0, 3), max_size=6), st.randoms())
def test_any_order_of_arrival_gives_the_order_of_the_items(result_counts, random):
    messages = [
        Message(position, number, (f"{position}-{number}",) if number < count else ())
        for position, count in enumerate(result_counts)
        for number in range(count + 1)
    ]
    arrivals = messages + messages[::2]
    random.shuffle(arrivals)
    assert list(in_order(arrivals)) == messages

import numpy as np
import pytest

from prep.loader.order import shuffled


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_each_epoch_holds_each_item_once(count):
    for epoch in shuffled(np.arange(3 * count), count, seed=5).reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_seeds_and_epochs_give_unrelated_orders():
    count = 10_000
    epochs = [shuffled(np.arange(2 * count), count, seed).reshape(2, count) for seed in (0, 1, -1)]
    orders = np.vstack([np.arange(count), *epochs])
    neighbours = [np.corrcoef(order[:-1], order[1:])[0, 1] for order in orders[1:]]
    assert np.abs([*np.corrcoef(orders)[np.triu_indices(len(orders), 1)], *neighbours]).max() < 0.04


def test_an_item_is_equally_likely_in_every_place():
    count, epochs = 10, 5000
    places = shuffled(np.arange(count * epochs), count, seed=0).reshape(epochs, count).T
    tallies = np.array([np.bincount(place) for place in places])
    assert np.abs(tallies / (epochs / count) - 1).max() < 0.17


def test_a_trillion_items_need_no_memory_and_are_drawn_from_all_over():
    count = 10**12
    items = shuffled(np.arange(count - 10_000, count), count, seed=0)
    assert len(set(items.tolist())) == 10_000
    assert np.bincount(items * 10 // count).tolist() == pytest.approx([1000] * 10, abs=120)


def test_the_order_is_the_one_that_saved_states_rely_on():
    assert shuffled(np.arange(8), 1_000_003, seed=7).tolist() == [
        613798,
        708741,
        302814,
        493052,
        519144,
        52635,
        483913,
        985781,
    ]

import numpy as np
import pytest

from mae.data.hashing import hashed, permute
from mae.data.order import Order


def sample_numbers(order, positions):
    shards, rows = order.samples(positions)
    assert (rows < order.counts[shards]).all()
    return (order.counts.cumsum() - order.counts)[shards] + rows


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_comes_once_an_epoch_whatever_the_layout(seed):
    random = np.random.default_rng(seed)
    counts = np.append(random.integers(0, 30, random.integers(0, 20)), 1)
    order = Order(counts, int(random.integers(1, 50)), seed, int(random.integers(1, 9)), int(random.integers(0, 5)))
    positions = np.arange(3 * order.total)
    numbers = sample_numbers(order, positions)
    for epoch in numbers.reshape(3, -1):
        assert sorted(epoch) == list(range(order.total))
    some = random.permutation(positions)[:5]
    assert (sample_numbers(order, some) == numbers[some]).all()


def test_each_epoch_and_seed_has_its_own_order():
    orders = [sample_numbers(Order(np.array([100]), 8, seed), np.arange(300)).reshape(3, 100) for seed in range(3)]
    assert len(np.unique(np.concatenate(orders), axis=0)) == 9


@pytest.mark.parametrize("size", [2, 3, 7, 50])
def test_shuffles_are_even(size):
    trials = 200 * size
    places = permute(
        np.tile(np.arange(size), trials), np.full(trials * size, size), hashed(np.arange(trials)).repeat(size)
    )
    for index_places in places.reshape(trials, size).T:
        assert np.abs(np.bincount(index_places, minlength=size) - 200).max() < 70


def test_neighbours_are_strangers():
    numbers = sample_numbers(Order(np.array([10_000]), 8, 0), np.arange(10_000))
    assert abs(np.corrcoef(numbers[:-1], numbers[1:])[0, 1]) < 0.03


def test_nodes_that_divide_the_lanes_fetch_each_shard_about_once():
    order = Order(np.full(1024, 20), batch_size=256, seed=0, lanes=16, window=8)
    shards = order.samples(np.arange(order.total))[0].reshape(-1, 16, 16)  # [steps, nodes, slots]
    assert sum(len(np.unique(shards[:, node])) for node in range(16)) / 1024 < 1.02


def test_upcoming_shards_are_few_and_come_in_time():
    order = Order(np.full(64, 21), batch_size=8, seed=0, lanes=4, window=3)
    for step in range(400):
        positions = step * 8 + np.arange(4)  # two lanes' slots
        upcoming = order.upcoming(positions)
        assert len(upcoming) <= 2 * 3 * 3  # a step may straddle two windows
        assert set(order.samples(positions)[0]) | set(order.samples(positions + 8)[0]) <= set(upcoming)


def test_far_positions_need_no_replay():
    order = Order(np.full(1000, 10**6), batch_size=4096, seed=0)
    assert len(set(sample_numbers(order, 4096 * 10**9 + np.arange(4096)))) == 4096

import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from accelerate import skip_first_batches
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from accelerate_dl_patch import FeistelSampler
from accelerate_dl_patch.sampler import Permutation
from tests.support.harness import alone, make_accelerator


def test_it_is_a_bijection_for_every_small_size():
    for size in [*range(700), 1023, 1024, 1025, 4095, 4096, 4097, 65_537]:
        assert sorted(FeistelSampler(size, seed=size)) == list(range(size))


@given(st.integers(1, 2**62), st.integers(), st.floats(0, 1))
def test_any_slice_of_any_size_is_distinct_and_in_range(size, seed, fraction):
    start = int(fraction * (size - 1))
    values = Permutation(size, seed, 0)[start : start + 300].tolist()
    assert len(set(values)) == len(values) == min(300, max(size - start, 0))
    assert all(0 <= value < size for value in values)


def chi_square_is_ordinary(counts):
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), counts.size - 1
    return abs(statistic - freedom) < 4.5 * math.sqrt(2 * freedom)


def test_all_orders_of_a_small_dataset_are_equally_likely():
    counts = Counter(tuple(FeistelSampler(4, seed)) for seed in range(1200))
    assert chi_square_is_ordinary([counts[order] for order in itertools.permutations(range(4))])


@pytest.mark.parametrize("size", [100_000, 10**10])
def test_an_index_depends_neither_on_its_place_nor_on_its_neighbour_nor_on_the_last_epoch(size):
    first, second = (Permutation(size, 0, epoch)[:50_000].astype(float) / size for epoch in (0, 1))
    for one, other in [(np.linspace(0, 1, 50_000), first), (first[1:], first[:-1]), (first, second)]:
        assert chi_square_is_ordinary(np.histogram2d(one, other, 20, [[0, 1], [0, 1]])[0])


def test_the_order_never_changes_between_releases():
    assert list(FeistelSampler(10, seed=1)) == [1, 6, 7, 8, 4, 9, 5, 2, 0, 3]


def test_a_skip_deep_into_ten_billion_samples_takes_little_memory():
    def run():
        size = 10**10
        loader = make_accelerator().prepare(DataLoader(range(size), 4, sampler=FeistelSampler(size)))
        tracemalloc.start()
        batch = next(iter(skip_first_batches(loader, 2_000_000_000)))
        return batch.tolist(), tracemalloc.get_traced_memory()[1]

    batch, peak = alone(run)
    assert batch == Permutation(10**10, 0, 0)[8 * 10**9 : 8 * 10**9 + 4].tolist()
    assert peak < 10**6


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="not -1"):
        FeistelSampler(-1)

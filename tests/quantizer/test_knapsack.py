import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packweight.quantizer.knapsack import solve

OPTIONS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 1000).map(lambda n: n / 7)), min_size=1, max_size=4)


def totals(options):
    return sum(size for size, _ in options), sum(loss for _, loss in options)


@given(st.lists(OPTIONS, max_size=6), st.integers(0, 80))
def test_no_combination_does_better(items, spare):
    capacity = sum(min(options)[0] for options in items) + spare
    sizes, losses = ([[option[field] for option in options] for options in items] for field in (0, 1))
    size, loss = totals([options[i] for options, i in zip(items, solve(sizes, losses, capacity).choices, strict=True)])
    assert size <= capacity
    assert loss == pytest.approx(min(loss for size, loss in map(totals, itertools.product(*items)) if size <= capacity))


def test_a_problem_of_a_large_models_size_matches_the_table_over_all_sizes():
    random, widths = np.random.default_rng(0), np.arange(16, 64)
    sizes = [widths * units for units in random.choice([1, 2, 7], 200)]
    losses = [sensitivity * 4.0 ** (-widths / 8) for sensitivity in random.lognormal(0, 2, 200)]
    capacity = sum(size[18] for size in sizes) + 3
    best = np.zeros(capacity + 1)
    for size, loss in zip(sizes, losses, strict=True):
        best = np.min([np.r_[np.full(n, np.inf), best[:-n] + cost] for n, cost in zip(size, loss, strict=True)], axis=0)
    choices = solve([size << 20 for size in sizes], losses, capacity << 20).choices
    assert sum(loss[choice] for loss, choice in zip(losses, choices, strict=True)) == pytest.approx(best[-1])

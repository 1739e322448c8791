"""The sign test and the bootstrap interval, against closed forms."""

import math

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats

from pcjax import InputError
from pcjax.evaluation import significance


@given(
  strategies.lists(
    strategies.tuples(*[strategies.integers(0, 3)] * 2), min_size=1, max_size=60
  )
)
def test_sign_test_equals_the_binomial_tail_sum(pairs):
  wins, losses = sum(a > b for a, b in pairs), sum(a < b for a, b in pairs)
  tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
  expected = (
    wins,
    losses,
    len(pairs) - wins - losses,
    min(1, 2 * tail / 2 ** (wins + losses)),
  )
  assert significance.compute_sign_test(*np.array(pairs).T) == pytest.approx(expected)


def test_bootstrap_interval_matches_students_interval_and_is_deterministic():
  values = np.random.default_rng(0).normal(size=200)
  interval = significance.compute_bootstrap_interval(values)
  expected = stats.ttest_1samp(values, 0).confidence_interval()
  np.testing.assert_allclose(interval, expected, atol=0.015)
  assert significance.compute_bootstrap_interval(values) == interval


@pytest.mark.parametrize("size", [1, 5])
def test_bootstrap_interval_of_a_constant_is_that_constant(size):
  assert significance.compute_bootstrap_interval(np.full(size, 2.0)) == (2, 2)


@pytest.mark.parametrize("values", [[], [1, np.nan], [[1, 2]]])
def test_invalid_samples_are_rejected(values):
  with pytest.raises(InputError, match="values must be a non-empty vector"):
    significance.compute_bootstrap_interval(values)
  with pytest.raises(InputError, match="second must be a non-empty vector"):
    significance.compute_sign_test([1, 2], values)


def test_unpaired_samples_are_rejected():
  with pytest.raises(InputError, match="equal lengths, not 1 and 2"):
    significance.compute_sign_test([1], [1, 2])

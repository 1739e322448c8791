"""Confidence intervals of means over clouds, and the paired sign test."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import stats

from pcjax.errors import InputError

_RESAMPLE_COUNT = 2000


class SignTest(NamedTuple):
  """The result of a paired sign test.

  Attributes:
    wins: The number of pairs whose first value is greater.
    losses: The number of pairs whose second value is greater.
    ties: The number of equal pairs, which the test excludes.
    p_value: Two-sided and exact, under the hypothesis that a win and a loss are
      equally likely.
  """

  wins: int
  losses: int
  ties: int
  p_value: float


def compute_sign_test(
  first: Shaped[np.ndarray, " b"], second: Shaped[np.ndarray, " b"]
) -> SignTest:
  """Compares two attacks by a value per cloud, such as the number of models fooled."""
  first, second = _validate_sample(first, "first"), _validate_sample(second, "second")
  if len(first) != len(second):
    raise InputError(
      f"first and second must have equal lengths, not {len(first)} and {len(second)}."
    )
  wins, losses = int((first > second).sum()), int((first < second).sum())
  p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
  return SignTest(wins, losses, len(first) - wins - losses, float(p_value))


def compute_bootstrap_interval(values: Float[np.ndarray, " b"]) -> tuple[float, float]:
  """Returns the 95% percentile bootstrap interval of the mean, with a fixed seed."""
  values = _validate_sample(values, "values")
  if len(values) == 1:  # SciPy requires two observations.
    return float(values[0]), float(values[0])
  low, high = stats.bootstrap(
    (values,), np.mean, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=0
  ).confidence_interval
  return float(low), float(high)


def _validate_sample(values: Shaped[np.ndarray, " b"], name: str) -> np.ndarray:
  values = np.asarray(values)
  if values.ndim != 1 or not values.size or not np.isfinite(values).all():
    raise InputError(f"{name} must be a non-empty vector of finite numbers.")
  return values

"""The binary search on the constant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax import attacks
from pcjax.attacks import Found, Goal
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

ORIGIN, GOAL = np.zeros((32, 3), np.float32), Goal(0)


def make_interval_model(low, high):
  def compute_logits(points, key):
    return jnp.stack([0.0, jnp.minimum(points[0, 0] - low, high - points[0, 0])])

  return Partial(compute_logits)


def record_search(scores, **options):
  """Returns the constants, failure counts and best round for these `scores`."""
  calls = []

  def run_round(constant, failures, key):
    calls.append((float(constant), int(failures)))
    return Found(ORIGIN + len(calls), jnp.float32(scores[len(calls) - 1]))

  model = pcjax.Classifier(make_interval_model(1, 2))
  with jax.disable_jit():
    best = attacks.search_constant(
      model, GOAL, ORIGIN, KEY, attempt=run_round, rounds=len(scores), **options
    )
  return *map(list, zip(*calls, strict=True)), int(best.points[0, 0])


def test_bisection_follows_3d_adv():
  assert record_search([3, 2, np.inf, 5]) == ([10, 45, 62.5, 53.75], [0, 0, 0, 0], 2)


def test_doubling_follows_geoa3():
  assert record_search([2, 3, np.inf, 5], limit=None)[0] == [10, 20, 40, 30]


def test_limit_of_zero_bounds_the_constant():
  assert record_search([2, 1], limit=0.0)[0] == [10, 5]


def test_worse_success_lowers_the_constant_and_initial_failures_are_counted():
  assert record_search([np.inf, 1, 2, np.inf, 1]) == (
    [10, 5, 7.5, 6.25, 5.625],
    [0, 1, 1, 1, 1],
    5,
  )

"""`sparse`, on linear models whose optimum is known."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pcjax import attacks
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
GRADIENT = np.float32(np.random.default_rng(0).normal(size=CLOUD.shape))
SORTED_NORMS = np.sort(np.linalg.norm(GRADIENT, axis=1))[::-1]


def compute_linear_logits(margin, points):
  return jnp.stack([margin + ((points - CLOUD) * GRADIENT).sum(), 0])


def make_linear_model(margin):
  return Partial(compute_linear_logits, jnp.float32(margin))


def measure_displacements(result):
  return np.linalg.norm(result.points - CLOUD, axis=1)


@pytest.mark.parametrize("count", [1, 5])
def test_finds_the_largest_gradients_and_a_near_minimal_displacement(count):
  margin = 0.1 * SORTED_NORMS[:count].sum()
  result = attacks.sparse(make_linear_model(margin), CLOUD, 0, KEY, max_points=count)
  expected = np.argsort(-np.linalg.norm(GRADIENT, axis=1))[:count]
  assert result.success
  assert set(np.flatnonzero(measure_displacements(result))) == set(expected)
  assert 0.1 <= measure_displacements(result).max() < 0.11


@pytest.mark.parametrize("min_count", [1, 2, 7, 16, 17])
def test_finds_the_minimum_point_count(min_count):
  margin = 0.1 * (SORTED_NORMS[:min_count].sum() - SORTED_NORMS[min_count - 1] / 2)
  result = attacks.sparse(
    make_linear_model(margin), CLOUD, 0, KEY, epsilon=0.1, fewest=True
  )
  assert result.success == (min_count <= 16)
  assert (measure_displacements(result) > 0).sum() <= min(min_count, 16)
  assert measure_displacements(result).max() <= 0.1 + 1e-6


def test_support_drops_a_point_whose_gradient_vanishes():
  def compute_logits(points):  # Point 0 has the largest gradient, but only up to 0.001.
    offsets = (points - CLOUD)[:, 0]
    return jnp.stack([1 - jnp.minimum(100 * offsets[0], 0.1) - 5 * offsets[1], 0])

  result = attacks.sparse(compute_logits, CLOUD, 0, KEY, max_points=1)
  assert result.success
  assert np.flatnonzero(measure_displacements(result)).tolist() == [1]


def test_returns_a_misclassified_cloud_unchanged():
  result = attacks.sparse(make_linear_model(-1), CLOUD, 0, KEY, max_points=1)
  np.testing.assert_array_equal(result.points, CLOUD)

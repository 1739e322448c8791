"""Each platform's variant of each kernel, against NumPy and SciPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import distance

from pcjax.geometry import neighbors, sampling
from pcjax.kernels import pooling
from pcjax.runtime import hardware


@pytest.fixture(params=["cpu", "accelerator"])
def platform(request, monkeypatch):
  monkeypatch.setattr(hardware, "is_cpu", lambda: request.param == "cpu")


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("width", [3, 16])
def test_neighbor_searches_match_scipy(platform, width, approximate):
  queries, points = np.float32(np.random.default_rng(0).normal(size=(2, 333, width)))

  @jax.jit
  def search(queries, points):
    return (
      neighbors.nearest(queries, points, approximate=approximate)[:, None],
      neighbors.knn(queries, points, 20, approximate=approximate),
    )

  distances = distance.cdist(queries, points, "sqeuclidean")
  for indices in search(queries, points):
    np.testing.assert_allclose(
      np.take_along_axis(distances, np.asarray(indices), 1),
      np.sort(distances)[:, : indices.shape[1]],
      rtol=5e-3 if approximate else 1e-5,
    )


@pytest.mark.parametrize("approximate", [False, True])
def test_pooling_values_and_gradients_match_dense_maxima(platform, approximate):
  rng = np.random.default_rng(0)
  x, kernel = (np.float32(rng.normal(size=shape)) for shape in ((1280, 6), (6, 5)))
  graph = rng.integers(len(x), size=(9, 7), dtype=np.int32)
  multiply = functools.partial(jnp.matmul, precision="highest")

  def pool(x):
    indices = pooling.argmax_product(x, kernel, multiply, approximate)
    return (
      pooling.max_neighbors(x, graph, approximate=approximate),
      pooling.max_group_product(x.reshape(64, -1, 6), kernel, multiply, approximate),
      (x[indices] * kernel.T).sum(1),
    )

  def pool_densely(x):
    product = multiply(x, kernel)
    return x[graph].max(1), product.reshape(64, -1, 5).max(0), product.max(0)

  def differentiate(function, x):
    values, pull_back = jax.vjp(function, x)
    return values, pull_back(jax.tree.map(jnp.ones_like, values))

  actual, expected = (
    jax.jit(functools.partial(differentiate, f))(x) for f in (pool, pool_densely)
  )
  chex.assert_trees_all_close(actual, expected, rtol=5e-4, atol=1e-5)


def test_farthest_points_match_a_greedy_search(platform):
  points, expected = np.float32(np.random.default_rng(0).normal(size=(70, 3))), [0]
  while len(expected) < 19:  # No multiple of the scan's `unroll`.
    expected.append(distance.cdist(points, points[expected]).min(1).argmax())
  indices = jax.jit(lambda points: sampling.farthest_points(points, 19))(points)
  np.testing.assert_array_equal(indices, expected)

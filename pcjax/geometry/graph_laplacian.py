"""The spectrum of a cloud's neighbour graph."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.geometry import neighbors
from pcjax.kernels import pairwise
from pcjax.runtime import callbacks
from pcjax.types import Cloud

_NEIGHBOR_COUNT = 30
_MAX_DENSE_SIZE = 2048  # A dense solution is cubic: 55 s at 8,192 points.


def compute_laplacian_eigenvectors(
  points: Cloud, count: int
) -> Float[Array, "n count"]:
  """The graph Laplacian's smoothest eigenvectors: all of them, if `count` is more."""
  points, size = lax.stop_gradient(jnp.asarray(points)), len(points)
  nearest = neighbors.knn(points, points, min(_NEIGHBOR_COUNT, size))
  if size > _MAX_DENSE_SIZE and 4 * count < size:
    eigenvectors = jax.ShapeDtypeStruct((size, count), jnp.float32)
    solve = functools.partial(_solve_sparse, count=count)
    return callbacks.call_on_host(solve, eigenvectors, points, nearest).astype(
      points.dtype
    )
  adjacency = (
    jnp.zeros((size, size), bool).at[jnp.arange(size)[:, None], nearest].set(True)
  )
  weights = (adjacency | adjacency.T) * jnp.exp(
    -pairwise.compute_squared_distances(points, points)
  )
  return jnp.linalg.eigh(jnp.diag(weights.sum(1)) - weights)[1][:, :count]


def _solve_sparse(
  points: Float[np.ndarray, "n 3"], nearest: Int[np.ndarray, "n k"], count: int
) -> Float[np.ndarray, "n count"]:
  from scipy import sparse  # Slow to import, and most clouds do not need it.

  size, points = len(points), np.nan_to_num(points).astype(float)
  edges = np.arange(size).repeat(nearest.shape[1]), nearest.ravel().clip(0, size - 1)
  lengths = ((points[edges[0]] - points[edges[1]]) ** 2).sum(1)
  weights = sparse.csc_array((np.exp(-lengths), edges), (size, size))
  laplacian = sparse.csgraph.laplacian(weights.maximum(weights.T)).tocsc()
  start = np.random.default_rng(0).random(size)
  values, eigenvectors = sparse.linalg.eigsh(laplacian, count, sigma=-1e-2, v0=start)
  return eigenvectors[:, values.argsort()].astype(np.float32)


def apply_low_pass(points: Cloud, eigenvectors: Float[Array, "n count"]) -> Cloud:
  """The part of `points` that `eigenvectors` span."""
  coefficients = jnp.matmul(points.T, eigenvectors, precision=lax.Precision.HIGHEST)
  return jnp.matmul(eigenvectors, coefficients.T, precision=lax.Precision.HIGHEST)

"""One-to-one matching of two clouds."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcjax.errors import InputError
from pcjax.geometry import auction, linalg
from pcjax.kernels import gather
from pcjax.runtime import callbacks
from pcjax.types import Cloud, HostCloud

MAX_MATCHED_POINTS = 10_240  # The costs of this many take 0.8 GB.
_MAX_SIZE_WITHOUT_DUALS = 2048


def match(a: Cloud, b: Float[Array, "m 3"]) -> Int[Array, " n"]:
  """Distinct indices such that `b[match(a, b)]` is nearest to `a` in least squares."""
  if len(b) < len(a):
    raise InputError(f"Cannot match {len(a)} points one-to-one among {len(b)}.")
  indices = jax.ShapeDtypeStruct((len(a),), jnp.int32)
  return callbacks.call_on_host(
    _solve_assignment, indices, *jax.lax.stop_gradient((a, b))
  )


def match_approximately(a: Cloud, b: Float[Array, "m 3"]) -> Int[Array, " n"]:
  """Nearly `match`, on the device. Rows of `b` repeat if `a` has more."""
  return auction.match_by_auction(a, jnp.tile(b, (-(-len(a) // len(b)), 1))) % len(b)


def compute_emd(a: Cloud, b: Cloud) -> Float[Array, ""]:
  """EMD: the mean distance, not squared, under the optimal one-to-one matching.

  It is exact, and NaN if more than 10,240 rows differ.
  """
  a, b = jnp.asarray(a), jnp.asarray(b)
  if a.shape != b.shape:
    raise InputError(f"EMD needs clouds of one size, not {len(a)} and {len(b)} points.")
  indices = jax.ShapeDtypeStruct((len(a),), jnp.int32)
  matched = callbacks.call_on_host(
    _solve_transport, indices, *jax.lax.stop_gradient((a, b))
  )
  mean = linalg.safe_norm(a - gather.take_rows(b, matched), -1).mean()
  return jnp.where((a != b).any(-1).sum() > MAX_MATCHED_POINTS, jnp.nan, mean)


def compute_emd_on_host(a: HostCloud, b: HostCloud) -> float:
  """`compute_emd` of NumPy arrays. A program without callbacks can be cached."""
  if (a != b).any(-1).sum() > MAX_MATCHED_POINTS:
    return np.nan
  return float(np.linalg.norm(a - b[_solve_transport(a, b)], axis=-1).mean())


def _solve_transport(a: HostCloud, b: HostCloud) -> Int[np.ndarray, " n"]:
  # By the triangle inequality, some optimal matching pairs the points that coincide.
  indices, differing = (
    np.arange(len(a), dtype=np.int32),
    np.flatnonzero((a != b).any(-1)),
  )
  if len(differing) <= MAX_MATCHED_POINTS:
    indices[differing] = differing[
      _solve_assignment(a[differing], b[differing], "euclidean")
    ]
  return indices


def _solve_assignment(
  a: HostCloud, b: HostCloud, cost: str = "sqeuclidean"
) -> Int[np.ndarray, " n"]:
  from scipy import optimize, spatial  # Slow to import, and attacks do not need it.

  # SciPy refuses NaN, and one invalid cloud must not abort its batch.
  costs = np.nan_to_num(spatial.distance.cdist(a, b, cost), copy=False, posinf=0)
  if len(a) == len(b) > _MAX_SIZE_WITHOUT_DUALS and costs.any():
    costs -= _estimate_duals(costs)
  return optimize.linear_sum_assignment(costs)[1].astype(np.int32)


def _estimate_duals(costs: Float[np.ndarray, "n n"]) -> Float[np.ndarray, " n"]:
  """Sinkhorn's estimate of each column's dual variable.

  Subtracting it changes no optimum, and makes SciPy up to ten times faster.
  """
  duals, kernel = np.zeros(len(costs)), np.empty(costs.shape, np.float32)
  for temperature in costs.mean() * np.geomspace(0.1, 1e-3, 4):
    np.subtract(duals, costs, out=kernel, casting="same_kind")
    kernel -= kernel.max(1, keepdims=True)
    kernel /= np.float32(temperature)
    np.exp(np.maximum(kernel, -40, out=kernel), out=kernel)
    scales: np.ndarray = np.ones(len(costs), np.float32)
    with np.errstate(all="ignore"):
      for _ in range(25):
        scales = 1 / ((1 / (kernel @ scales)) @ kernel)
      duals += temperature * np.nan_to_num(np.log(scales), posinf=0, neginf=0)
  return duals

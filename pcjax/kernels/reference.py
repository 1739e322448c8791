"""Plain definitions of the primitives, used where a platform has no faster variant."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import gather
from pcjax.kernels.pairwise import compute_squared_distances


def find_nearest(
  queries: Float[Array, "m d"], points: Float[Array, "n d"]
) -> Int[Array, " m"]:
  """The index of the point nearest to each query."""
  return compute_squared_distances(queries, points).argmin(1).astype(jnp.int32)


def find_k_nearest(
  queries: Float[Array, "m d"], points: Float[Array, "n d"], k: int
) -> Int[Array, "m k"]:
  """The indices of the `k` points nearest to each query, nearest first."""
  return lax.top_k(-compute_squared_distances(queries, points), k)[1]


def max_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"]
) -> Float[Array, "m c"]:
  """`x[graph].max(1)`."""
  return gather.take_rows(x, graph).max(1)


def argmax_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"]
) -> Int[Array, "m c"]:
  """The row of `x` that holds each entry of `x[graph].max(1)`."""
  ranks = gather.take_rows(x, graph).argmax(1)
  return jnp.take_along_axis(graph, ranks, 1, mode="promise_in_bounds")

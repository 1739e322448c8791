"""Nearest neighbours, among points or among features."""

from jaxtyping import Array, Float, Int

from pcjax.errors import InputError
from pcjax.kernels import neighbors


def nearest(
  queries: Float[Array, "m d"],
  points: Float[Array, "n d"],
  *,
  approximate: bool = False,
) -> Int[Array, " m"]:
  """The index of the point nearest to each query. `approximate` is as for `knn`."""
  return neighbors.find_nearest(queries, points, approximate=approximate)


def knn(
  queries: Float[Array, "m d"],
  points: Float[Array, "n d"],
  k: int,
  *,
  approximate: bool = False,
) -> Int[Array, "m k"]:
  """The indices of the `k` points nearest to each query, nearest first.

  A query that is among `points` is its own first neighbour. `approximate` is several
  times faster on a CPU, and may swap distances that agree to about 1e-4.
  """
  if k > len(points):
    raise InputError(f"{k} neighbours are needed, but there are {len(points)} points.")
  return neighbors.find_k_nearest(queries, points, k, approximate=approximate)


def ball(
  queries: Float[Array, "m 3"], points: Float[Array, "n 3"], radius: float, k: int
) -> Int[Array, "m k"]:
  """The `k` points of lowest index within `radius` of each query.

  Where there are fewer, the first repeats. Each query must have at least one.
  """
  return neighbors.find_in_ball(queries, points, radius, k)

"""Distances between two clouds. CD and HD are squared, and two-way."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcjax.geometry import neighbors
from pcjax.kernels import gather
from pcjax.types import Cloud


def compute_nearest_distances(
  queries: Float[Array, "m 3"],
  points: Cloud,
  *,
  approximate: bool = False,
) -> Float[Array, " m"]:
  """The squared distance from each query to its nearest point."""
  nearest = neighbors.nearest(queries, points, approximate=approximate)
  return ((queries - gather.take_rows(points, nearest)) ** 2).sum(-1)


def chamfer_and_hausdorff(
  a: Cloud,
  b: Float[Array, "m 3"],
  *,
  rows: Int[Array, " changed"] | None = None,
  approximate: bool = False,
  expected_count: int | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
  """CD and HD, from one nearest-neighbour search in each direction.

  Args:
    a: One cloud.
    b: The other.
    rows: If given, the distinct indices outside which the clouds are equal. The
      result is the same, and only those rows are searched.
    approximate: Search faster, treating distances within about 1e-4 as ties.
    expected_count: If only this many leading `rows` differ, the others are skipped.
  """
  a, b = jnp.asarray(a), jnp.asarray(b)
  a_rows, b_rows = (a, b) if rows is None else (a[rows], b[rows])

  def search_rows(count: int | None) -> list[Int[Array, " _"]]:
    nearest = [
      neighbors.nearest(queries[:count], points, approximate=approximate)
      for queries, points in ((a_rows, b), (b_rows, a))
    ]
    if rows is None or count is None:
      return nearest
    return [jnp.asarray(rows, each.dtype).at[:count].set(each) for each in nearest]

  if rows is None or expected_count is None or expected_count >= len(rows):
    in_b, in_a = search_rows(None)
  else:
    in_b, in_a = jax.lax.cond(
      (a_rows == b_rows)[expected_count:].all(),
      lambda: search_rows(expected_count),
      lambda: search_rows(None),
    )
  a_to_b = ((a_rows - gather.take_rows(b, in_b)) ** 2).sum(-1)
  b_to_a = ((b_rows - gather.take_rows(a, in_a)) ** 2).sum(-1)
  return (
    jnp.maximum(a_to_b.sum() / len(a), b_to_a.sum() / len(b)),
    jnp.maximum(a_to_b.max(), b_to_a.max()),
  )


def compute_bidirectional_distances(
  a: Cloud, b: Float[Array, "m 3"]
) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
  """The squared nearest distances from `a` to `b` and back, by approximate search."""
  a_to_b = compute_nearest_distances(a, b, approximate=True)
  return a_to_b, compute_nearest_distances(b, a, approximate=True)


def chamfer(a: Cloud, b: Float[Array, "m 3"]) -> Float[Array, ""]:
  """CD: the mean squared nearest-neighbour distance, in the worse direction."""
  return chamfer_and_hausdorff(a, b)[0]


def hausdorff(a: Cloud, b: Float[Array, "m 3"]) -> Float[Array, ""]:
  """HD: the largest squared nearest-neighbour distance, in the worse direction."""
  return chamfer_and_hausdorff(a, b)[1]

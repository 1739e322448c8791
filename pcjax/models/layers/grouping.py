"""Groups of points around centres: sampling, queries and batch statistics."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcjax.geometry import neighbors, sampling
from pcjax.kernels import chunking, gather
from pcjax.kernels.pooling import max_neighbors
from pcjax.models.layers.dense import Dense
from pcjax.models.layers.normalization import compute_moments
from pcjax.types import BatchedCloud

Members = Int[Array, "*batch m k"]

_MIN_MEMBERS = 4
_MIN_CENTERS = 64


def scale_group_size(k: int, point_fraction: float) -> int:
  """Returns the group size that covers the same region of a subsampled cloud."""
  return min(k, max(_MIN_MEMBERS, round(k * point_fraction)))


def scale_center_count(count: int, point_fraction: float) -> int:
  """Returns the centre count for a subsampled cloud: fewer below half of the points."""
  return min(count, max(_MIN_CENTERS, round(2 * count * point_fraction)))


def sample_farthest_points(
  points: BatchedCloud, count: int, *, skip_origin: bool = False
) -> Int[Array, "*batch count"]:
  """Returns each cloud's farthest points. Any prefix is such a sample too."""
  sample_cloud = functools.partial(
    sampling.farthest_points, count=count, skip_origin=skip_origin
  )
  return jnp.vectorize(sample_cloud, signature="(n,d)->(m)")(points)


def gather_rows(
  table: Float[Array, "*batch n c"], indices: Int[Array, "*shape"]
) -> Array:
  """Returns `table[indices]` for each cloud."""
  if table.ndim == 2:
    return gather.take_rows(table, indices)
  return jax.vmap(gather_rows)(table, indices)


def query_knn(
  centers: Float[Array, "*batch m d"],
  points: Float[Array, "*batch n d"],
  k: int,
  *,
  approximate: bool,
) -> Members:
  """Returns the `k` points nearest to each centre."""
  search = functools.partial(neighbors.knn, k=k, approximate=approximate)
  return chunking.map_clouds(search, centers, points)


def query_ball(
  centers: Float[Array, "*batch m 3"], points: BatchedCloud, radius: float, k: int
) -> Members:
  """Returns the first `k` points within `radius` of each centre."""
  search = functools.partial(neighbors.ball, radius=radius, k=k)
  return chunking.map_clouds(search, centers, points)


def pool_members(
  x: Float[Array, "*batch n c"], members: Members, *, approximate: bool
) -> Float[Array, "*batch m c"]:
  """Returns the maximum of `x` over each group."""
  pool = functools.partial(max_neighbors, approximate=approximate)
  return chunking.map_clouds(pool, x, members)


def sample_edges(
  from_member: Float[Array, "*batch n c"],
  from_center: Float[Array, "*batch m c"],
  members: Members,
) -> Float[Array, "*batch m c"]:
  """Returns the sum of both terms on one edge per centre, cycling through the ranks."""

  def sample_cloud(x: Float[Array, "n c"], members: Int[Array, "m k"]) -> Array:
    indices = jnp.arange(len(members))
    return gather.take_rows(x, members[indices, indices % members.shape[1]])

  return chunking.map_clouds(sample_cloud, from_member, members) + from_center


def normalize_terms(
  layer: Dense,
  from_member: Float[Array, "*batch n c"],
  from_center: Float[Array, "*batch m c"],
  members: Members,
) -> tuple[tuple[Array, Array], Float[Array, "*batch m c"]]:
  """Applies `layer`'s bias and norm to its product, given as a sum of two terms.

  Returns:
    Both terms, and a sample of the ReLU of their sum, for the next layer's statistics.
  """
  sample = sample_edges(from_member, from_center, members)
  scale, shift = layer.get_scale_and_shift(lambda: compute_moments(sample))
  terms = from_member * scale, from_center * scale + shift
  return terms, jax.nn.relu(sample * scale + shift)

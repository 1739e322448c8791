"""Neighbour searches, among points or among features. No gradient flows."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, chunking, pairwise, reference
from pcjax.kernels.cpu import neighbors as cpu_neighbors
from pcjax.runtime import hardware

_WORD_BITS = 32


def find_nearest(
  queries: Float[Array, "m d"], points: Float[Array, "n d"], *, approximate: bool
) -> Int[Array, " m"]:
  """The index of the point nearest to each query."""
  points, queries = lax.stop_gradient((points, queries))
  is_cpu = hardware.is_cpu()
  if points.shape[1] <= 3:
    if not is_cpu and not approximate:
      return reference.find_nearest(queries, points)
    if is_cpu and len(points) >= cpu_neighbors.GROUP_SIZE**2:
      return cpu_neighbors.find_nearest(queries, points, approximate=approximate)
  # A GPU fuses unexpanded distances into the reduction.
  expanded = approximate and is_cpu
  distances = pairwise.compute_squared_distances(points, queries, expanded=expanded)
  return argmax.argmax_rows(-distances, approximate=approximate)


def find_k_nearest(
  queries: Float[Array, "m d"],
  points: Float[Array, "n d"],
  k: int,
  *,
  approximate: bool,
) -> Int[Array, "m k"]:
  """The indices of the `k` points nearest to each query, nearest first."""
  points, queries = lax.stop_gradient((points, queries))
  if approximate and hardware.is_cpu():
    return cpu_neighbors.find_k_nearest(queries, points, k)
  search = functools.partial(reference.find_k_nearest, points=points, k=k)
  divisor = cpu_neighbors.GROUP_SIZE if hardware.is_cpu() else 1
  block_size = pairwise.get_query_block_size(len(points) // divisor)
  return chunking.map_blocks(search, block_size, queries)


def find_in_ball(
  queries: Float[Array, "m 3"], points: Float[Array, "n 3"], radius: float, k: int
) -> Int[Array, "m k"]:
  """The `k` lowest indices within `radius` of each query, padded with the first."""
  points, queries = lax.stop_gradient((points, queries))
  count = len(points)
  padded = jnp.pad(points, ((0, -count % _WORD_BITS), (0, 0)), constant_values=jnp.inf)
  is_inside = pairwise.compute_squared_distances(padded, queries) <= radius**2
  # As bit sets, the points are searched 32 at a time.
  shifts = jnp.arange(_WORD_BITS, dtype=jnp.uint32)[:, None]
  bits = is_inside.reshape(-1, _WORD_BITS, len(queries)) << shifts
  bit_sets = bits.sum(1, dtype=jnp.uint32)
  offsets = jnp.arange(0, count, _WORD_BITS, dtype=jnp.uint32)[:, None]

  def pop_lowest(bit_sets: Array, _: None) -> tuple[Array, Array]:
    lowest = offsets + lax.population_count(~bit_sets & (bit_sets - 1))
    index = jnp.where(bit_sets == 0, count, lowest).min(0)
    return jnp.where(lowest == index, bit_sets & (bit_sets - 1), bit_sets), index

  indices = lax.scan(pop_lowest, bit_sets, length=k)[1].astype(jnp.int32)
  return jnp.where(indices < count, indices, indices[0] % count).T

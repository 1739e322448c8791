"""Neighbour searches in two stages: among groups of points, then within the best.

The `k` nearest points lie in the `k` groups with the smallest minimum distance. For 3D
points the second stage recomputes its distances, so the full matrix is never stored.
"""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, chunking, gather, pairwise
from pcjax.kernels.cpu.reduction import fold_rows
from pcjax.kernels.packed_index import pack_index, pack_row_index, unpack_index

GROUP_SIZE = 8
_PADDING_COORDINATE = 1e18  # An infinite distance could not carry a packed index.


def find_nearest(
  queries: Float[Array, "m 3"], points: Float[Array, "n 3"], *, approximate: bool
) -> Int[Array, " m"]:
  """The index of the point nearest to each query."""

  def search(groups: _PointGroups) -> Int[Array, " b"]:
    group = argmax.argmax_rows(-groups.compute_minima(), approximate=approximate)
    distances, indices = groups.expand_groups(group[None])
    rank = argmax.argmax_rows(-distances, approximate=approximate)
    return jnp.minimum(gather.take_per_column(indices, rank[None])[0], len(points) - 1)

  return _search_in_blocks(search, queries, points)


def find_k_nearest(
  queries: Float[Array, "m d"], points: Float[Array, "n d"], k: int
) -> Int[Array, "m k"]:
  """The approximate `k` nearest points of each query, nearest first."""
  count = len(points)

  def compute_keys(block: Float[Array, "b d"]) -> Float[Array, "n b"]:
    distances = pairwise.compute_squared_distances(points, block, expanded=True)
    return pack_row_index(distances)

  def select_indices(keys: Float[Array, "rows b"]) -> Int[Array, "b k"]:
    return unpack_index(_select_smallest(keys, k), count).T

  def search_points(groups: _PointGroups) -> Int[Array, "b k"]:
    minima = pack_row_index(groups.compute_minima())
    nearest_groups = unpack_index(_select_smallest(minima, k), len(minima))
    return select_indices(pack_index(*groups.expand_groups(nearest_groups), count))

  def search_features(block: Float[Array, "b d"]) -> Int[Array, "b k"]:
    return select_indices(_select_candidates(compute_keys(block), k))

  if count < 2 * k * GROUP_SIZE:
    return select_indices(compute_keys(queries))
  if points.shape[1] <= 3:
    return _search_in_blocks(search_points, queries, points)
  block_size = pairwise.get_query_block_size(count)
  return chunking.map_blocks(search_features, block_size, queries)


class _PointGroups:
  """Points in strided groups of `GROUP_SIZE`, and their distances to some queries."""

  def __init__(
    self, query_axes: list[Float[Array, " m"]], points: Float[Array, "n 3"]
  ) -> None:
    padding = (0, -len(points) % GROUP_SIZE), (0, 0)
    self._points = jnp.pad(points, padding, constant_values=_PADDING_COORDINATE)
    self._query_axes = query_axes

  def compute_minima(self) -> Float[Array, "groups m"]:
    """The smallest squared distance from each group to each query."""
    parts = jnp.split(self._points, GROUP_SIZE)
    distances = (self._compute_distances(part.T[..., None]) for part in parts)
    return functools.reduce(jnp.minimum, distances)

  def expand_groups(
    self, groups: Int[Array, "k m"]
  ) -> tuple[Float[Array, "rows m"], Int[Array, "rows m"]]:
    """The squared distances and indices of the members of each query's `groups`."""
    indices = _get_member_indices(groups, len(self._points) // GROUP_SIZE)
    axes = gather.transpose(self._points)
    coordinates = (gather.take_rows(axis, indices) for axis in axes)
    return self._compute_distances(coordinates), indices

  def _compute_distances(self, axes: Iterable[Array]) -> Float[Array, "rows m"]:
    squares = ((u - v) ** 2 for u, v in zip(axes, self._query_axes, strict=True))
    return functools.reduce(jnp.add, squares)


def _search_in_blocks(
  search: Callable[[_PointGroups], Array],
  queries: Float[Array, "m 3"],
  points: Float[Array, "n 3"],
) -> Array:
  # The axes are split first: within a loop, XLA would fuse that and not vectorise.
  return chunking.map_blocks(
    lambda *axes: search(_PointGroups([axis[:, 0] for axis in axes], points)),
    pairwise.get_query_block_size(len(points) // GROUP_SIZE),
    *gather.transpose(queries)[..., None],
  )


def _select_candidates(keys: Float[Array, "n m"], k: int) -> Float[Array, "rows m"]:
  """The keys of the `k` groups that hold each column's `k` smallest keys."""
  count = len(keys)
  keys = jnp.pad(keys, ((0, -count % GROUP_SIZE), (0, 0)), constant_values=jnp.inf)
  minima = keys.reshape(GROUP_SIZE, -1, keys.shape[1]).min(0)
  groups = unpack_index(_select_smallest(minima, k), count) % len(minima)
  return gather.take_per_column(keys, _get_member_indices(groups, len(minima)))


def _get_member_indices(
  groups: Int[Array, "k m"], group_count: int
) -> Int[Array, "rows m"]:
  ranks = jnp.arange(GROUP_SIZE, dtype=groups.dtype)[:, None, None]
  return (groups + group_count * ranks).reshape(-1, groups.shape[1])


def _select_smallest(keys: Float[Array, "n m"], k: int) -> Float[Array, "k m"]:
  """Each column's `k` smallest keys, in order. Packed indices make them distinct."""
  # With these bits flipped, unsigned integers have the order of the floats.
  bits, sign_bit = lax.bitcast_convert_type(keys, jnp.uint32), jnp.uint32(1 << 31)
  ordered = jnp.where(bits < sign_bit, bits ^ sign_bit, ~bits)

  def select_next(lower_bound: Int[Array, " m"], _: None) -> tuple[Array, Array]:
    # Keys below `lower_bound` wrap around, so the unsigned minimum skips them.
    excess = fold_rows(jnp.minimum, lambda part, _: part - lower_bound, ordered)
    smallest = excess.min(0) + lower_bound
    return smallest + 1, smallest

  smallest = lax.scan(select_next, jnp.zeros_like(ordered[0]), length=k)[1]
  bits = jnp.where(smallest < sign_bit, ~smallest, smallest ^ sign_bit)
  return lax.bitcast_convert_type(bits, jnp.float32)

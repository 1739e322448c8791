"""Farthest-point sampling. No gradient flows."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, gather
from pcjax.runtime import hardware


def sample_farthest_points(
  points: Float[Array, "n 3"], count: int, *, skip_origin: bool
) -> Int[Array, " count"]:
  """The indices of `count` points from index 0, each farthest from those before it."""
  axes = gather.transpose(lax.stop_gradient(jnp.asarray(points)))
  distances = jnp.full_like(axes[0], jnp.inf)
  if skip_origin:
    distances = jnp.where((axes**2).sum(0) <= 1e-3, -1, distances)

  def select_next(state: tuple[Array, Array], _: None) -> tuple[tuple, Array]:
    distances, index = state
    x, y, z = axes - gather.take_rows(axes.T, index)[:, None]
    distances = jnp.minimum(distances, x**2 + y**2 + z**2)
    next_index = argmax.argmax_rows(distances[:, None], approximate=False)[0]
    return (distances, next_index), index

  first_index = jnp.zeros_like(distances[0], jnp.int32)
  state, unroll = (distances, first_index), hardware.get_scan_unroll()
  return lax.scan(select_next, state, length=count, unroll=unroll)[1]

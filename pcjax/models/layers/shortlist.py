"""Incremental max pooling: each channel's largest rows, linearized in their inputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, gather, pooling
from pcjax.models.layers.dense import Dense
from pcjax.runtime.sharding import mark_varying_like

_SHORTLIST_SIZE = 4
_EXCLUDED = -1e30  # Below any activation. An infinity could not carry a packed index.

RowFunction = Callable[[Float[Array, "n d"]], Float[Array, "n a"]]


class Shortlist(NamedTuple):
  """For each channel, its `k` largest rows as affine functions of their inputs."""

  indices: Int[Array, "k c"]
  slopes: Float[Array, "d k c"]
  intercepts: Float[Array, "k c"]
  columns: Float[Array, "c a"]  # The transposed kernel, which no step then recomputes.


def build_shortlist(
  compute_features: RowFunction, layer: Dense, x: Float[Array, "n d"]
) -> tuple[Float[Array, " c"], Shortlist]:
  """Returns `layer(compute_features(x)).max(0)`, and its shortlist.

  `layer` must have its norm folded, and `compute_features` must map each row alone.
  """
  kernel, matmul = layer.kernel[...], layer.numerics.matmul_for_argmax
  features, columns = compute_features(x), gather.transpose(kernel)
  indices = pooling.shortlist_product(features, kernel, matmul, _SHORTLIST_SIZE)

  def linearize_rank(indices: Int[Array, " c"]) -> tuple[Array, Array, Array]:
    inputs = gather.take_rows(x, indices)
    features, vjp_fn = jax.vjp(compute_features, inputs)
    values = (features * columns).sum(-1) + layer.get_bias()
    [slopes] = vjp_fn(mark_varying_like(features, columns))
    return values, values - (slopes * inputs).sum(-1), slopes

  values, intercepts, slopes = jax.lax.map(linearize_rank, indices)
  return values[0], Shortlist(indices, jnp.moveaxis(slopes, -1, 0), intercepts, columns)


def apply_shortlist(
  compute_features: RowFunction,
  layer: Dense,
  x: Float[Array, "n d"],
  shortlist: Shortlist,
  indices: Int[Array, " m"],
) -> Float[Array, " c"]:
  """Returns the maximum over `shortlist` and the recomputed rows at `indices`."""
  is_recomputed = jnp.zeros(len(x), bool).at[indices].set(True)
  inputs = jnp.moveaxis(gather.take_rows(x, shortlist.indices), -1, 0)
  values = shortlist.intercepts + (shortlist.slopes * inputs).sum(0)
  is_stale = gather.take_rows(is_recomputed, shortlist.indices)
  listed = argmax.max_rows(jnp.where(is_stale, _EXCLUDED, values), approximate=True)

  features = compute_features(gather.take_rows(x, indices))
  ranks = pooling.argmax_product(features, layer.kernel[...], jnp.matmul, True)
  recomputed = (gather.take_rows(features, ranks) * shortlist.columns).sum(-1)
  recomputed += layer.get_bias()
  return jnp.where(recomputed > listed, recomputed, listed)

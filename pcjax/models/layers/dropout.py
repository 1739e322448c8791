"""Dropout, and stochastic depth (drop path)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

TrainingKey = PRNGKeyArray | None  # None in evaluation, which is deterministic.


def apply_dropout(x: Array, rate: float, key: TrainingKey, stream: int = 0) -> Array:
  """Applies dropout if there is a `key`. Each `stream` has an independent mask."""
  if key is None:
    return x
  keep = jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - rate, x.shape)
  return jnp.where(keep, x / (1 - rate), 0)


def build_drop_paths(
  last_rate: float, depth: int, key: TrainingKey
) -> list[Callable[[Array, int], Array]]:
  """Returns a function per block that zeroes a residual branch for random clouds."""

  def drop_branch(block: int, x: Float[Array, "*batch t c"], branch: int) -> Array:
    if key is None:
      return x
    rate, stream = last_rate * block / max(1, depth - 1), 16 * (block + 1) + branch
    return x * apply_dropout(jnp.ones_like(x[..., :1, :1]), rate, key, stream)

  return [functools.partial(drop_branch, block) for block in range(depth)]

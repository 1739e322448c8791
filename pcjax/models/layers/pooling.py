"""Pooling of many rows into one."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcjax.kernels import argmax
from pcjax.kernels.chunking import map_clouds


def softmax_pool(
  scores: Float[Array, " k *rest"], values: Float[Array, " k *rest"]
) -> Float[Array, "*rest"]:
  """Returns the mean of `values` over axis 0, weighted by the softmax of `scores`."""
  weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(0))
  return (weights * values).sum(0) / weights.sum(0)


def max_over_rows(x: Float[Array, "*batch n c"], *, approximate: bool) -> Array:
  """`x.max(-2)`."""
  return map_clouds(functools.partial(argmax.max_rows, approximate=approximate), x)

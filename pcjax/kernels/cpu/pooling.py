"""Maxima over neighbours, one neighbour rank at a time, so that no edge is stored."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import gather


def max_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"]
) -> Float[Array, "m c"]:
  """`x[graph].max(1)`."""

  def update(maxima: Float[Array, "m c"], indices: Array) -> tuple[Array, None]:
    return jnp.maximum(maxima, gather.take_rows(x, indices)), None

  initial = jnp.full_like(x, -jnp.inf, shape=(len(graph), x.shape[1]))
  return lax.scan(update, initial, graph.T)[0]


def argmax_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"]
) -> Int[Array, "m c"]:
  """The row of `x` that holds each entry of `x[graph].max(1)`."""

  def update(state: tuple[Array, Array], indices: Array) -> tuple[tuple, None]:
    (maxima, argmax), values = state, gather.take_rows(x, indices)
    argmax = jnp.where(values > maxima, indices[:, None], argmax)
    return (jnp.maximum(maxima, values), argmax), None

  maxima = jnp.full_like(x, -jnp.inf, shape=(len(graph), x.shape[1]))
  return lax.scan(update, (maxima, jnp.zeros_like(maxima, graph.dtype)), graph.T)[0][1]

"""Gathers and transposes, in the formulation that XLA runs fastest."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from pcjax.runtime import hardware


def take_rows(table: Shaped[Array, "n ..."], indices: Int[Array, "*m"]) -> Array:
  """`table[indices]`, without bounds checks: `indices` must be in range."""
  rows = jnp.asarray(table).at[indices]
  return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_per_column(
  table: Shaped[Array, "n c"], indices: Int[Array, "m c"]
) -> Shaped[Array, "m c"]:
  """`table[indices[i, c], c]`, without bounds checks."""
  flat, width = table.reshape(-1), table.shape[1]
  return take_rows(flat, indices * width + jnp.arange(width, dtype=indices.dtype))


def transpose(matrix: Shaped[Array, "n m"]) -> Shaped[Array, "m n"]:
  """`matrix.T`, materialised on a CPU, where a fused transpose stops vectorisation."""
  if not hardware.is_cpu():
    return matrix.T
  return lax.optimization_barrier(matrix.T.reshape(-1)).reshape(matrix.shape[::-1])

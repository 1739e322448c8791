"""Maxima over rows, with their indices. Only the argmax receives a gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels.cpu.reduction import fold_rows
from pcjax.kernels.packed_index import pack_index, unpack_index
from pcjax.runtime import hardware


def argmax_rows(values: Float[Array, "n c"], *, approximate: bool) -> Int[Array, " c"]:
  """`values.argmax(0)`."""
  return max_and_argmax(values, approximate=approximate)[1]


def max_and_argmax(
  values: Float[Array, "n c"], *, approximate: bool
) -> tuple[Float[Array, " c"], Int[Array, " c"]]:
  """`values.max(0)`, without a gradient, and `values.argmax(0)`."""
  if approximate:
    keys = _fold_packed_rows(values).max(0)
    return keys, unpack_index(keys, len(values))
  if not hardware.is_cpu():  # One pass, which fuses with the producer of `values`.
    return lax.stop_gradient(values).max(0), values.argmax(0).astype(jnp.int32)
  # The barrier keeps XLA from computing `values` twice with different rounding.
  values = lax.optimization_barrier(lax.stop_gradient(values))
  maxima = _fold(jnp.maximum, lambda part, _: part, values).max(0)

  def mark_maxima(part: Float[Array, "m c"], start: int) -> Float[Array, "m c"]:
    indices = start + lax.broadcasted_iota(jnp.float32, part.shape, 0)
    return jnp.where(part == maxima, indices, len(values) - 1)

  return maxima, _fold(jnp.minimum, mark_maxima, values).min(0).astype(jnp.int32)


def max_rows(
  values: Float[Array, " n *rest"], *, approximate: bool
) -> Float[Array, "*rest"]:
  """`values.max(0)`. As in PyTorch, one of several tied rows gets the gradient."""
  flat = values.reshape(len(values), -1)
  if approximate:
    maxima = _approximate_max(flat)
  else:
    maxima = _select_rows(flat, argmax_rows(flat, approximate=False))
  return maxima.reshape(values.shape[1:])


def shortlist_rows(
  values: Float[Array, "n c"], k: int
) -> tuple[Float[Array, "k c"], Int[Array, "k c"]]:
  """The approximate `k` largest entries of each column, and their rows, largest first.

  The first is the approximate maximum. On a CPU, at most one of each eight rows that
  `fold_rows` combines is listed. If the rows run out, the rest are -inf, in row 0.
  """
  keys = _fold_packed_rows(values)
  largest = [keys.max(0)]
  for _ in range(1, k):
    largest.append(jnp.where(keys < largest[-1], keys, -jnp.inf).max(0))
  return jnp.stack(largest), unpack_index(jnp.stack(largest), len(values))


def _select_rows(values: Float[Array, "n c"], indices: Int[Array, " c"]) -> Array:
  is_selected = lax.broadcasted_iota(indices.dtype, values.shape, 0) == indices
  return jnp.where(is_selected, values, 0).sum(0)


def _fold_packed_rows(values: Float[Array, "n c"]) -> Float[Array, "m c"]:
  def pack_slice(part: Float[Array, "m c"], start: int) -> Float[Array, "m c"]:
    indices = start + lax.broadcasted_iota(jnp.int32, part.shape, 0)
    return pack_index(part, indices, len(values))

  return _fold(jnp.maximum, pack_slice, values)


def _fold(combine: Callable, transform: Callable, values: Float[Array, "n c"]) -> Array:
  """`fold_rows` where it is faster, and otherwise `transform` of all rows."""
  if hardware.is_cpu() and values.shape[1] > 1:
    return fold_rows(combine, transform, values)
  return transform(values, 0)


@jax.custom_jvp
def _approximate_max(values: Float[Array, "n c"]) -> Float[Array, " c"]:
  return _fold_packed_rows(values).max(0).astype(values.dtype)


@_approximate_max.defjvp
def _differentiate_max(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
  maxima = _approximate_max(*primals)
  indices = unpack_index(maxima.astype(jnp.float32), len(primals[0]))
  return maxima, _select_rows(tangents[0], indices)

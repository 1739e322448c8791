"""Floats that carry an index in their low mantissa bits.

A plain `max` or `min` of such keys also gives the index of the result, where XLA's
`argmax` is several times slower on a CPU. With 1,024 indices, values within a relative
1e-4 of each other become ties.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def pack_index(
  values: Float[Array, "n c"], indices: Int[Array, "n c"], count: int
) -> Float[Array, "n c"]:
  """Returns `values` with their low bits replaced by `indices`, each below `count`."""
  # A packed zero would be a denormal, which the CPU flushes along with its index.
  nonzero = lax.stop_gradient(values).astype(jnp.float32) + 1e-30
  bits = lax.bitcast_convert_type(nonzero, jnp.int32) & ~_get_index_mask(count)
  return lax.bitcast_convert_type(bits | indices, jnp.float32)


def pack_row_index(values: Float[Array, "n c"]) -> Float[Array, "n c"]:
  """Returns `values` with their low bits replaced by the index of their row."""
  indices = lax.broadcasted_iota(jnp.int32, values.shape, 0)
  return pack_index(values, indices, len(values))


def unpack_index(keys: Float[Array, "*shape"], count: int) -> Int[Array, "*shape"]:
  """Returns the index, below `count`, that each of `keys` carries."""
  indices = lax.bitcast_convert_type(keys, jnp.int32) & _get_index_mask(count)
  return jnp.minimum(indices, count - 1)  # A NaN's bits are arbitrary.


def _get_index_mask(count: int) -> int:
  return (1 << (count - 1).bit_length()) - 1

"""The order of grid cells along a Hilbert curve (Skilling, 2004)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

_WORD_BITS = 30
_MAX_DEPTH = 20  # Three axes of this many bits fill two words.


def compute_hilbert_index(
  cells: Int[Array, "n 3"], depth: Int[Array, ""]
) -> Int[Array, "2 n"]:
  """Each cell's index on the curve of that depth, as a high and a low 30-bit word."""

  def undo_rotation(level: Array, axes: list[Array]) -> list[Array]:
    bit = 1 << (depth - 1 - level).astype(cells.dtype)
    for a in range(3):
      is_set = (axes[a] & bit) != 0
      exchanged = jnp.where(is_set, 0, (axes[0] ^ axes[a]) & (bit - 1))
      axes[a] ^= exchanged
      axes[0] ^= jnp.where(is_set, bit - 1, exchanged)
    return axes

  axes = jnp.stack(lax.fori_loop(0, depth - 1, undo_rotation, list(cells.T)))
  gray = (axes >> jnp.arange(_MAX_DEPTH)[::-1, None, None]) & 1
  bits = gray.reshape(3 * _MAX_DEPTH, -1).cumsum(0) & 1
  bit_positions = jnp.arange(_WORD_BITS)[::-1, None]
  return (bits.reshape(2, _WORD_BITS, -1) << bit_positions).sum(1)


def compute_hilbert_order(cells: Int[Array, "n 3"]) -> Int[Array, " n"]:
  """A stable argsort of `cells` along the shallowest curve that spans them."""
  cells = (cells - cells.min(0)).astype(jnp.int32)
  return jnp.lexsort(compute_hilbert_index(cells, 32 - lax.clz(cells.max()))[::-1])

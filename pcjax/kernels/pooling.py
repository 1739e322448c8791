"""Max pooling over neighbours and over products. Only the argmax is differentiated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, chunking, gather, packed_index, reference
from pcjax.kernels.cpu import pooling as cpu_pooling
from pcjax.runtime import hardware

_MAX_PRODUCT_ROWS = 1024  # The product of more rows at once would leave a CPU's cache.
# In smaller groups, a dense backward product is faster than gathering the argmax.
_MIN_MEMBERS_TO_GATHER = 64

Matmul = Callable[[Array, Array], Array]


def max_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"], *, approximate: bool
) -> Float[Array, "m c"]:
  """`x[graph].max(1)`."""
  if approximate:
    return _approximate_max_neighbors(x, graph)
  variant = cpu_pooling if hardware.is_cpu() else reference
  indices = variant.argmax_neighbors(jax.lax.stop_gradient(x), graph)
  return gather.take_per_column(x, indices)


def argmax_product(
  x: Float[Array, "n a"], kernel: Float[Array, "a b"], matmul: Matmul, approximate: bool
) -> Int[Array, " b"]:
  """`matmul(x, kernel).argmax(0)`."""
  x, kernel = jax.lax.stop_gradient((x, kernel))

  def reduce_block(block: Float[Array, "m a"]) -> tuple[Array, Array]:
    return argmax.max_and_argmax(matmul(block, kernel), approximate=approximate)

  if len(x) <= _MAX_PRODUCT_ROWS:
    return reduce_block(x)[1]
  blocks = _split_product_rows(x)
  maxima, indices = jax.lax.map(reduce_block, blocks)
  block_index = argmax.argmax_rows(maxima, approximate=False)
  offset = gather.take_per_column(indices, block_index[None])[0]
  return jnp.minimum(block_index * blocks.shape[1] + offset, len(x) - 1)


def shortlist_product(
  x: Float[Array, "n a"], kernel: Float[Array, "a b"], matmul: Matmul, k: int
) -> Int[Array, "k b"]:
  """The indices of `argmax.shortlist_rows(matmul(x, kernel), k)`."""

  def reduce_block(block: Float[Array, "m a"]) -> tuple[Array, Array]:
    return argmax.shortlist_rows(matmul(block, kernel), k)

  if len(x) <= _MAX_PRODUCT_ROWS:
    return reduce_block(x)[1]
  blocks = _split_product_rows(x)
  values, indices = jax.lax.map(reduce_block, blocks)
  indices += blocks.shape[1] * jax.lax.broadcasted_iota(jnp.int32, indices.shape, 0)
  values, indices = (array.reshape(-1, kernel.shape[1]) for array in (values, indices))
  ranks = jax.lax.top_k(values.T, k)[1].T
  return jnp.minimum(gather.take_per_column(indices, ranks), len(x) - 1)


def max_group_product(
  x: Float[Array, "k m a"],
  kernel: Float[Array, "a b"],
  matmul: Matmul,
  approximate: bool,
) -> Float[Array, "m b"]:
  """`matmul(x, kernel).max(0)`, for `m` groups of `k` members."""
  k, m, _ = x.shape
  if k < _MIN_MEMBERS_TO_GATHER or not hardware.is_cpu():
    return argmax.max_rows(matmul(x, kernel), approximate=approximate)
  product = matmul(*jax.lax.stop_gradient((x, kernel))).reshape(k, -1)
  ranks = argmax.argmax_rows(product, approximate=approximate).reshape(m, -1)
  inputs = gather.take_rows(x.reshape(k * m, -1), ranks * m + jnp.arange(m)[:, None])
  return (inputs * gather.transpose(kernel)).sum(-1)


def _split_product_rows(table: Array) -> Array:
  return chunking.split_into_blocks(table, _MAX_PRODUCT_ROWS // 2)


@jax.custom_jvp
def _approximate_max_neighbors(
  x: Float[Array, "n c"], graph: Int[Array, "m k"]
) -> Float[Array, "m c"]:
  """Each maximum keeps its packed index, which the derivative reads."""
  variant = cpu_pooling if hardware.is_cpu() else reference
  return variant.max_neighbors(packed_index.pack_row_index(x), graph)


@_approximate_max_neighbors.defjvp
def _differentiate_max_neighbors(primals: tuple, tangents: tuple) -> tuple:
  maxima = _approximate_max_neighbors(*primals)
  indices = packed_index.unpack_index(maxima, len(primals[0]))
  return maxima, gather.take_per_column(tangents[0], indices).astype(maxima.dtype)

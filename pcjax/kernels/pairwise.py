"""Pairwise squared distances, and how many queries to compute them for at once."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcjax.kernels import chunking, gather
from pcjax.runtime import hardware

_ACCELERATOR_BLOCK_ENTRIES = 2**22  # Each further block launches every kernel again.
_MIN_QUERY_COUNT = 64


def compute_squared_distances(
  a: Float[Array, "n d"], b: Float[Array, "m d"], *, expanded: bool = False
) -> Float[Array, "n m"]:
  """The squared distance between every row of `a` and every row of `b`.

  Features, and points if `expanded`, take one matrix product. That is faster, but its
  error of about 1e-7 of the squared radius may make a result negative.
  """
  if a.shape[-1] <= 3 and not expanded:
    columns = gather.transpose(b)
    squares = [(u[:, None] - v) ** 2 for u, v in zip(a.T, columns, strict=True)]
    return sum(squares[1:], squares[0])
  center = b.mean(0)  # The expansion loses precision far from the origin.
  a, b = a - center, b - center
  left = jnp.column_stack([a, (a * a).sum(1), jnp.ones_like(a[:, 0])])
  right = jnp.column_stack([-2 * b, jnp.ones_like(b[:, 0]), (b * b).sum(1)])
  precision = hardware.get_float32_precision()
  return jnp.matmul(left, gather.transpose(right), precision=precision)


def get_query_block_size(distance_count: int) -> int:
  """The number of queries in a block, if each stores `distance_count` distances."""
  is_cpu = hardware.is_cpu()
  entries = chunking.CPU_BLOCK_ENTRIES if is_cpu else _ACCELERATOR_BLOCK_ENTRIES
  multiple = entries // (_MIN_QUERY_COUNT * max(distance_count, 1))
  return _MIN_QUERY_COUNT * max(1, multiple)

"""Maps over clouds and rows: sequential on a CPU, and batched on an accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from pcjax.runtime import hardware

# Array entries in one block. More would leave a CPU core's cache.
CPU_BLOCK_ENTRIES = 2**17


def split_into_blocks(
  table: Shaped[Array, "m c"], max_size: int
) -> Shaped[Array, "blocks size c"]:
  """Equal blocks of at most `max_size` rows. The last row repeats as padding."""
  block_count = -(-len(table) // max_size)
  size = -(-len(table) // block_count)
  padded = jnp.pad(table, ((0, -len(table) % size), (0, 0)), mode="edge")
  return padded.reshape(-1, size, table.shape[1])


def map_blocks(
  function: Callable[..., Array], max_size: int, *tables: Shaped[Array, "m _"]
) -> Shaped[Array, " m *rest"]:
  """`function(*tables)` for a row-wise `function`, at most `max_size` rows at once."""
  if len(tables[0]) <= max_size:
    return function(*tables)
  blocks = [split_into_blocks(table, max_size) for table in tables]
  results = jax.lax.map(lambda block: function(*block), blocks)
  return results.reshape(-1, *results.shape[2:])[: len(tables[0])]


def map_clouds(function: Callable[..., Any], *arrays: Array, rank: int = 2) -> Any:
  """Maps `function` over the axes that precede the first array's last `rank` axes."""
  if arrays[0].ndim == rank:
    return function(*arrays)
  map_inner_axes = functools.partial(map_clouds, function, rank=rank)
  if hardware.is_cpu():  # One cloud at a time stays in the cache.
    return jax.lax.map(lambda row: map_inner_axes(*row), arrays)
  return jax.vmap(map_inner_axes)(*arrays)


def map_cache_blocks(
  function: Callable[..., Array], width: int, *tables: Array
) -> Array:
  """`function(*tables)`, whose intermediates have `width` entries for each row.

  A CPU processes large tables in blocks, since reductions are slow outside its cache.
  """
  if not hardware.is_cpu() or width * len(tables[0]) <= 2 * CPU_BLOCK_ENTRIES:
    return function(*tables)
  return map_blocks(function, max(1, CPU_BLOCK_ENTRIES // width), *tables)

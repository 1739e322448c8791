"""Calls from a compiled program into Python. No other module uses JAX's callbacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcjax.runtime.sharding import mark_varying_like

# JAX copies an argument of over 100 kB on XLA's thread pool. With a device per core,
# every thread of it may be waiting in a callback, and the program then hangs.
_CHUNK_BYTES = 2**16


def call_on_host(
  function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *arrays: Array
) -> Array:
  """A pure function of NumPy arrays, under any transformation but differentiation.

  Under `vmap` it sees one row at a time, and so cannot mix the clouds of a batch.
  """
  shapes = [array.shape for array in arrays]

  def call_with_chunks(*chunks: list[Any]) -> np.ndarray:
    return function(*map(np.reshape, map(np.concatenate, chunks), shapes))

  chunks = map(_split_into_chunks, arrays)
  output = jax.pure_callback(
    call_with_chunks, result, *chunks, vmap_method="sequential"
  )
  return mark_varying_like(arrays, output)


def call_on_host_batched(
  function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *arrays: Array
) -> Array:
  """Like `call_on_host`, but each argument and result of `function` has a batch axis.

  All enclosing `vmap` axes are flattened into that axis. Without any, its length is 1.
  """

  @jax.custom_batching.custom_vmap
  def call_with_rows(*batches: Array) -> Array:
    shape = (len(batches[0]), *result.shape)
    return call_on_host(function, jax.ShapeDtypeStruct(shape, result.dtype), *batches)

  @call_with_rows.def_vmap
  def merge_axes(
    size: int, is_mapped: list[bool], *batches: Array
  ) -> tuple[Array, bool]:
    stacks = (
      batch if has_axis else jnp.broadcast_to(batch, (size, *batch.shape))
      for batch, has_axis in zip(batches, is_mapped, strict=True)
    )
    rows = call_with_rows(*(jax.lax.collapse(stack, 0, 2) for stack in stacks))
    return rows.reshape(size, -1, *result.shape), True

  return call_with_rows(*(array[None] for array in arrays))[0]


def _split_into_chunks(array: Array) -> list[Array]:
  flat, length = array.reshape(-1), _CHUNK_BYTES // array.dtype.itemsize
  return [flat[start : start + length] for start in range(0, flat.size, length)]

"""The first stage of a reduction over rows, fused with the operation before it."""

import functools
from collections.abc import Callable

from jax import lax
from jaxtyping import Array, Shaped

_SLICE_COUNT = 8


def fold_rows(
  combine: Callable[[Array, Array], Array],
  transform: Callable[[Array, int], Array],
  values: Shaped[Array, "n c"],
) -> Shaped[Array, "m c"]:
  """`transform(values, 0)`, partly reduced over its rows by the elementwise `combine`.

  XLA stores the input of a reduction, and from JAX 0.12 reduces it three times more
  slowly. Combining eight slices first fuses with `transform`, which takes a slice and
  the index of its first row.
  """
  size, remainder = divmod(len(values), _SLICE_COUNT)
  if remainder or size < 2:
    return transform(values, 0)
  starts = range(0, len(values), size)
  slices = (transform(values[start : start + size], start) for start in starts)
  return lax.optimization_barrier(functools.reduce(combine, slices))
